"""`calibrated`: the share of what a reader reads, on real text, that comes from one writer.

It is `√(tr(C_o B M Bᵀ) / tr(C B M Bᵀ))`. `C` is the covariance of the reader's normed input and
`C_o` that of the writer's part of it. `M` weighs what `B` leads to: the input's covariance for Q,
its second moment for K, and the unembedding's covariance for V. Position 0 is left out, since its
activations are huge. `responsive` weighs that share by how strongly the reader responds.
"""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.devices import GB, shrinking, wide
from circuits.core.parts import KINDS
from circuits.core.progress import portion, track
from circuits.engine import pairs
from circuits.engine.attention import Resid, attend, project, split_heads
from circuits.engine.factors import psd_root
from circuits.engine.folding import FoldedHeads, fold
from circuits.engine.loop import LayerState, forward
from circuits.engine.moments import Moments
from circuits.engine.plan import Plan
from circuits.engine.responses import LocalEffects, Response
from circuits.engine.weights import Norm
from circuits.models.memory import memory_budget
from circuits.models.model import Model
from circuits.scores.from_weights import room_for_factors, row_covariance
from circuits.scores.table import PerEdge
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.task import Task

_TOKENS = 1024  # in a batch of `responsive`, which draws its noise from within one
_NUDGE = 0.05


@dataclass
class _Usage:
    """At one reader layer: its normed input, and what each earlier head wrote, on that scale."""

    inputs: Moments
    written: list[Moments]  # by layer


def score_calibrated(
    model: Model, task: Task, distance: int
) -> Float[Tensor, "writer reader kind"]:
    budget = min(room_for_factors(model), memory_budget(model.device, GB))
    usage = [_Usage(Moments(), [Moments() for _ in range(n)]) for n in range(model.arch.n_layers)]
    with portion(0, 0.5):
        label, work = "Reading the calibration text", partial(_observe, model)
        for _, (readers, written) in map_batches(model, task, work, plain=True, label=label):
            for reader, (normed, scale) in zip(usage[1:], readers, strict=True):
                reader.inputs.add(normed)
                for moments, heads in zip(reader.written, written, strict=False):
                    moments.add(heads / scale)
            readers.clear()  # or the loop would hold them while the next batch is run
            written.clear()
    with portion(0.5, 1):
        return shrinking(lambda scratch: _shares(model, usage, distance, scratch), budget).cpu()


def _observe(
    model: Model, batch: Batch, _: Plan
) -> tuple[list[tuple[Tensor, Tensor]], list[Float[Tensor, "head token d_head"]]]:
    """Each later layer's normed input with the norm's scale, and what each earlier one wrote."""
    counted, last, readers = batch.after_first, model.arch.n_layers - 1, []

    def read(norm: Norm, resid: Resid) -> None:
        scale = norm.scale(resid[counted])
        readers.append((norm.centre(resid[counted]) / scale, scale))

    def capture(state: LayerState) -> Tensor:
        if state.layer:
            read(state.block.attention.norm, state.resid)
        return state.heads.written.transpose(0, 1)[:, counted]

    done = forward(model.network, batch.tokens, capture, last)
    read(model.attention(last).norm, done.resid)
    return readers, done.captured


def _shares(
    model: Model, usage: list[_Usage], distance: int, scratch: int
) -> Float[Tensor, "writer reader kind"]:
    n, layers, end = model.arch.n_heads, range(model.arch.n_layers), model.network.unembedding
    logits = row_covariance(
        lambda ids: end.norm.fold(end.linear.weight[ids]), model.vocabulary.size
    )
    outputs = [model.attention(layer).output_weights() for layer in layers[:-1]]
    values = torch.full((len(layers) * n, len(layers) * n, 3), torch.nan, device=model.device)
    room = values.new_empty(len(layers) - 1, n, model.arch.d_head, model.arch.d_model)
    for layer in track(layers[1:], "Scoring every pair of heads"):
        readers = _readers(fold(model.attention(layer), distance), usage[layer].inputs, logits)
        for earlier, written in enumerate(usage[layer].written):
            roots = psd_root(written.covariance()).to(room)
            torch.bmm(roots.mT, outputs[earlier], out=room[earlier])
        writers = room[:layer].flatten(0, 1)
        job = pairs.Job(writers, readers, [pairs.Span(0, 3 * n, layer * n)], scratch)
        values[: layer * n, layer * n : (layer + 1) * n] = (
            pairs.direct(job, pairs.coupling_norms).unflatten(1, (3, n)).mT
        )
    return values


def _readers(
    heads: FoldedHeads, inputs: Moments, logits: Float[Tensor, "d_model d_model"]
) -> pairs.Readers:
    """Factors of `B M Bᵀ`, scaled so that the whole input reads as 1."""
    covariance, factors = inputs.covariance(), heads.q.new_empty(len(KINDS), *heads.q.shape)
    metrics = covariance, inputs.second(), logits
    for kind, metric, out in zip(KINDS, metrics, factors, strict=True):
        # Contiguous, or a product would copy the d×d matrix for every head.
        near, far = (wide(x.contiguous()) for x in heads.reading(kind))
        factor = psd_root(far @ metric @ far.mT).mT @ near
        total = (factor @ covariance).mul_(factor).sum((-2, -1), keepdim=True)
        out.copy_(factor.mul_(torch.where(total > 0, total.rsqrt(), 0.0)))
    return factors.flatten(0, 1)


def responsive(calibrated: PerEdge, model: Model, task: Task) -> PerEdge:
    """Each share, times the change in the reader's output for a unit change in that input."""
    generator = torch.Generator().manual_seed(0)

    def nudge(batch: Batch, _: Plan) -> Float[Tensor, "batch head kind"]:
        counted = batch.after_first
        order = torch.randperm(int(counted.sum()), generator=generator).to(model.device)
        done = forward(model.network, batch.tokens, partial(_gains, counted=counted, order=order))
        return torch.cat(done.captured, 1)

    label = "Measuring how each head responds"
    found = map_batches(model, task, nudge, tokens=lambda _: _TOKENS, plain=True, label=label)
    return calibrated * torch.cat([gains for _, gains in found]).mean(0).cpu()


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
