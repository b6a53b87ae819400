"""A report's figure run again with no search: after an edit, and on other tasks."""

import os
from collections.abc import Sequence

import numpy as np
import torch

from circuits.ablation.circuit import KeptCircuit, full_graph_of
from circuits.ablation.experiment import Experiment
from circuits.core.errors import InputError
from circuits.core.parts import Part
from circuits.core.progress import portion, track
from circuits.core.statistics import NO_DIFFERENCE, mean_and_error
from circuits.discovery.evaluator import judge_once
from circuits.discovery.metrics import CircuitMetrics, copies_in
from circuits.discovery.options import search_prompts
from circuits.graph.build import Graph, Record, check_same_model
from circuits.graph.figure import Figure
from circuits.graph.figure_edits import Editor
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.reporting.carrying import add_variables
from circuits.reporting.mechanism import held_out, measure_figure
from circuits.reporting.neurons import add_neurons
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.registry import built_in_name
from circuits.tasks.task import Task

MOST_TEMPLATES = 30  # past these, a task has no row for each
_IN_A_ROW = "kl_recovered", "agreement", "faithfulness", "accuracy_full"


def own_model(graph: Graph, model: ModelLike) -> Model:
    """The model, if it is the report's own and the report has a figure to run."""
    about = graph.graph
    if "arrows" not in about:
        raise InputError(
            "This report has no figure that can be run: it stores only groups and edges. Make it "
            "again, with report."
        )
    if model is None:
        raise InputError(f"Name the report's model, as in model={about['model']!r}.")
    check_same_model(graph, (loaded := load(model)).name, loaded.fingerprint)
    return loaded


def own_experiment(
    graph: Graph, model: ModelLike, task: TaskLike, reference: TaskLike = None
) -> Experiment:
    """The one that a saved report was made with. A built-in task need not be named."""
    about, loaded = graph.graph, own_model(graph, model)
    if task is None and not built_in_name(task := about["task"]):
        raise InputError(f"Give the prompts that the report was made on, {task}, as task=.")
    made = _like_the_reports(
        graph, loaded, task, about["n_prompts"] if built_in_name(task) else None
    )
    held_out(graph, made)  # which refuses other prompts
    if reference is None and built_in_name(about.get("reference")):
        reference = about["reference"]
    seed, bos = about["seed"], about["start_token"]
    experiment = Experiment.of(loaded, made, about["ablation"], reference, seed, bos)
    if experiment.record().get("reference_digest") != about.get("reference_digest"):
        raise InputError(
            f"The report's mean is over {about.get('reference', 'its own task')}. Give the same "
            "reference prompts as when it was made."
        )
    return experiment


def _like_the_reports(graph: Graph, model: Model, task: TaskLike, count: int | None = None) -> Task:
    if isinstance(task, Task):
        return task
    about = graph.graph
    return make_task(model, task, seed=about["seed"], bos=about["start_token"], n_prompts=count)


def edited(graph: Graph, changes: Sequence[str], experiment: Experiment) -> Graph:
    """The user's own words are kept. Results on other tasks go if the figure changes."""
    about = graph.graph
    figure, names = Figure.of(about), {group["id"]: group["name"] for group in about["groups"]}
    for change in changes:
        figure = Editor(figure, names, about["parallel_attn_mlp"]).apply(change)
        names |= {
            box.id: box.id for box in figure.boxes if box.id not in names
        }  # ids are not reused
    for part in (part for box in figure.boxes for part in box.parts):
        experiment.check(part)
    with portion(0, 0.7):
        measured = measure_figure(graph, figure, experiment)
    test = experiment.on(held_out(graph, experiment.task))
    with portion(0.7, 0.85):
        add_variables(measured, test, graph)
    with portion(0.85, 1):
        add_neurons(measured, experiment, test, graph)
    measured.graph["task"] = about["task"]
    if changes:
        measured.graph["edits"] = [*about.get("edits", ()), *changes]
        measured.graph.pop("also", None)
    return measured


def add_other_tasks(
    graph: Graph, model: Model, given: Sequence[TaskLike], own: Experiment | None
) -> None:
    """Adds rows to `also`. With its `own` experiment, the report's test prompts come first."""
    about = graph.graph
    if "reference" in about and own is None:
        raise InputError(
            f"The report's mean is over {about['reference']}. Run edit() first, with its model, "
            "task and reference, and then also() on the result."
        )
    most, seed = about["selection"]["max_prompts"], about["seed"]
    tasks = [_like_the_reports(graph, model, each).sample(most, seed) for each in given]
    rows = [x for x in about.get("also", ()) if x["task_digest"] not in {t.digest for t in tasks}]
    pairs = Figure.of(about).pairs(about["parallel_attn_mlp"])
    if own is not None and not any(row.get("own") for row in rows):
        mine = {"task": f"{about['task']}, held out", "own": True}
        rows[:0] = [row | mine for row in _rows(own.on(held_out(graph, own.task)), pairs)]
    for source, task in zip(given, track(tasks, "Running the figure on other tasks"), strict=True):
        named = {"source": os.fspath(source)} if isinstance(source, str | os.PathLike) else {}
        try:
            reference = None if own is None else own.reference
            experiment = Experiment(model, task, about["ablation"], reference)
            rows += [row | named for row in _rows(experiment, pairs)]
        except InputError as error:
            rows.append(_heading(task) | named | {"problem": str(error)})
    about["also"] = rows


def _heading(task: Task) -> Record:
    return {"task": task.name, "task_digest": task.digest, "template": "", "n": len(task)}


def _rows(experiment: Experiment, pairs: list[Part]) -> list[Record]:
    """One for the task, and then one for each of its templates, if it has several."""
    task, full_graph = experiment.task, full_graph_of(experiment, by_position=True)
    circuit = full_graph.circuit(map(experiment.check, pairs))
    metrics = judge_once(KeptCircuit(experiment, full_graph, circuit))
    rows = [_heading(task) | row for row in (_row(metrics), *_by_template(task, metrics))]
    each = metrics.per_prompt
    drop, error = mean_and_error(each["metric_full"] - each["metric_empty"])
    if abs(drop) <= max(2 * (error or 0), NO_DIFFERENCE):
        rows[0]["problem"] = (
            "Ablating everything does not clearly change the metric on these prompts. "
            "Faithfulness divides by that change, and KL recovered by a KL of "
            f"{metrics.means['kl_empty']:.2g}."
        )
    return rows


def _by_template(task: Task, metrics: CircuitMetrics) -> list[Record]:
    labels = np.array([*map(str, task.labels.get("template", ()))])
    found = []
    for template in sorted({*labels}) if 1 < len({*labels}) <= MOST_TEMPLATES else ():
        own = np.flatnonzero(labels == template)
        per_prompt = {name: values[own] for name, values in metrics.per_prompt.items()}
        part = CircuitMetrics(per_prompt, copies_in(task.take(own.tolist())))
        found.append({"template": str(template), "n": len(own)} | _row(part))
    return found


def _row(metrics: CircuitMetrics) -> Record:
    record = metrics.record()
    intervals = {name: record["intervals"][name] for name in _IN_A_ROW}
    return {name: record[name] for name in _IN_A_ROW} | {"intervals": intervals}


def arguments_of(
    experiment: Experiment, task: TaskLike, reference: TaskLike, seed: int, bos: bool
) -> Record | None:
    """The words that name an experiment in a command, unless part of it exists only in Python."""
    model, made = experiment.model, experiment.task
    words = ["--seed", str(seed)] * (seed != 0) + ["--no-bos"] * (not bos)
    if isinstance(task, Task) and built_in_name(task.name):
        again = make_task(model, task.name, seed=seed, bos=bos, n_prompts=len(task))
        task = task.name if again.digest == made.digest else task
        words += ["--prompts", str(len(made))] * (len(made) != search_prompts(made.name, True))
    if model.source is None or not all(
        isinstance(x, str | os.PathLike) for x in (task, reference or "")
    ):
        return None
    words += ["--dtype", "bfloat16"] * (model.placement.dtype == torch.bfloat16)
    words += ["--precision", "fast"] * (model.placement.precision == "fast")
    averaging = ["--reference", os.fspath(reference)] if reference else []
    return {
        "model": model.source,
        "task": ["--task", os.fspath(task), *words],
        "ablation": averaging,
    }
