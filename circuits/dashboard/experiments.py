"""The ablations that pages run. Their verdicts go to the user's work as soon as they are known."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import streamlit as st

from circuits.ablation import verification as ablation
from circuits.ablation.controls import other_writers
from circuits.ablation.edge import Verification
from circuits.ablation.every_edge import Sweep
from circuits.core.devices import analysis_mode
from circuits.core.parts import Edge
from circuits.core.progress import Progress
from circuits.core.verdicts import Ablation, Cutoffs
from circuits.dashboard import address, pickers, work
from circuits.dashboard.display import call
from circuits.dashboard.jobs import compute
from circuits.dashboard.models import model_key, require_model
from circuits.dashboard.task_picker import pick_task, task_code
from circuits.explain.verbs import head_roles
from circuits.graph.build import Graph
from circuits.graph.queries import subgraph
from circuits.models.model import Model, Weights
from circuits.tasks.task import Task


@dataclass(frozen=True)
class Experiment:
    """What the user has chosen to ablate on."""

    model: Model
    task: Task
    ablation: Ablation
    cutoffs: Cutoffs

    def key(self, *more: object) -> tuple[object, ...]:
        return (
            model_key(self.model),
            self.task.name,
            self.task.digest,
            self.ablation,
            self.cutoffs,
            *more,
        )

    @property
    def options(self) -> dict[str, Any]:
        return {"task": self.task, "ablation": self.ablation, "cutoffs": self.cutoffs}

    def code(self, result: str, verb: str, *arguments: str, **options: object) -> str:
        cutoffs = [] if self.cutoffs == Cutoffs() else [f"cutoffs=circuits.{self.cutoffs!r}"]
        line = call(verb, "model", *arguments, "task", *cutoffs, ablation=self.ablation, **options)
        return f"{task_code()}\n{result} = {line}"


def pick_experiment(model: Model, row: Any = None) -> Experiment:
    """`row` is a horizontal container that already holds the page's own widgets."""
    task = pick_task(model)
    with row or st.container(horizontal=True, vertical_alignment="bottom"):
        return Experiment(model, task, pickers.pick_ablation(task), pickers.pick_cutoffs())


def verify(
    experiment: Experiment, edge: Edge, scope: Any, button: str | None
) -> Verification | None:
    def run(progress: Progress) -> Verification:
        model = experiment.model
        result = ablation.verify(model, edge, scope=scope, progress=progress, **experiment.options)
        work.record_verifications(model.fingerprint, {edge.key: [result.record()]})
        return result

    result = compute(experiment.key("verify", edge, scope), run, button)
    # A remembered result may since have been replaced on the graph, by one under other cut-offs.
    if result and not work.has_verification(result.fingerprint, edge.key, result.record()):
        work.record_verifications(result.fingerprint, {edge.key: [result.record()]})
    return result


def controls(experiment: Experiment, edge: Edge, scope: Any, button: str | None) -> Any:
    """The table of the same ablation for each of the reader's writers."""
    run = partial(
        other_writers, experiment.model, edge, experiment.task, experiment.ablation, scope
    )
    key = experiment.key("controls", edge.reader, edge.kind if scope == "edge" else None)
    return compute(key, analysis_mode()(run), button)


def require_sweep(experiment: Experiment) -> tuple[Sweep, str]:
    """Every edge's effect, and the lines that compute it. Stops the page until it is asked for."""

    def run(progress: Progress) -> Sweep:
        return ablation.sweep(experiment.model, progress=progress, **experiment.options)

    effects = compute(experiment.key("sweep"), run, "Ablate every edge")
    if effects is None:
        st.stop()
    return effects, experiment.code("effects", "sweep")


def offer_graph_tests(weights: Weights, graph: Graph, experiment: Experiment | None) -> list[str]:
    """The buttons that verify the drawn edges and label the heads. Returns their Python."""
    st.caption(
        "A score is a hypothesis. Verifying ablates every edge of the model, runs the drawn ones "
        "in full, and adds those that matter though their scores did not select them."
    )
    with st.container(horizontal=True, vertical_alignment="center"):
        if st.button("Verify all drawn edges", type="primary"):
            st.session_state["_graph_test"] = "verify"
        if st.button("Label heads by role"):
            st.session_state["_graph_test"] = "label"
        shown = address.bind("missed", bool(address.get("missed")), lambda on: on or None)
        st.toggle("Add confirmed edges that are not selected", **shown)
        choosing = experiment is None and st.toggle("Choose the task", key="choosing_task")
    asked = st.session_state.get("_graph_test")
    if choosing:
        experiment = pick_experiment(require_model())
    if asked:  # kept until done, so that a stray click returns to the running job
        try:
            if asked == "label":
                _label(require_model())
            else:
                _verify_drawn(experiment or pick_experiment(require_model()), graph)
        except Exception:
            st.session_state["_graph_test"] = None
            raise
        st.session_state["_graph_test"] = None
        st.rerun()
    return st.session_state.get(f"_graph_code_{weights.fingerprint}", [])


def _label(model: Model) -> None:
    def run(progress: Progress) -> None:
        labels = head_roles(model, progress=progress).labels()
        work.record_nodes(model.fingerprint, {head: {"label": x} for head, x in labels.items()})

    compute(("labels", model_key(model)), run)


def _verify_drawn(experiment: Experiment, graph: Graph) -> None:
    model = experiment.model
    edges = graph.edges(keys=True, data="missed")
    selected = subgraph(graph, [tuple(key) for *key, missed in edges if not missed])

    def run(progress: Progress) -> None:
        verified = ablation.verify_graph(model, selected, progress=progress, **experiment.options)
        found = verified.edges(keys=True, data="verifications")
        work.record_verifications(model.fingerprint, {(u, v, k): x for u, v, k, x in found})

    compute(experiment.key("verify graph", frozenset(selected.edges(keys=True))), run)
    address.put(missed=True)
    lines = [experiment.code("graph", "verify_graph", "graph")]
    st.session_state[f"_graph_code_{model.fingerprint}"] = lines
