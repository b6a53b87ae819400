"""Every head's attention from one named position to each other, over a task's prompts."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.core.progress import track
from circuits.core.results import Chart
from circuits.engine.attention import raw_scores, softmax, visible
from circuits.engine.loop import LayerState, forward
from circuits.explain import pooling
from circuits.explain.pooling import Position, TaskResult
from circuits.models.architecture import Architecture
from circuits.models.model import Model
from circuits.tasks.batching import Batch, make_batches
from circuits.tasks.positions import END, OTHER
from circuits.tasks.task import Task

_QUERIES = 128  # at once, so that memory is linear in the length
_HEADS_DRAWN = 24


@dataclass(frozen=True, eq=False, repr=False)
class TaskAttention(TaskResult):
    """Attention is summed over the tokens of a key's name, and averaged over those of the query's.

    It is NaN for a prompt that lacks either position.
    """

    arch: Architecture
    query: Position
    keys: tuple[str, ...]
    runs: tuple[str, ...]  # `clean`, and `corrupt` where the task has pairs
    values: Float[Tensor, "run head key prompt"]

    def __repr__(self) -> str:
        return f"<Attention in {self.model} {self._caption()}>"

    def frame(self, head: str | Node | None = None) -> pd.DataFrame:
        """For each run, head and key: the mean `attention` over `n` prompts, and its interval."""
        heads = self.arch.heads if head is None else [self.arch.head(head)]
        values = self.values[:, [self._index(each) for each in heads]]
        names = [str(each) for each in heads]
        return pooling.means(values, "attention", run=self.runs, head=names, key=self.keys)

    def search(self, key: str, corrupt: bool = False) -> pd.DataFrame:
        """Every head, ranked by its mean attention to this position."""
        values = self.values[self._run(corrupt), :, self._key(key)]
        table = pooling.means(values, "attention", head=[str(head) for head in self.arch.heads])
        return pooling.ranked(table, "attention")

    def by_prompt(self, head: str | Node, key: str, corrupt: bool = False) -> pd.DataFrame:
        """The prompts behind one mean, the most attentive first."""
        values = self.values[self._run(corrupt), self._index(head), self._key(key)]
        table = self._by_prompt(corrupt, attention=values.numpy())
        return pooling.ranked(table.dropna(), "attention")

    def matrix(self, corrupt: bool = False) -> pd.DataFrame:
        """The means, with heads down and keys across."""
        values = self.values[self._run(corrupt)].nanmean(-1).numpy()
        table = pd.DataFrame(values, [str(head) for head in self.arch.heads], self.keys)
        return table.rename_axis(index="head", columns="key")

    def chart(self, head: str | Node | None = None, corrupt: bool = False) -> Chart:
        """One head's means in both runs, or the heads that attend most to each named position."""
        from circuits.charts.heatmaps import mean_heatmap
        from circuits.charts.intervals import grouped_bars

        if head is not None:
            caption = f"{self.arch.head(head)} {self._caption()}"
            return grouped_bars(self.frame(head), "key", "attention", "run", caption)
        run, heads = self.runs[self._run(corrupt)], self._leading(corrupt)
        values = self.values[self._run(corrupt), [self._index(each) for each in heads]]
        table = pooling.means(values, "attention", head=heads, key=self.keys)
        caption = f"{run.title()} attention {self._caption()}"
        if len(heads) < len(self.arch.heads):
            caption += f"; the {len(heads)} heads that lead at some position"
        return mean_heatmap(table, "head", "key", "attention", caption)

    def _leading(self, corrupt: bool) -> list[str]:
        """The first few heads for each position, in the model's order."""
        means = self.matrix(corrupt)
        named = means.drop(columns=[pooling.FIRST_TOKEN, OTHER], errors="ignore")
        places = named.rank(ascending=False, method="first").min(axis=1)
        return list(means.index[means.index.isin(places.nsmallest(_HEADS_DRAWN).index)])

    def _caption(self) -> str:
        return f"from {pooling.describe(self.query)}, on {self.source}"

    def _index(self, head: str | Node) -> int:
        layer, _, index = self.arch.head(head)
        return layer * self.arch.n_heads + index

    def _key(self, key: str) -> int:
        names = [name.casefold() for name in self.keys]
        if (name := str(key).strip().casefold()) not in names:
            raise InputError(
                f"There is no key {key!r} here. Choose one of: {', '.join(self.keys)}."
            )
        return names.index(name)

    def _run(self, corrupt: bool) -> int:
        if corrupt and len(self.runs) == 1:
            raise InputError(
                f"The task {self.task.name} has no corrupt prompts. Leave corrupt out."
            )
        return int(corrupt)


def pool_attention(model: Model, task: Task, query: Position | None) -> TaskAttention:
    query = pooling.check_position(task, END if query is None else query)
    keys, runs = pooling.key_names(task), ("clean", "corrupt")[: 1 + (task.corrupt is not None)]
    values = pooling.empty_values(task, len(runs), len(model.arch.heads), len(keys))
    batches = make_batches(model, pooling.without_answers(task))
    for batch in track(batches, "Reading the prompts"):
        for run, each in enumerate([batch, batch.swap()][: len(runs)]):
            values[run][..., batch.rows] = _by_key(model, each, query, keys).cpu()
    return TaskAttention(
        model.name, task, model.vocabulary, model.arch, query, tuple(keys), runs, values
    )


def attention_from(
    queries: Bool[Tensor, "prompt pos"], state: LayerState
) -> Float[Tensor, "prompt head key"]:
    """Each head's pattern, averaged over each prompt's `queries`. It is NaN if there are none."""
    attention, (q, k, _) = state.block.attention, state.heads.qkv
    total = k.new_zeros(k.shape[:-1])
    for rows in queries.any(0).nonzero()[:, 0].split(_QUERIES):
        seen = visible(attention, k.shape[-2], k.device, rows)
        pattern = softmax(attention, raw_scores(attention, q[:, :, rows], k), seen)
        total += torch.einsum("phqk,pq->phk", pattern, queries[:, rows].to(pattern))
    return total / queries.sum(-1)[:, None, None]


def _by_key(
    model: Model, batch: Batch, query: Position, keys: list[str]
) -> Float[Tensor, "head key prompt"]:
    done = forward(model.network, batch.tokens, partial(attention_from, batch.at(query)))
    numbers = torch.arange(len(keys), device=batch.device)[:, None, None]
    named = pooling.key_indices(batch, keys) == numbers
    paid = torch.einsum("pht,kpt->hkp", torch.cat(done.captured, 1), named.float())
    return paid.masked_fill(~named.any(-1), torch.nan)
