"""For a row of a template's values: the row that corrupts it, and a donor for each slot."""

import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

from circuits.tasks.bad_rows import BadRow
from circuits.tasks.readers.cells import Alternatives

_TRIES = 50  # to draw a row whose values differ


class Values(NamedTuple):
    where: str
    words: dict[str, str]  # by slot
    answer: Alternatives | None
    wrong: Alternatives | None
    labels: dict[str, str]


class Pairing:
    """`identity` tells one answer from another. `slots` has each slot's column, and `answering`
    is the slot whose value is also the answer, if there is one.
    """

    def __init__(
        self,
        values: Sequence[Values],
        identity: Callable[[Any], Hashable],
        seed: int,
        slots: Mapping[str, str],
        answering: str | None,
    ) -> None:
        groups: dict[Hashable, list[Values]] = {}
        for row in values:
            groups.setdefault(row.answer and frozenset(map(identity, row.answer)), []).append(row)
        self.answers_differ, self._slots, self._answering = len(groups) > 1, slots, answering
        # Donors are drawn apart, so that they change no pair.
        self._pairs, self._donors = random.Random(seed), random.Random(f"donors {seed}")
        self._ordered = [row for group in groups.values() for row in group]
        self._blocks: dict[int, tuple[int, int]] = {}  # where a row's group starts, and its size
        first = 0
        for group in groups.values() if self.answers_differ else [[row] for row in self._ordered]:
            self._blocks |= {id(row): (first, len(group)) for row in group}
            first += len(group)
        self._alike = cache(self._group_by)

    def partners(self, row: Values) -> Iterator[Values]:
        """Random rows with another answer, if there are any such."""
        first, size = self._blocks[id(row)]
        for _ in range(_TRIES * (len(self._ordered) > size)):
            index = self._pairs.randrange(len(self._ordered) - size)
            yield self._ordered[index + size * (index >= first)]

    def donor(
        self, row: Values, partner: Values, slot: str, used: Sequence[str]
    ) -> tuple[dict[str, str], Alternatives | None]:
        """The row's values with only that slot's changed, and the answer to them if it is known.

        A row that differs in nothing else of the slots `used` gives both. Failing that, any row
        gives the value: if it can, one that the prompt does not hold in another slot.
        """
        same = [name for name in self._slots if self._slots[name] == self._slots[slot]]
        if not set(same) & set(used):
            raise BadRow("no such slot", f"the template has no slot {slot}.")
        rest = tuple(name for name in used if name not in same)
        held = tuple(row.words[name] for name in rest)
        if tuple(partner.words[name] for name in rest) == held:
            return partner.words, partner.answer
        if twin := next(self._with_other(slot, row, self._alike(rest, slot)[held]), None):
            return twin.words, twin.answer
        others = self._with_other(slot, row, self._alike((), slot)[()])
        values = [other.words[slot] for other in islice(others, len(held) + 1)]
        if not values:
            raise BadRow("no other value for it", f"every row has the same {slot}.")
        value = min(values, key=lambda value: value in held)
        answer = (value,) if self._answering in same else row.answer if self._answering else None
        return row.words | dict.fromkeys(same, value), answer

    def _with_other(self, slot: str, row: Values, rows: Sequence[Values]) -> Iterator[Values]:
        """Those with another value in the slot, from a random one on."""
        start = self._donors.randrange(len(rows))
        turned = (rows[at] for at in chain(range(start, len(rows)), range(start)))
        return (other for other in turned if other.words[slot] != row.words[slot])

    def _group_by(self, slots: tuple[str, ...], free: str) -> dict[tuple[str, ...], list[Values]]:
        """The rows that agree in `slots`: one for each value of the slot `free`."""
        groups: dict[tuple[str, ...], dict[str, Values]] = {}
        for row in self._ordered:
            key = tuple(row.words[name] for name in slots)
            groups.setdefault(key, {}).setdefault(row.words[free], row)
        return {key: list(group.values()) for key, group in groups.items()}
