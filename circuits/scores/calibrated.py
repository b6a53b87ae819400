"""`calibrated`: the share of what a reader reads, on real text, that comes from one writer.

It is `√(tr(C_o B M Bᵀ) / tr(C B M Bᵀ))`. `C` is the covariance of the reader's normed input and
`C_o` that of the writer's part of it. `M` weighs what `B` leads to: the input's covariance for Q,
its second moment for K, and the unembedding's covariance for V.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.core.devices import GB, shrinking, wide
from circuits.core.parts import KINDS
from circuits.core.progress import portion, track
from circuits.engine import pairs
from circuits.engine.attention import Resid
from circuits.engine.factors import psd_root
from circuits.engine.folding import FoldedHeads, fold
from circuits.engine.loop import LayerState, forward
from circuits.engine.moments import Moments
from circuits.models.memory import memory_budget
from circuits.models.model import Model
from circuits.scores.from_weights import room_for_factors, row_covariance

Sample = tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]
"""Tokens, and which of them count. Position 0 should not: its activations are huge."""


@dataclass
class _Usage:
    """At one reader layer: its normed input, and what each earlier head wrote, on that scale."""

    inputs: Moments
    written: list[Moments]  # by layer


def score_calibrated(
    model: Model, samples: Sequence[Sample], distance: int
) -> Float[Tensor, "writer reader kind"]:
    budget = min(room_for_factors(model), memory_budget(model.device, GB))
    usage = [_Usage(Moments(), [Moments() for _ in range(n)]) for n in range(model.arch.n_layers)]
    with portion(0, 0.5):
        for sample in track(samples, "Reading the calibration text"):
            _observe(model, sample, usage)
    with portion(0.5, 1):
        return shrinking(lambda scratch: _shares(model, usage, distance, scratch), budget).cpu()


def _observe(model: Model, sample: Sample, usage: list[_Usage]) -> None:
    tokens, counted = sample
    last = model.arch.n_layers - 1
    written: list[Float[Tensor, "head token d_head"]] = []

    def read(layer: int, resid: Resid) -> None:
        norm, resid = model.attention(layer).norm, resid[counted]
        scale = norm.scale(resid)
        usage[layer].inputs.add(norm.centre(resid) / scale)
        for moments, heads in zip(usage[layer].written, written, strict=True):
            moments.add(heads / scale)

    def capture(state: LayerState) -> None:
        if state.layer:
            read(state.layer, state.resid)
        written.append(state.heads.written.transpose(0, 1)[:, counted])

    read(last, forward(model.network, tokens, capture, last).resid)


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
