"""The findings that a drawing shows: one experiment's verdicts, and the user's names and notes."""

import hashlib
from dataclasses import dataclass, replace

import streamlit as st

from circuits.ablation.graphs import RUN_IN_FULL
from circuits.core.verdicts import Cutoffs
from circuits.dashboard import address, experiments, frame, jobs
from circuits.dashboard.experiments import Experiment, Setup
from circuits.dashboard.models import request_model, require_model
from circuits.dashboard.task_choice import text_options
from circuits.dashboard.text import sentence
from circuits.graph import queries
from circuits.graph.build import Graph, Key, Record
from circuits.graph.drawing import MAX_DRAWN, tested_edges
from circuits.graph.experiments import (
    ExperimentKey,
    describe_experiment,
    experiments_in,
)
from circuits.models.model import Weights
from circuits.study import findings, task_source
from circuits.study.study import Study

_MOST_PILLS = 4


@dataclass(frozen=True)
class Evidence:
    """`weights` and `setup` are None where the graph's model is not the study's."""

    study: Study
    owner: str  # whose names and notes these are
    found: tuple[Graph, ...]
    shown: ExperimentKey | None
    weights: Weights | None = None
    setup: Setup | None = None
    experiment: Experiment | None = None  # the study's own, once the model is loaded

    @property
    def is_current(self) -> bool:
        """Whether Verify would add to the experiment that is shown."""
        loaded = self.experiment
        return self.setup is not None and self.shown in (None, loaded and loaded.identity())

    @property
    def cutoffs(self) -> Cutoffs | None:
        """None keeps each verdict as its file gave it."""
        return self.setup.cutoffs if self.setup else None

    @property
    def one_pass(self) -> float:
        assert self.weights is not None and self.setup is not None
        task = self.experiment.task if self.experiment else None
        return experiments.pass_seconds(self.weights, self.setup, task)

    def annotate(self, graph: Graph) -> Graph:
        """A copy with the findings on it. The experiment shown is the newest on each edge."""
        graph, tasks = findings.annotated(graph, *self.found), self.study.index["tasks"]

        def named(record: Record) -> Record:
            known = tasks.get(str(record.get("task_digest")))
            return {"task": known["name"]} if known else {}

        graph.graph.update(named(graph.graph))
        for *_, data in graph.edges(data=True):
            if records := data.get("verifications"):
                ordered = sorted(records, key=lambda record: ExperimentKey.of(record) == self.shown)
                data["verifications"] = [self._judged(record) | named(record) for record in ordered]
        return graph

    def confirmed(self) -> list[Key]:
        records = tested_edges(self.found[0], self.shown).items()
        return [key for key, record in records if self._judged(record)["verdict"] == "confirmed"]

    def ever_confirmed(self) -> list[Key]:
        """In any experiment."""
        edges = self.found[0].edges(keys=True, data="verifications", default=())
        verdicts = {(u, v, k): [self._judged(r)["verdict"] for r in rs] for u, v, k, rs in edges}
        return [key for key in verdicts if "confirmed" in verdicts[key]]

    def _judged(self, record: Record) -> Record:
        return record if self.cutoffs is None else findings.judge(record, self.cutoffs)[0]


def pick_evidence(
    weights: Weights | None, graph: Graph | None = None
) -> tuple[Evidence, st.delta_generator.DeltaGenerator]:
    """Offers the experiments that have verdicts, under a row for the page's actions.

    `graph` is a finished one, such as a file's. All this takes one place in the page, so that the
    inspector does not move, and lose a half-typed note, when a job ends.
    """
    with st.container():
        actions = st.container(horizontal=True, vertical_alignment="center")
        return _pick_experiment(weights, graph), actions


def _pick_experiment(weights: Weights | None, graph: Graph | None) -> Evidence:
    """The study's own, unless the user chooses another or the graph lacks it."""
    study = address.study()
    owner = findings.owner_of(graph) if graph is not None else weights.fingerprint  # type: ignore[union-attr]
    owners = dict.fromkeys([*([weights.fingerprint] if weights else []), owner])
    found = tuple(findings.read(study, each) for each in owners)
    held = experiments_in(found[0] if graph is None else findings.annotated(graph, *found))
    setup = experiment = None
    if weights is not None and (address.get("position") or (graph is None and held)):
        require_model()  # until it is loaded, nothing says which verdicts are the task's
    if weights is not None:
        with frame.section():
            if request_model().is_loaded:
                experiment = experiments.at_chosen_position(experiments.require_experiment())
            setup = experiment.setup if experiment else experiments.chosen_setup()
    if setup is not None and graph is not None and (own := experiments_in(graph)):
        setup = replace(setup, cutoffs=findings.cutoffs_of(next(iter(own.values()))))  # the file's
    current = experiment.identity() if experiment else None
    default = current if graph is None or current in held or not held else next(iter(held))
    offered = [*held, *([current] if current else [])]
    shown = next((key for key in offered if _id(key) == address.get("experiment")), default)
    if held.keys() - {shown}:
        _offer_experiments(study, held, shown, with_task=weights is not None)
    return Evidence(study, owner, found, shown, weights, setup, experiment)


def _id(key: ExperimentKey) -> str:
    fields = key[:5] if key.precision == "float32" else tuple(key)  # as released links name it
    return hashlib.sha256(repr(fields).encode()).hexdigest()[:8]


def show_experiment(study: Study, record: Record, with_task: bool = True) -> None:
    """From a callback. It becomes the study's experiment too, if its prompts are known."""
    task, chosen = task_source.choices_behind(study, record), _id(ExperimentKey.of(record))
    if task is None or not with_task:
        address.put(experiment=chosen)
    else:
        how = {name: record.get(name) for name in ("ablation", "position", "precision")}
        task_source.put_aside(study, address.choices())
        address.put_task(task, **how, experiment=chosen)


def _offer_experiments(
    study: Study, held: dict[ExperimentKey, Record], shown: ExperimentKey | None, with_task: bool
) -> None:
    words = [describe_experiment(record) for record in held.values()]
    labels = {
        text if words.count(text) == 1 else f"{text} [{_id(key)}]": key
        for text, key in zip(words, held, strict=True)
    }

    def chosen(label: str | None) -> None:
        if label is not None:  # a second click on a pill clears it
            show_experiment(study, held[labels[label]], with_task)

    current = next((label for label, key in labels.items() if key == shown), None)
    bound = address.show_value(
        "experiment_shown", current, chosen, steady=len(labels) <= _MOST_PILLS
    )
    title = "Verdicts from" if shown in held else "Other experiments have verdicts"
    if len(labels) <= _MOST_PILLS:
        st.pills(title, sorted(labels), format_func=sentence, **bound)
    else:
        st.selectbox(title, sorted(labels), placeholder="Another experiment", **bound)


def offer_verification(graph: Graph, evidence: Evidence, pick_position: bool = True) -> None:
    """The page's main action: tests an annotated graph's untested edges, and labels its heads."""
    setup = evidence.setup
    if setup is None or evidence.weights is None:
        return
    if pick_position and evidence.experiment is not None:
        experiments.pick_position(evidence.experiment, "collapsed")
    else:
        st.empty()  # its place, until the model is loaded
    if not evidence.is_current:
        _offer_current(graph, evidence)
        return
    at = f" at {sentence(setup.position)}" if setup.position else ""
    untested = _untested(graph, evidence.shown)
    roles = None if "roles" in evidence.found[0].graph else text_options()
    count, key = untested.number_of_edges(), setup.key("verify graph")
    if not count and roles is None and not jobs.is_active(key):
        return
    time = experiments.sweep_time(evidence.one_pass, untested)
    label = f"Verify {count:,} edge{'s' * (count > 1)}{at}"
    label += " and label the heads" * (roles is not None)
    title = f"Verifying the graph on {setup.source.describe()}"
    label = f"{label} ({time})" if count else "Label the heads by role"
    jobs.action(key, lambda _: experiments.verify_and_label(setup, untested, roles), label, title)


def _offer_current(graph: Graph, evidence: Evidence) -> None:
    """The verdicts drawn are not from the study's experiment, so Verify would not add to them."""
    assert evidence.setup is not None
    if evidence.experiment is None:
        setup = evidence.setup
        jobs.action(
            ("load", setup.request), lambda _: setup.request.load(), "Load the model to verify it"
        )
        return
    record = next(iter(tested_edges(graph, evidence.shown).values()), {})
    other = _id(evidence.shown) != address.get("experiment") if evidence.shown else False
    if other and task_source.choices_behind(evidence.study, record) is not None:
        st.button("Use its task", on_click=show_experiment, args=(evidence.study, record))
    else:
        st.caption("The prompts behind these verdicts are not in this study.", width="content")
    own = evidence.experiment.identity()
    st.button("Test it on the study's task", on_click=lambda: address.put(experiment=_id(own)))


def _untested(graph: Graph, experiment: ExperimentKey | None) -> Graph:
    """A large graph is given whole, since only its strongest edges are run in full."""
    records = tested_edges(graph, experiment)
    strongest = queries.strongest(graph, RUN_IN_FULL).edges(keys=True)
    missing = [
        key for key in strongest if not records.get(key, {"exact": False}).get("exact", True)
    ]
    if graph.number_of_edges() <= RUN_IN_FULL:
        return queries.subgraph(graph, missing)
    done = not missing and len(records) >= min(graph.number_of_edges(), MAX_DRAWN)
    if done or graph.number_of_edges() > MAX_DRAWN:
        return queries.strongest(graph, 0 if done else MAX_DRAWN)
    return graph
