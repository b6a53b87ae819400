"""Built-in prose: a few paragraphs for the `text` task, and others to calibrate on.

The two sets share nothing, so a measure calibrated on one can be judged on the other.
"""

from collections.abc import Sequence

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.paragraphs import CALIBRATION, TASK
from circuits.tasks.task import Task


def task_texts(model: Model) -> tuple[str, ...]:
    """The paragraphs of the `text` task, each short enough for the model."""
    own = model.own_text
    return _fitted(model, own[: len(own) // 2] if own else TASK)


def calibration_texts(model: Model) -> tuple[str, ...]:
    """Other paragraphs, about 1,600 tokens in all, each short enough for the model."""
    own = model.own_text
    return _fitted(model, own[len(own) // 2 :] if own else CALIBRATION)


def text(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    """Nothing is drawn at random, so `seed` has no effect."""
    return prose_task(model, "text", task_texts(model)[:n_prompts], bos)


def prose_task(model: Model, name: str, texts: Sequence[str], bos: bool) -> Task:
    prompts = tuple(tuple(model.vocabulary.encode(paragraph, bos)) for paragraph in texts)
    return Task(name, prompts, start_token=bool(model.vocabulary.start(bos)))


def _fitted(model: Model, paragraphs: Sequence[str]) -> tuple[str, ...]:
    if model.vocabulary.tokenizer is None:
        raise InputError(
            f"{model.name} has no tokenizer, so it cannot read the built-in prose. Save a "
            "tokenizer in its folder, or give a JSON Lines file whose prompts are token ids."
        )
    return tuple(_cut(model, paragraph) for paragraph in paragraphs)


def _cut(model: Model, paragraph: str) -> str:
    """Drops words from the end until the paragraph fits the context, start token included."""
    while len(model.vocabulary.encode(paragraph)) > model.context:
        paragraph = paragraph.rpartition(" ")[0] or paragraph[:-1]
    return paragraph
