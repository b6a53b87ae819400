"""One edge, or its writer as a whole, ablated and judged."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation import exact
from circuits.ablation.runs import CPU_BUDGET, CleanRun, clean_runs, mean_and_error
from circuits.charts import style
from circuits.charts.ablation import patterns_chart
from circuits.charts.heatmaps import MAX_TOKENS_DRAWN, token_cells
from circuits.core.devices import memory_budget, shrinking
from circuits.core.parts import Edge
from circuits.core.progress import Progress, silent
from circuits.core.verdicts import Ablation, Cutoffs, Verdict
from circuits.engine.edges import Changes, Gauge, Readers, Response
from circuits.engine.patterns import BEHAVIOURS, behaviour
from circuits.models.model import Model
from circuits.tasks.replacement import choose_ablation
from circuits.tasks.task import Task

Scope = Literal["edge", "head"]
SCOPES: tuple[Scope, ...] = ("edge", "head")
PerPrompt = dict[str, Float[Tensor, "prompt"]]
Pattern = Float[Tensor, "query key"]


@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """Means over prompts. `effect` is ablated minus clean, so a helpful edge's is negative."""

    edge: str
    metric_clean: float
    metric_ablated: float
    effect: float
    stderr: float | None
    pattern_change: float
    output_change: float
    verdict: Verdict
    reason: str
    settings: dict[str, Any]  # the task, the ablation, its scope and the cut-offs
    model: str
    fingerprint: str
    per_prompt: PerPrompt  # every quantity in `frame()`, for each prompt
    tokens: list[str]  # of the first prompt, on which the reader's two patterns are
    pattern_clean: Pattern
    pattern_ablated: Pattern
    controls: pd.DataFrame | None = None  # the same ablation for each of the reader's writers

    def __repr__(self) -> str:
        return f"<Verification {self.edge}: {self.verdict}. {self.reason}>"

    def record(self) -> dict[str, Any]:
        """What a graph stores on the edge."""
        names = "metric_clean metric_ablated effect stderr pattern_change output_change verdict"
        return (
            self.settings | {name: getattr(self, name) for name in names.split()} | {"exact": True}
        )

    def frame(self) -> pd.DataFrame:
        """Each quantity with its standard error, the reader's behaviour scores among them."""
        rows = [(name, *mean_and_error(values)) for name, values in self.per_prompt.items()]
        return pd.DataFrame(rows, columns=["quantity", "mean", "stderr"]).astype({"stderr": float})

    def pattern_cells(self, first_query: int = 0, first_key: int = 0) -> pd.DataFrame:
        """As much of the reader's two patterns as can be drawn."""
        queries, keys = (
            range(len(self.tokens))[first : first + MAX_TOKENS_DRAWN]
            for first in (first_query, first_key)
        )
        patterns = {"Before": self.pattern_clean, "After the ablation": self.pattern_ablated}
        tables = [
            token_cells(p.numpy(), queries, keys).assign(run=run) for run, p in patterns.items()
        ]
        return pd.concat(tables, ignore_index=True)

    def chart(self, cells: pd.DataFrame | None = None) -> style.Chart:
        return patterns_chart(self.pattern_cells() if cells is None else cells, self.tokens)


def settings_record(task: Task, ablation: str, scope: str, cutoffs: Cutoffs) -> dict[str, Any]:
    return task.record() | {"ablation": ablation, "scope": scope, "cutoffs": asdict(cutoffs)}


def verify_edge(
    model: Model,
    edge: Edge,
    task: Task,
    ablation: Ablation | None = None,
    *,
    scope: Scope = "edge",
    cutoffs: Cutoffs | None = None,
    through: Float[Tensor, "d_head d_head"] | None = None,
    progress: Progress = silent,
) -> Verification:
    """`through` ablates only `change @ through` of the writer's output: one channel, say."""
    ablation, cutoffs = choose_ablation(task, ablation), cutoffs or Cutoffs()

    def work(budget: int) -> tuple[PerPrompt, list[Pattern]]:
        values: PerPrompt = defaultdict(lambda: torch.empty(len(task)))
        for run, _ in clean_runs(model, task, ablation, edge.writer.layer + 1, budget, progress):
            measured, patterns = _measure(run, edge, scope, through)
            for name, column in measured.items():
                values[name][run.batch.rows] = column.cpu()
            if 0 in run.batch.rows:
                row, length = run.batch.rows.index(0), len(task.clean[0])
                first = [pattern[row, :length, :length].cpu().clone() for pattern in patterns]
        return dict(values), first

    values, patterns = shrinking(work, memory_budget(model.device, CPU_BUDGET))
    means = {name: mean_and_error(column)[0] for name, column in values.items()}
    effect, stderr = mean_and_error(values["effect"])
    return Verification(
        str(edge),
        means["metric_clean"],
        means["metric_ablated"],
        effect,
        stderr,
        means["pattern_change"],
        means["output_change"],
        *cutoffs.judge(effect, stderr, means["output_change"]),
        settings_record(task, ablation, scope, cutoffs),
        model.name,
        model.fingerprint,
        values,
        model.vocabulary.pieces(list(task.clean[0])),
        *patterns,
    )


def local_effects(
    run: CleanRun, readers: Readers, response: Response, head: int
) -> tuple[PerPrompt, Float[Tensor, "batch query key"]]:
    """One reader's change and behaviour for each prompt, and its new pattern."""
    gauge = Gauge(readers.attention, readers.states.z, run.batch.after_first)
    changes = gauge.measure(response._replace(z=response.z @ gauge.basis[:, None]))
    before = readers.states.pattern[:, head]
    after = before if response.pattern is None else before + response.pattern[:, head, :, 0]
    values = {"pattern_change": changes[0][:, head, 0], "output_change": changes[1][:, head, 0]}
    period, lengths = run.batch.task.period, run.batch.lengths.tolist()
    for name in BEHAVIOURS if period else BEHAVIOURS[:3]:  # the last two need a repeated block
        for state, patterns in (("clean", before), ("ablated", after)):
            real = (pattern[:n, :n] for pattern, n in zip(patterns, lengths, strict=True))
            values[f"{name}_{state}"] = torch.stack([behaviour(p, name, period or 0) for p in real])
    return values, after


def _measure(
    run: CleanRun, edge: Edge, scope: Scope, through: Tensor | None
) -> tuple[PerPrompt, list[Tensor]]:
    layer, network = edge.reader.layer, run.model.network
    readers = exact.readers_at(run, layer)
    if scope == "head":
        resid = exact.without_head(run, edge.writer, layer)
        response, final = exact.head_response(readers, resid), network.resume(resid, layer)
    else:
        change = exact.writer_change(run, edge.writer)
        if through is not None:
            delta = change.delta @ through.to(change.delta)
            change = Changes.of(delta, change.rows, readers.attention.norm)
        response = exact.edge_response(readers, edge, change)
        resid = exact.leave_layer(run, layer, exact.spliced(readers, edge.reader, response))
        final = network.resume(resid, layer + 1)
    clean, ablated = run.metric(), run.metric(final)[0]
    local, after = local_effects(run, readers, response, edge.reader.head)
    values = {"metric_clean": clean, "metric_ablated": ablated, "effect": ablated - clean}
    return values | local, [readers.states.pattern[:, edge.reader.head], after]
