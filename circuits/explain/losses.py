"""Next-token loss at every position."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuits.kernels.weights import Unembedding

_LOGIT_ROWS = 256  # positions unembedded at once


def token_losses(
    unembedding: Unembedding,
    resid: Float[Tensor, "batch pos d_model"],
    tokens: Int[Tensor, "#batch pos"],
) -> Float[Tensor, "batch pos-1"]:
    """The loss on each token after the first, from the last layer's output."""
    targets = tokens[:, 1:].expand(len(resid), -1)
    chunks = zip(
        resid[:, :-1].flatten(0, 1).split(_LOGIT_ROWS),
        targets.flatten().split(_LOGIT_ROWS),
        strict=True,
    )
    losses = [F.cross_entropy(unembedding(rows), ids, reduction="none") for rows, ids in chunks]
    return torch.cat(losses).view(targets.shape)
