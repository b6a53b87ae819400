"""Inside one edge: which written direction meets which read one, and the channels that result.

With the writer's `A = UΣVᵀ` and the reader's `B = U'Σ'V'ᵀ`, the coupling is `σ_i σ'_j ⟨v_i, u'_j⟩`.
The channels are the singular vectors of `AB`. No d×d matrix is formed.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import wide

Rows = Float[Tensor, "d_head d_model"]

_DEAD = 1e-7  # a channel weaker than this, at unit norms, is float32's rounding


@dataclass(frozen=True)
class EdgeChannels:
    """With `A` and `B` at unit norm, `AB = inputs.T @ diag(strengths) @ outputs`."""

    coupling: Float[Tensor, "written read"]  # its Frobenius norm is the edge's score
    strengths: Float[Tensor, "channel"]  # strongest first
    inputs: Float[Tensor, "channel d_model"]  # what the writer reads
    outputs: Float[Tensor, "channel d_model"]  # the far side of the reader's map
    probes: Float[Tensor, "channel d_head"]  # `z @ probe` is the channel's signal in the writer's z
    carriers: Float[Tensor, "channel d_head"]  # the z that sends one unit of it, and nothing else

    def projector(self, channel: int) -> Float[Tensor, "d_head d_head"]:
        """`z @ projector` is the part of the writer's `z` that the reader gets by this channel."""
        return self.probes[channel].outer(self.carriers[channel])


def edge_channels(v: Rows, o: Rows, near: Rows, far: Rows) -> EdgeChannels:
    """For the writer's `A = v.T @ o` and the reader's `B = near.T @ far`.

    The writer's `z` is what meets `o`. Its two matrices may have more rows than the reader's.
    """
    v, o, near, far = map(wide, (v, o, near, far))
    (sources, writes, written), (read, reads, targets) = _svd(v, o), _svd(near, far)
    size = writes.norm() * reads.norm()
    unit = 1 / size if size else 0.0
    coupling = unit * writes[:, None] * (written @ read.T) * reads
    left, strengths, right = torch.linalg.svd(coupling, full_matrices=False)
    inputs, outputs = left.T @ sources, right @ targets
    # A channel's sign is arbitrary: fix it, so that every device names the same tokens.
    signs = inputs.gather(1, inputs.abs().argmax(1, keepdim=True)).sign()
    inputs, outputs = inputs * signs, outputs * signs
    gains = torch.where(strengths > _DEAD, unit / strengths, 0.0)
    probes = gains[:, None] * (outputs @ far.T @ near @ o.T)
    return EdgeChannels(coupling, strengths, inputs, outputs, probes, inputs @ v.T)


def bandwidth(strengths: Float[Tensor, "channel"]) -> float:
    """The effective number of channels, (Σs²)² / Σs⁴. Zero for a dead edge."""
    power = strengths[strengths > _DEAD].square()
    return float(power.sum().square() / power.square().sum()) if len(power) else 0.0


def _svd(a: Rows, b: Rows) -> tuple[Rows, Float[Tensor, "d_head"], Rows]:
    """Of `a.T @ b`, with the singular vectors as rows."""
    (basis_a, small_a), (basis_b, small_b) = torch.linalg.qr(a.T), torch.linalg.qr(b.T)
    left, values, right = torch.linalg.svd(small_a @ small_b.T)
    return (basis_a @ left).T, values, right @ basis_b.T
