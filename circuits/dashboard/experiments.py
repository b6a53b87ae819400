"""The study's experiment, and the ablations that pages run. Verdicts go straight to the study."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import streamlit as st

import circuits
from circuits.ablation.experiment import choose_ablation
from circuits.ablation.graphs import RUN_IN_FULL
from circuits.ablation.sweeping import Sweep
from circuits.ablation.verification import Verification
from circuits.core.errors import InputError
from circuits.core.parts import Edge, Part
from circuits.core.progress import portion
from circuits.core.verdicts import ABLATIONS, Cutoffs
from circuits.dashboard import address, jobs
from circuits.dashboard.display import call
from circuits.dashboard.models import ModelRequest, forward_seconds, request_model, require_model
from circuits.dashboard.task_choice import require_task
from circuits.dashboard.task_choice import task_source as chosen_task
from circuits.dashboard.text import duration
from circuits.graph.build import Graph, Key, Record
from circuits.graph.experiments import ExperimentKey, verification_in
from circuits.models.model import Model, Weights
from circuits.study import findings, task_source
from circuits.study.study import Study
from circuits.tasks.positions import find_position, position_names
from circuits.tasks.registry import TASKS
from circuits.tasks.task import Task

_SWEEP_PASSES, _EDGE_PASSES, _LARGEST = 10, 0.5, 20  # forward passes; and `sweep`'s exact runs
QUICK_SECONDS = 5.0  # the longest forward pass that a page runs unasked
_EVERYWHERE = "every position"
_CUTOFF_LABELS = {
    "effect": "Confirmed: least size of the effect",
    "stderrs": "Confirmed: least standard errors",
    "output_change": "Local: least change in the reader's output",
}


@dataclass(frozen=True)
class Setup:
    """An experiment as it was chosen. It needs no loaded model, and a job can carry it."""

    study: Study
    request: ModelRequest
    source: task_source.TaskSource
    ablation: str | None
    cutoffs: Cutoffs
    position: str | None = None  # where edges are ablated, as the task spells it

    def key(self, *more: object) -> tuple[object, ...]:
        """For a job. It leaves the cut-offs out, since a page judges a result when it shows it."""
        return self.study.id, self.request, self.source.key, self.ablation, self.position, *more

    def load(self) -> "Experiment":
        model = self.request.load()
        return Experiment(self, model, self.source.make(model))


@dataclass(frozen=True)
class Experiment:
    setup: Setup
    model: Model
    task: Task

    @property
    def ablation(self) -> str:
        unpaired = self.setup.ablation == "resample" and self.task.corrupt is None
        return choose_ablation(self.task, None if unpaired else self.setup.ablation)

    @property
    def options(self) -> dict[str, Any]:
        """For `verify`, `sweep` and their like."""
        return {"task": self.task, "ablation": self.ablation, "cutoffs": self.setup.cutoffs}

    def identity(self, scope: str = "edge") -> ExperimentKey:
        how = self.task.digest, self.ablation, scope, self.setup.position
        return ExperimentKey(*how, precision=self.model.precision)

    def found(self, edge: Edge, scope: str = "edge") -> Record | None:
        """The study's record of this edge in this experiment."""
        known = findings.read(self.setup.study, self.model.fingerprint)
        return verification_in(known.get_edge_data(*edge.key, default={}), self.identity(scope))

    def task_name(self) -> str:
        """The name that its results go under. The study keeps its prompts from now on."""
        source = self.setup.source.or_example(self.model)
        return task_source.register(self.setup.study, source, self.task.digest)

    def record(self, records: Mapping[Key, Record]) -> None:
        name = {"task": self.task_name()}
        named = {key: record | name for key, record in records.items()}
        findings.record_verifications(self.setup.study, self.model.fingerprint, named)

    def about(self, **more: object) -> Record:
        """For `display.name_results`."""
        known = self.setup.study.index["tasks"].get(self.task.digest)
        name = known["name"] if known else self.setup.source.describe()
        at = {"position": self.setup.position} if self.setup.position else {}
        return self.task.record() | {"task": name, "ablation": self.ablation} | at | more

    def task_code(self) -> str:
        return self.setup.source.code(self.model)

    def code(self, verb: str, *arguments: str, **options: object) -> str:
        """A call of the verb on `model` and `task`."""
        cutoffs = self.setup.cutoffs
        custom = [] if cutoffs == Cutoffs() else [f"cutoffs=circuits.{cutoffs!r}"]
        return call(verb, "model", *arguments, "task", *custom, ablation=self.ablation, **options)


def chosen_setup() -> Setup:
    ablation = address.get("ablation") if address.get("ablation") in ABLATIONS else None
    return Setup(address.study(), request_model(), chosen_task(), ablation, chosen_cutoffs())


def require_experiment() -> Experiment:
    """The study's model, task and ablation. Halts the page until they are ready."""
    model = require_model()
    task = require_task(model)
    experiment = Experiment(chosen_setup(), model, task)
    if experiment.setup.ablation not in (None, experiment.ablation):
        st.warning("This task has no corrupt prompts to resample from, so the ablation is mean.")
    return experiment


def at_chosen_position(experiment: Experiment) -> Experiment:
    """For the pages that verify edges, all of which must also draw `pick_position`."""
    if not (name := address.get("position")):
        return experiment
    try:
        position = find_position(experiment.task, name)
    except InputError:
        address.drop("position")
        raise
    return replace(experiment, setup=replace(experiment.setup, position=position))


def pick_position(experiment: Experiment, label: Any = "visible") -> None:
    hint = (
        "Edges are ablated only where the writer is at this position: the query for a Q edge, and "
        "the token attended to for K and V. Each position has verdicts of its own."
    )
    shown = experiment.setup.position or _EVERYWHERE
    bound = address.bind("position", shown, lambda new: None if new == _EVERYWHERE else new)
    names = [_EVERYWHERE, *position_names(experiment.task)]
    look = {"format_func": "at {}".format, "label_visibility": label, "width": 180}
    st.selectbox("Position", names, help=hint, **look, **bound)


def chosen_cutoffs() -> Cutoffs:
    return Cutoffs(
        **{n: address.number(f"min_{n}", getattr(Cutoffs, n), 0.0, 1000.0) for n in _CUTOFF_LABELS}
    )


def pick_cutoffs() -> None:
    for name, label in _CUTOFF_LABELS.items():
        default = getattr(Cutoffs, name)
        address.choose_number(st.number_input, label, f"min_{name}", default, 0.0, 1e3, format="%g")


def pass_seconds(weights: Weights, setup: Setup, task: Task | None = None) -> float:
    """The time of one forward pass on the task. Before it is tokenised, its size is a guess."""
    if task is not None:
        return forward_seconds(weights, sum(map(len, task.clean)))
    if known := TASKS.get(setup.source.kind):
        tokens = 400 * setup.source.options.get("n_prompts", known.n_prompts) // known.n_prompts
        return forward_seconds(weights, tokens)
    return forward_seconds(weights, len(setup.source.content or b"") // 5 or 400)


def sweep_time(one_pass: float, graph: Graph | None = None) -> str:
    """For a button: the time of a sweep, or of `verify_graph` on this graph."""
    edges = 0 if graph is None else graph.number_of_edges()
    if graph is not None and "kl_recovered" in graph.graph:
        return duration(one_pass * (2 + _EDGE_PASSES * edges))
    exact = _LARGEST + min(edges, RUN_IN_FULL)
    return duration(one_pass * (_SWEEP_PASSES + _EDGE_PASSES * exact))


def verify(
    setup: Setup, edge: Edge, scope: Any, known: Record | None, one_pass: float, asked: bool = False
) -> Verification | None:
    """Runs one edge in full, when the user asks.

    An edge whose verdict is `known` is run again unasked if that is quick, for its patterns.
    """
    part = Part(edge, setup.position)

    def run(_: jobs.Job) -> Verification:
        experiment = setup.load()
        model, options = experiment.model, experiment.options
        result = circuits.verify(model, part, scope=scope, **options)
        old = experiment.found(edge, scope)
        if not (old and old.get("exact", True) and findings.same_result(old, result.record())):
            experiment.record({edge.key: result.record()})
        return result

    button: str | None = "Verify"
    if known is not None and known.get("exact", True):
        button = None if one_pass < QUICK_SECONDS else "Show its patterns"
    key, title = setup.key("verify", edge, scope), f"Verifying {part}"
    try:
        return jobs.compute(key, run, button, asked=asked, title=title)
    except jobs.Halt:
        return None


def controls(experiment: Experiment, edge: Edge, scope: Any, button: str | None) -> Any:
    """The table of the same ablation for each of the reader's writers."""

    def run(_: jobs.Job) -> Any:
        options = experiment.options | {"scope": scope, "controls": True}
        part = Part(edge, experiment.setup.position)
        return circuits.verify(experiment.model, part, **options).controls

    key = experiment.setup.key("controls", edge.reader, edge.kind, scope, edge.between_heads)
    return jobs.compute(key, run, button, title=f"Ablating {edge.reader}'s writers")


def require_sweep(experiment: Experiment) -> Sweep:
    """Every edge's effect. Halts the page until it has been asked for."""

    def run(_: jobs.Job) -> Sweep:
        options = experiment.options | {"position": experiment.setup.position}
        effects = circuits.sweep(experiment.model, **options)
        exact = circuits.build_graph(effects, edges=_LARGEST * 10).edges(keys=True, data=True)
        experiment.record({(u, v, k): d["verifications"][0] for u, v, k, d in exact if d["exact"]})
        return effects

    time = sweep_time(pass_seconds(experiment.model, experiment.setup, experiment.task))
    effects = jobs.compute(experiment.setup.key("sweep"), run, f"Ablate every edge ({time})")
    return jobs.halt() if effects is None else effects


def verify_and_label(setup: Setup, graph: Graph, roles: Record | None) -> None:
    """The graph page's main job. `roles` holds `head_roles`'s options, if labels are missing."""
    experiment = setup.load()
    model = experiment.model
    if roles is not None:
        with portion(0, 0.05):
            labels = circuits.head_roles(model, **roles).labels()
        findings.record_roles(setup.study, model.fingerprint, labels, roles)
    if graph.number_of_edges():
        options = experiment.options | {"position": setup.position}
        with portion(0.05, 1):
            verified = circuits.verify_graph(model, graph, **options)
        records = {
            (u, v, kind): verification_in(data, experiment.identity())
            for u, v, kind, data in verified.edges(keys=True, data=True)
        }
        experiment.record({key: record for key, record in records.items() if record})
