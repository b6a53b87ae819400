"""`ablate` and `intervene`: the model with some parts removed or edited, or with only a circuit."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch, KeptCircuit
from circuits.ablation.edits import Edit, parse_edits
from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.cluster import cluster
from circuits.core.devices import verb
from circuits.core.parts import Part, parse_parts
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.engine.layouts import Layout
from circuits.graph.build import check_same_model, unit_of
from circuits.graph.circuit_graphs import CircuitLike, as_graph, circuit_parts
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.batching import Columns
from circuits.tasks.make_task import TaskLike
from circuits.tasks.metrics import summarise
from circuits.tasks.readout import Readout
from circuits.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Ablated(Result):
    """What an ablation or some edits did to each prompt. The properties are means over prompts."""

    model: str
    fingerprint: str
    removed: tuple[str, ...]
    kept: int | None  # the size of the circuit that was kept, if one was
    settings: dict[str, Any]  # the task and the ablation
    per_prompt: pd.DataFrame
    notes: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()  # in words, from `intervene`; `removed` then names their parts
    unit: str = "edge"  # what `kept` counts

    def __repr__(self) -> str:
        parts = [] if self.kept is None else [f"all but {self.kept:,} {self.unit}s"]
        parts += [*self.removed[:4], *["…"] * (len(self.removed) > 4)]
        what = "; ".join([*self.edits[:4], *["…"] * (len(self.edits) > 4)])
        what = what or f"{self.settings['ablation']} ablation of {', '.join(parts) or 'nothing'}"
        count = self.settings["n_prompts"]
        change = f"{self.metric_clean:.3f} to {self.metric_ablated:.3f}, KL {self.kl:.3f}"
        named = f"{what} on {self.settings['task']}, {count:,} prompt{'s' * (count > 1)}"
        return f"<Ablated {self.model}: {named}; {self.settings['metric']} {change}>"

    @property
    def metric_clean(self) -> float:
        return float(self.per_prompt["metric_clean"].mean())

    @property
    def metric_ablated(self) -> float:
        return float(self.per_prompt["metric_ablated"].mean())

    @property
    def effect(self) -> float:
        """Ablated minus clean, so it is negative where the removed parts helped."""
        return self.metric_ablated - self.metric_clean

    @property
    def kl(self) -> float:
        """KL(model ‖ ablated), in nats."""
        return float(self.per_prompt["kl"].mean())

    @property
    def agreement(self) -> float:
        """The share of scored positions at which the model's top token stays on top."""
        return float(self.per_prompt["agreement"].mean())

    def frame(self) -> pd.DataFrame:
        """A row for each prompt. The top tokens are ids, predicted after its last token."""
        return self.per_prompt.drop(columns="agreement")

    def summary(self) -> pd.DataFrame:
        """Each quantity's mean over `n` prompts, with its 95% bootstrap interval."""
        table = self.per_prompt.assign(effect=lambda t: t["metric_ablated"] - t["metric_clean"])
        names = ["metric_clean", "metric_ablated", "effect", "kl", "agreement"]
        return pd.DataFrame({"quantity": names}).join(summarise(table[names].T))

    def chart(self) -> Chart:
        from circuits.charts.ablation import before_and_after

        after = "edited" if self.edits else "ablated"
        return before_and_after(self.per_prompt, self.settings["metric"], after)

    def _shown(self) -> pd.DataFrame:
        return self.summary()


@verb
def ablate(
    model: ModelLike,
    remove: Any = (),
    task: TaskLike = "induction",
    *,
    keep: CircuitLike = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Ablated:
    """Runs a task with some nodes and edges removed together, or with only a circuit kept.

    A node's output is replaced for everything downstream, and an edge's in that one input. Path
    patching is the removal of the edges from a writer to each of its readers.

    Args:
        model: A loaded model, or anything that `load` takes.
        remove: Nodes (`L9H9`, `MLP0`, `L10N7`) and edges (`L8H6:L9H9:Q`, `L9H9:logits`). Each may
            end in `@POSITION`, the name of the position at which the writer's output is replaced.
        task: A task, or anything that `make_task` takes.
        keep: A circuit: a graph or its file, the result of `discover`, or a list of edges. Every
            other edge is ablated, and so is anything in `remove`.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces a part, in place of the task's own.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        executor: Runs batches of prompts side by side. Its workers load the model by its name. A
            kept circuit is run here.
        scheduler: The address of a Dask cluster, in place of an `executor`.
        progress: Called with a label and the share that is done.
    """
    removed = parse_parts(() if remove is None else remove)
    experiment = Experiment.of(load(model), task, ablation, reference, seed, bos)
    edits = experiment.removal(removed)
    notes, parts = experiment.warn_of_leak(), [edit.part for edit in edits]
    if keep is None:
        with cluster(executor, scheduler) as workers:
            return _result(experiment, parts, measure_edits(experiment, edits, workers), notes)

    def work(each: CircuitBatch, final: Tensor) -> Columns:
        return _compare(each.readout, each.window, each.clean, final)

    columns = kept_circuit(experiment, keep, parts).measure(work, last=True)
    graph = as_graph(keep)
    result = _result(experiment, parts, columns, notes)
    return replace(result, kept=len(circuit_parts(graph)), unit=unit_of(graph))


@verb
def intervene(
    model: ModelLike,
    edits: Any,
    task: TaskLike = "induction",
    *,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Ablated:
    """Runs a task with some edits made together, in one run.

    Args:
        model: A loaded model, or anything that `load` takes.
        edits: One `Edit` or several. Those of one part are made in the order given.
        task: A task, or anything that `make_task` takes.
        reference: The prompts whose mean is meant by `to="mean"`, in place of the task's own.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        executor: Runs batches of prompts side by side. Its workers load the model by its name.
        scheduler: The address of a Dask cluster, in place of an `executor`.
        progress: Called with a label and the share that is done.
    """
    edits = parse_edits(edits)
    experiment = Experiment.for_edits(load(model), task, edits, None, reference, seed, bos)
    edits = [experiment.check_edit(edit) for edit in edits]
    notes = experiment.warn_of_leak(edits)
    with cluster(executor, scheduler) as workers:
        columns = measure_edits(experiment, edits, workers)
    result = _result(experiment, [edit.part for edit in edits], columns, notes)
    plain = all(edit.is_ablation and edit.source == experiment.ablation for edit in edits)
    settings = result.settings | ({} if plain else {"ablation": None})
    return replace(result, settings=settings, edits=tuple(map(str, edits)))


def measure_edits(
    experiment: Experiment, edits: Sequence[Edit], workers: Executor | None = None
) -> Columns:
    """Each prompt's metric before and after these checked edits, its KL and its top tokens."""
    writers = [edit.part.writer for edit in edits]
    return experiment.measure(partial(_edited, edits), writers, edits, workers)


def kept_circuit(experiment: Experiment, keep: CircuitLike, removed: Sequence[Part]) -> KeptCircuit:
    """It is by position if any part names one."""
    graph = as_graph(keep)
    check_same_model(graph, experiment.model.name, experiment.model.fingerprint)
    kept = [experiment.check(part) for part in circuit_parts(graph)]
    return KeptCircuit.of(experiment, kept, removed, True, unit_of(graph))


def prompt_texts(model: Model, task: Task) -> list[str]:
    """Without the start token that was added."""
    start = tuple(model.vocabulary.start(task.start_token))
    return [model.vocabulary.decode(list(ids[ids[:1] == start :])) for ids in task.clean]


def _result(
    experiment: Experiment, parts: Sequence[Part], columns: Columns, notes: tuple[str, ...]
) -> Ablated:
    model = experiment.model
    table = pd.DataFrame({"prompt": prompt_texts(model, experiment.task)})
    for name, values in columns.items():
        table[name] = (values.double() if values.is_floating_point() else values).numpy()
    names = tuple(dict.fromkeys(map(str, parts)))
    return Ablated(model.name, model.fingerprint, names, None, experiment.record(), table, notes)


def _edited(edits: Sequence[Edit], run: BatchRun) -> Columns:
    clean = run.clean.resids[run.model.arch.n_layers]
    found = _compare(run.readout, run.layout, clean, run.edit(run.placed(edits)).final())
    return {name: values.cpu() for name, values in found.items()}


def _compare(readout: Readout, layout: Layout, clean: Tensor, ablated: Tensor) -> Columns:
    batch = readout.batch
    both = torch.stack([readout.clean, layout.read(ablated, batch.read)])
    found = readout.measure(both, kl=True, agreement=True, clean_first=True)
    last = torch.stack([layout.read(x, batch.cells(batch.last_tokens)) for x in (clean, ablated)])
    top = readout.unembedding(last).argmax(-1)
    return {
        "metric_clean": found.metric[0],
        "metric_ablated": found.metric[1],
        "kl": found.kl[1],
        "top_clean": top[0],
        "top_ablated": top[1],
        "agreement": found.agreement[1],
    }
