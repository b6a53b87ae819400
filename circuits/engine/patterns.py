"""Behaviour scores: where heads attend on a start token and a block of tokens given twice."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.engine.attention import Resid
from circuits.engine.loop import LayerState, Network, forward

BEHAVIOURS = ("previous_token", "current_token", "first_token", "duplicate_token", "induction")
INDUCTION_CIRCUIT = ("previous_token", "induction")  # its two halves, which training watches


def behaviour(
    pattern: Float[Tensor, "*head query key"], name: str, period: int
) -> Float[Tensor, "*head"]:
    """The mean attention paid where the named behaviour looks.

    The last `period` tokens repeat those before them; `duplicate_token` and `induction` average
    over them, and the others over every query after position 0.
    """
    if name == "first_token":
        return pattern[..., 1:, 0].mean(-1)
    length = pattern.shape[-1]
    first, distance = {
        "previous_token": (1, 1),
        "current_token": (1, 0),
        "duplicate_token": (length - period, period),
        "induction": (length - period, period - 1),
    }[name]
    queries = torch.arange(first, length, device=pattern.device)
    return pattern[..., queries, queries - distance].mean(-1)


def watch_heads(
    network: Network, tokens: Int[Tensor, "batch pos"], names: Sequence[str], period: int
) -> tuple[Float[Tensor, "name layer head"], Resid]:
    """Every head's named scores, averaged over the prompts, and the last layer's output."""

    def scores(state: LayerState) -> Tensor:
        patterns = state.pattern()
        return torch.stack([behaviour(patterns, name, period) for name in names])

    done = forward(network, tokens, scores, None, "Finding the heads' roles")
    return torch.stack(done.captured, 1).mean(2).cpu(), done.resid
