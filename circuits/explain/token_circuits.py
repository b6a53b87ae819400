"""Maps from tokens to tokens that heads' weights define (Elhage et al. 2021).

Each is a vocabulary × vocabulary matrix, 10 GB for GPT-2, so it is kept as two thin factors. Norms'
gains are folded in; their per-token scales and all biases are left out.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from circuits.core.errors import check_count
from circuits.core.parts import Edge, Node
from circuits.core.progress import Progress, track
from circuits.core.results import Chart, Result
from circuits.engine.folding import fold
from circuits.explain.tokens import Table, Tables, find_token
from circuits.models.vocabulary import Vocabulary

_ROWS = 2048
_COLUMNS = 1024
_RANKS = 5  # a token's rank is not counted further than this


@dataclass(frozen=True, repr=False)
class TokenCircuit(Result):
    """The matrix `left @ right.T`. `axes` says what a row's token and a column's token are.

    `top1` and `top5` are the shares of the vocabulary whose own column is the best, or among the
    best five, in its row. `copying` is `Σλ / Σ|λ|`, for circuits that end in the logits.
    """

    name: str
    axes: tuple[str, str]
    left: Table
    right: Table
    vocabulary: Vocabulary
    top1: float
    top5: float
    copying: float | None

    def __repr__(self) -> str:
        return f"<{self.name}: top 1 {self.top1:.1%}, top 5 {self.top5:.1%}>"

    def frame(self) -> pd.DataFrame:
        figures = {"top1": self.top1, "top5": self.top5, "copying": self.copying}
        return pd.DataFrame([{"circuit": self.name} | figures])

    def top_tokens(self, token: str | int, count: int = 10) -> pd.DataFrame:
        """The highest entries in one token's row: what it promotes, or what it matches."""
        check_count("count", count)
        row = self.right @ self.left[find_token(self.vocabulary, token)]
        values, ids = row.topk(min(count, len(row)))
        pieces = self.vocabulary.pieces(ids.tolist())
        return pd.DataFrame({"id": ids.numpy(), "token": pieces, "value": values.numpy()})

    def sample(self, size: int = 32, seed: int = 0) -> pd.DataFrame:
        """The entries among some random ordinary tokens, by id."""
        check_count("size", size, most=256)
        ordinary = self.vocabulary.ordinary
        ids = sorted(random.Random(seed).sample(ordinary, min(size, len(ordinary))))
        table = pd.DataFrame((self.left[ids] @ self.right[ids].T).numpy(), ids, ids)
        return table.rename_axis(index=self.axes[0], columns=self.axes[1])

    def chart(self, size: int = 32, seed: int = 0) -> Chart:
        """A sample, less each row's mean. A diagonal shows tokens matching themselves."""
        from circuits.charts.parts import matrix_heatmap

        sample = self.sample(size, seed)
        centred = sample.sub(sample.mean(axis=1), axis=0).reset_index(drop=True)
        centred = centred.set_axis(centred.index, axis=1)
        centred = centred.rename_axis(index=self.axes[0], columns=self.axes[1])
        return matrix_heatmap(centred, "less row mean", self.vocabulary.pieces(list(sample.index)))


def ov_circuit(tables: Tables, heads: Sequence[Node], progress: Progress) -> TokenCircuit:
    """`W_E OV W_U`, with `OV` summed over the heads."""
    folded = {
        layer: fold(tables.model.attention(layer)) for layer in {head.layer for head in heads}
    }
    v = torch.cat([folded[layer].v[index] for layer, index in heads])
    o = torch.cat([folded[layer].o[index] for layer, index in heads])
    if len(v) > v.shape[1]:  # many heads together are still of rank d_model at most
        v, o = torch.eye(v.shape[1], device=v.device), v.T @ o
    left, right = tables.read(min(heads).layer, v), tables.logits(o)
    name = f"OV circuit of {' + '.join(map(str, heads))}"
    return _measured(name, ("attended", "promoted"), left, right, tables, progress)


def qk_circuit(tables: Tables, head: Node, distance: int, progress: Progress) -> TokenCircuit:
    """`W_E QK W_Eᵀ`, scaled as the head scales its scores."""
    attention = tables.model.attention(head.layer)
    folded = fold(attention, distance)
    left = tables.read(head.layer, attention.scale * folded.q[head.head])
    right = tables.read(head.layer, folded.k[head.head])
    return _measured(f"QK circuit of {head}", ("query", "key"), left, right, tables, progress)


def full_circuit(tables: Tables, edge: Edge, distance: int, progress: Progress) -> TokenCircuit:
    """`W_E OV_writer B`, then `W_Eᵀ` or `W_U`. A row is the token that the writer attended to.

    For K that is `W_E QK OVᵀ W_Eᵀ` transposed, so matches are counted over queries for each key.
    """
    writer, reader, kind = edge
    written, attention = (
        fold(tables.model.attention(writer.layer)),
        tables.model.attention(reader.layer),
    )
    near, far = (rows[reader.head] for rows in fold(attention, distance).reading(kind))
    left = tables.read(writer.layer, near @ written.o[writer.head].T @ written.v[writer.head])
    right = tables.far_side(reader.layer, kind, far if kind == "V" else attention.scale * far)
    axes = "attended_by_writer", {"Q": "key", "K": "query", "V": "promoted"}[kind]
    return _measured(f"Full circuit of {edge}", axes, left, right, tables, progress)


def copying_score(left: Table, right: Table) -> float:
    """`Σλ / Σ|λ|`. The product has the non-zero eigenvalues of the small `right.T @ left`."""
    eigenvalues = torch.linalg.eigvals((right.T @ left).cpu().double())
    size = eigenvalues.abs().sum()
    return float(eigenvalues.real.sum() / size) if size else 0.0


def own_ranks(left: Table, right: Table, progress: Progress) -> Int[Tensor, "vocab"]:
    """How many other entries of each row equal or beat its diagonal one, counted up to five."""
    own = (left * right).sum(-1)
    rivals = torch.zeros_like(own, dtype=torch.int64)
    ids = torch.arange(len(own), device=own.device)
    for first in track(range(0, len(right), _COLUMNS), progress, "Ranking every token"):
        tile = right[first : first + _COLUMNS]
        # In most heads nearly every row is beaten five times in the first tile, and drops out.
        for rows in ids[rivals < _RANKS].split(_ROWS):
            values = left[rows] @ tile.T
            inside = (rows >= first) & (rows < first + len(tile))
            values[inside, rows[inside] - first] = -torch.inf
            rivals[rows] += values.ge_(own[rows, None]).sum(-1).long()
    return rivals.clamp(max=_RANKS)


def _measured(
    name: str, axes: tuple[str, str], left: Table, right: Table, tables: Tables, progress: Progress
) -> TokenCircuit:
    ranks = own_ranks(left, right, progress)
    top1, top5 = (int((ranks < best).sum()) / len(ranks) for best in (1, _RANKS))
    copying = copying_score(left, right) if axes[1] == "promoted" else None
    vocabulary = tables.model.vocabulary
    return TokenCircuit(name, axes, left.cpu(), right.cpu(), vocabulary, top1, top5, copying)
