"""A recorded run, kept only at the positions that an intervention can change.

Before a prompt first differs from its pair, every run agrees. So later runs compute only a
*window* of each prompt, packed end to end with no padding, and read earlier keys and values from
the recording.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.engine.network import Network
from circuits.engine.replay import attend, combine, raw_scores, softmax, visible
from circuits.engine.weights import Attention, Block
from circuits.engine.wiring import Stage

Stream = Float[Tensor, "*run token d_model"]
Heads = Float[Tensor, "*run head token d_head"]
Whole = Float[Tensor, "head prompt pos d_head"]


class Window:
    """One unbroken, non-empty span of positions in each prompt of a batch."""

    def __init__(self, inside: Bool[Tensor, "prompt pos"]) -> None:
        self.inside = inside
        self.prompts, self.positions = inside.nonzero(as_tuple=True)
        self.cells = self.prompts * inside.shape[1] + self.positions
        counts = inside.sum(1)
        firsts, width = counts.cumsum(0) - counts, int(counts.max())
        steps = torch.arange(width, device=inside.device)
        self.grid: Int[Tensor, "prompt width"] = firsts[:, None] + steps.minimum(
            counts[:, None] - 1
        )
        """The tokens laid out by prompt. A short row repeats its last one."""
        tokens = torch.arange(len(self.cells), device=inside.device)
        self.slots = self.prompts * width + tokens - firsts[self.prompts]
        """Where each token is in the flattened grid."""

    def __len__(self) -> int:
        return len(self.cells)

    def heads(self, x: Float[Tensor, "prompt head pos d_head"]) -> Heads:
        return x.transpose(0, 1)[:, self.inside]

    def attend(
        self, attention: Attention, q: Heads, k: Heads, v: Heads, keys: Whole, values: Whole
    ) -> Heads:
        """The heads' `z`, given the window's q, k and v, and whole prompts' keys and values."""
        queries = q.index_select(-2, self.grid.flatten()).unflatten(-2, self.grid.shape)
        seen = visible(attention, self.inside.shape[1], q.device)[self.positions[self.grid]]
        pattern = softmax(attention, raw_scores(attention, queries, self._splice(k, keys)), seen)
        return (pattern @ self._splice(v, values)).flatten(-3, -2).index_select(-2, self.slots)

    def _splice(self, new: Heads, old: Whole) -> Float[Tensor, "*run head prompt pos d_head"]:
        flat = old.flatten(1, 2).expand(*new.shape[:-2], -1, -1)
        return flat.index_copy(-2, self.cells, new).unflatten(-2, self.inside.shape)


@dataclass(frozen=True)
class LayerRecord:
    resid: Stream  # what the heads read
    q: Heads
    keys: Whole
    values: Whole
    z: Heads
    written: Heads  # see `replay.combine`
    mlp_in: Stream | None
    mlp_out: Stream | None


@dataclass(frozen=True)
class Recording:
    window: Window
    layers: list[LayerRecord]
    final: Stream
    settled: bool  # each node wrote what it computed, rather than a mean

    def resid(self, layer: int) -> Stream:
        """A layer's input, or the last one's output."""
        return self.layers[layer].resid if layer < len(self.layers) else self.final

    def output(self, network: Network, stage: Stage) -> Float[Tensor, "node token d_model"]:
        """What each of a stage's nodes added to the residual stream."""
        layer = self.layers[stage.layer]
        if stage.part == "mlp" and layer.mlp_out is not None:
            return layer.mlp_out[None]
        return layer.written @ network.blocks[stage.layer].attention.output_weights()

    def outputs(self) -> list[Tensor]:
        """What the embedding, then each layer's heads and MLP, wrote. Tokens are on axis -2."""
        parts = [part for layer in self.layers for part in (layer.written, layer.mlp_out)]
        return [self.resid(0), *(part for part in parts if part is not None)]


def mean_outputs(recordings: Iterable[Recording]) -> list[Tensor]:
    """`Recording.outputs`, averaged over all the windows' tokens."""
    totals: list[Tensor] = []
    count = 0
    for recording in recordings:
        sums = [output.sum(-2, keepdim=True) for output in recording.outputs()]
        totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
        count += len(recording.window)
    return [total / count for total in totals]


def record(
    network: Network,
    tokens: Int[Tensor, "prompt pos"],
    window: Window,
    means: list[Tensor] | None = None,
) -> Recording:
    """Runs whole prompts. With `means`, every node writes its mean after position 0."""
    remaining = iter(means or ())

    def write(output: Tensor) -> Tensor:
        if means is None:
            return output
        first = torch.arange(output.shape[-2], device=output.device)[:, None] == 0
        return torch.where(first, output, next(remaining))

    resid, layers = write(network.embedding(tokens)), []
    for block in network.blocks:
        states = attend(block.attention, resid)
        added, scale = combine(block.attention, states.z)
        computed = states.z / scale
        written = write(computed)
        if means is not None:
            added = added + _summed_output(block.attention, written - computed)
        mlp_in = _mlp_input(block, resid, added)
        mlp_out = None if block.mlp is None or mlp_in is None else write(block.mlp(mlp_in))
        z = window.heads(states.z)
        unscaled = means is None and block.attention.post_norm.kind == "none"
        layers.append(
            LayerRecord(
                resid[window.inside],
                window.heads(states.q),
                states.k.transpose(0, 1).contiguous(),
                states.v.transpose(0, 1).contiguous(),
                z,
                z if unscaled else window.heads(written),
                None if mlp_in is None else mlp_in[window.inside],
                None if mlp_out is None else mlp_out[window.inside],
            )
        )
        resid = resid + added if mlp_out is None else resid + added + mlp_out
    return Recording(window, layers, resid[window.inside], settled=means is None)


def _summed_output(attention: Attention, written: Heads) -> Stream:
    """What a layer's heads add to the residual stream together, without the layer's bias."""
    return written.transpose(-2, -3).flatten(-2) @ attention.output_weights().flatten(0, 1)


def _mlp_input(block: Block, resid: Tensor, added: Tensor) -> Tensor | None:
    if block.mlp is None:
        return None
    return resid if block.mlp.parallel else resid + added
