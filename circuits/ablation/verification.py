"""`verify`: one edge, or its writer as a whole, ablated and judged."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.readers import Reader, sensitivities
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice
from circuits.core.parts import Edge, Node, Part, PartLike
from circuits.core.progress import Progress, portion, silent, track
from circuits.core.results import Chart, Result
from circuits.core.statistics import mean_and_error
from circuits.core.verdicts import Cutoffs, Verdict
from circuits.models.loading import ModelLike, load
from circuits.tasks.batching import Columns
from circuits.tasks.make_task import TaskLike

Scope = Literal["edge", "head"]
SCOPES: tuple[Scope, ...] = ("edge", "head")
Pattern = Float[Tensor, "query key"]


@dataclass(frozen=True, eq=False, repr=False)
class Verification(Result):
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
    settings: dict[str, Any]  # the task, the ablation, its scope and position, and the cut-offs
    model: str
    fingerprint: str
    per_prompt: Columns  # every quantity in `frame()`, for each prompt
    tokens: list[str]  # of the first prompt, on which the reader's two patterns are
    pattern_clean: Pattern | None  # only a head has a pattern
    pattern_ablated: Pattern | None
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
        from circuits.charts.heatmaps import MAX_TOKENS_DRAWN, token_cells

        if self.pattern_clean is None or self.pattern_ablated is None:
            raise InputError(f"The reader of {self.edge} is not a head, so it has no pattern.")
        queries, keys = (
            range(len(self.tokens))[first : first + MAX_TOKENS_DRAWN]
            for first in (first_query, first_key)
        )
        patterns = {"Before": self.pattern_clean, "After the ablation": self.pattern_ablated}
        tables = [
            token_cells(p.numpy(), queries, keys).assign(run=run) for run, p in patterns.items()
        ]
        return pd.concat(tables, ignore_index=True)

    def chart(self, cells: pd.DataFrame | None = None) -> Chart:
        """A head's pattern before and after; for another reader, each prompt's metric."""
        from circuits.charts.ablation import before_and_after, patterns_chart

        if self.pattern_clean is not None:
            return patterns_chart(self.pattern_cells() if cells is None else cells, self.tokens)
        metrics = {
            name: self.per_prompt[name].numpy() for name in ("metric_clean", "metric_ablated")
        }
        table = pd.DataFrame(metrics).assign(prompt=lambda rows: rows.index + 1)
        return before_and_after(table, self.settings["metric"])


@verb
def verify(
    model: ModelLike,
    edge: PartLike,
    task: TaskLike = "induction",
    *,
    ablation: str | None = None,
    reference: TaskLike = None,
    scope: Scope = "edge",
    controls: bool = False,
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Verification:
    """Ablates one edge, and judges it by what changes in its reader and in the task's metric.

    Args:
        model: A loaded model, or anything that `load` takes.
        edge: Any edge of the full graph, such as `L4H11:L5H1:K`, `embed:MLP0` or `L9H9:logits`.
            With `@POSITION` after it, it is ablated only where the writer is at that position.
        task: A task, or anything that `make_task` takes.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces the writer, in place of the task's own.
        scope: `head` ablates the writer for everything downstream.
        controls: Repeats the ablation for each of the reader's writers, into `controls`.
        cutoffs: The rule that turns the measurements into a verdict.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    check_choice("scope", scope, SCOPES)
    part = Part.parse(edge)
    chosen = Edge.parse(edge if isinstance(part.what, Node) else part.what)  # type: ignore[arg-type]
    experiment = Experiment.of(load(model), task, ablation, reference, seed, bos)
    position, split = experiment.check(part).at, 0.3 if controls else 1.0
    experiment.warn_of_leak()
    with portion(0, split):
        result = verify_edge(experiment, chosen, position, scope, cutoffs)
    if not controls:
        return result
    with portion(split, 1):
        table = _controls(experiment, chosen, position, scope)
    return replace(result, controls=table)


def verify_edge(
    experiment: Experiment,
    edge: Edge,
    position: str | None = None,
    scope: Scope = "edge",
    cutoffs: Cutoffs | None = None,
    through: Float[Tensor, "width width"] | None = None,
) -> Verification:
    """`through` ablates only `change @ through` of the writer's values: one channel, say."""
    model, first = experiment.model, experiment.task.clean[0]
    cutoffs, patterns = cutoffs or Cutoffs(), dict[str, Tensor]()

    def work(run: BatchRun) -> Columns:
        reader = Reader(run, edge.reader)
        sites = run.sites([Part(edge if scope == "edge" else edge.writer, position)])
        if through is not None:
            layer, kind = edge.writer.layer, "heads" if edge.writer.is_head else "mlps"
            own, other = (getattr(each, kind)[layer] for each in (run.clean, run.replacement))
            getattr(run.replacement, kind)[layer] = own + (other - own) @ through.to(own)
        new, final = reader.after(run.ablations(sites))
        clean, ablated = run.readout.metric(run.readout.clean), run.metric(final)
        columns = {"metric_clean": clean, "metric_ablated": ablated, "effect": ablated - clean}
        columns |= reader.changes(new)
        before, after = reader.behaviours(reader.clean), reader.behaviours(new)
        for name in before:
            columns |= {f"{name}_clean": before[name], f"{name}_ablated": after[name]}
        for name, response in (("clean", reader.clean), ("ablated", new)):
            if response.pattern is not None and 0 in run.batch.rows:
                cells = run.batch.rows.index(0), slice(len(first)), slice(len(first))
                patterns[name] = response.pattern[cells].to("cpu", copy=True)
        return columns

    values = experiment.measure(work, [edge.writer])
    means = {name: float(column.mean(dtype=torch.float64)) for name, column in values.items()}
    effect, stderr = mean_and_error(values["effect"])
    return Verification(
        str(Part(edge, position)),
        means["metric_clean"],
        means["metric_ablated"],
        effect,
        stderr,
        means["pattern_change"],
        means["output_change"],
        *cutoffs.judge(effect, stderr, means["output_change"]),
        experiment.verdict_record(position, scope, cutoffs),
        model.name,
        model.fingerprint,
        values,
        model.vocabulary.pieces(list(first)),
        patterns.get("clean"),
        patterns.get("ablated"),
    )


def _controls(experiment: Experiment, edge: Edge, position: str | None, scope: str) -> pd.DataFrame:
    """The same ablation of each writer that the reader could read: its change, and its behaviour.

    For an edge between heads the writers are the earlier heads, and otherwise all earlier nodes.
    Edge ablations also get `effect_estimate`, the sweep's estimate of the task effect.
    """
    whole = Node.mlp(edge.reader.layer) if edge.reader.is_neuron else edge.reader
    writers = experiment.model.full_graph.sources(whole, edge.kind)
    writers = [node for node in writers if node.is_head or not edge.between_heads]
    writers += [edge.writer] * (edge.writer not in writers)

    def each_writer(run: BatchRun) -> Columns:
        where, rows = run.mask(position), []
        slope = next(sensitivities(run, [edge.reader])) if scope == "edge" else None
        reader = Reader(run, edge.reader) if slope is None else slope.reader
        for writer in track(writers, "Ablating each earlier writer"):
            if slope is None:
                new, estimate = reader.after(run.ablations({writer: where}), False)[0], {}
            else:
                new = reader.respond(edge._replace(writer=writer), where)
                estimate = {"effect_estimate": slope.estimate(new)}
            rows.append(estimate | reader.changes(new) | reader.behaviours(new))
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    table = pd.DataFrame({"writer": [str(writer) for writer in writers]})
    for name, values in experiment.measure(each_writer, writers).items():
        by_prompt = pd.DataFrame(values.double().numpy())
        table[name], table[f"{name}_stderr"] = by_prompt.mean(axis=1), by_prompt.sem(axis=1)
    return table
