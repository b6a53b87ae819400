"""`verify_graph`: a verdict on every edge of a graph."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.readers import Reader, sensitivities
from circuits.ablation.sweeping import Sweep, edge_record, run_in_full, sweep
from circuits.core.cache import cached
from circuits.core.devices import verb
from circuits.core.errors import check_count
from circuits.core.parts import Edge, Part
from circuits.core.progress import Progress, portion, silent, track
from circuits.core.statistics import mean_and_error
from circuits.core.verdicts import Cutoffs
from circuits.graph.build import Graph, add_edges, check_same_model
from circuits.graph.experiments import ExperimentKey, add_verification
from circuits.graph.queries import strongest
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.scores.measures import MEASURES
from circuits.scores.scoring import score
from circuits.scores.table import cell_of, edge_at
from circuits.tasks.batching import Columns
from circuits.tasks.make_task import TaskLike
from circuits.tasks.positions import find_position

RUN_IN_FULL = 150
RUN_IN_FULL_OF_A_CIRCUIT = 1000


@verb
def verify_graph(
    model: ModelLike,
    graph: Graph,
    task: TaskLike = "induction",
    *,
    ablation: str | None = None,
    reference: TaskLike = None,
    position: str | None = None,
    exact: int = 20,
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    progress: Progress = silent,
) -> Graph:
    """A copy of the graph with a verification on every edge.

    Its 150 strongest edges, or 1,000 of a circuit, are run in full, and any others get estimates.

    Args:
        model: The model that the graph was made from, or anything that `load` takes.
        graph: From `build_graph`, `load_graph` or a result's `graph`.
        task: A task, or anything that `make_task` takes.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces a writer, in place of the task's own.
        position: The name of a position. Edges are then ablated only where the writer is there.
        exact: How many of the sweep's largest edges are run in full too. Those that are confirmed
            and not in the graph are added, marked `missed`. A circuit gains no edges, since its
            figures would no longer hold.
        cutoffs: The rule that turns the measurements into verdicts.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        cache: Whether stored results may be used, and these stored.
        progress: Called with a label and the share that is done.
    """
    check_count("The number of exact runs", exact, 0)
    model = load(model)
    check_same_model(graph, model.name, model.fingerprint)
    edges = _edges(graph)
    for edge in edges:
        model.full_graph.check(edge)
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    position = None if position is None else find_position(experiment.task, position)
    is_circuit = "kl_recovered" in graph.graph
    in_full = set(_edges(strongest(graph, RUN_IN_FULL_OF_A_CIRCUIT if is_circuit else RUN_IN_FULL)))
    swept = not is_circuit and model.arch.n_layers > 1
    others = [edge for edge in edges if not (swept and edge.between_heads)]
    verified, split = copy.deepcopy(graph), 0.0 if not swept else 0.5 if others else 1.0
    if swept:
        with portion(0, split):
            effects = sweep(
                model,
                experiment.task,
                ablation=experiment.ablation,
                reference=experiment.reference,
                position=position,
                exact=exact,
                also=[edge for edge in in_full if edge.between_heads],
                cutoffs=cutoffs,
                cache=cache,
            )
        with portion(split, split):
            _add_missed(verified, effects, model, cache)
        for edge in _edges(verified):
            if edge.between_heads:
                _record(verified, edge, effects.verification(cell_of(edge, effects.n_heads)))
    if others:
        settings = experiment.verdict_record(position, "edge", cutoffs or Cutoffs())
        exactly = [edge in in_full for edge in others]
        work = partial(_measure, experiment, others, position, exactly)
        key = [experiment.cache_key(position), others, exactly]
        with portion(split, 1):
            found = cached(key, work, cache and experiment.task.cacheable)
        metric = mean_and_error(found["metric_clean"])[0]
        for index, edge in enumerate(others):
            local = (
                float(found[name][index].mean()) for name in ("pattern_change", "output_change")
            )
            numbers: Any = metric, *mean_and_error(found["effects"][index]), *local, exactly[index]
            _record(verified, edge, edge_record(settings, *numbers))
    return verified


def _edges(graph: Graph) -> list[Edge]:
    return [Edge.parse(key) for key in graph.edges(keys=True)]


def _record(graph: Graph, edge: Edge, record: dict[str, Any]) -> None:
    data = graph.edges[edge.key]
    add_verification(data, record)
    same_sweep = ExperimentKey.of(graph.graph) == ExperimentKey.of(record)
    if same_sweep and data.get("exact") is False:  # selected by an estimate, now improved on
        data.update(effect=record["effect"], exact=record["exact"])


def _add_missed(graph: Graph, effects: Sweep, model: Model, cache: bool) -> None:
    """Adds the confirmed edges that the graph lacks, with their scores if it is one of scores."""
    measure, values = graph.graph.get("measure"), effects
    if measure in MEASURES and not MEASURES[measure].needs_text:
        distance = graph.graph.get("distance", 0)
        values = score(model, measure, distance=distance, cache=cache)  # type: ignore[assignment]
    for writer, reader, kind in effects.exact.nonzero().tolist():
        cell = writer, reader, kind
        edge = edge_at(cell, effects.n_heads)
        if not graph.has_edge(*edge.key) and effects.verification(cell)["verdict"] == "confirmed":
            add_edges(graph, [(edge.key, values.edge_records([cell])[0] | {"missed": True})])


def _measure(
    experiment: Experiment, edges: Sequence[Edge], position: str | None, exactly: Sequence[bool]
) -> Columns:
    """Each edge's local effects, and its task effect: run in full if `exactly`, else estimated."""
    by_reader = defaultdict(list)
    for index, edge in enumerate(edges):
        by_reader[edge.reader].append(index)

    def work(run: BatchRun) -> Columns:
        rows: dict[int, Columns] = {}
        if all(exactly):  # so a metric with no gradient will do
            readers: Any = ((Reader(run, node), None) for node in sorted(by_reader))
        else:
            readers = ((slope.reader, slope) for slope in sensitivities(run, by_reader))
        for _, (reader, slope) in zip(track(by_reader, "Ablating edges"), readers, strict=True):
            for index in by_reader[reader.node]:
                new = reader.respond(edges[index], run.mask(position))
                effects = torch.zeros(len(run.batch)) if slope is None else slope.estimate(new)
                rows[index] = reader.changes(new) | {"effects": effects}
        return {name: torch.stack([rows[i][name] for i in range(len(edges))]) for name in rows[0]}

    with portion(0, 0.2):
        found = experiment.measure(work, [edge.writer for edge in edges])
    parts = [Part(edge, position) for edge, exact in zip(edges, exactly, strict=True) if exact]
    with portion(0.2, 1):
        ran = run_in_full(experiment, parts or [Part(edges[0])])
    found["effects"][torch.tensor(exactly)] = ran["effects"][: len(parts)]
    return found | {"metric_clean": ran["metric_clean"]}
