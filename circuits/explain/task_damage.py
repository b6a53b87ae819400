"""What ablating heads does to a task's metric."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.parts import Node, is_head
from circuits.core.results import Chart
from circuits.core.verdicts import Ablation
from circuits.explain import pooling
from circuits.explain.head_sets import Heads, find_run, set_name
from circuits.explain.patched_runs import patch_sites
from circuits.explain.pooling import Position, TaskResult


@dataclass(frozen=True, eq=False, repr=False)
class TaskDamage(TaskResult):
    """One run for each head or set of heads. An effect is the metric ablated minus clean."""

    ablation: Ablation
    reference: str | None  # the name of the prompts that gave the mean, if not the task's own
    position: Position | None
    runs: tuple[str, ...]
    clean: Float[Tensor, "prompt"]
    effects: Float[Tensor, "run prompt"]  # NaN for a prompt that lacks the position
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        what = self.runs[0] if len(self.runs) == 1 else f"each of {len(self.runs)} heads or sets"
        return f"<{self.model} without {what}: {self._caption()}>"

    def frame(self) -> pd.DataFrame:
        """Each run's mean `effect` over `n` prompts with its interval, the most harmful first."""
        table = pooling.means(self.effects, "effect", head=self.runs)
        clean = self.clean.where(~self.effects.isnan(), torch.nan).double().nanmean(-1).numpy()
        table = table.assign(metric_clean=clean, metric_ablated=clean + table["effect"])
        return pooling.ranked(table, "effect", ascending=True)

    def by_prompt(self, head: Heads | None = None) -> pd.DataFrame:
        """The prompts behind one run's mean, the most hurt first. Name it if there are several."""
        effects, clean = self.effects[find_run(self.runs, head)].numpy(), self.clean.numpy()
        table = self._by_prompt(metric_clean=clean, metric_ablated=clean + effects, effect=effects)
        return pooling.ranked(table.dropna(), "effect", ascending=True)

    def chart(self, head: Heads | None = None) -> Chart:
        """One run prompt by prompt; or, if there are several, the largest effects."""
        from circuits.charts.ablation import before_and_after
        from circuits.charts.intervals import mean_bars

        if head is None and len(self.runs) > 1:
            return mean_bars(self.frame(), "head", "effect", f"Change in {self._caption()}")
        return before_and_after(self.by_prompt(head), self.task.metric)

    def head_chart(self) -> Chart:
        """Every head that was ablated alone, by layer."""
        from circuits.charts.heatmaps import head_heatmap

        table = self.frame()
        return head_heatmap(
            table[table["head"].map(is_head)], "effect", caption=f"Change in {self._caption()}"
        )

    def _caption(self) -> str:
        how = f"{self.ablation} ablation" + (f" from {self.reference}" if self.reference else "")
        how += "" if self.position is None else f" at {pooling.describe(self.position)}"
        return f"{self.task.metric} under {how}, on {self.source}"


def pool_effects(
    experiment: Experiment,
    sets: list[list[Node]],
    position: Position | None,
    notes: tuple[str, ...],
) -> TaskDamage:
    model, task, reference = experiment.model, experiment.task, experiment.reference
    position = None if position is None else pooling.check_position(task, position)
    found = patch_sites(experiment, range(len(task)), sets, [position], "corrupt")
    return TaskDamage(
        model=model.name,
        task=task,
        vocabulary=model.vocabulary,
        ablation=experiment.ablation,
        reference=None if reference is None else reference.name,
        position=position,
        runs=tuple(map(set_name, sets)),
        clean=found["start"],
        effects=found["effects"][:, 0],
        notes=notes,
    )
