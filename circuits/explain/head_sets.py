"""Heads as verbs are given them: one, a list that acts together, or several such lists."""

from collections.abc import Iterable, Sequence
from typing import Any

from circuits.core.errors import InputError
from circuits.core.parts import Node, parse_head
from circuits.models.model import Model

Heads = str | Node | Iterable[str | Node]


def head_set(model: Model, heads: Any) -> list[Node]:
    chosen = sorted({model.arch.head(name) for name in (heads if _several(heads) else [heads])})
    if not chosen:
        raise InputError("No head was given. Name at least one, as in 'L4H11'.")
    return chosen


def head_sets(model: Model, heads: Any) -> list[list[Node]]:
    """None stands for each head alone. A set that is given twice counts once."""
    if heads is None:
        return [[head] for head in model.arch.heads]
    listed = list(heads) if _several(heads) else [heads]
    sets = [head_set(model, each) for each in (listed if any(map(_several, listed)) else [listed])]
    return list({set_name(each): each for each in sets}.values())


def set_name(heads: Sequence[Node]) -> str:
    return "+".join(map(str, heads))


def find_run(runs: Sequence[str], heads: Any) -> int:
    """Which of the runs ablated these heads. If there is one run, they need not be named."""
    if heads is None and len(runs) == 1:
        return 0
    names = heads.split("+") if isinstance(heads, str) else heads if _several(heads) else [heads]
    name = None if heads is None else set_name(sorted(set(map(parse_head, names))))
    if name not in runs:
        raise InputError(f"Name one of the heads that were ablated, such as {runs[-1]}.")
    return runs.index(name)


def _several(heads: Any) -> bool:
    return isinstance(heads, Iterable) and not isinstance(heads, str | Node)
