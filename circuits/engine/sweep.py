"""Every edge's exact local effect, and its estimated task effect, on one batch.

The estimate is the metric's gradient at the reader's `z`, dotted with the exact change in `z`.
So the reader's own softmax is not linearised, as in AtP* (Kramár et al. 2024); later layers are.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.parts import KINDS
from circuits.core.progress import report_progress
from circuits.engine.attention import QKV
from circuits.engine.loop import LayerGradients
from circuits.engine.responses import Changes, LocalEffects, Readers

Effects = Float[Tensor, "3 batch writer head kind"]
"""For each prompt: `pattern_change`, `output_change` and the estimated effect."""

_CPU_CHUNK_BYTES = 8 * 2**20  # an array this large stays in cache from one step to the next


def layer_effects(
    layer: LayerGradients,
    changes: Changes,
    counted: Bool[Tensor, "batch pos"],
    scratch: int,
    fast: bool = False,
) -> Effects:
    """The edges from every writer in `changes` into one layer, within `scratch` bytes."""
    resid, states = layer.state.resid, layer.state.heads
    local = LocalEffects(layer.state.block.attention, states.z, counted)
    attention, qkv = local.rebase(layer.state.block.attention, states.qkv)
    qkv = QKV(*(x.contiguous() for x in qkv))
    readers = Readers(attention, layer.state.layer, resid, qkv, fast)
    gradient = local.rebase_gradient(layer.at_z)[..., None, :]
    batch, heads, length, d_head = states.z.shape
    room = scratch // 6 if resid.is_cuda else min(scratch // 6, _CPU_CHUNK_BYTES)
    step = max(1, room // (4 * batch * heads * length * max(length, d_head)))
    effects = resid.new_empty(3, batch, len(changes), heads, len(KINDS))
    chunks = [slice(first, first + step) for first in range(0, len(changes), step)]
    for index, kind in enumerate(KINDS):
        responses = readers.responses(kind, (changes[some] for some in chunks))
        for some, response in zip(chunks, responses, strict=True):
            done = (index + some.start / len(changes)) / len(KINDS)
            report_progress("Ablating every edge", done)
            sizes = local.measure(response)
            estimate = response.z.mul_(gradient).sum(2).sum(-1)
            effects[:, :, some, :, index] = torch.stack([*sizes, estimate]).mT
    return effects
