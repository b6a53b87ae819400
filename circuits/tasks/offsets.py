"""From named stretches of a prompt's characters to the tokens that they cover."""

from collections.abc import Iterable

from circuits.core.errors import InputError
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.slots import Mark
from circuits.tasks.task import Spans


def covered(vocabulary: Vocabulary, text: str, length: int, marks: Iterable[Mark]) -> Spans:
    """The tokens that overlap each mark. `text` became `length` tokens, with any start token."""
    encoding = vocabulary.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in encoding:
        raise InputError(
            "this tokenizer does not say where its tokens lie in the text, so positions cannot be "
            "named. Save a tokenizer.json in the model's folder."
        )
    offsets = list(enumerate(encoding["offset_mapping"], length - len(encoding["input_ids"])))
    spans = []
    for name, start, stop in marks:
        inside = [at for at, (begin, end) in offsets if begin < stop and end > start and at >= 0]
        spans.append((name, tuple(range(inside[0], inside[-1] + 1)) if inside else ()))
    return tuple(spans)
