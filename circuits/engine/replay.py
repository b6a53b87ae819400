"""Runs a layer from its weights: norm, q, k, v, positions, softmax, MLP.

These are pure functions with no hooks, so threads can share a model and a run can start at any
layer. Prompts are padded on the right, where no real token can see the padding.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.engine.weights import Attention, Block, soft_cap

Resid = Float[Tensor, "batch pos d_model"]
PerHead = Float[Tensor, "batch head pos d_head"]


@dataclass(frozen=True)
class HeadStates:
    """One layer's heads on a batch. Grouped keys and values are repeated for each query head."""

    q: PerHead  # q and k are normed and turned, ready for their product
    k: PerHead
    v: PerHead
    pattern: Float[Tensor, "batch head query key"]
    z: PerHead


def project(attention: Attention, kind: str, normed: Resid) -> Float[Tensor, "batch pos width"]:
    """The linear step from the normed input to all heads' q, k or v."""
    if attention.positions is not None and kind != "V":
        normed = normed + attention.positions[: normed.shape[-2]]
    return attention.projection(kind)(normed)


def finish(
    attention: Attention, kind: str, projected: Float[Tensor, "... pos width"]
) -> Float[Tensor, "... head pos d_head"]:
    """Splits a projection into heads, after any q/k norm and rotary positions."""
    norm = attention.inner_norm(kind)
    if norm.gain is not None:
        projected = norm(projected.unflatten(-1, (-1, len(norm.gain)))).flatten(-2)
    x = projected.unflatten(-1, (-1, attention.d_head)).transpose(-2, -3)
    if attention.rotary is not None and kind != "V":
        x = attention.rotary(x, torch.arange(x.shape[-2], device=x.device))
    return per_query_head(attention, x)


def per_query_head(
    attention: Attention, x: Float[Tensor, "... group rows columns"]
) -> Float[Tensor, "... head rows columns"]:
    repeats = attention.n_heads // x.shape[-3]
    return x if repeats == 1 else x.repeat_interleave(repeats, dim=-3)


def visible(attention: Attention, length: int, device: torch.device) -> Bool[Tensor, "query key"]:
    """Which keys each query may see. It comes from positions, never from the scores' values."""
    positions = torch.arange(length, device=device)
    distance = positions[:, None] - positions
    return (distance >= 0) & (distance < (attention.window or length))


def raw_scores(
    attention: Attention, q: Float[Tensor, "... query d_head"], k: Float[Tensor, "... key d_head"]
) -> Float[Tensor, "... query key"]:
    """Scaled q·k, before the soft cap and the mask."""
    return (q @ k.mT).mul_(attention.scale)


def softmax(
    attention: Attention, scores: Float[Tensor, "*cells"], seen: Bool[Tensor, "..."]
) -> Float[Tensor, "*cells"]:
    """The pattern from raw scores whose last axis is the key. Overwrites `scores`."""
    # Only −∞ is a safe mask: Pythia's real scores reach −170,000.
    mask = torch.zeros_like(seen, dtype=scores.dtype).masked_fill_(~seen, -torch.inf)
    return soft_cap(scores, attention.cap).add_(mask).softmax(-1)


def attend(attention: Attention, resid: Resid) -> HeadStates:
    normed = attention.norm(resid)
    q, k, v = (finish(attention, kind, project(attention, kind, normed)) for kind in "QKV")
    return attend_with(attention, q, k, v)


def attend_with(attention: Attention, q: PerHead, k: PerHead, v: PerHead) -> HeadStates:
    seen = visible(attention, q.shape[-2], q.device)
    pattern = softmax(attention, raw_scores(attention, q, k), seen)
    return HeadStates(q, k, v, pattern, pattern @ v)


def combine(attention: Attention, z: PerHead) -> tuple[Resid, Float[Tensor, "batch 1 pos 1"]]:
    """What the heads add to the residual stream, and the scale of any norm after their sum.

    A head's own output is `(z / scale) @ attention.output_weights()[head]`. We call `z / scale`
    what it *writes*; ablations replace that.
    """
    total = attention.o(z.transpose(-2, -3).flatten(-2))
    return attention.post_norm(total), attention.post_norm.scale(total).unsqueeze(-3)


def finish_layer(
    block: Block, resid: Resid, z: PerHead, rewrite: Callable[[PerHead], PerHead] | None = None
) -> tuple[Resid, PerHead]:
    """The layer's output and what its heads wrote, given their `z`.

    `rewrite` returns a replacement for what they wrote, for everything downstream.
    """
    added, scale = combine(block.attention, z)
    written = z if block.attention.post_norm.kind == "none" else z / scale
    if rewrite is not None:
        change = (rewrite(written) - written).transpose(-2, -3).flatten(-2)
        added = added + change @ block.attention.output_weights().flatten(0, 1)
    if block.mlp is not None and block.mlp.parallel:
        # In the model's own order: Pythia's later layers magnify a change of rounding to 1e-3.
        return block.mlp(resid) + added + resid, written
    out = resid + added
    return out if block.mlp is None else out + block.mlp(out), written


def run_layer(
    block: Block, resid: Resid, rewrite: Callable[[PerHead], PerHead] | None = None
) -> tuple[Resid, PerHead]:
    return finish_layer(block, resid, attend(block.attention, resid).z, rewrite)
