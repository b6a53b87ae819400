"""What one layer's heads compute when a writer's output is changed in one of their inputs.

No forward pass is needed. The new q, k or v is the old one plus `Δz (W_O W_reader)`, over a norm
scale that follows from `‖r‖²`, `⟨r, Δ⟩` and `‖Δ‖²`. Then only the attention is run again. Each
(writer, head) pair in a result is an edge ablated on its own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.devices import wide
from circuits.core.parts import KINDS
from circuits.engine import attention as heads
from circuits.engine.attention import QKV, PerHead, Resid
from circuits.engine.factors import psd_root
from circuits.engine.loop import Source
from circuits.engine.outputs import Outputs
from circuits.engine.products import input_type, linear
from circuits.engine.weights import Attention, Linear, widen

PerEdge = Float[Tensor, "batch head writer"]

_STREAMS = 8  # of a batch, the most that `_growth` copies at once


@dataclass(frozen=True)
class Changes:
    """Ablating writer `w` adds `delta[w] @ rows[w]` to the residual stream.

    Positions come before prompts. A head's rows for all writers and positions are then evenly
    spaced in memory, and its attention reads them where they are.
    """

    delta: Float[Tensor, "writer pos batch d_head"]
    rows: Float[Tensor, "writer d_head d_model"]  # centred, if the readers' norm centres
    growth: Float[Tensor, "writer layer pos batch"]  # of `‖r‖²`; unspecified up to its own layer

    @classmethod
    def of(
        cls,
        source: Source,
        clean: Outputs,
        replacement: Outputs,
        where: Bool[Tensor, "batch pos"],
    ) -> "Changes":
        """For the layers from 0 whose heads `clean` holds, ablated at the tokens in `where`."""
        first, count, depth = clean.heads[0], len(clean.heads), source.n_layers
        batch, n_heads, length, d_head = first.shape
        delta = first.new_empty(count, n_heads, length, batch, d_head)
        rows = first.new_empty(count, n_heads, d_head, clean.resids[0].shape[-1])
        growth = first.new_empty(depth, count, n_heads, length, batch)
        for layer, written in clean.heads.items():
            attention = source.block(layer).attention
            change = (replacement.heads[layer] - written).transpose(0, 1) * where[..., None]
            delta[layer] = change.transpose(1, 2)
            rows[layer] = attention.norm.centre(attention.output_weights())
            if later := [clean.resids[each].flatten(0, 1) for each in range(layer + 1, depth)]:
                grown = _growth(change.flatten(1, 2), rows[layer], later)
                growth[layer + 1 :, layer] = grown.unflatten(-1, (batch, length)).mT
        return cls(delta.flatten(0, 1), rows.flatten(0, 1), growth.flatten(1, 2).transpose(0, 1))

    def __len__(self) -> int:
        return len(self.delta)

    def __getitem__(self, writers: slice | Tensor) -> "Changes":
        return Changes(self.delta[writers], self.rows[writers], self.growth[writers])


def _growth(
    change: Float[Tensor, "head token d_head"],
    rows: Float[Tensor, "head d_head d_model"],
    resids: Sequence[Float[Tensor, "token d_model"]],
) -> Float[Tensor, "layer head token"]:
    """`2⟨r, Δ⟩ + ‖Δ‖²`. Each `Δ` is formed once, and meets every later layer's `r`."""
    n_heads, tokens, _ = change.shape
    growth = change.new_empty(len(resids), n_heads, tokens)
    step = max(1, _STREAMS * tokens // (n_heads + len(resids)))
    for some in (slice(first, first + step) for first in range(0, tokens, step)):
        added = change[:, some] @ rows
        along = torch.stack([resid[some] for resid in resids], 1) @ added.permute(1, 2, 0)
        size = torch.linalg.vector_norm(added, dim=-1).square()
        growth[..., some] = 2 * along.permute(1, 2, 0) + size
    return growth


class Response(NamedTuple):
    """Ablated minus clean. A V edge leaves the pattern as it was."""

    pattern: Float[Tensor, "batch head query writer key"] | None
    z: Float[Tensor, "batch head query writer d_head"]


class Readers:
    """One layer's heads on a clean batch, ready to have their inputs changed.

    Two arrays take turns to hold each step's result, so a response lasts only until the next.
    """

    def __init__(
        self, attention: Attention, layer: int, resid: Resid, qkv: QKV, fast: bool = False
    ) -> None:
        self.attention, self._layer, self._qkv, self._fast = attention, layer, qkv, fast
        self._pattern = heads.pattern(attention, qkv.q, qkv.k)
        self._positions = torch.arange(resid.shape[-2], device=resid.device)
        self._mean_square = attention.norm.centre(resid).square().mean(-1).T
        self._scale = attention.norm.scale_from(self._mean_square)
        self._seen = heads.visible(attention, resid.shape[-2], resid.device)
        self._normed = attention.norm(resid)
        self._arrays = [resid.new_empty(0), resid.new_empty(0)]

    def responses(self, kind: str, chunks: Iterable[Changes]) -> Iterator[Response]:
        """To each chunk of writers, in one of the heads' inputs."""
        attention, normed, positions = self.attention, self._normed, self._positions
        folded = attention.norm.fold(attention.projection(kind).weight)
        folded = folded.to(input_type(folded, min(folded.shape), self._fast))
        projected = self._clean_projection(kind).contiguous()
        # What the norm's scale divides: all but the biases and any shortformer positions.
        constant = heads.project(attention, kind, attention.norm(0 * normed[:1]), positions)
        scaled_part = projected - constant.transpose(0, 1)
        for changes in chunks:
            new = self._project(changes, folded, projected, scaled_part)
            by_head = heads.split_heads(attention, kind, new.transpose(1, 2), positions)
            yield self._respond(kind, by_head.permute(1, 2, 0, 3, 4))

    def _clean_projection(self, kind: str) -> Float[Tensor, "pos batch width"]:
        """It is the clean q, k or v, unless that has since been normed, rotated or repeated."""
        attention, clean = self.attention, self._qkv[KINDS.index(kind)]
        turned = kind != "V" and attention.rotary is not None
        repeated = len(attention.projection(kind).weight) < clean.shape[1] * clean.shape[3]
        if turned or repeated or attention.inner_norm(kind).gain is not None:
            return heads.project(attention, kind, self._normed, self._positions).transpose(0, 1)
        return clean.permute(2, 0, 1, 3).flatten(2)

    def _project(
        self,
        changes: Changes,
        folded: Float[Tensor, "width d_model"],
        projected: Float[Tensor, "pos batch width"],
        scaled_part: Float[Tensor, "pos batch width"],
    ) -> Float[Tensor, "writer pos batch width"]:
        mean_square = self._mean_square + changes.growth[:, self._layer] / folded.shape[-1]
        scales = self.attention.norm.scale_from(mean_square.clamp(min=0))[..., None]
        new = self._array(0, len(changes), *projected.shape)
        torch.addcmul(projected, scaled_part, self._scale[..., None] / scales - 1, out=new)
        delta, by_writer = (changes.delta / scales).flatten(1, 2), new.flatten(1, 2)
        if delta.shape[1] < delta.shape[2]:  # fewer tokens than a head is wide
            by_writer.add_(linear(delta @ changes.rows, folded, fast=self._fast))
        else:
            by_writer.baddbmm_(delta, linear(changes.rows, folded, fast=self._fast))
        return new

    def _respond(self, kind: str, new: Float[Tensor, "batch head writer pos d_head"]) -> Response:
        attention, clean = self.attention, self._qkv
        batch, n_heads, count, length, d_head = new.shape
        if kind == "V":
            moved = self._array(1, batch, n_heads, length, count, d_head)
            torch.sub(new.transpose(2, 3), clean.v[..., None, :], out=moved)
            z = self._array(0, *moved.shape)
            torch.matmul(self._pattern, moved.flatten(-2), out=z.flatten(-2))
            return Response(None, z)
        # The product leaves the writers before the queries for Q, and after them for K.
        if kind == "Q":
            q, k, axis, order = new.flatten(2, 3), clean.k, 2, (count, length)
        else:
            q, k, axis, order = clean.q, new.flatten(2, 3), 3, (length, count)
        scores = self._array(1, batch, n_heads, q.shape[2], k.shape[2])
        scores = heads.raw_scores(attention, q, k, scores).view(batch, n_heads, *order, length)
        seen = self._seen.unsqueeze(axis - 2)
        pattern = heads.softmax(attention, scores, seen, self._array(0, *scores.shape))
        pattern -= self._pattern.unsqueeze(axis)
        z = self._array(1, batch, n_heads, *order, d_head)
        torch.matmul(pattern.flatten(2, 3), clean.v, out=z.flatten(2, 3))
        return Response(pattern.movedim(axis, 3), z.movedim(axis, 3))

    def _array(self, which: int, *shape: int) -> Tensor:
        if len(self._arrays[which]) < math.prod(shape):
            self._arrays[which] = self._pattern.new_empty(math.prod(shape))
        return self._arrays[which][: math.prod(shape)].view(shape)


class LocalEffects:
    """Measures responses. It works in a basis of `z` where length is that of the head's output."""

    def __init__(
        self, attention: Attention, z: PerHead, counted: Bool[Tensor, "batch pos"]
    ) -> None:
        rows = wide(attention.output_weights())
        self._root = psd_root(rows @ rows.mT)
        self.basis: Float[Tensor, "head d_head d_head"] = self._root.to(z)
        self._row_weights = (counted / (2 * counted.sum(-1, keepdim=True)))[:, None, :, None]
        self._weights = counted[:, None, :, None].to(z)
        if attention.post_norm.kind != "none":
            self._weights = self._weights / heads.combine(attention, z)[1].square()  # type: ignore[union-attr]
        self._size = self._length((z @ self.basis)[..., None, :])

    def rebase(self, attention: Attention, qkv: QKV) -> tuple[Attention, QKV]:
        """The same heads with `v` in that basis, so that responses come out in it."""

        def turned(values: Tensor) -> Tensor:
            by_head = widen(values).view(-1, attention.d_head, values[0].numel())
            return (self.basis.mT @ heads.per_query_head(attention, by_head)).flatten(0, 1)

        bias = attention.v.bias
        v = Linear(turned(attention.v.weight), None if bias is None else turned(bias)[:, 0])
        return replace(attention, v=v), qkv._replace(v=qkv.v @ self.basis)

    def rebase_gradient(self, gradient: PerHead) -> PerHead:
        """The gradient at `z`, for inner products with changes in that basis."""
        root = self._root
        if root.is_meta or root.triu(1).any() | (root.diagonal(0, -2, -1) <= 0).any():
            return gradient @ torch.linalg.pinv(root, rtol=1e-6).mT.to(gradient)
        identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
        return gradient @ torch.linalg.solve_triangular(root, identity, upper=False).mT.to(gradient)

    def measure(self, response: Response) -> tuple[PerEdge, PerEdge]:
        """(`pattern_change`, `output_change`) for each prompt. `response.z` is in our basis.

        It overwrites `response.pattern`.
        """
        change = self._length(response.z)
        # A reader that was silent and now is not has changed wholly.
        output = torch.where(self._size > 0, change / self._size, change.sign())
        if response.pattern is None:
            return torch.zeros_like(output), output
        return (response.pattern.abs_().sum(-1) * self._row_weights).sum(2), output

    def _length(self, z: Float[Tensor, "batch head query writer d_head"]) -> PerEdge:
        return (torch.linalg.vector_norm(z, dim=-1).square() * self._weights).sum(2).sqrt()
