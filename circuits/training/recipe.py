"""What a user chooses about a training run. Imports no torch, for `--help`'s sake."""

import math
from dataclasses import dataclass
from numbers import Real

from circuits.core.errors import InputError, check_choice, check_count

POSITIONS = ("shortformer", "learned", "rotary")
DATA = ("chains", "repeats")
LIMITS = {"layers": 12, "heads": 32, "width": 1024, "steps": 1_000_000}
MAX_SEED = 2**32 - 1

_INTERVALS = 30  # between checkpoints


@dataclass(frozen=True)
class Recipe:
    """An attention-only model without norms or biases, and its training. The default is `toy`."""

    layers: int = 2
    heads: int = 4
    width: int = 64  # of the residual stream; the heads share it equally
    positions: str = "shortformer"
    data: str = "chains"
    learning_rate: float = 5e-3
    init_scale: float = 0.02  # the weights' standard deviation; embeddings start at 1
    steps: int = 1200
    seed: int = 0

    def __post_init__(self) -> None:
        for name, most in LIMITS.items():
            check_count(name, getattr(self, name), most=most)
        check_count("seed", self.seed, least=0, most=MAX_SEED)
        check_choice("kind of positions", self.positions, POSITIONS)
        check_choice("data", self.data, DATA)
        for name in ("learning_rate", "init_scale"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not (
                0 < float(value) <= 100 and math.isfinite(value)
            ):
                raise InputError(f"{name} must be above 0 and at most 100, not {value!r}.")
            object.__setattr__(self, name, float(value))
        for name in (*LIMITS, "seed"):  # NumPy's numbers are not JSON
            object.__setattr__(self, name, int(getattr(self, name)))
        unit = self.heads * (2 if self.positions == "rotary" else 1)
        if self.width % unit:
            raise InputError(
                f"A width of {self.width} cannot be shared by {self.heads} heads with "
                f"{self.positions} positions. Choose a multiple of {unit}."
            )

    @property
    def d_head(self) -> int:
        return self.width // self.heads

    @property
    def checkpoint_steps(self) -> list[int]:
        """Spaced as squares, so half of them fall in the first quarter of the run."""
        return sorted({round(self.steps * (i / _INTERVALS) ** 2) for i in range(_INTERVALS + 1)})
