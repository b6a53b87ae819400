"""From prompts to a tested figure: the steps of a report, and of measuring an edited one again."""

import copy
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch

from circuits.ablation.experiment import Experiment
from circuits.ablation.workers import on_workers
from circuits.core.computation_graph import Circuit, ComputationGraph, NodeGraph
from circuits.core.errors import InputError
from circuits.core.progress import portion, track
from circuits.discovery.arrows import figure_circuit
from circuits.discovery.attribution import Attribution, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.figure_search import (
    EDGE_POINTS,
    Drawn,
    FigureSearch,
    count_nodes,
    figure_of,
    node_steps,
)
from circuits.discovery.metrics import finite
from circuits.discovery.options import Options
from circuits.discovery.profiles import Profiles, measure_profiles
from circuits.discovery.prompts import Split
from circuits.discovery.records import caveats, circuit_graph
from circuits.discovery.search import Search, search
from circuits.discovery.sizes import run_sizes, search_prompts_of
from circuits.graph.build import Graph, Record, check_same_model
from circuits.graph.circuit_graphs import circuit_parts
from circuits.graph.figure import Figure
from circuits.reporting.measurements import (
    add_composition,
    add_evidence,
    add_figure,
    add_reasons,
    add_stability,
    check_of,
    example_of,
    partial_note,
)
from circuits.tasks.task import Task

_OWN_WORDS = ("name", "role")


def find_mechanism(
    experiment: Experiment,
    options: Options,
    repeats: int,
    workers: Executor | None,
    on_draft: Callable[[Graph], None] | None,
) -> Graph:
    """The graph of a whole report. `repeats` more searches test its stability."""
    prompts, share = Split(experiment, _first_search(options), choice=True), 1 + 0.7 * repeats
    with portion(0, 0.03 / share):
        profiles = measure_profiles(prompts.search, prompts.full_graph.positions or ())
    with portion(0.03 / share, 0.6 / share):
        drawn, circuit, check, full_graph = _search(prompts, options, profiles, on_draft)
    with portion(0.6 / share, 1 - 0.4 / share):
        others = _search_again(prompts, options, profiles, repeats, workers)
    with portion(1 - 0.4 / share, 1):
        size = options.edges or count_nodes(drawn.figure)
        about = prompts.record() | check | {"selection": _selection(options), "size": size}
        about["ranking"] = "gates" if options.steps else "shortlist"
        with portion(0, 0.1):
            judge = Evaluator(prompts.test, full_graph, searched=False)
        with portion(0.1, 1):
            graph = _tested(prompts, judge, drawn.figure, circuit, drawn.scores, profiles, about)
    names = "kl_recovered", "agreement", "faithfulness"
    graph.graph["evidence"]["sizes"] = [
        {"size": size} | {name: finite(each.metrics.means[name]) for name in names}
        for size, each in drawn.sizes.items()
    ]
    if others:
        add_stability(graph, full_graph, others)
    return graph


def measure_figure(graph: Graph, figure: Figure, experiment: Experiment) -> Graph:
    """A report again, with this figure in place of its own and no search.

    `experiment` is on the report's whole task. Boxes keep their ids, and the user's own words. A
    report of so many edges keeps its circuit, less the nodes that have left the figure.
    """
    old = graph.graph
    check_same_model(graph, experiment.model.name, experiment.model.fingerprint)
    held_out(graph, experiment.task)
    options = Options(max_prompts=old["selection"]["max_prompts"], seed=old["seed"], positions=True)
    prompts, before = Split(experiment, options, choice=True), Figure.of(old)
    full_graph = prompts.full_graph
    had, circuit = full_graph.circuit(circuit_parts(graph)), figure_circuit(full_graph, figure)
    if "edges" in old["selection"]:
        was, now = ({part for box in x.boxes for part in box.parts} for x in (before, figure))
        circuit = had & ~full_graph.circuit(was - now)
    with portion(0, 0.1):
        profiles = measure_profiles(prompts.search, full_graph.positions or ())
    with portion(0.1, 0.2):
        judge = Evaluator(prompts.test, full_graph, searched=False)
    scores = _stored_scores(graph, full_graph)
    if (circuit & ~had).any():
        with portion(0.2, 0.25):
            new = attribute(judge, EDGE_POINTS, sampled=True, within=circuit)
        scores = Attribution(scores.metric.where(had, new.metric), scores.kl.where(had, new.kl))
    kept = ("able", "check", "selection", "ranking", "size")
    about = prompts.record() | {name: old[name] for name in kept}
    about |= {} if "edges" in old["selection"] else {"size": count_nodes(figure)}
    with portion(0.25, 1):
        found = _tested(prompts, judge, figure, circuit, scores, profiles, about, renumber=False)
    _carry_over(graph, found, same=torch.equal(circuit, had))
    return found


def held_out(graph: Graph, task: Task) -> Task:
    """The prompts that a report was tested on, from its whole task."""
    about = graph.graph
    if "test_rows" not in about:
        raise InputError(
            "This report is of an earlier release, and does not say which prompts it was tested "
            "on. Make it again."
        )
    if task.digest != about["task_digest"] and task.cacheable:
        raise InputError(
            f"This report was made from other prompts ({about['task']}, {about['n_prompts']:,} of "
            f"them) than {task.name} has ({len(task):,}). Give the same task, with the same "
            "options, seed and number of prompts."
        )
    rows = about["test_rows"]
    if not (rows and all(isinstance(row, int) and 0 <= row < len(task) for row in rows)):
        raise InputError(f"This report's test_rows are not rows of {task.name}. Make it again.")
    return task.take(rows)


def _first_search(options: Options) -> Options:
    if options.edges is not None:
        return options
    return replace(options, unit="node", steps=node_steps(options.steps))


def _selection(options: Options) -> Record:
    return options.record() | {"boxes": options.boxes, "arrows": options.arrows}


def _search(
    prompts: Split, options: Options, profiles: Profiles, on_draft: Callable[[Graph], None] | None
) -> tuple[Drawn, Circuit, Record, ComputationGraph]:
    """The figure, the circuit, the task's check and the graph of edges. No prompts stay held."""
    check = Record()

    def draft(rough: Search) -> None:
        with portion(0.27, 0.27):
            check.update(check_of(prompts.task, rough.evaluator))
            if on_draft is not None:
                on_draft(_draft(rough, options, profiles, check["able"]))

    with portion(0, 0.6 if options.edges is None else 0.97):
        learnt, choice = search_prompts_of(prompts, on_attribution=draft)
    with portion(0.6 if options.edges is None else 0.97, 1):
        drawn, circuit = _figure(learnt, choice, profiles, options)
    if options.edges is None and not drawn.figure.arrows:
        raise InputError(
            f"No figure of at most {options.boxes} boxes and {options.arrows} arrows was found "
            "that leads from the prompt to the logits. Allow more of them, or more steps."
        )
    return drawn, circuit, check, _edge_graph(prompts.full_graph)


def _figure(
    learnt: Search, choice: Evaluator, profiles: Profiles, options: Options
) -> tuple[Drawn, Circuit]:
    if options.edges is None:
        drawn = FigureSearch(learnt, choice, profiles, options).find()
        return drawn, figure_circuit(_edge_graph(choice.full_graph), drawn.figure)
    sizes = run_sizes(learnt.circuit, choice, [min(options.edges, choice.full_graph.n_edges)], bool)
    circuit = learnt.pruned(sizes[max(sizes)].circuit)
    figure = figure_of(choice.full_graph, circuit, learnt.scores, profiles, options)
    return Drawn(figure, learnt.scores, sizes), circuit


def _edge_graph(full_graph: ComputationGraph) -> ComputationGraph:
    return full_graph.of_edges if isinstance(full_graph, NodeGraph) else full_graph


def _draft(rough: Search, options: Options, profiles: Profiles, able: bool) -> Graph:
    """A figure from attributions alone, with its metrics on the searched prompts."""
    searched, scores = rough.evaluator.of(_edge_graph(rough.evaluator.full_graph)), rough.scores
    if options.edges is None:
        figure, scores, _ = FigureSearch(rough, rough.evaluator, profiles, options).draft()
    else:
        circuit = rough.circuit(options.edges)[1]
        figure = figure_of(searched.full_graph, circuit, scores, profiles, options)
    circuit = figure_circuit(searched.full_graph, figure)
    graph = circuit_graph(searched, circuit, metrics := searched.judge(circuit), scores)
    add_figure(graph, figure, profiles, able)
    example = example_of(searched.experiment.model, searched.task)
    graph.graph.update(drawn=metrics.record(), example=example, draft=True)
    return graph


def _tested(
    prompts: Split,
    judge: Evaluator,
    figure: Figure,
    circuit: Circuit,
    scores: Attribution,
    profiles: Profiles,
    about: Record,
    renumber: bool = True,
) -> Graph:
    model, metrics = judge.experiment.model, judge.judge(circuit)
    graph = circuit_graph(judge, circuit, metrics, scores)
    add_figure(graph, figure, profiles, about["able"], renumber)
    warnings = [*about["check"], *partial_note(metrics, about["selection"]), *prompts.warnings()]
    notes = [*warnings, *prompts.notes(), *caveats(prompts.used, metrics)]
    graph.graph.update(about, example=example_of(model, prompts.used.task))
    graph.graph.update(warnings=warnings, notes=notes)
    with portion(0, 0.9):
        add_evidence(graph, judge, circuit, profiles)
    with portion(0.9, 0.97):
        add_reasons(graph, prompts.search, profiles)
    with portion(0.97, 1):
        add_composition(graph, model, prompts.options.cache)
    return graph


def _search_again(
    prompts: Split, options: Options, profiles: Profiles, repeats: int, workers: Executor | None
) -> list[Circuit]:
    """The circuits of further searches, each on the searched prompts resampled."""
    rng, rows = random.Random(int(options.seed)), prompts.search.task.shuffled_rows()
    samples = [rng.choices(rows, k=len(rows)) for _ in range(repeats)]
    jobs = [partial(_one_more, rows, prompts.full_graph, options, profiles) for rows in samples]
    if workers is not None and jobs:
        return list(on_workers(workers, prompts.search, jobs))
    return [job(prompts.search) for job in track(jobs)]


def _one_more(
    rows: Sequence[int],
    full_graph: ComputationGraph,
    options: Options,
    profiles: Profiles,
    experiment: Experiment,
) -> Circuit:
    with portion(0, 0.1):
        searched = Evaluator(experiment.on(experiment.task.take(rows)), full_graph)
    with portion(0.1, 0.6):
        learnt = search(searched, _first_search(options))
    with portion(0.6, 1):
        return _figure(learnt, searched, profiles, options)[1]


def _stored_scores(graph: Graph, full_graph: ComputationGraph) -> Attribution:
    scores, names = np.zeros((2, *full_graph.edges.shape), np.float32), full_graph.positions or ()
    for edge, at in circuit_parts(graph):
        data, cell = graph.edges[edge.key], full_graph.locate(edge)  # type: ignore[union-attr,arg-type]
        scores[:, names.index(at), *cell] = [
            data.get(x, {}).get(at, 0) for x in ("scores", "kl_shares")
        ]
    return Attribution(*torch.from_numpy(scores))


def _carry_over(old: Graph, new: Graph, same: bool) -> None:
    """What no run measures again. With the `same` circuit, that includes its stability."""
    new.graph.update(copy.deepcopy({x: v for x, v in old.graph.items() if x not in new.graph}))
    names = ("sizes", "stable") if same else ("sizes",)
    new.graph["evidence"] |= copy.deepcopy(
        {x: v for x, v in old.graph["evidence"].items() if x in names}
    )
    for *key, data in new.edges(keys=True, data=True):
        before = old.get_edge_data(*key, default={})
        own = {x: v for x, v in before.items() if x not in data and (same or x != "stability")}
        data.update(copy.deepcopy(own))
    for name, data in new.nodes(data=True):
        data.update(
            copy.deepcopy({x: v for x, v in old.nodes.get(name, {}).items() if x not in data})
        )
    groups = {group["id"]: group for group in old.graph["groups"]}
    for group, word in product(new.graph["groups"], _OWN_WORDS):
        if f"measured_{word}" in (before := groups.get(group["id"], {})):
            group |= {f"measured_{word}": group[word], word: before[word]}
