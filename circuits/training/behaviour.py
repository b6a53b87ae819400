"""Every head's previous-token and induction score: the two halves of the induction circuit."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.engine import replay
from circuits.engine.network import Network
from circuits.engine.patterns import behaviour

WATCHED = ("previous_token", "induction")


def watch_heads(
    network: Network, tokens: Int[Tensor, "batch pos"], period: int
) -> Float[Tensor, "watched layer head"]:
    """Averaged over prompts that end in a block of `period` tokens given twice."""
    resid, scores = network.embedding(tokens), []
    for block in network.blocks:
        heads = replay.attend(block.attention, resid)
        scores.append(torch.stack([behaviour(heads.pattern, name, period) for name in WATCHED]))
        resid, _ = replay.finish_layer(block, resid, heads.z)
    return torch.stack(scores, 1).mean(2).cpu()
