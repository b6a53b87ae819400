"""The residual stream as a sum of parts, and a head's q, k and v split the same way.

The parts are `embed`, `pos`, each head, each MLP (with its own biases) and `bias`, which gathers
every other bias. With each norm's scale held at its true value, what reads the stream is linear.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import EMBED, Node
from circuits.engine.attention import Resid, combine, project, project_all, raw_scores
from circuits.engine.loop import LayerState, Network, forward
from circuits.engine.weights import MLP, Attention, Norm, widen
from circuits.explain.direct import direct_effect

POS = "pos"
BIAS = "bias"

Parts = dict[str, Float[Tensor, "*token width"]]
Read = Callable[[Float[Tensor, "*token d_model"]], Float[Tensor, "*token width"]]
Direction = Float[Tensor, "*#token d_model"]
Tokens = Int[Tensor, "prompt pos"]
Index = tuple[Tensor, Tensor] | tuple[int | slice, slice]
"""Some of a batch's tokens, as their prompts and their positions."""

EVERY_TOKEN: Index = slice(None), slice(None)


@dataclass(frozen=True)
class LayerOutputs:
    """What one layer added to the stream at some tokens. Heads are kept at their own width."""

    layer: int
    heads: Float[Tensor, "*token head d_head"]
    others: dict[str, Float[Tensor, "*token d_model"]]

    @classmethod
    def of(
        cls, state: LayerState, at: Index = EVERY_TOKEN, neurons: Sequence[Node] = ()
    ) -> "LayerOutputs":
        """Any of `neurons` that are in this layer are set apart from the rest of their MLP."""
        attention, heads, others = state.block.attention, state.heads, {}
        if attention.o.bias is not None:
            others[BIAS] = attention.post_norm.amplify(attention.o.bias).expand_as(state.resid)[at]
            if attention.post_norm.kind != "none":
                others[BIAS] = others[BIAS] / combine(attention, heads.z)[1][:, 0][at]  # type: ignore[index]
        if state.mlp_out is not None:
            name, rest = str(Node.mlp(state.layer)), state.mlp_out[at]
            if own := [node for node in neurons if node.layer == state.layer]:
                assert isinstance(mlp := state.block.mlp, MLP)
                indices, name = [node.index for node in own], f"{name} (rest)"
                values, rows = (
                    state.neurons[..., indices][at],
                    mlp.output_weights(indices).to(rest),
                )
                others |= {str(node): values[..., i, None] * rows[i] for i, node in enumerate(own)}
                rest = rest - values @ rows
            others[name] = rest
        return cls(state.layer, heads.written.transpose(1, 2)[at], others)

    def add_to(self, parts: Parts, attention: Attention, read: Read) -> None:
        """Each part is read as it is made, so no part is kept at the stream's full width.

        `read` should make nothing of that width either. Small results would settle between the
        gaps that it leaves on the heap, and the process would grow by one such array for each head.
        """
        by_head = attention.output_weights()
        output = self.heads.new_empty(*self.heads.shape[:-2], by_head.shape[-1])
        for head, weights in enumerate(by_head):
            torch.matmul(self.heads[..., head, :], weights, out=output)
            parts[str(Node.head(self.layer, head))] = read(output)
        for name, other in self.others.items():
            add_part(parts, name, read(other))

    def add_effects(self, parts: Parts, attention: Attention, direction: Direction) -> None:
        """The same where each part is read along one direction, which needs no head's output."""
        effects = direct_effect(self.heads, attention.output_weights(), direction)
        for head, effect in enumerate(effects.unbind(-1)):
            parts[str(Node.head(self.layer, head))] = effect
        for name, other in self.others.items():
            add_part(parts, name, along(direction)(other))


def along(direction: Direction) -> Read:
    return partial(torch.linalg.vecdot, direction)


def embedding_parts(network: Network, tokens: Tokens, read: Read, at: Index = EVERY_TOKEN) -> Parts:
    embedding = network.embedding
    parts = {str(EMBED): read(embedding.of_tokens(tokens[at]))}
    if embedding.positions is not None:
        positions = widen(embedding.positions[: tokens.shape[1]])
        parts[POS] = read(positions.expand(len(tokens), -1, -1)[at])
    return parts


def split_stream(
    network: Network, tokens: Tokens, stop: int, read: Read, neurons: Sequence[Node]
) -> tuple[Parts, Resid]:
    """The linear map `read` of each part of layer `stop`'s input, and that input itself."""
    parts = embedding_parts(network, tokens, read)

    def split_layer(state: LayerState) -> None:
        LayerOutputs.of(state, neurons=neurons).add_to(parts, state.block.attention, read)

    done = forward(network, tokens, split_layer, stop, "Splitting the stream")
    return parts, done.resid


def add_part(parts: Parts, name: str, value: Tensor) -> None:
    before = parts[name] if name in parts else torch.zeros_like(parts[str(EMBED)])
    parts[name] = before + value


def in_order(parts: Parts) -> list[str]:
    """The embeddings and the bias, then heads and MLPs as the model computes them."""
    first = [name for name in (str(EMBED), POS, BIAS) if name in parts]
    return first + [name for name in parts if name not in first]


def part_index(names: Sequence[str], name: str) -> int:
    if name not in names:
        raise InputError(
            f"There is no part {name!r} here. The parts are {', '.join(names[:4])}"
            + (f" and so on to {names[-1]}." if len(names) > 4 else ".")
        )
    return names.index(name)


@dataclass(frozen=True)
class HeadInput:
    """One of a head's inputs as an affine map of the normed stream, before any q/k norm's scale."""

    attention: Attention
    kind: str
    columns: slice  # the head's own, or its group's, in the layer's projection
    weight: Float[Tensor, "d_head d_model"]
    bias: Float[Tensor, "d_head"] | None

    @classmethod
    def of(cls, attention: Attention, head: int, kind: str) -> "HeadInput":
        linear, inner, width = (
            attention.projection(kind),
            attention.inner_norm(kind),
            attention.d_head,
        )
        group = head * len(linear.weight) // (width * attention.n_heads)
        columns = slice(group * width, (group + 1) * width)

        def through_inner(x: Tensor) -> Tensor:
            return inner.amplify(inner.centre(_grouped(inner, x))).flatten(-2)[..., columns]

        bias = None if linear.bias is None else through_inner(widen(linear.bias))
        return cls(attention, kind, columns, through_inner(widen(linear.weight).T).T, bias)

    def finish(self, read: Parts, resid: Resid) -> Parts:
        """The parts of its q, k or v, from the stream's parts as the folded `weight` reads them."""
        attention, length = self.attention, resid.shape[-2]
        scale = attention.norm.scale(resid)
        parts = {name: part / scale for name, part in read.items()}
        if attention.norm.bias is not None:
            add_part(parts, BIAS, self.weight @ attention.norm.bias)
        if self.bias is not None:
            add_part(parts, BIAS, self.bias)
        if attention.positions is not None and self.kind != "V":
            add_part(parts, POS, widen(attention.positions[:length]) @ self.weight.T)
        self._apply_inner_norm(parts, resid)
        if attention.rotary is None or self.kind == "V":
            return parts
        positions = torch.arange(length, device=resid.device)
        return {name: attention.rotary(part, positions) for name, part in parts.items()}

    def direction(self, slope: Float[Tensor, "prompt pos d_head"], resid: Resid) -> Resid:
        """The direction in the stream along which a part is read, if its q, k or v is read along
        `slope`. It is the transpose of `finish`."""
        with torch.enable_grad():
            read = torch.zeros_like(slope, requires_grad=True)
            total = (self.finish({str(EMBED): read}, resid)[str(EMBED)] * slope).sum()
            return torch.autograd.grad(total, read)[0] @ self.attention.norm.fold(self.weight)

    def _apply_inner_norm(self, parts: Parts, resid: Resid) -> None:
        inner = self.attention.inner_norm(self.kind)
        if inner.gain is None:
            return
        positions = torch.arange(resid.shape[-2], device=resid.device)
        whole = project(self.attention, self.kind, self.attention.norm(resid), positions)
        whole = _grouped(inner, whole)
        scale = inner.scale(whole).expand_as(whole).flatten(-2)[..., self.columns]
        for part in parts.values():
            part /= scale
        if inner.bias is not None:
            add_part(parts, BIAS, inner.bias.expand_as(whole).flatten(-2)[..., self.columns])


def split_inputs(
    network: Network, tokens: Tokens, head: Node, kinds: str, neurons: Sequence[Node] = ()
) -> tuple[list[Parts], Resid]:
    """The parts of the head's input of each kind (`"QK"` gives two), and its layer's input."""
    attention = network.blocks[head.layer].attention
    inputs = [HeadInput.of(attention, head.index, kind) for kind in kinds]
    rows = attention.norm.fold(torch.cat([each.weight for each in inputs]))
    read, resid = split_stream(network, tokens, head.layer, lambda x: x @ rows.T, neurons)
    by_kind = {name: part.split(attention.d_head, -1) for name, part in read.items()}
    return [
        each.finish({name: part[index] for name, part in by_kind.items()}, resid)
        for index, each in enumerate(inputs)
    ], resid


class SplitScores(NamedTuple):
    parts: tuple[str, ...]
    q: Float[Tensor, "part prompt pos d_head"]
    k: Float[Tensor, "part prompt pos d_head"]
    scores: Float[Tensor, "prompt query key"]  # from the head's whole q and k, unmasked


def split_scores(
    network: Network, tokens: Tokens, head: Node, neurons: Sequence[Node]
) -> SplitScores:
    attention = network.blocks[head.layer].attention
    sides, resid = split_inputs(network, tokens, head, "QK", neurons)
    names = in_order(sides[0] | sides[1])
    nothing = resid.new_zeros(*tokens.shape, attention.d_head)  # a bias may be on one side only
    q, k = (torch.stack([side.pop(name, nothing) for name in names]) for side in sides)
    whole = project_all(attention, resid, torch.arange(tokens.shape[1], device=resid.device))
    scores = raw_scores(attention, whole.q[:, head.index], whole.k[:, head.index])
    return SplitScores(tuple(names), q, k, scores)


def _grouped(inner: Norm, x: Float[Tensor, "... width"]) -> Float[Tensor, "... group normed"]:
    """A projection cut into the pieces that its q/k norm acts on."""
    return x.unflatten(-1, (-1, x.shape[-1] if inner.gain is None else len(inner.gain)))
