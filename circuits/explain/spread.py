"""Each (query part, key part) term's lift and spread, without ever holding the terms.

All the terms of GPT-2's last layer on 128 tokens would take 1.4 GB. Sums run in float64, since a
spread is a small difference of large squares: Pythia's terms reach 100,000.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.devices import wide
from circuits.engine.attention import softmax, visible
from circuits.engine.weights import Attention

Split = Float[Tensor, "part pos d_head"]
Pairs = Float[Tensor, "query_part key_part"]
Seen = Bool[Tensor, "query key"]

_BLOCK = 8  # queries that share one Gram matrix of keys; √d_head balances the two costs
_WIDENED = 32  # parts or queries, copied to float64 at once


def counted_cells(
    attention: Attention, length: int, first_token: bool, device: torch.device
) -> Seen:
    """The cells that statistics are taken over: those visible, less any left-out first key."""
    seen = visible(attention, length, device)
    seen[:, 0] &= first_token
    return seen


def lifts(
    attention: Attention,
    q: Float[Tensor, "query_part query d_head"],
    k: Float[Tensor, "key_part key d_head"],
    scores: Float[Tensor, "query key"],
    counted: Seen,
    keys: Bool[Tensor, "key"] | None = None,
) -> Pairs:
    """Each term less its row's mean, averaged under the head's pattern and then over the queries.

    The row's mean is over the `counted` cells. The pattern is the softmax over those of them that
    are in `keys`. A query that has none is left out, and if all are, the result is NaN.
    """
    attended = counted if keys is None else counted & keys
    rows = attended.any(-1)
    pattern, even = wide(softmax(attention, scores[rows], attended[rows])), wide(counted[rows])
    weights = pattern / pattern.sum(-1, keepdim=True) - even / even.sum(-1, keepdim=True)
    read = weights.new_empty(len(k), len(weights), k.shape[-1])
    for some, out in zip(k.split(_WIDENED), read.split(_WIDENED), strict=True):
        torch.matmul(weights, wide(some), out=out)
    total = torch.cat([wide(x[:, rows]).flatten(1) @ read.flatten(1).T for x in q.split(_WIDENED)])
    return attention.scale * total / len(weights)


def spreads(q: Split, k: Split, seen: Seen) -> tuple[Pairs, Pairs]:
    """The standard deviation over visible cells: of the term, and of the row-centred term."""
    k = wide(k)
    seen = seen.to(k.device)
    total, between_rows = _row_sums(q, k, seen)
    squares, cells = _sum_of_squares(q, k, seen), seen.sum()
    variances = torch.stack([squares - total.square() / cells, squares - between_rows]) / cells
    plain, centred = variances.clamp(min=0).sqrt()
    return plain, centred


def _row_sums(q: Split, k: Split, seen: Seen) -> tuple[Pairs, Pairs]:
    """Over the queries: each row's sum, and its square over the row's count."""
    total, squares = k.new_zeros(2, len(q), len(k))
    for block, rows in zip(q.split(_WIDENED, 1), seen.split(_WIDENED), strict=True):
        key_sums = rows.to(k.dtype) @ k
        for query, keys, row in zip(wide(block).unbind(1), key_sums.unbind(1), rows, strict=True):
            row_sum = query @ keys.T
            total += row_sum
            squares += row_sum.square() / row.sum()
    return total, squares


def _sum_of_squares(q: Split, k: Split, seen: Seen) -> Pairs:
    """Σ (q·k)² over visible cells, in time linear in the length.

    Over the keys that a whole block of queries sees, it is the inner product of the queries' and
    the keys' Gram matrices. Only the few keys at the mask's edges are multiplied out.
    """
    squares = k.new_zeros(len(q), len(k))
    gram = k.new_zeros(len(k), k.shape[-1], k.shape[-1])
    held = torch.zeros_like(seen[0])
    for block, rows in zip(map(wide, q.split(_BLOCK, 1)), seen.split(_BLOCK), strict=True):
        shared = rows.all(0)
        entering, leaving = k[:, shared & ~held], k[:, held & ~shared]
        gram.baddbmm_(entering.mT, entering).baddbmm_(leaving.mT, leaving, alpha=-1)
        held = shared
        squares.addmm_((block.mT @ block).flatten(1), gram.flatten(1).T)
        for query, row in zip(block.unbind(1), rows, strict=True):
            squares += torch.einsum("am,bjm->jab", query, k[:, row & ~shared]).square().sum(0)
    return squares
