"""Every edge's exact local effect, and its estimated task effect, on one batch.

The estimate is the metric's gradient at the reader's `z`, dotted with the exact change in `z`.
So the reader's own softmax is not linearised, as in AtP* (Kramár et al. 2024); later layers are.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.parts import KINDS
from circuits.engine import replay
from circuits.engine.edges import Changes, Gauge, Readers
from circuits.engine.network import Network, Trace
from circuits.engine.replay import HeadStates, PerHead, Resid
from circuits.engine.weights import Attention, map_tensors

Effects = Float[Tensor, "3 batch writer head kind"]
"""For each prompt: `pattern_change`, `output_change` and the estimated effect."""

_CPU_CHUNK_BYTES = 8 * 2**20  # an array this large stays in cache from one step to the next


def backward(
    network: Network, trace: Trace, gradient: Resid, stop: int = 1
) -> Iterator[tuple[int, HeadStates, PerHead]]:
    """From the last layer down to `stop`: each layer's heads, and the gradient at their `z`.

    Each layer is run again on the way, so only one layer's graph is ever held.
    """
    for layer in reversed(range(stop, len(network.blocks))):
        block = network.blocks[layer]
        with torch.enable_grad():
            resid = trace.resid[layer].detach().requires_grad_()
            states = replay.attend(block.attention, resid)
            out, _ = replay.finish_layer(block, resid, states.z)
            gradient, at_z = torch.autograd.grad(out, (resid, states.z), gradient)
        yield layer, map_tensors(states, Tensor.detach), at_z


def layer_effects(
    attention: Attention,
    resid: Resid,
    states: HeadStates,
    gradient: PerHead,
    changes: Changes,
    counted: Bool[Tensor, "batch pos"],
    scratch: int,
    kinds: Sequence[str] = KINDS,
    report: Callable[[float], None] = lambda done: None,
) -> Effects:
    """The edges from every writer in `changes` into one layer, within `scratch` bytes."""
    gauge = Gauge(attention, states.z, counted)
    attention, states = gauge.rebase(attention, states)
    contiguous = replace(states, **{x: getattr(states, x).contiguous() for x in "qkv"})
    readers = Readers(attention, resid, contiguous)
    gradient = gauge.rebase_gradient(gradient)[..., None, :]
    batch, heads, length, d_head = states.z.shape
    room = scratch // 6 if resid.is_cuda else min(scratch // 6, _CPU_CHUNK_BYTES)
    step = max(1, room // (4 * batch * heads * length * max(length, d_head)))
    effects = resid.new_empty(3, batch, len(changes), heads, len(kinds))
    for first in range(0, len(changes), step):
        report(first / len(changes))
        some = changes[first : first + step]
        scales = readers.scales(some)
        for index, kind in enumerate(kinds):
            response = readers.respond(kind, some, scales)
            local = gauge.measure(response)
            estimate = response.z.mul_(gradient).sum(2).sum(-1)
            effects[:, :, first : first + step, :, index] = torch.stack([*local, estimate]).mT
    return effects
