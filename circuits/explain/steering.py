"""Steering vectors: a difference of means, tested on prompts that did not make it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.batch_run import BatchRun
from circuits.ablation.edits import Edit
from circuits.ablation.experiment import Experiment
from circuits.ablation.generation import generate
from circuits.ablation.removal import prompt_texts
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Part
from circuits.core.progress import portion, track
from circuits.core.results import Chart, Result
from circuits.explain.directions import mean_outputs
from circuits.models.model import Model
from circuits.tasks.batching import Columns
from circuits.tasks.make_task import make_task
from circuits.tasks.metrics import summarise
from circuits.tasks.task import Task

SCALES = (0.5, 1.0, 2.0, 4.0)
MOST_PROMPTS = 64  # of each value to make a vector from, and to test it on
_PARAGRAPHS = 2  # of unrelated text
_WORDING = "template"


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Result):
    """For each part, its mean output on prompts with one value, less that with another."""

    model: str
    parts: tuple[str, ...]
    label: str
    start: object
    end: object
    vectors: Float[Tensor, "part d_model"]
    table: pd.DataFrame
    notes: tuple[str, ...]
    _model: Model
    _test: Task

    def __repr__(self) -> str:
        change = f"{self.label} from {self.start!r} to {self.end!r}"
        return f"<Steering of {self.model} at {', '.join(self.parts)}: {change}>"

    def frame(self) -> pd.DataFrame:
        """A row for each scale, of the vector and of a random one of its length.

        Of the `n` test prompts, `new_answer` is the share given the other value's answer, with its
        interval, and `old_answer` the share given their own. `kl` is from the model on them, and
        `cost` on unrelated text, where the vector is added at every token.
        """
        return self.table.copy()

    def chart(self) -> Chart:
        from circuits.charts.variables import steering_curves

        return steering_curves(self.table, repr(self)[1:-1])

    def edits(self, scale: float = 1.0) -> list[Edit]:
        """For `intervene` and `generate`."""
        return _adding(self.parts, self.vectors, scale)

    def continuations(self, scale: float = 1.0, prompts: int = 4, tokens: int = 12) -> pd.DataFrame:
        """What follows a random few of the test prompts, without the vector and with it."""
        check_count("The number of prompts", prompts)
        task, table = self._test.sample(prompts), {}
        for name, edits in (("plain", []), ("steered", self.edits(scale))):
            table[name] = generate(self._model, task, edits=edits, tokens=tokens)
        return pd.DataFrame({"prompt": prompt_texts(self._model, task)} | table)


def steer(
    experiment: Experiment,
    parts: Sequence[Part],
    label: str,
    values: tuple[object, object],
    test: Task | None,
    scales: Iterable[float],
    seed: int,
) -> Steering:
    model, task, scales = experiment.model, experiment.task, [0.0, *(x for x in scales if x)]
    starts, ends = (_rows_with(task, label, value) for value in values)
    if starts == ends:
        raise InputError(f"Both values of {label} are {values[0]!r}. Give two that differ.")
    start, end = (task.labels[label][rows[0]] for rows in (starts, ends))
    targets = {task.answers[row] for row in ends} if task.answers else set()
    if test is None:
        starts, ends, test = _set_aside(task, starts, ends, seed)
    elif label in test.labels:
        test = test.take(_rows_with(test, label, start))
    made = [task.take(rows).sample(MOST_PROMPTS, seed) for rows in (starts, ends)]
    sets = [[part] for part in parts]
    with portion(0, 0.2):
        before, after = (mean_outputs(experiment.on(x), sets).nanmean(1) for x in made)
    vectors, count, test = after - before, len(test), test.sample(MOST_PROMPTS, seed)
    if vectors.isnan().any():
        raise InputError(f"The prompts with one of these values of {label} lack that position.")
    drawn = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(seed % 2**63))
    drawn *= vectors.norm(dim=1, keepdim=True) / drawn.norm(dim=1, keepdim=True)
    tried = [(name, scale) for name in ("steering", "random") for scale in scales]
    chosen = [(vectors if name == "steering" else drawn, scale) for name, scale in tried]
    table = pd.DataFrame(tried, columns=["vector", "scale"])
    with portion(0.2, 0.6):
        runs = [_adding(parts, *each) for each in chosen]
        table = table.join(_effects(Experiment(model, test, "zero"), runs, targets))
    with portion(0.6, 1):
        table["cost"] = _cost(model, [_adding([x.what for x in parts], *each) for each in chosen])
    notes = [
        f"The vector is from {len(made[0]):,} prompts with {start!r} and {len(made[1]):,} with "
        f"{end!r}. It was tested on {'a random ' * (len(test) < count)}{len(test):,} "
        f"{f'of {count:,} ' * (len(test) < count)}with {start!r}."
    ]
    if shared := set(test.clean) & set(made[0].clean):
        notes.append(
            f"{len(shared):,} of the test prompts also made the vector, which flatters it."
        )
    if len(targets) != 1:
        notes.append(f"The prompts with {end!r} have no one answer, so new_answer has no value.")
    about = model.name, tuple(map(str, parts)), label, start, end
    return Steering(*about, vectors, table, tuple(notes), model, test)


def accuracy_with(
    experiment: Experiment, runs: Sequence[Sequence[Edit]]
) -> Float[Tensor, "run prompt"]:
    """With each set of edits, whether the model's own choice is one of the prompt's answers."""
    return _measured(experiment, runs)["accuracy"]


def _measured(experiment: Experiment, runs: Sequence[Sequence[Edit]]) -> Columns:
    runs = [[experiment.check_edit(edit) for edit in edits] for edits in runs]

    def work(run: BatchRun) -> Columns:
        finals = [run.read(run.edit(run.placed(edits)).final()) for edits in track(runs)]
        found = run.readout.measure(torch.stack(finals), kl=True, agreement=True)
        return {"accuracy": found.accuracy, "kl": found.kl}

    return experiment.measure(work, [edit.part.writer for edit in runs[0]], runs[0])


def _adding(parts: Sequence, vectors: Float[Tensor, "part d_model"], scale: float) -> list[Edit]:
    return [Edit(part, add=x, scale=scale) for part, x in zip(parts, vectors, strict=True)]


def _effects(experiment: Experiment, runs: list[list[Edit]], targets: set) -> pd.DataFrame:
    task, own = experiment.task, _measured(experiment, runs)
    new = torch.full_like(own["kl"], torch.nan)
    if len(targets) == 1:
        other = replace(task, answers=tuple(targets) * len(task), wrong=None, function=None)
        new = accuracy_with(experiment.on(replace(other, metric="log-probability")), runs)
    table = summarise(new, "new_answer")[["new_answer", "low", "high"]]
    old = own["accuracy"].mean(1).numpy() if task.answers else float("nan")
    return table.assign(old_answer=old, kl=own["kl"].mean(1).numpy(), n=len(task))


def _cost(model: Model, runs: list[list[Edit]]) -> list[float]:
    if model.vocabulary.tokenizer is None:
        return [float("nan")] * len(runs)
    text = Experiment(model, make_task(model, "text", n_prompts=_PARAGRAPHS), "zero")
    found = _measured(text, [edits for edits in runs if edits[0].scale] or runs)["kl"].mean(1)
    costs = iter(found.tolist())
    return [next(costs) if edits[0].scale else 0.0 for edits in runs]


def _rows_with(task: Task, label: str, value: object) -> list[int]:
    if label not in task.labels:
        known = f"Its labels are: {', '.join(task.labels)}." if task.labels else "It has none."
        raise InputError(f"The task {task.name} has no label {label!r}. {known}")
    column = task.labels[label]
    spelt = [f"{x:g}" if isinstance(x, float) else str(x).strip() for x in (*column, value)]
    rows = [row for row, x in enumerate(column) if x == value or spelt[row] == spelt[-1]]
    if not rows:
        known = ", ".join(list(dict.fromkeys(spelt[:-1]))[:8])
        raise InputError(
            f"No prompt of {task.name} has the {label} {value!r}. Give a value that some have, "
            f"such as: {known}."
        )
    return rows


def _set_aside(
    task: Task, starts: list[int], ends: list[int], seed: int
) -> tuple[list[int], list[int], Task]:
    """The rows of each value that make the vector, and the prompts that test it."""
    order = [starts[index] for index in task.take(starts).shuffled_rows(seed)]
    for groups in (task.labels.get(_WORDING, task.clean), task.clean):
        aside = set(list(dict.fromkeys(groups[row] for row in order))[1::2])
        making = [[row for row in rows if groups[row] not in aside] for rows in (starts, ends)]
        if aside and all(making):
            return making[0], making[1], task.take([row for row in starts if groups[row] in aside])
    raise InputError(
        "Only one prompt has the first value, so none is left to test the vector on. Add prompts, "
        "or give others to test on."
    )
