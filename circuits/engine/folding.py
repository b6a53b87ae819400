"""Heads as plain linear maps on the residual stream, with the norms' gains folded in."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.engine.attention import per_query_head
from circuits.engine.weights import Attention

Rows = Float[Tensor, "head d_head d_model"]


@dataclass(frozen=True)
class FoldedHeads:
    """Each matrix as `d_head` rows in the residual stream: `W_Qᵀ`, `W_Kᵀ`, `W_Vᵀ` and `W_O`.

    So `QK = q.mT @ k` and `OV = v.mT @ o`.
    """

    q: Rows
    k: Rows
    v: Rows
    o: Rows

    def reading(self, kind: str) -> tuple[Rows, Rows]:
        """(near, far): the reader's map is `B = near.mT @ far`, and `near` meets the writer."""
        return {"Q": (self.q, self.k), "K": (self.k, self.q), "V": (self.v, self.o)}[kind]


def fold(attention: Attention, distance: int = 0) -> FoldedHeads:
    """Under rotary positions, `QK` is that of a query `distance` tokens after its key."""
    q, k, v = (_input_rows(attention, kind) for kind in "QKV")
    rotary = attention.rotary
    if rotary is not None and (distance or rotary.magnitude != 1):
        q = rotary(q.mT, torch.tensor(distance, device=q.device)).mT
        k = rotary(k.mT, torch.tensor(0, device=k.device)).mT
    return FoldedHeads(q, k, v, attention.norm.centre(attention.output_weights()))


def _input_rows(attention: Attention, kind: str) -> Rows:
    rows = attention.norm.fold(attention.projection(kind).weight)
    gain = attention.inner_norm(kind).gain
    if gain is not None:
        rows = rows * gain.repeat(len(rows) // len(gain))[:, None]
    return per_query_head(attention, rows.unflatten(0, (-1, attention.d_head)))
