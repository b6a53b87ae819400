"""A task: prompts as token ids, their corrupt pairs, and a metric on which higher is better."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circuits.engine.weights import Unembedding
from circuits.tasks.task import Ids, Task

_LOGIT_ROWS = 256


class Batch:
    """Prompts padded on the right. Padding is known from lengths, never from ids."""

    def __init__(self, task: Task, rows: list[int], device: torch.device) -> None:
        self.task = task
        self.rows = rows  # each prompt's index in the whole task
        self.tokens: Int[Tensor, "batch pos"] = _padded(task.clean, device)
        self.corrupt = None if task.corrupt is None else _padded(task.corrupt, device)
        self.lengths = torch.tensor([len(prompt) for prompt in task.clean], device=device)
        positions, last = torch.arange(task.longest, device=device), self.lengths[:, None] - 1
        self.real: Bool[Tensor, "batch pos"] = positions <= last
        self.after_first: Bool[Tensor, "batch pos"] = self.real & (positions > 0)
        self.scored: Bool[Tensor, "batch pos"] = (
            (positions >= task.first_scored) & (positions < last)
            if task.metric == "next-token"
            else positions == last
        )
        """The positions whose logits the metric reads."""

    def metric(
        self, unembedding: Unembedding, resid: Float[Tensor, "*run batch pos d_model"]
    ) -> Float[Tensor, "*run batch"]:
        """Each prompt's metric, from the last layer's output. Differentiable."""
        read = resid[..., self.scored, :]
        if self.task.metric != "next-token":
            return self.metric_from_logits(unembedding(read))

        def log_probability(rows: Tensor, targets: Tensor) -> Tensor:
            return _log_probability(unembedding(rows), targets)

        rows = read.flatten(0, -2).split(_LOGIT_ROWS)
        targets = self._targets().expand(read.shape[:-1]).flatten().split(_LOGIT_ROWS)
        # With many positions, logits are recomputed on the way back rather than all kept.
        recompute = resid.requires_grad and len(rows) > 1
        values = [
            checkpoint(log_probability, *chunk, use_reentrant=False)
            if recompute
            else log_probability(*chunk)
            for chunk in zip(rows, targets, strict=True)
        ]
        return self.prompt_means(torch.cat(values).view(read.shape[:-1]))

    def metric_from_logits(
        self, logits: Float[Tensor, "*run scored vocab"]
    ) -> Float[Tensor, "*run batch"]:
        """The same, from the logits at the `scored` positions."""
        task = self.task
        if task.metric == "next-token":
            return self.prompt_means(_log_probability(logits, self._targets()))
        right = _pick(logits, task.answers or ())
        total = logits.logsumexp(-1)
        if task.metric == "log-probability":
            return right - total
        wrong = _pick(logits, task.wrong or ())
        if task.metric == "logit-difference":
            return right - wrong
        return (right - total).exp() - (wrong - total).exp()

    def prompt_means(self, values: Float[Tensor, "*run scored"]) -> Float[Tensor, "*run batch"]:
        """Averages values at the `scored` positions within each prompt."""
        spread = values.new_zeros(*values.shape[:-1], *self.scored.shape)
        spread[..., self.scored] = values
        return spread.sum(-1) / self.scored.sum(-1)

    def _targets(self) -> Int[Tensor, "scored"]:
        return self.tokens.roll(-1, -1)[self.scored]


def _padded(rows: Sequence[Ids], device: torch.device, filler: int = 0) -> Int[Tensor, "batch pos"]:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=device)


def _log_probability(
    logits: Float[Tensor, "*run row vocab"], targets: Int[Tensor, "row"]
) -> Float[Tensor, "*run row"]:
    return logits.log_softmax(-1).gather(-1, targets.expand(logits.shape[:-1])[..., None])[..., 0]


def _pick(
    logits: Float[Tensor, "*run batch vocab"], choices: Sequence[Ids]
) -> Float[Tensor, "*run batch"]:
    """The log-sum-exp of each prompt's chosen logits: for one token, its logit."""
    ids = _padded(choices, logits.device, filler=-1).expand(*logits.shape[:-1], -1)
    return logits.gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, -torch.inf).logsumexp(-1)
