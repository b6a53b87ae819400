"""The sweep: every edge's exact local effect and estimated task effect, some then run in full."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch

from circuits.ablation.exact import edge_metrics
from circuits.ablation.runs import CPU_BUDGET, clean_runs, mean_and_error
from circuits.charts import style
from circuits.charts.scores import heatmaps, layer_table
from circuits.core.cache import Entry
from circuits.core.devices import memory_budget, shrinking
from circuits.core.parts import Edge
from circuits.core.progress import Progress, portion
from circuits.core.verdicts import Ablation, Cutoffs
from circuits.engine.sweep import backward, layer_effects
from circuits.models.model import Model
from circuits.scores.origin import FromModel
from circuits.scores.table import Cell, PerEdge, cell_of, edge_at, edge_frame, edge_mask
from circuits.tasks.task import Task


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

    def chart(self) -> style.Chart:
        """The largest effect between each pair of layers."""
        sizes = layer_table(self.strength, self.n_heads)
        return heatmaps(sizes, 0.0, "layer", "Largest effect")

    def largest(self, count: int) -> list[Edge]:
        sizes = self.effect.abs().nan_to_num(-1).flatten()
        order = sizes.argsort(descending=True, stable=True)[: min(count, int((sizes >= 0).sum()))]
        cells = torch.stack(torch.unravel_index(order, self.effect.shape), -1)
        return [edge_at(cell, self.n_heads) for cell in cells.tolist()]

    def verification(self, cell: Cell) -> dict[str, Any]:
        """One edge's result, as a graph stores it."""
        effect, change = float(self.effect[cell]), float(self.output_change[cell])
        stderr = None if self.stderr[cell].isnan() else float(self.stderr[cell])
        exact = bool(self.exact[cell])
        verdict, _ = Cutoffs(**self.settings["cutoffs"]).judge(effect, stderr, change, exact)
        return self.settings | {
            "metric_clean": self.metric_clean,
            "metric_ablated": self.metric_clean + effect,
            "effect": effect,
            "stderr": stderr,
            "pattern_change": float(self.pattern_change[cell]),
            "output_change": change,
            "verdict": verdict,
            "exact": exact,
        }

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


def estimate_all(model: Model, task: Task, ablation: Ablation, progress: Progress) -> Entry:
    """The measured fields of a `Sweep` in which no edge has been run in full."""
    work = partial(_sum_over_prompts, model, task, ablation, progress)
    sums, metric = shrinking(work, memory_budget(model.device, CPU_BUDGET))
    mask, count = edge_mask(model.arch.n_layers, model.arch.n_heads), len(task)
    pattern, output, effect, square = (sums / count).masked_fill(~mask, torch.nan)
    variance = (square - effect**2).clamp(min=0) / (count - 1) if count > 1 else effect * torch.nan
    return {
        "metric_clean": metric / count,
        "pattern_change": pattern.float(),
        "output_change": output.float(),
        "effect": effect.float(),
        "stderr": variance.sqrt().float(),
        "exact": torch.zeros_like(mask),
    }


def run_in_full(
    model: Model, task: Task, ablation: Ablation, edges: Sequence[Edge], progress: Progress
) -> Entry:
    """Each edge's task effect on each prompt, with everything downstream recomputed."""
    stop = 1 + max(edge.writer.layer for edge in edges)

    def work(budget: int) -> Entry:
        runs = clean_runs(model, task, ablation, stop, budget, progress)
        parts = [(edge_metrics(run, edges, share) - run.metric()).cpu() for run, share in runs]
        return {"effects": torch.cat(parts, -1)}

    return shrinking(work, memory_budget(model.device, CPU_BUDGET))


def _sum_over_prompts(
    model: Model, task: Task, ablation: Ablation, progress: Progress, budget: int
) -> tuple[torch.Tensor, float]:
    n, depth = model.arch.n_heads, model.arch.n_layers
    sums, metric = torch.zeros(4, depth * n, depth * n, 3, dtype=torch.float64), 0.0

    def done_above(layer: int) -> float:
        return 1 - layer * (layer + 1) / (depth * (depth - 1))

    for run, share in clean_runs(model, task, ablation, depth - 1, budget, progress):
        clean, gradient = run.gradient()
        metric += float(clean.cpu().double().sum())
        for layer, states, at_z in backward(model.network, run.trace, gradient):
            part = portion(share, done_above(layer), done_above(layer - 1))
            effects = layer_effects(
                model.attention(layer),
                run.trace.resid[layer],
                states,
                at_z,
                run.changes[: layer * n],
                run.batch.after_first,
                run.scratch,
                report=partial(part, "Ablating every edge"),
            )
            effects = effects.cpu().double()
            block = sums[:, : layer * n, layer * n : (layer + 1) * n]
            block += torch.cat([effects, effects[2:].square()]).sum(1)
    return sums, metric
