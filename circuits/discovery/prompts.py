"""A task's prompts, dealt into those that are searched, that choose a size, and that test it."""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from circuits.ablation.circuit import full_graph_of, in_units
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import ComputationGraph
from circuits.core.errors import InputError
from circuits.discovery.options import Options
from circuits.tasks.task import Task

_SEARCH, _TEST, _CHOICE = range(3)
FEW_PROMPTS = 8


class Split:
    """Half are searched. The rest are held out; with `choice`, half of those choose the size.

    A mean is that of all the task's prompts, so every part has the same.
    """

    def __init__(self, given: Experiment, options: Options, choice: bool = False) -> None:
        self.task, self.options = given.task, options
        turns = (_SEARCH, _TEST, _CHOICE, _SEARCH) if choice else (_SEARCH, _TEST)
        by_number = options.unit == "edge" and not choice  # so that released searches repeat
        self.rows = split(self.task, options.max_prompts, options.seed, turns, by_number)
        if choice and not all(self.rows):
            raise InputError(
                f"A report needs at least three different prompts from {self.task.name}: to search "
                "on, to choose the size on, and to test on. Add prompts; 64 or more give useful "
                "intervals."
            )
        self.used = given.on(self.task.take(sorted(row for own in self.rows for row in own)))
        parts = [given.on(self.task.take(rows)) if rows else None for rows in self.rows]
        self.search: Experiment = parts[_SEARCH] or self.used
        self.test = parts[_TEST] or self.search  # one distinct prompt has to serve for both
        self.choice = parts[-1] or self.search
        self._leak = given.warn_of_leak()

    @property
    def held_out(self) -> Task | None:
        return None if self.test is self.search else self.test.task

    @cached_property
    def full_graph(self) -> ComputationGraph:
        """The one that the options ask for."""
        by_node = self.options.unit != "edge"
        edges = full_graph_of(self.used, self.options.positions or by_node)
        return in_units(self.used, edges, self.options.unit)

    def record(self) -> dict[str, Any]:
        counts = map(len, self.rows)
        record = dict(zip(("n_search", "n_held_out", "n_choice"), counts, strict=False))
        about = {"task_seed": self.task.seed, "seed": self.options.seed}
        about |= {"test_rows": self.rows[_TEST], "selection": self.options.record()}  # type: ignore[dict-item]
        return self.task.record() | record | about

    def warnings(self) -> list[str]:
        """What makes the figures less sure than they look."""
        notes, used = list(self._leak), self.used.task
        tested = len(set(self.test.task.clean))
        if len(used) > 1.25 * (distinct := len(set(used.clean))):
            notes.append(
                f"Only {distinct:,} of the {len(used):,} prompts are distinct. The copies of a "
                "prompt count once in every interval."
            )
        if self.held_out is None:
            notes.append(
                "With one distinct prompt, none can be held out: the figures are on the prompt "
                "that was searched, and flatter the circuit. Add prompts."
            )
        elif tested < FEW_PROMPTS:
            count = f"{tested} held-out prompt{'s' * (tested > 1)}"
            notes.append(f"The figures rest on only {count}. Add prompts.")
        return notes

    def notes(self) -> list[str]:
        if len(self.task) == len(self.used.task):
            return []
        return [
            f"A random {len(self.used.task):,} of the {len(self.task):,} prompts were used. Raise "
            "the most prompts to use them all."
        ]


def split(
    task: Task, most: int, seed: int, turns: Sequence[int] = (0, 1), by_number: bool = False
) -> list[list[int]]:
    """Deals the rows at random to the parts that `turns` numbers, in that order, over and over.

    Copies of a prompt stay together, and of more than `most` rows a sample is used. The draw goes
    by what the rows hold, and so not by their order, unless it is `by_number`.
    """
    copies: dict[tuple[int, ...], list[int]] = {}
    drawn = random.Random(int(seed)).sample(range(len(task)), min(most, len(task)))
    for row in drawn if by_number else task.shuffled_rows(seed)[:most]:
        copies.setdefault(task.clean[row], []).append(row)
    parts: list[list[int]] = [[] for _ in set(turns)]
    for number, rows in enumerate(copies.values()):
        parts[turns[number % len(turns)]] += rows
    return [sorted(rows) for rows in parts]


def distinct_sample(task: Task, most: int) -> Task:
    """At most this many prompts, no two of them alike, in an order of their own."""
    rows: dict[tuple[int, ...], int] = {}
    for row in task.shuffled_rows():
        rows.setdefault(task.clean[row], row)
    return task.take([*rows.values()][:most])
