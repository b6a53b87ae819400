"""The one place where a model is run: one block's arithmetic, and the loop over layers.

A `Pass` is one batch on its way through the layers. Whatever reads a model is a `capture` on a
pass, and whatever intervenes overrides its `heads` or its `mlp`. `run` asks its source for one
layer at a time, and takes every pass through that layer before it asks for the next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.progress import track
from circuits.engine.attention import HeadStates, Resid, pattern, project_all, write
from circuits.engine.layouts import Layout, Whole
from circuits.engine.weights import (
    MLP,
    Attention,
    Block,
    Embedding,
    FeedForward,
    Unembedding,
    map_tensors,
)


@runtime_checkable
class Source(Protocol):
    """Where the layers come from. A run never holds one while it asks for another."""

    @property
    def n_layers(self) -> int: ...

    def block(self, layer: int) -> Block: ...


@dataclass(frozen=True)
class Network:
    """A decoder. Its blocks are a tuple if they are all at hand, and otherwise `Fetched`."""

    embedding: Embedding
    blocks: Sequence[Block]
    unembedding: Unembedding

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    def block(self, layer: int) -> Block:
        return self.blocks[layer]

    def in_fast_precision(self, heads: bool) -> "Network":
        """For gradients: its MLPs' products are of bfloat16 inputs, and perhaps its heads'."""

        def fetch(layer: int) -> Block:
            block = self.blocks[layer]
            attention = block.attention.in_fast_precision() if heads else block.attention
            return Block(attention, block.mlp and block.mlp.in_fast_precision())

        layers = Fetched(fetch, self.n_layers)
        return replace(self, blocks=layers if isinstance(self.blocks, Fetched) else tuple(layers))


class Fetched(Sequence[Block]):
    """Layers that come from a file or another device when asked for. Only the latest is kept."""

    def __init__(self, fetch: Callable[[int], Block], n_layers: int) -> None:
        self._fetch, self._layers = fetch, range(n_layers)
        self._latest: dict[int, Block] = {}

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        layer = self._layers[index]
        if (block := self._latest.get(layer)) is None:
            self._latest = {}  # first, so that two layers are never held
            self._latest = {layer: (block := self._fetch(layer))}
        return block


@dataclass(frozen=True)
class LayerState:
    """Everything that one pass computed in one layer."""

    layer: int
    block: Block
    resid: Tensor  # the layer's input
    heads: HeadStates
    mlp_in: Tensor | None
    mlp_out: Tensor | None
    resid_out: Tensor

    @cached_property
    def neurons(self) -> Float[Tensor, "... token neuron"]:
        """What each neuron multiplies its row by. It is computed only when it is asked for."""
        mlp = self.block.mlp
        assert isinstance(mlp, MLP) and self.mlp_in is not None
        return mlp.values(self.mlp_in)

    def pattern(self) -> Float[Tensor, "... head pos pos"]:
        """Of a run on whole prompts. It is computed only when it is asked for."""
        return pattern(self.block.attention, self.heads.qkv.q, self.heads.qkv.k)


Capture = Callable[[LayerState], Any]


class Pass:
    """Runs `resid` from the input of layer `start` to that of `stop`, or to the end.

    What `capture` returns for each layer is kept in `captured`, and nothing else is.
    """

    def __init__(
        self,
        resid: Resid,
        layout: Layout | None = None,
        start: int = 0,
        stop: int | None = None,
        capture: Capture | None = None,
    ) -> None:
        self.resid, self.layout = resid, Whole.of(resid) if layout is None else layout
        self.start, self.stop, self._capture = start, stop, capture
        self.captured: list[Any] = []

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        qkv = project_all(attention, resid, self.layout.positions)
        return write(attention, qkv, self.layout.attend(attention, layer, qkv))

    def mlp(self, layer: int, mlp: FeedForward, resid: Resid) -> Resid:
        return mlp(resid)

    def final(self) -> Resid:
        """What the unembedding reads, once every layer has been run."""
        return self.resid

    def advance(self, layer: int, block: Block) -> None:
        resid, mlp_in, mlp_out = self.resid, None, None
        heads = self.heads(layer, block.attention, resid)
        if block.mlp is None:
            self.resid = resid + heads.added
        elif block.mlp.parallel:
            mlp_in, mlp_out = resid, self.mlp(layer, block.mlp, resid)
            # In the model's own order: Pythia's later layers magnify a change of rounding to 1e-3.
            self.resid = mlp_out + heads.added + resid
        else:
            mlp_in = resid + heads.added
            mlp_out = self.mlp(layer, block.mlp, mlp_in)
            self.resid = mlp_in + mlp_out
        if self._capture is not None:
            state = LayerState(layer, block, resid, heads, mlp_in, mlp_out, self.resid)
            self.captured.append(self._capture(state))


def run(source: Source, passes: Sequence[Pass], label: str = "") -> None:
    spans = [range(source.n_layers)[each.start : each.stop] for each in passes]
    for layer in track(sorted(set().union(*spans)), label):
        block = source.block(layer)
        for each, span in zip(passes, spans, strict=True):
            if layer in span:
                each.advance(layer, block)
        del block


def forward(
    network: Network,
    tokens: Int[Tensor, "prompt pos"],
    capture: Capture | None = None,
    stop: int | None = None,
    label: str = "",
) -> Pass:
    """A plain run of whole prompts, finished."""
    done = Pass(network.embedding(tokens), stop=stop, capture=capture)
    run(network, [done], label)
    return done


def layer_state(source: Source, layer: int, resid: Resid) -> LayerState:
    """One layer of a plain run of whole prompts, from that layer's input."""
    return _one_layer(source, layer, resid).captured[0]


@dataclass(frozen=True)
class LayerGradients:
    state: LayerState
    at_z: Tensor
    at_output: Tensor  # of the layer, and so of its MLP


def backward(
    source: Source, resids: Mapping[int, Tensor], gradient: Resid, stop: int = 0
) -> Iterator[LayerGradients]:
    """From the last layer down to `stop`, given each one's input and the last one's gradient.

    Each layer is run again on the way, so only one layer's graph is ever held.
    """
    for layer in reversed(range(stop, source.n_layers)):
        with torch.enable_grad():
            resid = resids[layer].detach().requires_grad_()
            done = _one_layer(source, layer, resid)
            (state,) = done.captured
            # Given `gradient` itself, torch would spend a second importing SymPy.
            total = (done.resid * gradient).sum()
            at_input, at_z = torch.autograd.grad(total, (resid, state.heads.z))
        names = "resid", "heads", "mlp_in", "mlp_out", "resid_out"
        state = replace(state, **{x: map_tensors(getattr(state, x), Tensor.detach) for x in names})
        yield LayerGradients(state, at_z, gradient)
        gradient = at_input


def _one_layer(source: Source, layer: int, resid: Resid) -> Pass:
    done = Pass(resid, start=layer, stop=layer + 1, capture=lambda state: state)
    run(source, [done])
    return done
