"""What an ablated head writes instead: zero, its mean, or its value on the paired prompt."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.errors import InputError, check_choice
from circuits.core.parts import Node
from circuits.core.verdicts import ABLATIONS, Ablation
from circuits.engine.network import Rewrites, Trace
from circuits.engine.replay import PerHead
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.task import Task


def choose_ablation(task: Task, ablation: str | None) -> Ablation:
    """The default is `resample` where the task has pairs, else `mean`."""
    if ablation is None:
        return "mean" if task.corrupt is None else "resample"
    check_choice("ablation", ablation, ABLATIONS)
    if ablation == "resample" and task.corrupt is None:
        raise InputError(
            f"The task {task.name} has no corrupt prompts to resample from. "
            "Give each prompt one, or use the ablation mean or zero."
        )
    return cast(Ablation, ablation)


@dataclass(frozen=True)
class StandIns:
    """For one batch: by layer, what its heads write when ablated, and at which positions."""

    values: list[Float[Tensor, "#batch head #pos d_head"]]
    where: Bool[Tensor, "batch 1 pos 1"]

    def change(self, layer: int, written: PerHead) -> PerHead:
        """Ablated minus present, for each of the layer's heads."""
        return torch.where(self.where, self.values[layer] - written, 0.0)

    def changes(self, trace: Trace) -> Float[Tensor, "writer batch pos d_head"]:
        """The same for all layers that have stand-ins, from the clean run."""
        layers = range(len(self.values))
        return torch.cat([self.change(i, trace.written[i]).transpose(0, 1) for i in layers])

    def rewrites(self, heads: Collection[Node]) -> Rewrites:
        """Ablates these heads for everything downstream, in `Network.resume`."""

        def rewrite(layer: int, written: PerHead) -> PerHead:
            chosen = [Node(layer, head) in heads for head in range(written.shape[-3])]
            mask = torch.tensor(chosen, device=written.device)[:, None, None]
            return written + self.change(layer, written) * mask

        return {head.layer: partial(rewrite, head.layer) for head in heads}


def stand_ins(
    model: Model, batches: Sequence[Batch], ablation: Ablation, stop: int | None = None
) -> Callable[[Batch], StandIns]:
    """Prepares the ablation of heads in layers before `stop`, for each of a task's batches.

    `mean` pools all prompts' real positions after position 0, and leaves position 0 alone.
    """
    if ablation == "mean":
        means = _means(model, batches, stop)
        return lambda batch: StandIns(means, batch.after_first[:, None, :, None])

    def for_batch(batch: Batch) -> StandIns:
        if ablation == "resample" and batch.corrupt is not None:
            values = model.trace(batch.corrupt, stop).written
        else:
            values = [torch.zeros((), device=model.device)] * len(model.network.blocks[:stop])
        return StandIns(values, batch.real[:, None, :, None])

    return for_batch


def _means(
    model: Model, batches: Sequence[Batch], stop: int | None
) -> list[Float[Tensor, "1 head 1 d_head"]]:
    sums = []
    for batch in batches:
        written = torch.stack(model.trace(batch.tokens, stop).written)
        sums.append((written * batch.after_first[:, None, :, None]).sum((1, 3), keepdim=True))
    count = sum(int(batch.after_first.sum()) for batch in batches)
    return list(torch.stack(sums).sum(0) / count)
