"""Means and covariances, summed in float64 over rows that arrive in batches."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import wide


class Moments:
    def __init__(self) -> None:
        self._count = 0
        self._total: Any = 0
        self._outer: Any = 0

    def add(self, rows: Float[Tensor, "*group row width"]) -> None:
        rows = wide(rows)
        self._count += rows.shape[-2]
        self._total += rows.sum(-2)
        self._outer += rows.mT @ rows

    def second(self) -> Float[Tensor, "*group width width"]:
        return self._outer / self._count

    def covariance(self) -> Float[Tensor, "*group width width"]:
        mean = self._total / self._count
        return self.second() - mean[..., None] * mean[..., None, :]
