"""`responsive`: the `calibrated` share, weighed by how strongly the reader responds."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.parts import KINDS
from circuits.core.progress import Progress, track
from circuits.engine import replay
from circuits.engine.edges import Gauge, Response
from circuits.engine.weights import Attention
from circuits.models.model import Model
from circuits.scores.calibrated import Sample
from circuits.scores.table import PerEdge

_NUDGE = 0.05


def responsive(
    calibrated: PerEdge, model: Model, samples: Sequence[Sample], progress: Progress
) -> PerEdge:
    """Each share, times the change in the reader's output for a unit change in that input."""
    generator, gains = torch.Generator().manual_seed(0), []
    for tokens, counted in track(samples, progress, "Measuring how each head responds"):
        resids = model.trace(tokens, stop=model.arch.n_layers - 1).resid
        order = torch.randperm(int(counted.sum()), generator=generator).to(model.device)
        layers = [_gains(model.attention(i), x, counted, order) for i, x in enumerate(resids)]
        gains.append(torch.cat(layers, 1))
    return calibrated * torch.cat(gains).mean(0).cpu()


def _gains(
    attention: Attention, resid: replay.Resid, counted: Bool[Tensor, "batch pos"], order: Tensor
) -> Float[Tensor, "batch head kind"]:
    """Nudges each position by another's departure from the mean: noise shaped like real input."""
    clean, nudged = replay.attend(attention, resid), attention.norm(resid).clone()
    rows = nudged[counted]
    nudged[counted] += _NUDGE * (rows[order] - rows.mean(0))
    gauge, changes = Gauge(attention, clean.z, counted), []
    for kind in KINDS:
        inputs = {"Q": clean.q, "K": clean.k, "V": clean.v}
        inputs[kind] = replay.finish(attention, kind, replay.project(attention, kind, nudged))
        moved = (replay.attend_with(attention, *inputs.values()).z - clean.z) @ gauge.basis
        changes.append(gauge.measure(Response(None, moved[..., None, :]))[1])
    return torch.cat(changes, -1) / _NUDGE
