"""Every edge's composition score, and where the scores came from."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.results import Result
from circuits.engine.composition import BASELINE_SEED
from circuits.models.architecture import Architecture
from circuits.scores.table import Cell, PerEdge, edge_frame

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class FromModel(Result):
    """A result that says which model it came from."""

    model: str
    fingerprint: str
    arch: Architecture

    @property
    def n_layers(self) -> int:
        return self.arch.n_layers

    @property
    def n_heads(self) -> int:
        return self.arch.n_heads

    def origin(self) -> dict[str, Any]:
        """What a graph stores about its model. Other tools' formats need the shape."""
        names = ("model", "fingerprint", "n_layers", "n_heads")
        shape = {"d_model": self.arch.d_model, "parallel_attn_mlp": self.arch.parallel}
        return {name: getattr(self, name) for name in names} | shape


@dataclass(frozen=True, eq=False, repr=False)
class Scores(FromModel):
    """Tensors are on the CPU, indexed by (writer, reader, kind), and NaN where there is no edge.

    A head's index is `layer * n_heads + head`, and the kinds are Q, K, V.
    """

    measure: str
    values: PerEdge
    z: PerEdge | None  # for measures whose null has a closed form
    null: Float[Tensor, "pair"]  # the scores of random heads; empty where the baseline is 0
    settings: dict[str, Any]  # whatever else changes the numbers
    notes: tuple[str, ...]  # what the scores of this model leave out

    def __repr__(self) -> str:
        return f"<Scores of {self.model}: {self.measure}, baseline {self.baseline:.4f}>"

    @property
    def baseline(self) -> float:
        return float(self.null.double().mean()) if len(self.null) else 0.0

    @cached_property
    def excess(self) -> PerEdge:
        return self.values.double() - self.baseline

    @property
    def strength(self) -> PerEdge:
        """What a graph selects edges by."""
        return self.excess

    def frame(self) -> "pd.DataFrame":
        return edge_frame(
            self.n_layers,
            self.n_heads,
            score=self.values,
            baseline=self.baseline,
            excess=self.excess,
            z=torch.nan if self.z is None else self.z,
        )

    def record(self) -> dict[str, Any]:
        """What a graph stores, so that its scores can be repeated."""
        measure = {"measure": self.measure, "baseline": self.baseline, "seed": BASELINE_SEED}
        notes = {"notes": list(self.notes)} if self.notes else {}
        return self.origin() | measure | self.settings | notes

    def edge_records(self, cells: list[Cell]) -> list[dict[str, Any]]:
        """What a graph stores on each of these edges."""
        index = tuple(torch.tensor(cells, dtype=torch.long).view(-1, 3).T)
        columns = {"score": self.values, "excess": self.excess, "z": self.z}
        lists = {name: t[index].tolist() for name, t in columns.items() if t is not None}
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
