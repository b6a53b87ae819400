"""`attention`: every head's attention on one text.

Patterns grow with the square of the length (600 MB for GPT-2's full context), so only q and k are
kept, and a pattern is made when it is asked for.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import check_count
from circuits.core.parts import Node
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.engine.attention import raw_scores, softmax, visible
from circuits.engine.loop import LayerState, forward
from circuits.engine.weights import Attention, map_tensors
from circuits.explain.task_attention import TaskAttention, pool_attention
from circuits.explain.text import Text, TextLike, read_text_or_task
from circuits.models.architecture import Architecture
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.make_task import TaskLike


@dataclass(frozen=True)
class _Layer:
    settings: Attention  # without its weights, so that a result does not keep a model in memory
    q: Float[Tensor, "head pos d_head"]
    k: Float[Tensor, "head pos d_head"]

    def rows(self, heads: slice, queries: slice) -> Float[Tensor, "head query key"]:
        seen = visible(self.settings, self.k.shape[1], self.k.device, queries)
        scores = raw_scores(self.settings, self.q[heads, queries], self.k[heads])
        return softmax(self.settings, scores, seen).masked_fill_(~seen, torch.nan)


@dataclass(frozen=True, repr=False)
class Patterns(Result):
    model: str
    arch: Architecture
    text: Text
    _layers: tuple[_Layer, ...]

    def __repr__(self) -> str:
        return f"<Patterns of {self.model} on {len(self.text)} tokens>"

    def pattern(self, head: str | Node) -> np.ndarray:
        """The head's (query, key) pattern, NaN where masked."""
        layer, _, index = self.arch.head(head)
        return self._layers[layer].rows(slice(index, index + 1), slice(None))[0].numpy()

    def layer(self, layer: int) -> dict[str, np.ndarray]:
        """The patterns of a layer's heads, by name."""
        check_count("The layer", layer, 0, self.arch.n_layers - 1)
        return {str(head): self.pattern(head) for head in self.arch.heads if head.layer == layer}

    def search(self, query: int, key: int) -> pd.DataFrame:
        """Every head, ranked by its attention from the token at `query` to that at `key`."""
        self.text.check_cell(query, key)
        paid = [
            layer.rows(slice(None), slice(query, query + 1))[:, 0, key] for layer in self._layers
        ]
        heads = [str(head) for head in self.arch.heads]
        table = pd.DataFrame({"head": heads, "attention": torch.cat(paid).nan_to_num().numpy()})
        return table.sort_values("attention", ascending=False, kind="stable", ignore_index=True)

    def frame(self) -> pd.DataFrame:
        """For each head and query, the key that it attends to most."""
        pieces, tables = np.array(self.text.pieces, dtype=object), []
        for head in self.arch.heads:
            pattern = self.pattern(head)
            key = np.nanargmax(pattern, axis=-1)
            columns = {"head": str(head), "query": range(len(pieces)), "query_token": pieces}
            columns |= {"key": key, "key_token": pieces[key], "attention": np.nanmax(pattern, -1)}
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def chart(self, head: str | Node = "L0H0", corner: tuple[int, int] = (0, 0)) -> Chart:
        """One head, with tokens on the axes: up to 64 a side, from the (query, key) `corner`."""
        from circuits.charts import token_views

        self.text.check_cell(*corner)
        return token_views.token_map(
            self.pattern(head), self.text.pieces, "attention", False, corner
        )

    def layer_chart(self, layer: int) -> Chart:
        """A small map for each of the layer's heads."""
        from circuits.charts import token_views

        return token_views.map_grid(self.layer(layer), self.text.pieces, "attention", signed=False)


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
) -> Patterns | TaskAttention:
    """Every head's attention: whole patterns on a text, or on a task, means by named position.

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
    made = read_text_or_task(model, text, task, seed, bos, pooled=query is not None)
    if isinstance(made, Text):
        return _record_patterns(model, made)
    return pool_attention(model, made, query)


def _record_patterns(model: Model, text: Text) -> Patterns:
    def keep(state: LayerState) -> _Layer:
        settings = map_tensors(state.block.attention, lambda weights: weights.to("meta"))
        return _Layer(settings, *(x[0].cpu() for x in state.heads.qkv[:2]))

    done = forward(model.network, text.tensor(model.device), keep, None, "Reading the text")
    return Patterns(model.name, model.arch, text, tuple(done.captured))
