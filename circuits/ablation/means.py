"""Each node's mean output over some prompts, which mean ablation puts in its place."""

import torch
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.engine.layouts import Layout
from circuits.engine.loop import Capture, LayerState, forward
from circuits.engine.replacement import Outputs
from circuits.models.model import Model
from circuits.tasks.batching import Batch, make_batches
from circuits.tasks.positions import token_names
from circuits.tasks.task import Task


class Means:
    """Over the prompts' own tokens after position 0, whose activations are huge and never replaced.

    Where both the task and the prompts have positions that the user named, there is a mean for
    each name. Otherwise all tokens are pooled.
    """

    def __init__(self, task: Task, prompts: Task, writers: frozenset[Node]) -> None:
        self.prompts, self.writers = prompts, writers
        self._names = None if None in (task.positions, prompts.positions) else _names(task)
        self._sums, self._prompts_counted = Outputs(), 0
        self._counts = torch.zeros(len(self._names or [0]))
        theirs = {name.casefold() for name in _names(prompts)} if self._names else set()
        if missing := [name for name in self._names or () if name.casefold() not in theirs]:
            raise InputError(
                f"The reference prompts have no position {missing[0]}, so they have no mean for "
                f"it. Name the same positions as {task.name} does, or none."
            )

    @property
    def complete(self) -> bool:
        return self._prompts_counted == len(self.prompts)

    def take(self, model: Model) -> None:
        stop = 1 + max([0, *(node.layer for node in self.writers)])
        for batch in make_batches(model, self.prompts):
            forward(model.network, batch.tokens, self.counter(batch), stop)

    def counter(self, batch: Batch) -> Capture:
        """A capture that adds a clean run of this batch to the means."""
        names = torch.arange(len(self._counts), device=batch.device)[:, None, None]
        weights = ((self._indices(batch) == names) & batch.in_prompt & batch.after_first).float()
        self._counts += weights.sum((1, 2)).cpu()
        self._prompts_counted += len(batch)

        def count(state: LayerState) -> None:
            layer = Outputs({0: state.resid} if state.layer == 0 else {})
            layer.add(state, self.writers, None)
            sums = layer.map(
                lambda x: torch.einsum("nsp,spd->nd", weights, x),
                lambda x: torch.einsum("nsp,shpd->hnd", weights, x),
            )
            for total, more in zip(vars(self._sums).values(), vars(sums).values(), strict=True):
                total |= {at: total.get(at, 0) + x for at, x in more.items()}

        return count

    def at(self, batch: Batch, layout: Layout) -> Outputs:
        """Each token's mean. A pooled one is not repeated for every token."""
        counts = self._counts.to(batch.device)[:, None]
        means = self._sums.map(lambda x: x / counts, lambda x: x / counts)
        if self._names is None:
            return means
        index = layout.select(self._indices(batch))
        return means.map(lambda x: x[index], lambda x: x[:, index].movedim(0, -3))

    def _indices(self, batch: Batch) -> Tensor:
        pooled = self._names is None
        return torch.zeros_like(batch.tokens) if pooled else batch.name_indices(self._names or ())


def _names(task: Task) -> list[str]:
    named = (name for row in range(len(task)) for name in token_names(task, row)[1:])
    return list({name.casefold(): name for name in named}.values())
