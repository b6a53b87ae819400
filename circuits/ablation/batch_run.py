"""One batch's clean run, from which any number of edited runs start."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.ablation.edits import Edit
from circuits.core.parts import Node, Part
from circuits.core.progress import track
from circuits.engine.edits import EditedPass, PlacedEdit, Site, first_layer
from circuits.engine.layouts import Layout
from circuits.engine.loop import Capture, Fetched, run
from circuits.engine.outputs import Outputs
from circuits.engine.plan import Plan
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.readout import Final, Readout

Sites = Mapping[Site, Bool[Tensor, "... token"]]
"""What is ablated in one run, each at the tokens of its mask."""


@dataclass(frozen=True)
class BatchRun:
    model: Model
    plan: Plan
    batch: Batch
    layout: Layout
    clean: Outputs
    replacement: Outputs  # what the experiment's own ablation puts in each node's place
    where: Tensor  # the tokens at which that ablation applies
    readout: Readout
    ablation: str
    _find_values: Callable[[str], Outputs]
    _values: dict[str, Outputs] = field(default_factory=dict)

    def values(self, source: str) -> Outputs:
        """What any ablation or variable puts in each node's place. It is run once, when needed."""
        if source == self.ablation:
            return self.replacement
        if source not in self._values:
            self._values[source] = self._find_values(source)
        return self._values[source]

    def mask(self, position: str | None = None) -> Tensor:
        return self.where & self.layout.select(self.batch.at(position))

    def sites(self, parts: Iterable[Part]) -> Sites:
        """Those at one position share one mask, by which an `Editor` knows them to be alike."""
        masks, mask = dict[Site, Tensor](), cache(self.mask)
        for what, position in parts:
            masks[what] = mask(position) | masks[what] if what in masks else mask(position)
        return masks

    def placed(self, edits: Iterable[Edit]) -> list[PlacedEdit]:
        return [edit.placed(self.batch, self.layout, self.values) for edit in edits]

    def ablations(self, sites: Sites, source: str | None = None) -> list[PlacedEdit]:
        values, weight = self.values(source or self.ablation), cache(Tensor.float)
        return [PlacedEdit(site, weight(mask), values) for site, mask in sites.items()]

    def edit(
        self,
        edits: Sequence[PlacedEdit],
        stop: int | None = None,
        capture: Capture | None = None,
        watched: Collection[Node] = (),
        start: int | None = None,
    ) -> EditedPass:
        """A finished run in which all of these edits are made together."""
        network = self.model.network
        done = EditedPass(network, self.layout, self.clean, edits, start, stop, capture, watched)
        run(network, [done])
        return done

    def ablate(
        self, sites: Sites, stop: int | None = None, capture: Capture | None = None
    ) -> EditedPass:
        return self.edit(self.ablations(sites), stop, capture)

    def read(self, final: Tensor) -> Final:
        return self.layout.read(final, self.batch.read)

    def metric(self, final: Tensor) -> Tensor:
        return self.readout.metric(self.read(final))

    def ablate_each(
        self,
        runs: Sequence[Sites],
        measure: Callable[[Tensor], Tensor] | None = None,
        source: str | None = None,
    ) -> Tensor:
        """A measure of each run's last output, by default the metric, with the runs' axis first.

        Runs that first differ in the same layer go side by side, and share all that they can.
        `source` is a variable or an ablation to use in place of the experiment's own.
        """
        by_layer, network = defaultdict(list), self.model.network
        for index, sites in enumerate(runs):
            by_layer[min(first_layer(site, network.n_layers) for site in sites)].append(index)
        size = self.plan.runs_at_once(self.where.numel())
        groups = [
            each[at : at + size] for each in by_layer.values() for at in range(0, len(each), size)
        ]
        nowhere = torch.zeros_like(self.where)

        def together(group: list[int]) -> EditedPass:
            used = dict.fromkeys(site for index in group for site in runs[index])
            stack = cache(lambda *masks: torch.stack(masks))
            masks = {x: stack(*(runs[i].get(x, nowhere) for i in group)) for x in used}
            return EditedPass(network, self.layout, self.clean, self.ablations(masks, source))

        # A layer that has to be fetched is fetched once for many groups.
        fetched = isinstance(network.blocks, Fetched)
        step = max(1, fetched * self.plan.runs_in_flight(self.where.numel()) // size)
        results: dict[int, Tensor] = {}
        for first in track(range(0, len(groups), step), "Running ablations"):
            passes = [together(group) for group in groups[first : first + step]]
            run(network, passes)
            for group, done in zip(groups[first:], passes, strict=False):
                results |= dict(zip(group, (measure or self.metric)(done.final()), strict=True))
        return torch.stack([results[index] for index in range(len(runs))])
