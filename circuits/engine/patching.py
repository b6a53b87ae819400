"""Adds a change to a recorded run's residual stream, and runs the rest of the model on it.

A leading `run` axis holds many changes, each run on its own.
"""

from dataclasses import replace

from circuits.core.parts import KINDS
from circuits.engine.network import Network
from circuits.engine.recording import Recording, Stream
from circuits.engine.replay import finish, finish_layer, project
from circuits.engine.weights import Attention
from circuits.engine.wiring import Stage


def before_layer(network: Network, recording: Recording, layer: int, change: Stream) -> Stream:
    """The last layer's output, when `change` is added to this layer's input."""
    window, resid = recording.window, recording.resid(layer) + change
    for block, recorded in zip(network.blocks[layer:], recording.layers[layer:], strict=True):
        attention = block.attention
        normed, packed = attention.norm(resid), _for_packed_tokens(attention, recording)
        q, k, v = (finish(packed, kind, project(packed, kind, normed)) for kind in KINDS)
        if attention.rotary is not None:
            q, k = attention.rotary(q, window.positions), attention.rotary(k, window.positions)
        z = window.attend(attention, q, k, v, recorded.keys, recorded.values)
        resid, _ = finish_layer(block, resid, z)
    return resid


def after_stage(network: Network, recording: Recording, stage: Stage, change: Stream) -> Stream:
    """The last layer's output, when `change` is added to what a layer's heads or MLP write."""
    mlp, recorded = network.blocks[stage.layer].mlp, recording.layers[stage.layer]
    if stage.part == "heads" and mlp is not None and not mlp.parallel:
        assert recorded.mlp_in is not None and recorded.mlp_out is not None
        change = change + mlp(recorded.mlp_in + change) - recorded.mlp_out
    return before_layer(network, recording, stage.layer + 1, change)


def _for_packed_tokens(attention: Attention, recording: Recording) -> Attention:
    """`project` and `finish` take a token's index for its position, which packing breaks."""
    positions = attention.positions
    positions = None if positions is None else positions[recording.window.positions]
    return replace(attention, positions=positions, rotary=None)
