"""`sweep`: every edge's exact local effect and estimated task effect, some then run in full."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from circuits.ablation.estimates import estimate, recompute_near_cutoff
from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.cache import Entry, cached
from circuits.core.cluster import cluster
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Edge, EdgeLike, Part
from circuits.core.progress import Progress, portion, silent
from circuits.core.results import Chart
from circuits.core.statistics import mean_and_error
from circuits.core.verdicts import Cutoffs
from circuits.models.loading import ModelLike, load
from circuits.scores.result import FromModel
from circuits.scores.scoring import check_has_edges
from circuits.scores.table import Cell, PerEdge, cell_of, edge_at, edge_frame
from circuits.tasks.batching import Columns
from circuits.tasks.make_task import TaskLike
from circuits.tasks.positions import find_position


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(FromModel):
    """Tensors are on the CPU and indexed as in `Scores`. `effect` is an estimate unless `exact`."""

    settings: dict[str, Any]  # the task, the ablation and the cut-offs
    metric_clean: float
    pattern_change: PerEdge
    output_change: PerEdge
    effect: PerEdge
    stderr: PerEdge  # NaN for a single prompt
    exact: PerEdge

    def __repr__(self) -> str:
        how = f"{self.settings['task']}, {self.settings['ablation']}"
        return f"<Sweep of {self.model}: {how}, {int(self.exact.sum())} edges run in full>"

    @property
    def strength(self) -> PerEdge:
        """What a graph selects edges by."""
        return self.effect.abs().double()

    def frame(self) -> pd.DataFrame:
        names = ("pattern_change", "output_change", "effect", "exact")
        return edge_frame(self.n_layers, self.n_heads, **{n: getattr(self, n) for n in names})

    def chart(self) -> Chart:
        """The largest effect between each pair of layers."""
        from circuits.charts.scores import heatmaps, layer_table

        sizes = layer_table(self.strength, self.n_heads)
        return heatmaps(sizes, 0.0, "layer", "Largest effect")

    def largest(self, count: int) -> list[Edge]:
        sizes = self.effect.abs().nan_to_num(-1).flatten()
        order = sizes.argsort(descending=True, stable=True)[: min(count, int((sizes >= 0).sum()))]
        cells = np.stack(np.unravel_index(order.numpy(), self.effect.shape), -1)
        return [edge_at(cell, self.n_heads) for cell in cells.tolist()]

    def verification(self, cell: Cell) -> dict[str, Any]:
        """One edge's result, as a graph stores it."""
        stderr = None if self.stderr[cell].isnan() else float(self.stderr[cell])
        local = float(self.pattern_change[cell]), float(self.output_change[cell])
        effect, exact = float(self.effect[cell]), bool(self.exact[cell])
        return edge_record(self.settings, self.metric_clean, effect, stderr, *local, exact)

    def record(self) -> dict[str, Any]:
        return self.origin() | {"measure": "effect"} | self.settings

    def edge_records(self, cells: list[Cell]) -> list[dict[str, Any]]:
        return [
            {"effect": record["effect"], "exact": record["exact"], "verifications": [record]}
            for record in map(self.verification, cells)
        ]

    def with_exact(self, edges: Sequence[Edge], results: Entry) -> "Sweep":
        """A copy in which these edges' estimates give way to `run_in_full`'s results."""
        effect, stderr, exact = self.effect.clone(), self.stderr.clone(), self.exact.clone()
        for edge, per_prompt in zip(edges, results["effects"], strict=True):
            cell, (mean, error) = cell_of(edge, self.n_heads), mean_and_error(per_prompt)
            effect[cell], stderr[cell], exact[cell] = (
                mean,
                torch.nan if error is None else error,
                True,
            )
        return replace(self, effect=effect, stderr=stderr, exact=exact)


def edge_record(
    settings: dict[str, Any],
    metric_clean: float,
    effect: float,
    stderr: float | None,
    pattern_change: float,
    output_change: float,
    exact: bool,
) -> dict[str, Any]:
    """One edge's measurements and their verdict, as a graph stores them."""
    verdict, _ = Cutoffs(**settings["cutoffs"]).judge(effect, stderr, output_change, exact)
    return settings | {
        "metric_clean": metric_clean,
        "metric_ablated": metric_clean + effect,
        "effect": effect,
        "stderr": stderr,
        "pattern_change": pattern_change,
        "output_change": output_change,
        "verdict": verdict,
        "exact": exact,
    }


@verb
def sweep(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    ablation: str | None = None,
    reference: TaskLike = None,
    position: str | None = None,
    exact: int = 20,
    also: Sequence[EdgeLike] = (),
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Sweep:
    """The exact local effect and the estimated task effect of every edge between heads.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task, or anything that `make_task` takes.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces a writer, in place of the task's own.
        position: The name of a position. Edges are then ablated only where the writer is there.
        exact: How many of the largest estimates are then run in full.
        also: More edges to run in full.
        cutoffs: The rule that turns the measurements into verdicts.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        cache: Whether a stored result may be used, and this one stored.
        executor: Runs batches of prompts side by side. Its workers load the model by its name.
        scheduler: The address of a Dask cluster, in place of an `executor`.
        progress: Called with a label and the share that is done.
    """
    check_count("The number of exact runs", exact, 0)
    model = load(model)
    check_has_edges(model)
    if others := [edge for edge in map(Edge.parse, also) if not edge.between_heads]:
        raise InputError(f"A sweep covers the edges between heads. Test {others[0]} with verify.")
    named = [model.arch.edge(edge) for edge in also]
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    position = None if position is None else find_position(experiment.task, position)
    experiment.warn_of_leak()
    key, cache = experiment.cache_key(position), cache and experiment.task.cacheable
    split = 10 / (10 + 0.5 * (exact + len(named)))
    cutoffs = cutoffs or Cutoffs()
    with cluster(executor, scheduler) as workers:
        with portion(0, split):
            entry = cached(key, partial(estimate, experiment, position, workers), cache)
        if model.precision == "fast":
            again = partial(recompute_near_cutoff, experiment, position, entry, cutoffs, workers)
            with portion(split, split):
                entry = cached([key, cutoffs.output_change], again, cache)
        settings = experiment.verdict_record(position, "edge", cutoffs)
        result = Sweep(model.name, model.fingerprint, model.arch, settings, **entry)
        largest = result.largest(exact)
        rest = sorted(set(named) - set(largest))
        middle = split + (1 - split) * len(largest) / max(1, len(largest) + len(rest))
        # Two entries, so that the largest edges are run once, whichever others come with them.
        for edges, start, stop in ((largest, split, middle), (rest, middle, 1.0)):
            if edges:
                parts = [Part(edge, position) for edge in edges]
                with portion(start, stop):
                    work = partial(run_in_full, experiment, parts, workers)
                    result = result.with_exact(edges, cached([key, edges], work, cache))
    return result


def run_in_full(
    experiment: Experiment, parts: Sequence[Part], workers: Executor | None = None
) -> Columns:
    """Each prompt's task effect of each part ablated alone, with all that follows recomputed."""
    writers = [part.writer for part in parts]
    return experiment.measure(partial(_exact_effects, parts), writers, True, workers)


def _exact_effects(parts: Sequence[Part], run: BatchRun) -> Columns:
    clean = run.readout.metric(run.readout.clean)
    ablated = run.ablate_each([run.sites([part]) for part in parts])
    return {"effects": (ablated - clean).cpu(), "metric_clean": clean.cpu()}
