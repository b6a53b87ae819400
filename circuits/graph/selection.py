"""Which edges a graph keeps."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import KINDS
from circuits.scores.table import PerEdge

DEFAULT_EDGES = 60
Kept = Bool[Tensor, "writer reader kind"]


@dataclass(frozen=True)
class Selection:
    """Each rule narrows the graph, in this order. Ties go to the earlier head."""

    kinds: Sequence[str] | None = None
    layers: tuple[int, int] | None = None  # both heads lie from the first to the last of these
    threshold: float | None = None  # the least strength
    top_k: int | None = None  # the strongest, for each reader and kind
    edges: int | None = None  # the strongest in all
    standout: int | None = None  # those of positive strength that stand out most

    def __post_init__(self) -> None:
        for kind in self.kinds or ():
            check_choice("kind", kind, KINDS)
        if self.layers is not None:
            if len(self.layers) != 2:
                raise InputError(f"Give the layers as (first, last), not {self.layers!r}.")
            check_count("The first layer", self.layers[0], 0)
            check_count("The last layer", self.layers[1], self.layers[0])
        threshold = self.threshold
        if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise InputError(f"The threshold must be a finite number, not {threshold!r}.")
        for name in ("top_k", "edges", "standout"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)

    def record(self) -> dict[str, Any]:
        plain = {"kinds": list, "layers": lambda pair: [*map(int, pair)], "threshold": float}
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: plain.get(name, int)(value) for name, value in given.items()}  # type: ignore[operator]

    def keep(self, strength: PerEdge, n_heads: int) -> Kept:
        kept = ~strength.isnan()
        if self.kinds is not None:
            kept &= torch.tensor([kind in self.kinds for kind in KINDS])
        if self.layers is not None:
            layer = torch.arange(len(strength)) // n_heads
            kept &= ((layer >= self.layers[0])[:, None] & (layer <= self.layers[1]))[..., None]
        if self.threshold is not None:
            kept &= strength >= self.threshold
        if self.top_k is not None:
            kept = highest(strength, kept, self.top_k)
        if self.edges is not None:
            kept = highest(strength.flatten(), kept.flatten(), self.edges).view_as(kept)
        if self.standout is not None:
            kept &= strength > 0
            kept = highest(standout(strength).flatten(), kept.flatten(), self.standout).view_as(
                kept
            )
        return kept


def standout(strength: PerEdge) -> PerEdge:
    """How far an edge stands out at both its ends, in standard deviations.

    It is standardised among its reader's inputs and among its writer's outputs, of its own kind,
    and the smaller counts. So a head that composes with everything leads nothing.
    """

    def standardised(dim: int) -> PerEdge:
        deviation = strength - strength.nanmean(dim, keepdim=True)
        spread = deviation.square().nanmean(dim, keepdim=True).sqrt()
        return torch.where(spread > 0, deviation / spread, deviation)

    return standardised(0).minimum(standardised(1))


def highest(values: Tensor, kept: Tensor, count: int) -> Tensor:
    """Of those kept, the `count` highest along the first axis; the earlier wins a tie."""
    if count == 0 or count >= len(values):
        return kept & (count > 0)
    values = values.masked_fill(~kept, -torch.inf)
    least = values.topk(count, dim=0).values[-1]
    above, tied = values > least, (values == least) & kept
    return above | (tied & (tied.cumsum(0) <= count - above.sum(0)))
