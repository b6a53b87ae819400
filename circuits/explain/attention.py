"""`attention`: where every head looks, from one named position to each other or token by token.

Patterns grow with the square of the length (600 MB for GPT-2's full context), so of a text only q
and k are kept, and a pattern is made when it is asked for.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart
from circuits.engine.attention import raw_scores, softmax, visible
from circuits.engine.loop import LayerState, forward
from circuits.engine.plan import Plan
from circuits.engine.weights import Attention, map_tensors
from circuits.explain import pooling
from circuits.explain.pooling import Position, TaskResult
from circuits.explain.text import TextLike, read_text_or_task
from circuits.models.architecture import Architecture
from circuits.models.loading import ModelLike, load
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.make_task import TaskLike
from circuits.tasks.positions import END, OTHER

_QUERIES = 128  # at once, so that memory is linear in the length
_HEADS_DRAWN = 24


@dataclass(frozen=True)
class _Layer:
    settings: Attention  # without its weights, so that a result does not keep a model in memory
    q: Float[Tensor, "head pos d_head"]
    k: Float[Tensor, "head pos d_head"]

    @classmethod
    def of(cls, state: LayerState) -> "_Layer":
        settings = map_tensors(state.block.attention, lambda weights: weights.to("meta"))
        return cls(settings, *(x[0].cpu() for x in state.heads.qkv[:2]))

    def rows(self, heads: slice, queries: slice) -> Float[Tensor, "head query key"]:
        seen = visible(self.settings, self.k.shape[1], self.k.device, queries)
        scores = raw_scores(self.settings, self.q[heads, queries], self.k[heads])
        return softmax(self.settings, scores, seen).masked_fill_(~seen, torch.nan)


@dataclass(frozen=True, eq=False, repr=False)
class TaskAttention(TaskResult):
    """`values` are summed over the tokens of a key's name, and averaged over those of the query's.

    They are NaN for a prompt that lacks either position.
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
        values, names = self.values[:, [*map(self._index, heads)]], [*map(str, heads)]
        return pooling.means(values, "attention", run=self.runs, head=names, key=self.keys)

    def by_prompt(self, head: str | Node, key: str, corrupt: bool = False) -> pd.DataFrame:
        """The prompts behind one mean, the most attentive first."""
        values = self.values[self._run(corrupt), self._index(head), self._key(key)]
        table = self._by_prompt(corrupt, attention=values.numpy())
        return pooling.ranked(table.dropna(), "attention")

    def matrix(self, corrupt: bool = False) -> pd.DataFrame:
        """The means, with heads down and keys across."""
        values = self.values[self._run(corrupt)].nanmean(-1).numpy()
        table = pd.DataFrame(values, [*map(str, self.arch.heads)], self.keys)
        return table.rename_axis(index="head", columns="key")

    def search(self, key: str, corrupt: bool = False) -> pd.DataFrame:
        """Every head, ranked by its mean attention to this position."""
        values = self.values[self._run(corrupt), :, self._key(key)]
        table = pooling.means(values, "attention", head=[*map(str, self.arch.heads)])
        return pooling.ranked(table, "attention")

    def chart(self, head: str | Node | None = None, corrupt: bool = False) -> Chart:
        """One head's means in both runs, or the heads that attend most to each named position."""
        from circuits.charts.heatmaps import mean_heatmap
        from circuits.charts.intervals import grouped_bars

        if head is not None:
            caption = f"{self.arch.head(head)} {self._caption()}"
            return grouped_bars(self.frame(head), "key", "attention", "run", caption)
        means, run = self.matrix(corrupt), self._run(corrupt)
        named = means.drop(columns=[pooling.FIRST_TOKEN, OTHER], errors="ignore")
        places = named.rank(ascending=False, method="first").min(axis=1)
        leads = means.index.isin(places.nsmallest(_HEADS_DRAWN).index)
        values, heads = self.values[run, leads], list(means.index[leads])
        caption = f"{self.runs[run].title()} attention {self._caption()}"
        caption += "" if leads.all() else f"; the {len(heads)} heads that lead at some position"
        table = pooling.means(values, "attention", head=heads, key=self.keys)
        return mean_heatmap(table, "head", "key", "attention", caption)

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


@dataclass(frozen=True, eq=False, repr=False)
class Patterns(TaskAttention):
    """The same result on a text, whose views go by token and not by name."""

    _layers: tuple[_Layer, ...]

    def __repr__(self) -> str:
        return f"<Patterns of {self.model} on {len(self.text)} tokens>"

    def frame(self, head: str | Node | None = None) -> pd.DataFrame:
        """For each head and query, the key that it attends to most."""
        heads = self.arch.heads if head is None else [self.arch.head(head)]
        return pd.concat(map(self._strongest_keys, heads), ignore_index=True)

    def search(self, query: int, key: int) -> pd.DataFrame:  # type: ignore[override]
        """Every head, ranked by its attention from the token at `query` to that at `key`."""
        self.text.check_cell(query, key)
        rows = [layer.rows(slice(None), slice(query, query + 1)) for layer in self._layers]
        paid = torch.cat(rows)[:, 0, key].nan_to_num().numpy()
        table = pd.DataFrame({"head": [*map(str, self.arch.heads)], "attention": paid})
        return pooling.ranked(table, "attention")

    def chart(self, head: str | Node = "L0H0", corner: tuple[int, int] = (0, 0)) -> Chart:  # type: ignore[override]
        """One head, with tokens on the axes: up to 64 a side, from the (query, key) `corner`."""
        from circuits.charts.token_views import token_map

        self.text.check_cell(*corner)
        return token_map(self.pattern(head), self.text.pieces, "attention", False, corner)

    def pattern(self, head: str | Node) -> np.ndarray:
        """The head's (query, key) pattern, NaN where masked."""
        layer, _, index = self.arch.head(head)
        return self._layers[layer].rows(slice(index, index + 1), slice(None))[0].numpy()

    def layer(self, layer: int) -> dict[str, np.ndarray]:
        """The patterns of a layer's heads, by name."""
        check_count("The layer", layer, 0, self.arch.n_layers - 1)
        return {str(head): self.pattern(head) for head in self.arch.heads if head.layer == layer}

    def layer_chart(self, layer: int) -> Chart:
        """A small map for each of the layer's heads."""
        from circuits.charts.token_views import map_grid

        return map_grid(self.layer(layer), self.text.pieces, "attention", signed=False)

    def _strongest_keys(self, head: Node) -> pd.DataFrame:
        pieces, pattern = np.array(self.text.pieces, dtype=object), self.pattern(head)
        key = np.nanargmax(pattern, axis=-1)
        columns = {"head": str(head), "query": range(len(pieces)), "query_token": pieces}
        columns |= {"key": key, "key_token": pieces[key], "attention": np.nanmax(pattern, -1)}
        return pd.DataFrame(columns)


@verb
def attention(
    model: ModelLike,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    query: str | int | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> TaskAttention:
    """Every head's attention: means by named position, and on a text, whole patterns too.

    Args:
        model: A loaded model, or anything that `load` takes.
        text: A string, token ids to use exactly as given, or a `Task`. By default, random tokens
            given twice.
        task: In place of `text`: a task, or anything that `make_task` takes.
        query: The position that attends: a name, or a token's index. On a task it is `END` by
            default. With it, a text counts as a task of one prompt.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    made, on_text = read_text_or_task(model, text, task, seed, bos, pooled=query is not None)
    at = pooling.check_position(made, END if query is None else query)
    keys, runs = pooling.key_names(made), ("clean", "corrupt")[: 1 + (made.corrupt is not None)]
    values, layers = pooling.empty_values(made, len(runs), len(model.arch.heads), len(keys)), {}

    def by_key(batch: Batch) -> Float[Tensor, "head key prompt"]:
        queries, numbers = batch.at(at), torch.arange(len(keys), device=batch.device)

        def capture(state: LayerState) -> Tensor:
            if on_text:
                layers[state.layer] = _Layer.of(state)
            return attention_from(queries, state)

        done = forward(model.network, batch.tokens, capture, label="Running the prompts")
        named = pooling.key_indices(batch, keys) == numbers[:, None, None]
        paid = torch.einsum("pht,kpt->hkp", torch.cat(done.captured, 1), named.float())
        return paid.masked_fill(~named.any(-1), torch.nan)

    def read(batch: Batch, _: Plan) -> Tensor:
        return torch.stack([by_key(each) for each in (batch, batch.swap())[: len(runs)]])

    for batch, found in map_batches(model, pooling.without_answers(made), read, plain=True):
        values[..., batch.rows] = found.cpu()
    fields = *pooling.origin(model, made, on_text), model.arch, at, tuple(keys), runs, values
    return Patterns(*fields, tuple(layers.values())) if on_text else TaskAttention(*fields)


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
