"""Behaviour scores: where heads attend on a start token and a block of tokens given twice."""

import torch
from jaxtyping import Float
from torch import Tensor

BEHAVIOURS = ("previous_token", "current_token", "first_token", "duplicate_token", "induction")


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
