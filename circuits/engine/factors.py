"""A head's d×d map as one m×d factor, which is all that a composition score can see of it.

For `M = aᵀ b`, `M Mᵀ = Fᵀ F` with `F = Lᵀ a` and `L Lᵀ = b bᵀ`; likewise from the other side.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import wide

Rows = Float[Tensor, "head d_head d_model"]
Square = Float[Tensor, "head d_head d_head"]

_SAFE_PIVOT = 1e-3  # under this share of its diagonal entry, a float32 pivot is mostly rounding
_RANK_CUTOFF = 1e-5  # of the largest singular value


@dataclass(frozen=True)
class Product:
    """The maps `aᵀ b` of some heads, scaled to unit Frobenius norm. A zero map stays zero."""

    a: Rows
    b: Rows
    mix_a: Square
    mix_b: Square
    core: Square  # symmetric; its eigenvalues are the map's squared singular values

    def side_a(self, out: Rows | None = None) -> Rows:
        """The factor as seen through `a`'s rows."""
        return torch.bmm(self.mix_a, self.a, out=out)

    def side_b(self, out: Rows | None = None) -> Rows:
        return torch.bmm(self.mix_b, self.b, out=out)

    def fourth_powers(self) -> Float[Tensor, "head"]:
        """Σσ⁴, whose inverse is the map's effective rank."""
        return self.core.square().sum((-2, -1))


def product(a: Rows, b: Rows) -> Product:
    (gram_a, root_a), (_, root_b) = _gram_and_root(a), _gram_and_root(b)
    if root_a.dtype != root_b.dtype:
        gram_a, root_a, root_b = wide(gram_a), wide(root_a), wide(root_b)
    core = root_b.mT @ gram_a @ root_b
    squared_norm = core.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None]
    unit = torch.where(squared_norm > 0, squared_norm.rsqrt(), 0.0)
    mix_a, mix_b, core = root_b.mT * unit, root_a.mT * unit, core * unit * unit
    return Product(a, b, mix_a.to(a), mix_b.to(a), core.to(a))


def psd_root(gram: Square) -> Square:
    """`L` with `L Lᵀ = gram`, also where that is singular. Give it float64."""
    root, failed = torch.linalg.cholesky_ex(gram)
    if gram.is_meta or not failed.any():
        return root
    values, vectors = torch.linalg.eigh(gram)
    return vectors * values.clamp(min=0).sqrt()[..., None, :]


def singular_values(factors: Rows) -> Float[Tensor, "head d_head"]:
    """In rising order."""
    return torch.linalg.eigvalsh(wide(factors @ factors.mT)).clamp(min=0).sqrt().to(factors)


def orthonormal(factors: Rows) -> Rows:
    """Factors of the same row spaces whose nonzero singular values are equal, at unit norm."""
    exact = wide(factors)
    values, vectors = torch.linalg.eigh(exact @ exact.mT)
    kept = values > _RANK_CUTOFF**2 * values[:, -1:]
    gains = torch.where(kept, (values * kept.sum(-1, keepdim=True)).rsqrt(), 0.0)
    return ((vectors * gains[:, None, :]).mT @ exact).to(factors)


def _gram_and_root(rows: Rows) -> tuple[Square, Square]:
    gram = rows @ rows.mT
    root, failed = torch.linalg.cholesky_ex(gram)
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    pivots = root.diagonal(dim1=-2, dim2=-1).square()
    sound = (pivots > _SAFE_PIVOT * diagonal) & (diagonal > 1e-12) & (diagonal < 1e12)
    if rows.is_meta or (sound.all() & ~failed.any()):
        return gram, root
    exact = wide(rows)
    gram = exact @ exact.mT
    return gram, psd_root(gram)
