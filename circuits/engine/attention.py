"""The arithmetic of one layer's heads: projections, attention, and what they write.

These are pure functions of weights and activations, so threads can share a model. Tokens are always
on the last axis but one, and heads on the axis before it. Any axes in front are carried along.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.core.parts import KINDS
from circuits.engine.products import product
from circuits.engine.weights import Attention, soft_cap

Resid = Float[Tensor, "... token d_model"]
PerHead = Float[Tensor, "... _head _token d_head"]
Positions = Int[Tensor, "token"]
Heads = Int[Tensor, "_chosen"]
"""Some of a layer's heads, distinct and in rising order."""
Places = tuple[Tensor, Tensor]
"""The positions of the queries and of the keys, each by prompt."""

_CELLS = 2**22  # of a mask or a pattern at once


class QKV(NamedTuple):
    """Queries and keys are normed and rotated. Grouped keys and values are repeated by head."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class HeadStates:
    """A head's output is `written @ attention.output_weights()[head]`. Ablations replace that."""

    qkv: QKV
    z: Tensor
    written: Tensor  # `z`, over the scale of any norm that follows the sum of heads
    added: Tensor  # to the residual stream, by all the heads and the layer's bias


def project(
    attention: Attention, kind: str, normed: Resid, positions: Positions
) -> Float[Tensor, "... token width"]:
    """The linear step from the normed input to all heads' q, k or v."""
    return attention.projection(kind)(_with_positions(attention, kind, normed, positions))


def split_heads(
    attention: Attention,
    kind: str,
    projected: Float[Tensor, "... token width"],
    positions: Positions,
) -> PerHead:
    """A projection by head, after any norm on q or k and any rotary positions."""
    norm = attention.inner_norm(kind)
    if norm.gain is not None:
        projected = norm(projected.unflatten(-1, (-1, len(norm.gain)))).flatten(-2)
    by_head = projected.unflatten(-1, (-1, attention.d_head)).transpose(-2, -3)
    return per_query_head(attention, _rotate(attention, kind, by_head, positions))


def project_all(attention: Attention, resid: Resid, positions: Positions) -> QKV:
    """Every head reads the same residual stream."""
    normed = attention.norm(resid)
    projected = ((kind, project(attention, kind, normed, positions)) for kind in KINDS)
    return QKV(*(split_heads(attention, kind, x, positions) for kind, x in projected))


def project_each(
    attention: Attention,
    kind: str,
    heads: Heads,
    inputs: Float[Tensor, "... chosen token d_model"] | Float[Tensor, "token d_model"],
    positions: Positions,
) -> PerHead:
    """Each of `heads` reads an input of its own, even where a group of heads shares its weights."""
    normed = attention.norm(inputs)
    linear, norm, width = attention.projection(kind), attention.inner_norm(kind), attention.d_head
    if norm.gain is not None and len(norm.gain) != width:  # its scale is taken over all heads
        every = split_heads(attention, kind, project(attention, kind, normed, positions), positions)
        return every[..., torch.arange(len(heads), device=heads.device), heads, :, :]
    weight = linear.weight.unflatten(0, (-1, width))
    groups = heads // (attention.n_heads // len(weight))
    read = _with_positions(attention, kind, normed, positions)
    x = _by_group(read, weight, groups, attention, linear.fast)
    if linear.bias is not None:
        x = x + linear.bias.view(-1, 1, width)[groups]
    return _rotate(attention, kind, norm(x), positions)


def _by_group(
    x: Resid,
    weight: Float[Tensor, "group d_head d_model"],
    groups: Heads,
    attention: Attention,
    fast: bool,
) -> PerHead:
    """Autograd would keep a copy of the chosen weights, so a CPU takes them where they lie."""
    if x.is_cpu and x.requires_grad and len(groups) < attention.n_heads:
        inputs = x.unbind(-3) if x.ndim > 2 else [x] * len(groups)
        pairs = zip(inputs, groups.tolist(), strict=True)
        return torch.stack([product(own, weight[group].T, fast) for own, group in pairs], -3)
    shared = len(weight) < attention.n_heads
    return product(x, (weight[groups] if shared else some_heads(weight, groups)).mT, fast)


def _with_positions(attention: Attention, kind: str, normed: Resid, positions: Positions) -> Resid:
    """A shortformer adds its position embeddings to the inputs of q and k alone."""
    plain = attention.positions is None or kind == "V"
    return normed if plain else normed + attention.positions[positions]  # type: ignore[index]


def _rotate(attention: Attention, kind: str, x: PerHead, positions: Positions) -> PerHead:
    return x if attention.rotary is None or kind == "V" else attention.rotary(x, positions)


def per_query_head(
    attention: Attention, x: Float[Tensor, "*batch group rows columns"]
) -> Float[Tensor, "*batch head rows columns"]:
    repeats = attention.n_heads // x.shape[-3]
    return x if repeats == 1 else x.repeat_interleave(repeats, dim=-3)


def some_heads(
    x: Float[Tensor, "*batch head rows columns"], heads: Heads | None
) -> Float[Tensor, "*batch chosen rows columns"]:
    """All of the heads, or None for them, need no copy."""
    if heads is None or len(heads) == x.shape[-3]:
        return x
    if x.stride(-2) == 1:  # a transposed matrix, which is copied eight times faster as it lies
        return x.movedim(-1, 0).index_select(-2, heads).movedim(0, -1)
    return x.index_select(-3, heads)


def put_heads(x: PerHead, heads: Heads, new: PerHead) -> PerHead:
    """A copy of `x` with these heads replaced. `new` may have more leading axes."""
    lead = _leading_shape((x, new), 3)
    return x.expand(*lead, -1, -1, -1).index_copy(-3, heads, new.expand(*lead, -1, -1, -1))


def _leading_shape(tensors: Iterable[Tensor], last: int) -> torch.Size:
    """Of all but their `last` axes, broadcast. `broadcast_shapes` would import SymPy."""
    nothing = (x.new_empty(*x.shape[:-last], 0) for x in tensors)
    return torch.broadcast_tensors(*nothing)[0].shape[:-1]


def sees(attention: Attention, distance: Int[Tensor, "*cells"]) -> Bool[Tensor, "*cells"]:
    """Whether a query may attend to a key this far before it. Scores never decide the mask."""
    causal = distance >= 0
    return causal if attention.window is None else causal & (distance < attention.window)


def visible(
    attention: Attention, length: int, device: torch.device, queries: Tensor | slice = slice(None)
) -> Bool[Tensor, "query key"]:
    positions = torch.arange(length, device=device, dtype=torch.int32)
    return sees(attention, positions[queries, None] - positions)


def raw_scores(
    attention: Attention,
    q: Float[Tensor, "... query d_head"],
    k: Float[Tensor, "... key d_head"],
    out: Tensor | None = None,
) -> Float[Tensor, "... query key"]:
    """Scaled q·k, before the soft cap and the mask."""
    return torch.matmul(q, k.mT, out=out).mul_(attention.scale)


def softmax(
    attention: Attention,
    scores: Float[Tensor, "*cells"],
    seen: Bool[Tensor, "..."],
    out: Tensor | None = None,
) -> Float[Tensor, "*cells"]:
    """The pattern from raw scores whose last axis is the key. Overwrites `scores`."""
    # Only −∞ is a safe mask: Pythia's real scores reach −170,000.
    mask = torch.zeros_like(seen, dtype=scores.dtype).masked_fill_(~seen, -torch.inf)
    return torch.softmax(soft_cap(scores, attention.cap).add_(mask), -1, out=out)


def pattern(
    attention: Attention, q: Float[Tensor, "... pos d_head"], k: Float[Tensor, "... pos d_head"]
) -> Float[Tensor, "... pos pos"]:
    """The attention pattern of whole prompts."""
    seen = visible(attention, q.shape[-2], q.device)
    return softmax(attention, raw_scores(attention, q, k), seen)


def attend(attention: Attention, qkv: QKV, places: Places | None, fused: bool = True) -> Tensor:
    """The heads' `z`. Without `places`, queries and keys are the same tokens of whole prompts.

    The fused kernel never holds the pattern, but cannot apply a soft cap. Whatever needs a mask or
    a pattern is done for some queries at a time, so that memory is linear in the length.
    """
    length, fused = qkv.q.shape[-2], fused and attention.cap is None
    if places is None and fused and (attention.window or length) >= length:
        return _fused(attention, qkv, None)
    queries, keys = places or (torch.arange(length, device=qkv.q.device),) * 2
    cells = keys.numel() if fused else qkv.k[..., 0].numel()
    step, found = max(1, _CELLS * (1 + 15 * qkv.q.is_cuda) // cells), []
    for q, at in zip(qkv.q.split(step, -2), queries.split(step, -1), strict=True):
        seen = sees(attention, at[..., None] - keys[..., None, :])
        if fused:
            found.append(_fused(attention, qkv._replace(q=q), seen))
        else:
            found.append(softmax(attention, raw_scores(attention, q, qkv.k), seen) @ qkv.v)
    return found[0] if len(found) == 1 else torch.cat(found, -2)


def _fused(attention: Attention, qkv: QKV, seen: Bool[Tensor, "... query key"] | None) -> Tensor:
    lead = _leading_shape(qkv, 2)
    q, k, v = (x.expand(*lead, -1, -1).reshape(-1, lead[-1], *x.shape[-2:]) for x in qkv)
    mask = None if seen is None else seen.view(1, -1, *seen.shape[-2:])
    z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=attention.scale)
    return z.view(*lead, *z.shape[-2:])


def combine(attention: Attention, z: PerHead) -> tuple[Resid, Float[Tensor, "... token 1"] | None]:
    """What the heads add to the residual stream, and the scale of any norm after their sum."""
    total = attention.o(z.transpose(-2, -3).flatten(-2))
    if attention.post_norm.kind == "none":
        return total, None
    return attention.post_norm(total), attention.post_norm.scale(total).unsqueeze(-3)


def write(attention: Attention, qkv: QKV, z: PerHead) -> HeadStates:
    added, scale = combine(attention, z)
    return HeadStates(qkv, z, z if scale is None else z / scale, added)


def rewrite(
    attention: Attention, states: HeadStates, heads: Heads | None, written: PerHead
) -> HeadStates:
    """The same layer, with these heads (or all) writing something else."""
    change = (written - some_heads(states.written, heads)).transpose(-2, -3).flatten(-2)
    added = states.added + change @ some_heads(attention.output_weights(), heads).flatten(0, 1)
    written = written if heads is None else put_heads(states.written, heads, written)
    return replace(states, written=written, added=added)
