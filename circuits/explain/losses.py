"""Next-token loss at every position, and the in-context score of Olsson et al. (2022)."""

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuits.engine.weights import Unembedding

_LOGIT_ROWS = 128  # positions unembedded at once
_EARLY, _LATE = 50, 500


def token_losses(
    unembedding: Unembedding,
    resid: Float[Tensor, "batch pos d_model"],
    tokens: Int[Tensor, "#batch pos"],
) -> Float[Tensor, "batch pos-1"]:
    """The loss on each token after the first, from the last layer's output."""
    targets = tokens[:, 1:].expand(len(resid), -1)
    losses = resid.new_empty(targets.numel())  # first, or chunks would pin their logits' gaps
    columns = resid[:, :-1].flatten(0, 1), targets.flatten(), losses
    for rows, ids, out in zip(*(x.split(_LOGIT_ROWS) for x in columns), strict=True):
        out.copy_(F.cross_entropy(unembedding(rows), ids, reduction="none"))
    return losses.view(targets.shape)


def in_context_score(losses: Float[Tensor, "*run pos-1"]) -> Float[Tensor, "*run"]:
    """The loss at token 500 minus that at token 50; in a shorter text, the last tenth's minus
    the first's. It is negative when context helps."""
    if losses.shape[-1] >= _LATE:
        return losses[..., _LATE - 1] - losses[..., _EARLY - 1]
    tenth = max(1, losses.shape[-1] // 10)
    return losses[..., -tenth:].mean(-1) - losses[..., :tenth].mean(-1)
