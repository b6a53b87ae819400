"""Why a head attends from one named position to another: each pair of parts' lift over a task."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Node, is_head
from circuits.core.progress import track
from circuits.core.results import Chart
from circuits.explain import pooling
from circuits.explain.pooling import Position, TaskResult
from circuits.explain.spread import Pairs, counted_cells, lifts
from circuits.explain.stream import part_index, split_scores
from circuits.models.model import Model
from circuits.tasks.batching import make_batches
from circuits.tasks.task import Task

SIDES = ("query", "key")


@dataclass(frozen=True, eq=False, repr=False)
class TaskDecomposition(TaskResult):
    """A pair's lift is its term at the key, less the term's mean over the keys in sight.

    Where a key has several tokens, they are weighted as the head attends to them. A prompt's lifts
    are NaN if it lacks either position, or if its query cannot see its key.
    """

    head: Node
    query: Position | None
    key: Position | None
    first_token: bool
    parts: tuple[str, ...]
    values: Float[Tensor, "query_part key_part prompt"]

    def __repr__(self) -> str:
        return f"<Decomposition of {self._caption()}>"

    def frame(self, top: int | None = None) -> pd.DataFrame:
        """Each pair's mean `lift` over `n` prompts with its interval, greatest first.

        `top` keeps only so many pairs, those whose lifts are largest in size.
        """
        values, count = self.values.flatten(0, 1), len(self.parts)
        pairs = torch.arange(len(values))
        if top is not None:
            check_count("top", top)
            pairs = values.nanmean(-1).abs().topk(min(top, len(values))).indices
        table = pooling.means(values[pairs], "lift", pair=pairs.tolist())
        query, key = np.array(self.parts, dtype=object)[np.stack(divmod(table.pop("pair"), count))]
        return pooling.ranked(
            pd.DataFrame({"query_part": query, "key_part": key}).join(table), "lift"
        )

    def side(self, side: str, heads_only: bool = False) -> pd.DataFrame:
        """By part, greatest first: the lift of all terms with it in the `query` or the `key`."""
        table = pooling.ranked(pooling.means(self._sums(side), "lift", part=self.parts), "lift")
        return table[table["part"].map(is_head)].reset_index(drop=True) if heads_only else table

    def part_lifts(self) -> pd.DataFrame:
        """Both sides by part, as on a text, with each one's interval and the count."""
        query, key = (self.side(side).set_index("part").loc[list(self.parts)] for side in SIDES)
        columns = ["lift", "low", "high"]
        sides = query[columns].add_prefix("query_"), key[columns].add_prefix("key_")
        return pd.concat([*sides, key["n"]], axis=1)

    def total(self) -> pd.DataFrame:
        """The lift of the whole score, which the pairs' add up to."""
        return pooling.means(self.values.sum((0, 1)), "lift", head=[str(self.head)])

    def by_prompt(self, side: str, part: str) -> pd.DataFrame:
        """The prompts behind one part's mean, greatest lift first."""
        values = self._sums(side)[part_index(self.parts, part)]
        return pooling.ranked(self._by_prompt(lift=values.numpy()).dropna(), "lift")

    def matrix(self, top: int | None = None) -> pd.DataFrame:
        """Mean lifts, query parts down and key parts across; with `top`, the strongest parts'."""
        table = pd.DataFrame(self.values.nanmean(-1).numpy(), self.parts, self.parts)
        return strongest_parts(table.rename_axis(index="query_part", columns="key_part"), top)

    def chart(self, side: str | None = None, heads_only: bool = False) -> Chart:
        """The strongest pairs, or the strongest parts of the `query` or of the `key`."""
        from circuits.charts.heatmaps import mean_heatmap
        from circuits.charts.intervals import mean_bars

        if side is not None:
            caption = f"Parts of the {side} of {self._caption()}"
            return mean_bars(self.side(side, heads_only), "part", "lift", caption, 10)
        shown = self.matrix(20)
        rows, columns = ([self.parts.index(name) for name in axis] for axis in shown.axes)
        values = self.values[rows][:, columns]
        table = pooling.means(values, "lift", query_part=shown.index, key_part=shown.columns)
        return mean_heatmap(table, "query_part", "key_part", "lift", self._caption(), signed=True)

    def _shown(self) -> pd.DataFrame:
        return self.frame(20)

    def _sums(self, side: str) -> Float[Tensor, "part prompt"]:
        check_choice("side", side, SIDES)
        return self.values.sum(1 - SIDES.index(side))

    def _caption(self) -> str:
        query = "every token" if self.query is None else pooling.describe(self.query)
        key = "where it attends" if self.key is None else pooling.describe(self.key)
        sink = "" if self.first_token else ", without the first token"
        return f"{self.head} from {query} to {key}{sink}, on {self.source}"


def strongest_parts(matrix: pd.DataFrame, top: int | None) -> pd.DataFrame:
    """The rows and the columns that hold the largest values, in their own order."""
    if top is None:
        return matrix
    check_count("top", top)
    sizes = np.abs(matrix.to_numpy())
    rows, columns = (np.sort(np.argsort(-sizes.max(axis))[:top]) for axis in (1, 0))
    return matrix.iloc[rows, columns]


def pool_lifts(
    model: Model,
    head: Node,
    task: Task,
    query: Position | None,
    key: Position | None,
    first_token: bool,
) -> TaskDecomposition:
    query, key = (None if at is None else pooling.check_position(task, at) for at in (query, key))
    values = None
    for row, parts, found in prompt_lifts(model, head, task, query, key, first_token):
        values = pooling.empty_values(task, *found.shape) if values is None else values
        values[..., row], names = found.cpu(), parts
    if values is None or values[0, 0].isnan().all():
        ends = [pooling.describe("any token" if at is None else at) for at in (query, key)]
        sink = "" if first_token else ", and position 0 only counts with first_token=True"
        raise InputError(
            f"In no prompt can {head} attend from {ends[0]} to {ends[1]}. A key must not come "
            f"after its query{sink}. Choose other positions."
        )
    return TaskDecomposition(
        model.name, task, model.vocabulary, head, query, key, first_token, names, values
    )


def prompt_lifts(
    model: Model,
    head: Node,
    task: Task,
    query: Position | None,
    key: Position | None,
    first_token: bool,
) -> Iterator[tuple[int, tuple[str, ...], Pairs]]:
    """For each prompt: its row in the task, the names of the parts, and every pair's lift."""
    attention = model.attention(head.layer)
    for batch in track(make_batches(model, pooling.without_answers(task))):
        split = split_scores(model.network, batch.tokens, head)
        counted = counted_cells(attention, batch.tokens.shape[1], first_token, batch.device)
        queries = batch.after_first if query is None else batch.at(query)
        for index, (rows, keys) in enumerate(zip(queries, batch.at(key), strict=True)):
            q, k, scores = split.q[:, index, rows], split.k[:, index], split.scores[index, rows]
            found = lifts(attention, q, k, scores, counted[rows], keys)
            yield batch.rows[index], split.parts, found
