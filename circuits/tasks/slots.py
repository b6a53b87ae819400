"""Sentences with slots, such as `The capital of {country} is`, and where each value lands."""

from collections.abc import Mapping
from functools import lru_cache
from string import Formatter
from typing import NamedTuple

from circuits.core.errors import InputError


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
