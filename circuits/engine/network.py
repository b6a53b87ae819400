"""A whole decoder, run layer by layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from circuits.engine.replay import PerHead, Resid, run_layer
from circuits.engine.weights import Block, Embedding, Unembedding

Rewrites = Mapping[int, Callable[[PerHead], PerHead]]
"""By layer: given what its heads wrote, returns what they write instead."""


@dataclass(frozen=True)
class Trace:
    """What a forward pass leaves behind. Patterns are large: replay a layer to get them."""

    resid: list[Resid]  # each layer's input, then the last layer's output
    written: list[PerHead]  # see `replay.combine`


@dataclass(frozen=True)
class Network:
    embedding: Embedding
    blocks: tuple[Block, ...]
    unembedding: Unembedding

    def trace(self, tokens: Int[Tensor, "batch pos"], stop: int | None = None) -> Trace:
        """Runs the layers before `stop`, or all of them."""
        trace = Trace([self.embedding(tokens)], [])
        for block in self.blocks[:stop]:
            resid, written = run_layer(block, trace.resid[-1])
            trace.resid.append(resid)
            trace.written.append(written)
        return trace

    def resume(
        self, resid: Resid, start: int, stop: int | None = None, rewrites: Rewrites | None = None
    ) -> Resid:
        """Runs from the input of layer `start` to the input of `stop`, or to the end."""
        for layer in range(len(self.blocks))[start:stop]:
            resid, _ = run_layer(self.blocks[layer], resid, (rewrites or {}).get(layer))
        return resid
