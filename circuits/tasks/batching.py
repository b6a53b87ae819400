"""A task's prompts as padded tensors, where their logits are read, and the one loop over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.core.devices import halving
from circuits.core.progress import track
from circuits.engine.layouts import Cells
from circuits.engine.plan import Plan
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.positions import END, first_difference, line_up, token_names
from circuits.tasks.task import Ids, Task, tokens_of

Cell = tuple[int, int]
Columns = dict[str, Tensor]
"""Measurements by name. The last axis of each is the prompts'."""
T = TypeVar("T")


class Batch:
    """Some prompts, padded on the right. Padding is known from lengths, never from ids.

    A *sequence* is a prompt followed by most of an answer. The first `len(batch)` sequences are one
    for each prompt. A prompt whose answers begin in different ways has more, which come after.

    A metric function sees `tokens`, `lengths`, `rows` (each prompt's index in the whole task),
    `answers` and `wrong` (each prompt's alternatives, as token ids).
    """

    def __init__(
        self, task: Task, rows: Sequence[int], device: torch.device, swapped: bool = False
    ) -> None:
        """With `swapped`, the corrupt prompts are run, and the clean ones are their pairs."""
        self.whole, self.rows, self.device, self.swapped = task, list(rows), device, swapped
        task = task.take(self.rows)
        self.task = task = (
            replace(task, answers=None, wrong=None) if task.metric == "next-token" else task
        )
        self.answers, self.wrong = task.answers, task.wrong
        endings = [task.continuations(row) for row in range(len(task))]
        self._sequences = [(row, each[0]) for row, each in enumerate(endings)]
        self._sequences += [(row, end) for row, each in enumerate(endings) for end in each[1:]]
        self._own, self._pairs = task.clean, task.corrupt
        if swapped and task.corrupt is not None:
            self._own, self._pairs = task.corrupt, task.clean
        self.tokens: Int[Tensor, "sequence pos"] = self._followed(self._own)
        self.corrupt = None if self._pairs is None else self._followed(self._pairs)
        self.owners = self._tensor([row for row, _ in self._sequences])
        self.lengths = self._tensor(
            [len(self._own[row]) + len(end) for row, end in self._sequences]
        )
        positions = torch.arange(self.tokens.shape[1], device=device)
        self.real: Bool[Tensor, "sequence pos"] = positions < self.lengths[:, None]
        self._named: dict[tuple[str, ...], Tensor] = {}
        self.after_first: Bool[Tensor, "sequence pos"] = self.real & (positions > 0)

    def __len__(self) -> int:
        return len(self.rows)

    def swap(self) -> "Batch":
        return Batch(self.whole, self.rows, self.device, not self.swapped)

    def paired(self, task: Task) -> "Batch":
        """The same rows of a task that has the same prompts with other pairs."""
        return Batch(task, self.rows, self.device)

    def by_prompt(self, values: Float[Tensor, "*run sequence"]) -> Float[Tensor, "*run prompt"]:
        """Sums over each prompt's sequences."""
        return values.new_zeros(*values.shape[:-1], len(self)).index_add(-1, self.owners, values)

    @cached_property
    def in_prompt(self) -> Bool[Tensor, "sequence pos"]:
        """Each prompt's own tokens, once, without any answer."""
        lengths = [*map(len, self._own), *[0] * (len(self._sequences) - len(self))]
        return (
            torch.arange(self.tokens.shape[1], device=self.device) < self._tensor(lengths)[:, None]
        )

    @cached_property
    def lined_up(self) -> Int[Tensor, "sequence pos"] | None:
        """The position in its pair that each token lines up with. None if that is its own."""
        own, pairs = self._own, self._pairs
        if pairs is None or all(len(a) == len(b) for a, b in zip(own, pairs, strict=True)):
            return None
        lined = [line_up(a, b) for a, b in zip(own, pairs, strict=True)]
        after = [range(len(pairs[row]), len(pairs[row]) + len(end)) for row, end in self._sequences]
        rows = zip(self._sequences, after, strict=True)
        return self._padded([[*lined[row], *more] for (row, _), more in rows])

    def name_indices(self, names: Sequence[str]) -> Int[Tensor, "sequence pos"]:
        """For each token, the index of its position's name in `names`, or -1."""
        if (key := tuple(names)) not in self._named:
            self._named[key] = self._name_indices(names)
        return self._named[key]

    def _name_indices(self, names: Sequence[str]) -> Int[Tensor, "sequence pos"]:
        index = {name.casefold(): number for number, name in enumerate(names)}
        named = [token_names(self.task, row) for row in range(len(self))]
        if self.swapped:
            pairs = zip(named, self._own, self.task.clean, strict=True)
            named = [[each[at] for at in line_up(own, clean)] for each, own, clean in pairs]
        rows = ([*named[row], *[END] * len(end)] for row, end in self._sequences)
        return self._padded([[index.get(name.casefold(), -1) for name in row] for row in rows], -1)

    def at(self, position: int | str | None) -> Bool[Tensor, "sequence pos"]:
        """The tokens with this name, or at this index of the clean prompts. None is all of them."""
        if position is None:
            return self.real
        if isinstance(position, str):
            return self.name_indices([position]) == 0
        own = torch.arange(self.tokens.shape[1], device=self.device)
        moved = self.swapped and self.lined_up is not None
        return self.real & ((self.lined_up if moved else own) == position)

    def window(self, first_changed: int | None, last: bool = False) -> Bool[Tensor, "sequence pos"]:
        """The tokens that an ablation can change and the metric can notice, and all that it reads.

        By default the first token to change is the first at which the pair differs. `last` adds
        the prompt's last token where the metric does not read it.
        """
        starts = [
            first_difference(self._own[row], self._pairs[row])
            if first_changed is None and self._pairs
            else first_changed or 0
            for row, _ in self._sequences
        ]
        read = torch.zeros_like(self.real)
        read[self.cells(self.reading.cells + (self.last_tokens if last else []))] = True
        positions = torch.arange(read.shape[1], device=self.device)
        begun = (read.cumsum(1) > 0) | (positions >= self._tensor(starts)[:, None])
        return begun & (read.flip(1).cumsum(1).flip(1) > 0)

    @cached_property
    def reading(self) -> "Reading":
        return Reading(self.task, self._sequences)

    @property
    def last_tokens(self) -> list[Cell]:
        return [(row, len(prompt) - 1) for row, prompt in enumerate(self.task.clean)]

    @cached_property
    def read(self) -> Cells:
        """The tokens whose logits the metric reads."""
        return self.cells(self.reading.cells)

    def cells(self, cells: Sequence[Cell]) -> Cells:
        """Tokens of the clean sequences, or if swapped, those that they line up with."""
        sequences, positions = self._tensor(cells).T
        lined = self.swap().lined_up if self.swapped else None
        return sequences, positions if lined is None else lined[sequences, positions]

    def _followed(self, prompts: Sequence[Ids]) -> Int[Tensor, "sequence pos"]:
        return self._padded([prompts[row] + end for row, end in self._sequences])

    def _padded(
        self, rows: Sequence[Sequence[int]], filler: int = 0
    ) -> Int[Tensor, "sequence pos"]:
        width = max(map(len, rows))
        return self._tensor([[*row, *[filler] * (width - len(row))] for row in rows])

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


class Reading:
    """Which logits a batch's metric needs. A *row* is an index into `cells`."""

    def __init__(self, task: Task, sequences: Sequence[tuple[int, Ids]]) -> None:
        self._rows: dict[Cell, int] = {}
        self.scored: list[tuple[int, int]] = []
        """(row, prompt), wherever a run is compared with the model's own prediction."""
        self.picks: list[tuple[int, int, int]] = []
        """(row, token, slot): the log-probabilities that add up in each slot."""
        self.slots: list[tuple[int, int]] = []
        """(prompt, 1 for a wrong answer, else 0)."""
        for prompt, ids in enumerate(task.clean):
            if task.function is not None:
                for position in range(len(ids)):
                    self._row(prompt, position)
            scored = scored_positions(task, prompt)
            self.scored += [(self._row(prompt, position), prompt) for position in scored]
            if task.metric == "next-token":
                self._pick(prompt, 0, [(self._row(prompt, at), ids[at + 1]) for at in scored])
        self._pick_answers(task, sequences)
        self.picks.sort()
        self.cells = list(self._rows)

    def rows(self, cells: Sequence[Cell]) -> list[int]:
        return [self._rows[cell] for cell in cells]

    def _pick_answers(self, task: Task, sequences: Sequence[tuple[int, Ids]]) -> None:
        holders: dict[tuple[int, Ids], int] = {}  # the first sequence with each start of an answer
        for index, (prompt, end) in enumerate(sequences):
            for length in range(len(end) + 1):
                holders.setdefault((prompt, end[:length]), index)
        for side, column in enumerate((task.answers, task.wrong)):
            for prompt, answers in enumerate(column or ()):
                last = len(task.clean[prompt]) - 1
                for ids in map(tokens_of, answers):
                    rows = [self._row(holders[prompt, ids[:i]], last + i) for i in range(len(ids))]
                    self._pick(prompt, side, list(zip(rows, ids, strict=True)))

    def _pick(self, prompt: int, side: int, tokens: list[tuple[int, int]]) -> None:
        self.picks += [(row, token, len(self.slots)) for row, token in tokens]
        self.slots.append((prompt, side))

    def _row(self, sequence: int, position: int) -> int:
        return self._rows.setdefault((sequence, position), len(self._rows))


def scored_positions(task: Task, row: int) -> range:
    """Where a prompt's predictions count: before each token of its answer, or else of itself."""
    length = len(task.clean[row])
    if task.answers is not None:
        return range(length - 1, length + len(tokens_of(task.answers[row][0])) - 1)
    return range(task.first_scored, length - 1 if task.metric == "next-token" else length)


def make_batches(
    model: Model, task: Task, tokens: int | None = None, rows: Sequence[int] | None = None
) -> list[Batch]:
    """The prompts in `rows`, or all, longest first, in batches of at most `tokens` padded tokens.

    By default that is as many as suit the model's device and the memory budget.
    """
    task.check_fits(model)
    tokens = model.plan(task.longest).batch_tokens if tokens is None else tokens
    endings = {row: task.continuations(row) for row in (range(len(task)) if rows is None else rows)}
    widths = {row: len(task.clean[row]) + max(map(len, ends)) for row, ends in endings.items()}
    groups: list[list[int]] = []
    count = 0
    for row in sorted(widths, key=lambda row: -widths[row]):
        count += len(endings[row])
        if not groups or count * widths[groups[-1][0]] > tokens:
            groups.append([])
            count = len(endings[row])
        groups[-1].append(row)
    return [Batch(task, each, model.device) for each in groups]


def map_batches(
    model: Model,
    task: Task,
    work: Callable[[Batch, Plan], T],
    *,
    rows: Sequence[int] | None = None,
    tokens: Callable[[Plan], int] = lambda plan: plan.batch_tokens,
    patterns: bool = True,
    plain: bool = False,
    label: str = "Running the prompts",
    elsewhere: Callable[[list[Batch], Plan], Iterable[T]] | None = None,
) -> Iterator[tuple[Batch, T]]:
    """The one loop over prompts: each batch, with what `work` found on it.

    If the device runs out of memory, the prompts that are left go on in smaller batches. So `work`
    must change nothing: its caller adds up what it returns.

    Args:
        rows: Some of the prompts, such as `task.sample_rows(n, seed)`. By default, all.
        tokens: The most in a batch, for work that holds more than a plain run does.
        patterns: Whether `work` may hold a whole layer's attention patterns.
        plain: Says that `work` holds no pattern and records no whole run, so longer prompts fit.
        elsewhere: Does the work on all the batches in place of this process, in their order.
    """
    plan = model.plan(task.longest, patterns=patterns and not plain)
    held = replace(plan, n_layers=1) if plain else plan
    what = f"Running a prompt of {task.longest:,} tokens"
    check_memory(held.token_bytes * task.longest, model.device, what, "Use shorter prompts.")
    left, most = dict.fromkeys(range(len(task)) if rows is None else rows), tokens(plan)
    for budget in halving(plan.budget):
        plan = replace(plan, budget=budget)
        batches = make_batches(model, task, min(most, tokens(plan)), list(left))
        here = (work(batch, plan) for batch in track(batches, label))  # noqa: B023
        with suppress(torch.OutOfMemoryError), closing(here):
            found = here if elsewhere is None else elsewhere(batches, plan)
            for batch, result in zip(batches, found, strict=True):
                for row in batch.rows:
                    del left[row]
                yield batch, result
            return
        most = max(batch.tokens.numel() for batch in batches) // 2


def by_prompt(found: Iterable[tuple[Batch, Columns]]) -> Columns:
    """Each batch's measurements in their places among the whole task's, on the CPU."""
    columns = Columns()
    for batch, measured in found:
        for name, values in measured.items():
            if name not in columns:
                shape = *values.shape[:-1], len(batch.whole)
                columns[name] = values.new_zeros(shape, device="cpu")
            columns[name][..., batch.rows] = values.cpu()
    return columns
