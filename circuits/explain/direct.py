"""Direct effects: what a part's output adds to a logit or to the metric, through no later layer.

Every writer is activations times rows of a matrix: a head's `z` and its `W_O`, or a neuron's value
and its row of the MLP's output matrix. With the final norm's scale held at its true value, a logit
is one direction in the residual stream, and so is the metric to first order.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuits.engine.products import linear
from circuits.engine.weights import Linear, Norm, Unembedding, widen
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.readout import Readout


def direct_effect(
    activations: Float[Tensor, "*#token unit width"],
    rows: Float[Tensor, "unit width d_model"],
    direction: Float[Tensor, "*#token d_model"],
) -> Float[Tensor, "*token unit"]:
    """Each unit's output, `activations @ rows`, along `direction`. No output is ever formed."""
    slopes = linear(direction, rows.flatten(0, 1)).unflatten(-1, rows.shape[:2])
    return (activations * slopes).sum(-1)


class Probe(NamedTuple):
    """An affine function of the final norm's output, at each of some tokens."""

    weight: Float[Tensor, "*token d_model"]
    bias: Float[Tensor, "*token"]

    def __call__(self, normed: Float[Tensor, "*token d_model"]) -> Float[Tensor, "*token"]:
        return (self.weight * normed).sum(-1) + self.bias

    def direction(self, norm: Norm) -> Float[Tensor, "*token d_model"]:
        """In the stream. An effect along it is still to be divided by the norm's scale."""
        return norm.fold(self.weight)

    def constant(self, norm: Norm) -> Float[Tensor, "*token"]:
        """What the norm's and the unembedding's biases add."""
        return self.bias if norm.bias is None else self.bias + self.weight @ norm.bias


_mean_logits: "WeakKeyDictionary[Model, Probe]" = WeakKeyDictionary()


def mean_logit(model: Model) -> Probe:
    """The mean over the vocabulary's real tokens, which cannot change a prediction."""
    if model not in _mean_logits:
        table, size = model.network.unembedding.linear, model.vocabulary.size
        weight = table.weight[:size].mean(0, dtype=widen(table.weight[:1]).dtype)
        bias = weight.new_zeros(()) if table.bias is None else widen(table.bias[:size]).mean()
        _mean_logits[model] = Probe(weight, bias)
    return _mean_logits[model]


def centred_logit(model: Model, tokens: Int[Tensor, "*token"]) -> Probe:
    """Each token's logit, less the mean logit."""
    table, mean = model.network.unembedding.linear, mean_logit(model)
    bias = torch.zeros_like(tokens) if table.bias is None else widen(table.bias[tokens])
    return Probe(widen(table.weight[tokens]) - mean.weight, bias - mean.bias)


def metric_slope(
    unembedding: Unembedding, batch: Batch, normed: Float[Tensor, "cell d_model"]
) -> tuple[Float[Tensor, "prompt"], Probe]:
    """The metric, and the logits at `batch.read` weighted by its gradient there."""
    weight, bias = unembedding.linear.weight, unembedding.linear.bias
    width = weight.shape[1]
    if bias is not None:  # as one more column, read by a constant 1, it too gets a gradient
        weight, normed = (
            torch.cat([weight, bias[:, None].to(weight)], 1),
            F.pad(normed, (0, 1), value=1),
        )
    unnormed = Unembedding(Norm(), Linear(weight), unembedding.cap)
    metric, gradient = Readout(batch, unnormed, normed).gradient()
    return metric, Probe(gradient[:, :width], gradient[:, width:].sum(-1))
