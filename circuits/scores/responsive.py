"""`responsive`: the `calibrated` share, weighed by how strongly the reader responds."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.parts import KINDS
from circuits.core.progress import track
from circuits.engine.attention import attend, project, split_heads
from circuits.engine.loop import LayerState, forward
from circuits.engine.responses import LocalEffects, Response
from circuits.models.model import Model
from circuits.scores.calibrated import Sample
from circuits.scores.table import PerEdge

_NUDGE = 0.05


def responsive(calibrated: PerEdge, model: Model, samples: Sequence[Sample]) -> PerEdge:
    """Each share, times the change in the reader's output for a unit change in that input."""
    generator, gains = torch.Generator().manual_seed(0), []
    for tokens, counted in track(samples, "Measuring how each head responds"):
        order = torch.randperm(int(counted.sum()), generator=generator).to(model.device)
        done = forward(model.network, tokens, partial(_gains, counted=counted, order=order))
        gains.append(torch.cat(done.captured, 1))
    return calibrated * torch.cat(gains).mean(0).cpu()


def _gains(
    state: LayerState, counted: Bool[Tensor, "batch pos"], order: Tensor
) -> Float[Tensor, "batch head kind"]:
    """Nudges each position by another's departure from the mean: noise shaped like real input."""
    attention, clean = state.block.attention, state.heads
    nudged = attention.norm(state.resid).clone()
    positions = torch.arange(nudged.shape[-2], device=nudged.device)
    rows = nudged[counted]
    nudged[counted] += _NUDGE * (rows[order] - rows.mean(0))
    local, changes = LocalEffects(attention, clean.z, counted), []
    for kind in KINDS:
        new = split_heads(attention, kind, project(attention, kind, nudged, positions), positions)
        z = attend(attention, clean.qkv._replace(**{kind.lower(): new}), None)
        changes.append(
            local.measure(Response(None, ((z - clean.z) @ local.basis)[..., None, :]))[1]
        )
    return torch.cat(changes, -1) / _NUDGE
