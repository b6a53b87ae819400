"""The KL that a step of the search lowers, estimated on a sample of the vocabulary.

A sparse circuit costs less to run than its logits cost to compute. So each step keeps the tokens
that the model or the empty circuit finds likely, and a random few of the rest, each standing for
those that were not drawn (priority sampling). No reported figure comes from this estimate.
"""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch
from circuits.core.statistics import NO_DIFFERENCE

LEAST_TOKENS = 2048
TOKENS_A_ROW = 64
ROWS = 256  # unembedded at once


class SampledKL:
    """For one batch. With a small vocabulary, it is exact."""

    def __init__(self, batch: CircuitBatch, generator: torch.Generator) -> None:
        self.batch, self._generator = batch, generator
        self._unembedding = unembedding = batch.readout.unembedding
        scored = torch.tensor(batch.batch.reading.scored, device=batch.batch.device)
        self._rows, prompts = scored.T
        self._weights = 1 / (prompts.bincount()[prompts] * len(batch.batch))
        self._clean = batch.readout.clean[self._rows]
        ends = torch.cat([self._clean, batch.read(batch.empty.resid)[self._rows]])
        sums = [unembedding(rows).softmax(-1).sum(0) for rows in ends.split(ROWS)]
        self._likelihood = torch.stack(sums).sum(0).clamp(min=1e-30)
        self._size = max(LEAST_TOKENS, TOKENS_A_ROW * len(self._rows))

    def __call__(self, final: Float[Tensor, "token d_model"]) -> Float[Tensor, ""]:
        """The mean over prompts, from a circuit's last output."""
        read = self.batch.read(final)
        if self._size >= len(self._likelihood):
            return self.batch.readout.measure(read, kl=True).kl.mean()
        draws = torch.rand(len(self._likelihood), generator=self._generator, device=read.device)
        top = (self._likelihood / (1 - draws)).topk(self._size + 1)
        tokens, cut = top.indices[:-1], top.values[-1]
        stands_for = (cut / self._likelihood[tokens]).clamp(min=1).log()
        linear = self._unembedding.linear
        bias = None if linear.bias is None else linear.bias[tokens]
        few = replace(
            self._unembedding, linear=replace(linear, weight=linear.weight[tokens], bias=bias)
        )
        own, theirs = (
            (few(x) + stands_for).log_softmax(-1) for x in (self._clean, read[self._rows])
        )
        return (own.exp() * (own - theirs)).sum(-1) @ self._weights.to(own)


class SampledLoss(SampledKL):
    """The KL, and with it the square of how far the metric is from the model's own.

    The KL alone hardly sees what chooses between two likely tokens. The metric is linearised about
    the clean run, so that a step computes no logits for it.
    """

    def __init__(self, batch: CircuitBatch, generator: torch.Generator, weight: float) -> None:
        """The second term is `weight` for the empty circuit."""
        super().__init__(batch, generator)
        self._slope = batch.readout.gradient()[1]
        empty = self._error(batch.empty.resid)
        self._scale = torch.where(empty > NO_DIFFERENCE**2, weight / empty, 0.0)

    def __call__(self, final: Float[Tensor, "token d_model"]) -> Float[Tensor, ""]:
        return super().__call__(final) + self._scale * self._error(final)

    def _error(self, final: Float[Tensor, "token d_model"]) -> Float[Tensor, ""]:
        change = self.batch.read(final) - self.batch.readout.clean
        return (change * self._slope).sum(-1).square().mean()
