"""`decompose`: a head's attention scores as a sum over (query part, key part) pairs.

The method is that of Elhage et al. (2021), carried through norms, biases and rotary positions.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Node, parse_head
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart
from circuits.explain import pooling
from circuits.explain.leading_neurons import Neurons, choose_neurons
from circuits.explain.lifts import Lifting, Pairs, Seen, Split
from circuits.explain.pooling import Position, TaskResult
from circuits.explain.stream import part_index
from circuits.explain.text import TextLike, read_text_or_task
from circuits.models.loading import ModelLike, load
from circuits.tasks.make_task import TaskLike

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
    first_token: bool  # whether position 0 counts in the statistics and in each row's mean
    parts: tuple[str, ...]
    values: Float[Tensor, "query_part key_part prompt"]

    def __repr__(self) -> str:
        return f"<Decomposition of {self._caption()}>"

    def frame(self, top: int | None = None) -> pd.DataFrame:
        """Each pair's mean `lift` over `n` prompts with its interval, greatest first.

        `top` keeps only so many pairs, those whose lifts are largest in size.
        """
        table = self._by_pair({"lift": self.values.nanmean(-1)}, top).drop(columns="lift")
        values = self.values.flatten(0, 1)[table.index.tolist()]
        means = pooling.means(values, "lift", pair=table.index).set_index("pair")
        return pooling.ranked(table.join(means), "lift")

    def side(self, side: str, heads_only: bool = False) -> pd.DataFrame:
        """By part, greatest first: the lift of all terms with it in the `query` or the `key`."""
        table = pooling.means(self._sums(side), "lift", part=self.parts)
        return pooling.only_heads(pooling.ranked(table, "lift"), heads_only)

    def part_lifts(self) -> pd.DataFrame:
        """Both sides by part, with each one's interval and the count."""
        query, key = (self.side(side).set_index("part").loc[list(self.parts)] for side in SIDES)
        columns = ["lift", "low", "high"]
        sides = query[columns].add_prefix("query_"), key[columns].add_prefix("key_")
        return pd.concat([*sides, key["n"]], axis=1)

    def total(self) -> pd.DataFrame:
        """The lift of the whole score, which the pairs' add up to."""
        return pooling.means(self.values.sum((0, 1)), "lift", head=[str(self.head)])

    def matrix(self, top: int | None = None) -> pd.DataFrame:
        """Mean lifts, query parts down and key parts across; with `top`, the strongest parts'."""
        return self._strongest(self.values.nanmean(-1), top)

    def by_prompt(self, side: str, part: str) -> pd.DataFrame:
        """The prompts behind one part's mean, greatest lift first."""
        values = self._sums(side)[part_index(self.parts, part)]
        return pooling.ranked(self._by_prompt(lift=values.numpy()).dropna(), "lift")

    def chart(self, side: str | None = None, heads_only: bool = False) -> Chart:
        """The strongest pairs, or the strongest parts of the `query` or of the `key`."""
        from circuits.charts.heatmaps import mean_heatmap
        from circuits.charts.intervals import mean_bars

        if side is not None:
            caption = f"Parts of the {side} of {self._caption()}"
            return mean_bars(self.side(side, heads_only), "part", "lift", caption, 10)
        shown = self.matrix(top=20)
        rows, columns = ([self.parts.index(name) for name in axis] for axis in shown.axes)
        values = self.values[rows][:, columns]
        table = pooling.means(values, "lift", query_part=shown.index, key_part=shown.columns)
        return mean_heatmap(table, "query_part", "key_part", "lift", self._caption(), signed=True)

    def _shown(self) -> pd.DataFrame:
        return self.frame(20)

    def _sums(self, side: str) -> Float[Tensor, "part prompt"]:
        check_choice("side", side, SIDES)
        return self.values.sum(1 - SIDES.index(side))

    def _by_pair(self, columns: dict[str, Pairs], top: int | None = None) -> pd.DataFrame:
        pairs = pd.MultiIndex.from_product([self.parts] * 2, names=["query_part", "key_part"])
        flat = {name: values.flatten().numpy() for name, values in columns.items()}
        table = pd.DataFrame(flat, pairs).reset_index()
        if top is not None:
            check_count("top", top)
        return table if top is None else table.loc[table["lift"].abs().nlargest(top).index]

    def _strongest(self, values: Pairs, top: int | None) -> pd.DataFrame:
        """The rows and the columns that hold the largest values, in their own order."""
        table = pd.DataFrame(values.numpy(), self.parts, self.parts)
        if top is not None:
            check_count("top", top)
            sizes = (values.abs().amax(axis).numpy() for axis in (1, 0))
            rows, columns = (np.sort(np.argsort(-each)[:top]) for each in sizes)
            table = table.iloc[rows, columns]
        return table.rename_axis(index="query_part", columns="key_part")

    def _caption(self) -> str:
        query = "every token" if self.query is None else pooling.describe(self.query)
        key = "where it attends" if self.key is None else pooling.describe(self.key)
        sink = "" if self.first_token else ", without the first token"
        return f"{self.head} from {query} to {key}{sink}, on {self.source}"


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(TaskDecomposition):
    """The same result on a text, whose terms are also kept for every pair of tokens.

    The term of parts `a` and `b` is `scale * q[a] @ k[b].T`. Soft caps apply after the sum.
    """

    q: Split
    k: Split
    scale: float
    cap: float | None
    scores: Float[Tensor, "query key"]  # from the head's whole q and k, unmasked
    pattern: Float[Tensor, "query key"]
    visible: Seen
    statistics: dict[str, Pairs]

    def __repr__(self) -> str:
        size = f"{len(self.parts)} parts on {len(self.text)} tokens"
        size += "" if self.first_token else ", the first left out"
        return f"<Decomposition of {self.head}: {size}, remainder {self.remainder:.1e}>"

    def frame(self, top: int | None = None) -> pd.DataFrame:
        """Each pair's `std`, `lift` and `centred_std`, greatest lift first."""
        return pooling.ranked(self._by_pair(self.statistics, top), "lift")

    def part_lifts(self) -> pd.DataFrame:
        return super().part_lifts()[["query_lift", "key_lift"]]

    def total(self) -> Float[Tensor, "query key"]:
        """The sum of all terms."""
        return self.scale * self.q.sum(0) @ self.k.sum(0).T

    @property
    def remainder(self) -> float:
        """The most by which the terms miss a visible score, relative to the largest score."""
        missed, largest = (
            x[self.visible].abs().max() for x in (self.total() - self.scores, self.scores)
        )
        return float(missed / largest if largest else missed)

    def norms(self, side: str) -> pd.DataFrame:
        """Parts down, positions across: each part's norm in the `query` or the `key`."""
        check_choice("side", side, SIDES)
        norms = (self.q if side == "query" else self.k).norm(dim=-1).numpy()
        return pd.DataFrame(norms, self.parts).rename_axis(index="part", columns="position")

    def pair(self, query_part: str, key_part: str, centred: bool = False) -> np.ndarray:
        """One term as a (query, key) map, NaN where masked. `centred` removes each row's mean."""
        q, k = self.q[part_index(self.parts, query_part)], self.k[part_index(self.parts, key_part)]
        term = (self.scale * q.double() @ k.double().T).masked_fill(~self.visible, torch.nan)
        if centred and not self.first_token:
            term[:, 0] = torch.nan
        return (term - term.nanmean(-1, keepdim=True) if centred else term).numpy()

    def cell(self, query: int, key: int) -> pd.DataFrame:
        """Why this token attends to that one: each pair's `score` there, and its `lead`.

        The lead is the score less the pair's mean over the keys that this query can see.
        """
        self.text.check_cell(query, key)
        if not self.visible[query, key]:
            raise InputError(
                f"Token {key} is outside the sliding window of token {query}, so {self.head} "
                "cannot attend to it. Choose a nearer key."
            )
        q, k = self.scale * self.q[:, query].double(), self.k[:, key].double()
        counted = self.visible[query].clone()
        counted[0] &= self.first_token or query == 0
        usual = self.k[:, counted].mean(1, dtype=torch.float64)
        return pooling.ranked(self._by_pair({"score": q @ k.T, "lead": q @ (k - usual).T}), "lead")

    def matrix(self, statistic: str = "lift", top: int | None = None) -> pd.DataFrame:  # type: ignore[override]
        """Query parts down, key parts across; with `top`, each side's strongest parts only."""
        check_choice("statistic", statistic, self.statistics)
        return self._strongest(self.statistics[statistic], top)

    def chart(self, statistic: str = "lift", top: int | None = 30) -> Chart:  # type: ignore[override]
        from circuits.charts.heatmaps import matrix_heatmap

        title = statistic.replace("_", " ")
        return matrix_heatmap(self.matrix(statistic, top), title, signed=statistic == "lift")


@verb
def decompose(
    model: ModelLike,
    head: str | Node,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    query: str | int | None = None,
    key: str | int | None = None,
    first_token: bool | None = None,
    neurons: Neurons = 0,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> TaskDecomposition:
    """Splits a head's attention scores into one term for each (query part, key part) pair.

    Their lifts are averaged over the prompts, between two named positions. On a text the terms are
    also kept for every pair of tokens.

    Args:
        model: A loaded model, or anything that `load` takes.
        head: Such as `L5H1`.
        text: A string, token ids to use exactly as given, or a `Task`. By default, random tokens
            given twice.
        task: In place of `text`: a task, or anything that `make_task` takes.
        query: The position that attends: a name, or a token's index. By default, all after the
            first. With `query` or `key`, a text counts as a task of one prompt.
        key: The position attended to. By default, wherever the head attends.
        first_token: False leaves position 0, the attention sink, out of each row's mean and out
            of the averages. By default it counts on a text, and is left out on a task.
        neurons: So many neurons, those with the largest mean lifts on either side, become parts of
            their own; or the named ones. What is left of their MLP is then `MLP0 (rest)`.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    head = parse_head(head)
    model = load(model)
    head = model.arch.head(head)
    made, on_text = read_text_or_task(model, text, task, seed, bos, (query, key) != (None, None))
    query, key = (None if at is None else pooling.check_position(made, at) for at in (query, key))
    counts = on_text if first_token is None else bool(first_token)
    lifting, prompts = Lifting(model, head, query, key, counts), pooling.without_answers(made)
    apart = choose_neurons(model, prompts, neurons, head.layer, lifting.directions)
    parts, values, terms = replace(lifting, neurons=apart).measure(made, on_text)
    if values[0, 0].isnan().all():
        ends = [pooling.describe("any token" if at is None else at) for at in (query, key)]
        sink = "" if counts else ", and position 0 only counts with first_token=True"
        raise InputError(
            f"In no prompt can {head} attend from {ends[0]} to {ends[1]}. A key must not come "
            f"after its query{sink}. Choose other positions."
        )
    fields = *pooling.origin(model, made, on_text), head, query, key, counts, parts, values
    return Decomposition(*fields, **terms) if on_text else TaskDecomposition(*fields)
