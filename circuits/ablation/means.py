"""Each node's mean output over some prompts, which mean ablation puts in its place."""

from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.core.progress import portion
from circuits.engine.layouts import Layout
from circuits.engine.loop import Capture, LayerState, forward
from circuits.engine.plan import Plan
from circuits.engine.replacement import Outputs
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.positions import token_names
from circuits.tasks.task import Task


class Means:
    """Over the prompts' own tokens after position 0, whose activations are huge and never replaced.

    Where both the task and the prompts have positions that the user named, there is a mean for
    each name. Otherwise all tokens are pooled.
    """

    def __init__(self, task: Task, prompts: Task) -> None:
        self.task, self.prompts = task, prompts
        self._writers: frozenset[Node] | None = None  # those whose sums are complete
        self._sums, self._counts = Outputs(), torch.zeros(0)

    @cached_property
    def _names(self) -> list[str] | None:
        if None in (self.task.positions, self.prompts.positions):
            return None
        names, theirs = _names(self.task), {name.casefold() for name in _names(self.prompts)}
        if missing := [name for name in names if name.casefold() not in theirs]:
            raise InputError(
                f"The reference prompts have no position {missing[0]}, so they have no mean for "
                f"it. Name the same positions as {self.task.name} does, or none."
            )
        return names

    def prepare(self, model: Model, batch: Batch, writers: frozenset[Node]) -> Capture | None:
        """Takes these nodes' means, or gives a capture that will if the batch has every prompt."""
        if self._writers is not None and writers <= self._writers:
            return None
        self._writers, self._sums = None, Outputs()
        if batch.whole is self.prompts and len(batch) == len(self.prompts) and not batch.swapped:
            weights = self._weights(batch)
            self._counts = weights.sum((1, 2)).cpu()

            def count(state: LayerState) -> None:
                self._add(_sums(state, weights, writers))
                if state.layer == model.arch.n_layers - 1:
                    self._writers = writers

            return count
        stop = 1 + max([0, *(node.layer for node in writers)])

        def work(batch: Batch, _: Plan) -> tuple[list[Outputs], Tensor]:
            weights = self._weights(batch)
            sums = partial(_sums, weights=weights, writers=writers)
            return forward(model.network, batch.tokens, sums, stop).captured, weights.sum((1, 2))

        self._counts = torch.zeros(len(self._names or [0]))
        with portion(0, 0):
            for _, (layers, counts) in map_batches(
                model, self.prompts, work, patterns=False, label="Taking the means"
            ):
                self._counts += counts.cpu()
                for sums in layers:
                    self._add(sums)
        self._writers = writers
        return None

    def _weights(self, batch: Batch) -> Float[Tensor, "name sequence pos"]:
        names = torch.arange(len(self._names or [0]), device=batch.device)[:, None, None]
        return ((self._indices(batch) == names) & batch.in_prompt & batch.after_first).float()

    def _add(self, sums: Outputs) -> None:
        for total, more in zip(vars(self._sums).values(), vars(sums).values(), strict=True):
            total |= {at: total.get(at, 0) + x for at, x in more.items()}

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


def _sums(
    state: LayerState, weights: Float[Tensor, "name sequence pos"], writers: frozenset[Node]
) -> Outputs:
    layer = Outputs({0: state.resid} if state.layer == 0 else {})
    layer.add(state, writers, None)
    return layer.map(
        lambda x: torch.einsum("nsp,spd->nd", weights, x),
        lambda x: torch.einsum("nsp,shpd->hnd", weights, x),
    )


def _names(task: Task) -> list[str]:
    named = (name for row in range(len(task)) for name in token_names(task, row)[1:])
    return list({name.casefold(): name for name in named}.values())
