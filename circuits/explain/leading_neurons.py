"""Which neurons to set apart from their MLPs, in a sum over the parts of the residual stream.

Every neuron's direct effect is added up over the prompts as they go by, so nothing is kept for all
neurons at all tokens.
"""

from collections.abc import Callable, Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node
from circuits.engine.attention import Resid
from circuits.engine.loop import forward
from circuits.engine.plan import Plan
from circuits.engine.weights import MLP
from circuits.explain.direct import direct_effect
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.task import Task

MOST_NEURONS = 100

Neurons = int | str | Iterable[str]
"""How many of the leading neurons, or the names of some."""
Directions = Callable[[Batch, Resid], Float[Tensor, "side sequence pos d_model"]]
"""From the stream where it is read: the directions that are read, and zero at other tokens."""


def choose_neurons(
    model: Model, task: Task, neurons: Neurons, stop: int, directions: Directions
) -> list[Node]:
    """Among the layers before `stop`. The leading ones have the largest mean effect on any side."""
    if not isinstance(neurons, Iterable):
        check_count("The number of neurons", neurons, 0, MOST_NEURONS)
        return _leading(model, task, int(neurons), stop, directions) if neurons else []
    nodes = {*map(Node.parse, [neurons] if isinstance(neurons, str | Node) else neurons)}
    check_count("The number of neurons", len(nodes), 0, MOST_NEURONS)
    for node in nodes:
        if not node.is_neuron or node.layer >= stop:
            raise InputError(
                f"{node} is not a neuron before layer {stop}, where the stream is read. Name "
                "earlier neurons, as in L0N7, or give a number."
            )
        model.check_part(node)
    return sorted(nodes)


def _leading(model: Model, task: Task, count: int, stop: int, directions: Directions) -> list[Node]:
    sizes = [model.n_neurons(layer) for layer in range(stop)]
    if not sizes:
        return []

    def effects(batch: Batch, _: Plan) -> Float[Tensor, "side neuron"]:
        done = forward(model.network, batch.tokens, lambda state: state.mlp_in, stop)
        along, found = directions(batch, done.resid), []
        read = along.any(-1).any(0)
        for layer, inputs in enumerate(done.captured):
            assert isinstance(mlp := model.network.block(layer).mlp, MLP)
            values = mlp.hidden(inputs[read])
            values = values if mlp.post_norm.kind == "none" else mlp.write(values)[1]
            rows = mlp.output_weights(slice(None)).to(values.device)
            found.append(direct_effect(values[..., None], rows[:, None], along[:, read]).sum(1))
        return torch.cat(found, -1).cpu().double()

    batches = map_batches(model, task, effects, patterns=False, label="Ranking the neurons")
    total = sum((found for _, found in batches), torch.zeros(()))
    starts = torch.tensor([0, *sizes]).cumsum(0)
    best = total.abs().amax(0).topk(min(count, sum(sizes))).indices
    layers = torch.bucketize(best, starts, right=True) - 1
    return sorted(map(Node.neuron, layers.tolist(), (best - starts[layers]).tolist()))
