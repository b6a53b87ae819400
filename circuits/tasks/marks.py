"""Named stretches of a prompt: from a template's slots or from quoted text, and then as tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from string import Formatter
from typing import NamedTuple

from circuits.core.errors import InputError
from circuits.tasks.bad_rows import BadRow
from circuits.tasks.token_ids import Spans

_NUMBERED = re.compile(r"(.+?) *#([0-9]{1,6})", re.S)
_NOT_FOUND = "a position that is not in the prompt"


class Mark(NamedTuple):
    """A named stretch of a prompt's characters."""

    name: str
    start: int
    stop: int


@lru_cache(maxsize=4096)
def parse(template: str) -> tuple[tuple[str, str | None], ...]:
    """Each piece of fixed text, with the name of the slot after it. `{{` is a plain brace."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        parts = None
    if parts is None or any(
        slot is not None and (spec or conversion or not slot.strip())
        for _, slot, spec, conversion in parts
    ):
        raise InputError(
            f"The template {template[:80]!r} has braces that are not a slot. Write a slot as "
            "{name}, and a plain brace twice, as {{ or }}."
        )
    return tuple((text, slot and slot.strip()) for text, slot, _, _ in parts)


def fill(template: str, values: Mapping[str, str]) -> tuple[str, list[Mark]]:
    """The sentence, and a mark for each slot in it."""
    sentence, marks = "", []
    for text, slot in parse(template):
        sentence += text
        if slot is not None:
            marks.append(Mark(slot, len(sentence), len(sentence) + len(values[slot])))
            sentence += values[slot]
    return sentence, marks


def find_mention(name: str, mention: str, text: str) -> Mark:
    """Where `mention` stands in `text`. `Mary#2` is the second Mary."""
    numbered = None if mention in text else _NUMBERED.fullmatch(mention)
    words = numbered[1] if numbered else mention
    found = _occurrences(words, text)
    quoted = repr(words[:60])
    if not found:
        message = f"the position {name} is {quoted}, which the prompt lacks. Copy it from there."
        raise BadRow(_NOT_FOUND, message)
    if numbered is None and len(found) > 1:
        raise BadRow(
            "an ambiguous position",
            f"the position {name} is {quoted}, which occurs {len(found)} times. Say which, as in "
            f"{words[:60]}#1 or {words[:60]}#2.",
        )
    number = int(numbered[2]) if numbered else 1
    if not 1 <= number <= len(found):
        raise BadRow(
            _NOT_FOUND,
            f"the position {name} is mention {number} of {quoted}, and the prompt has "
            f"{len(found)}. Count them from 1.",
        )
    return Mark(name, *found[number - 1])


def numbered_token(name: str, number: int, length: int, first: int) -> int:
    """Token `number` of a prompt, from 0 at `first`, or from its end if it is negative."""
    if not first - length <= number < length - first:
        raise BadRow(
            _NOT_FOUND,
            f"the position {name} is token {number}, and the prompt's run from 0 to "
            f"{length - first - 1}. The number may be for another tokenizer: give the position as "
            "text, in quotes.",
        )
    return number + (length if number < 0 else first)


def covered(offsets: Sequence[tuple[int, int]], length: int, marks: Iterable[Mark]) -> Spans:
    """The tokens that overlap each mark. `length` counts any start token, and `offsets` may not."""
    if not offsets:
        raise BadRow(
            "positions that the tokenizer cannot place",
            "this tokenizer does not say where its tokens lie in the text. Save a tokenizer.json "
            "in the model's folder.",
        )
    placed = list(enumerate(offsets, length - len(offsets)))
    spans = []
    for name, start, stop in marks:
        inside = [at for at, (begin, end) in placed if begin < stop and end > start and at >= 0]
        spans.append((name, tuple(range(inside[0], inside[-1] + 1)) if inside else ()))
    return tuple(spans)


def _occurrences(words: str, text: str) -> list[tuple[int, int]]:
    """Whole words come first, so that `Ann` is not found in `Anna`, and then the same case."""
    for whole in (True, False):
        for haystack, needle in ((text, words), (_lower(text), _lower(words))):
            found, start = [], haystack.find(needle)
            while start >= 0:
                stop = start + len(needle)
                if not (whole and (_within_word(text, start) or _within_word(text, stop))):
                    found.append((start, stop))
                start = haystack.find(needle, stop)
            if found:
                return found
    return []


def _within_word(text: str, at: int) -> bool:
    return 0 < at < len(text) and text[at - 1 : at + 1].isalnum()


def _lower(text: str) -> str:
    """In lower case, with every character where it was."""
    return text.replace("İ", "I").lower()
