"""What takes a part's place: its output on a paired prompt, or its mean over some prompts."""

from collections.abc import Collection
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.core.progress import portion
from circuits.engine.attention import Resid
from circuits.engine.layouts import Layout, Window
from circuits.engine.loop import Capture, LayerState, Network, Pass, forward, run
from circuits.engine.outputs import Outputs, depth_needed
from circuits.engine.plan import Plan
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.positions import token_names
from circuits.tasks.task import Task


def run_pair(
    network: Network, embed: Resid, layout: Layout | None, writers: Collection[Node]
) -> Outputs:
    """What these nodes write in a plain run, which goes no deeper than they are."""
    pair = Outputs({0: embed})
    keep = partial(pair.add, writers=writers, layout=None)
    run(network, [Pass(embed, layout, stop=depth_needed(writers), capture=keep)])
    return pair


def paired_outputs(
    network: Network, batch: Batch, writers: Collection[Node], layout: Layout
) -> Outputs:
    """Each pair runs as it is, and is then lined up with its prompt."""
    assert batch.corrupt is not None
    embed, lined_up = network.embedding(batch.corrupt), batch.lined_up
    if lined_up is None:
        if isinstance(layout, Window) and (batch.window(None) & ~layout.inside).any():
            return run_pair(network, embed, None, writers).map(layout.select, layout.select_heads)
        return run_pair(network, layout.select(embed), layout, writers)
    rows = torch.arange(len(lined_up), device=lined_up.device)[:, None]
    return run_pair(network, embed, None, writers).map(
        lambda x: layout.select(x[rows, lined_up]),
        lambda x: layout.select_heads(x[rows, :, lined_up].transpose(1, 2)),
    )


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
        if batch.whole is not self.prompts or len(batch) < len(self.prompts) or batch.swapped:
            self.take(model, writers)
            return None
        weights = self._weights(batch)
        self._writers, self._sums, self._counts = None, Outputs(), weights.sum((1, 2)).cpu()

        def count(state: LayerState) -> None:
            self._add(_sums(state, weights, writers))
            if state.layer == model.arch.n_layers - 1:
                self._writers = writers

        return count

    def take(self, model: Model, writers: frozenset[Node]) -> None:
        """In runs of its own, unless they are known."""
        if self._writers is not None and writers <= self._writers:
            return
        self._writers, self._sums, stop = None, Outputs(), max(1, depth_needed(writers))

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

    def of_neurons(self, batch: Batch, layout: Layout) -> tuple[dict[int, Tensor], Tensor]:
        """As `NeuronConstants`, which unlike `at` hold nothing for every neuron at every token."""
        counts = self._counts.to(batch.device)[:, None]
        by_name = {layer: sums / counts for layer, sums in self._sums.neurons.items()}
        return by_name, layout.select(self._indices(batch))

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
