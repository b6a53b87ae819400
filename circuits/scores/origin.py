"""Which model a result came from."""

from dataclasses import dataclass
from typing import Any

from circuits.core.results import Result
from circuits.models.architecture import Architecture


@dataclass(frozen=True, eq=False, repr=False)
class FromModel(Result):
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
