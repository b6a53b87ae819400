"""`rank_paths`: a writer heard by a reader through the OV circuit of a head between them.

A path's score is `‖OV_a OV_b B‖` over the product of the three norms. Two heads that share nothing
can talk this way, as light passes crossed polarisers when a third stands between them.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError
from circuits.core.parts import KINDS, Node, all_heads
from circuits.core.progress import Progress, silent, track
from circuits.core.results import Chart, Result
from circuits.engine.factors import product
from circuits.engine.folding import FoldedHeads, fold
from circuits.models.loading import ModelLike, open_weights
from circuits.models.model import Weights
from circuits.scores.scoring import check_distance


@dataclass(frozen=True, repr=False)
class Paths(Result):
    reader: Node
    writers: tuple[Node, ...]
    middles: tuple[Node, ...]
    scores: Float[Tensor, "writer middle kind"]  # NaN where the middle is not after the writer
    direct: Float[Tensor, "writer kind"]  # the score of the edge that skips the middle

    def __repr__(self) -> str:
        return f"<{int(self.scores.isfinite().sum()):,} paths into {self.reader}>"

    def frame(self) -> pd.DataFrame:
        """Every path, strongest first. `kind` is the reader's input that it enters."""
        writer, middle, kind = np.nonzero(self.scores.isfinite().numpy())
        columns = {
            "writer": np.array([str(head) for head in self.writers], dtype=object)[writer],
            "middle": np.array([str(head) for head in self.middles], dtype=object)[middle],
            "reader": str(self.reader),
            "kind": np.array(KINDS, dtype=object)[kind],
            "score": self.scores.numpy()[writer, middle, kind],
            "direct": self.direct.numpy()[writer, kind],
        }
        table = pd.DataFrame(columns)
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    def chart(self) -> Chart:
        """The strongest paths."""
        from circuits.charts.parts import ranked_bars

        table = self.frame().head(20)
        names = table["writer"] + " → " + table["middle"] + " → " + table["kind"]
        scores = table["score"].set_axis(names.rename("path"))
        return ranked_bars(scores, len(table)).properties(title=f"Paths into {self.reader}")


@verb
def rank_paths(
    model: ModelLike,
    reader: str | Node,
    writer: str | Node | None = None,
    *,
    distance: int = 0,
    progress: Progress = silent,
) -> Paths:
    """The three-head paths into a head, ranked by weights alone.

    Args:
        model: A loaded model, or anything that `load` takes.
        reader: The head at which the paths end.
        writer: The head at which they start. By default, every head that is early enough.
        distance: From key to query, for rotary models.
        progress: Called with a label and the share that is done.
    """
    weights = open_weights(model)
    check_distance(weights, distance)
    start = None if writer is None else weights.arch.head(writer)
    return _score_paths(weights, weights.arch.head(reader), start, distance)


def _score_paths(weights: Weights, reader: Node, writer: Node | None, distance: int) -> Paths:
    """From every earlier head, or from `writer` alone."""
    first = 0 if writer is None else writer.layer
    if reader.layer - first < 2:
        raise InputError(
            f"No head lies between {writer or 'layer 0'} and {reader}, so no three-head path "
            "joins them. Choose a reader at least two layers after the writer."
        )
    reads = _reading(fold(weights.attention(reader.layer), distance), reader.index)
    heads = all_heads(reader.layer, weights.arch.n_heads)
    writers = [head for head in heads if head.layer < reader.layer - 1 and writer in (None, head)]
    middles = [head for head in heads if head.layer > first]
    factors: list[Tensor] = []  # of the writers so far, by layer
    columns = []
    for layer in track(range(first, reader.layer), "Scoring paths"):
        folded = fold(weights.attention(layer))
        if factors:
            column = torch.cat(_through(folded, factors, reads))
            missing = column.new_full((len(writers) - len(column), *column.shape[1:]), torch.nan)
            columns.append(torch.cat([column, missing]))
        if rows := [head.index for head in writers if head.layer == layer]:
            factors.append(product(folded.v[rows], folded.o[rows]).side_b())
    direct = torch.cat([_norms(torch.einsum("wad,kbd->wkab", f, reads)) for f in factors])
    return Paths(reader, tuple(writers), tuple(middles), torch.cat(columns, 1).cpu(), direct.cpu())


def _reading(heads: FoldedHeads, head: int) -> Float[Tensor, "kind d_head d_model"]:
    near, far = (
        torch.stack([heads.reading(kind)[side][head] for kind in KINDS]) for side in (0, 1)
    )
    return product(near, far).side_a()


def _through(
    middles: FoldedHeads, factors: list[Tensor], reads: Float[Tensor, "kind d_head d_model"]
) -> list[Float[Tensor, "writer middle kind"]]:
    """The paths through one layer, for each layer of writers. Every product is d_head square."""
    size = (middles.v @ middles.v.mT * (middles.o @ middles.o.mT)).sum((1, 2)).clamp(min=0).sqrt()
    onward = torch.einsum("hbd,kcd->hbkc", middles.o, reads)
    onward *= torch.where(size > 0, 1 / size, 0.0)[:, None, None, None]
    heard = (torch.einsum("wad,hbd->whab", factor, middles.v) for factor in factors)
    return [_norms(torch.einsum("whab,hbkc->whkac", each, onward)) for each in heard]


def _norms(matrices: Float[Tensor, "*batch rows columns"]) -> Float[Tensor, "*batch"]:
    return matrices.square().sum((-2, -1)).sqrt()
