"""Measures of a vocabulary × vocabulary matrix `left @ right.T`, which is never formed."""

import torch
from jaxtyping import Int
from torch import Tensor

from circuits.core.progress import track
from circuits.engine.products import linear
from circuits.explain.tokens import Table

_ROWS = 2048
_COLUMNS = 1024


def copying_score(left: Table, right: Table) -> float:
    """`Σλ / Σ|λ|`. The product has the non-zero eigenvalues of the small `right.T @ left`."""
    eigenvalues = torch.linalg.eigvals((right.T @ left).cpu().double())
    size = eigenvalues.abs().sum()
    return float(eigenvalues.real.sum() / size) if size else 0.0


def own_ranks(left: Table, right: Table, most: int) -> Int[Tensor, "vocab"]:
    """How many other entries of each row equal or beat its diagonal one, counted up to `most`."""
    own = (left * right).sum(-1)
    rivals = torch.zeros_like(own, dtype=torch.int64)
    ids = torch.arange(len(own), device=own.device)
    for first in track(range(0, len(right), _COLUMNS), "Ranking every token"):
        tile = right[first : first + _COLUMNS]
        # In most heads nearly every row is beaten often enough in the first tile, and drops out.
        for rows in ids[rivals < most].split(_ROWS):
            values = linear(left[rows], tile)
            inside = (rows >= first) & (rows < first + len(tile))
            values[inside, rows[inside] - first] = -torch.inf
            rivals[rows] += values.ge_(own[rows, None]).sum(-1).long()
    return rivals.clamp(max=most)
