"""Whole circuits: finding one, judging one, and where in a prompt a behaviour happens."""

import copy
import os
from collections.abc import Callable, Iterable
from typing import Any

import networkx as nx
import pandas as pd

from circuits.core.devices import analysis_mode
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Edge
from circuits.core.progress import Progress, portion, silent
from circuits.discovery.bench import judge_once
from circuits.discovery.edges import (
    EdgeLike,
    caveats,
    circuit_of,
    circuit_record,
    locate,
    parse_edge,
)
from circuits.discovery.options import MAX_PROMPTS, SITES, STEPS, TARGET, Options, search_prompts
from circuits.discovery.patching import Patching, choose_rows, patch
from circuits.discovery.results import Discovery, Evaluation
from circuits.discovery.search import search
from circuits.engine.wiring import EdgeKey, Wiring
from circuits.graph.build import Graph, check_same_model, new_graph
from circuits.graph.verbs import load_graph
from circuits.models.loading import ModelLike, load
from circuits.scores.scoring import score
from circuits.tasks.making import TaskLike, make_task

CircuitLike = Any
"""A graph or its file, the result of `discover` or `evaluate_circuit`, or a list of edges."""


@analysis_mode()
def discover(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    edges: int | None = None,
    target: float = TARGET,
    steps: int = STEPS,
    max_prompts: int = MAX_PROMPTS,
    baselines: bool = True,
    seed: int = 0,
    bos: bool = True,
    on_shortlist: Callable[[pd.DataFrame], None] | None = None,
    progress: Progress = silent,
) -> Discovery:
    """Finds the smallest circuit that recovers `target` of the KL, or one of at most `edges`.

    Half of the prompts are held out from the search, and all figures are on those. `steps` is the
    number of steps of gate learning; 0 gives a quick answer from the shortlist alone.
    `on_shortlist` is called with the shortlist's ranking as soon as it is known.
    """
    options = Options(edges, target, steps, max_prompts, baselines, seed)
    model = load(model, progress=progress)
    task = make_task(model, task, seed=seed, bos=bos, n_prompts=search_prompts(task))
    composition = None
    if baselines and model.arch.n_layers > 1:
        composition = score(model, progress=portion(progress, 0, 0.01)).excess
    return search(model, task, options, composition, on_shortlist, portion(progress, 0.01, 1))


@analysis_mode()
def evaluate_circuit(
    model: ModelLike,
    circuit: CircuitLike,
    task: TaskLike = None,
    *,
    add: Iterable[EdgeLike] = (),
    remove: Iterable[EdgeLike] = (),
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Evaluation:
    """Runs a circuit on all of a task's prompts, with every other edge ablated.

    For the result of `discover`, the task defaults to its held-out prompts. `add` and `remove`
    name edges, such as `L4H11:L5H1:K`, `embed:MLP0` or `L9H9:logits`. The circuit is not changed.
    """
    if task is None and not isinstance(circuit, Discovery):
        raise InputError("Name the task to run this circuit on, as in task='induction'.")
    given = _as_graph(circuit)
    kept = _edited(given, _edge_keys(add), _edge_keys(remove))
    model = load(model, progress=progress)
    check_same_model(given, model.name, model.fingerprint)
    task = circuit.judged_on if task is None else make_task(model, task, seed=seed, bos=bos)
    wiring = Wiring(model.network)
    figures, scale = judge_once(model, task, wiring, circuit_of(wiring, kept), progress)
    record = {name: given.graph[name] for name in ("measure", "baseline") if name in given.graph}
    record |= {**circuit_record(model, task, scale, figures), "notes": caveats(task, figures)}
    graph = new_graph(record, copy.deepcopy(kept).items())
    graph.add_nodes_from((name, given.nodes[name]) for name in list(graph) if name in given)
    return Evaluation(graph)


@analysis_mode()
def patch_activations(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    by: str | None = None,
    edge: EdgeLike = None,
    prompt: int | None = None,
    max_prompts: int | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Patching:
    """Restores one clean activation at a time in the corrupt run, and measures the metric.

    `by` is `residual` (the default), `attention` or `mlp`, each by layer and position, or `head`.
    With `edge` instead, that edge is ablated in the clean run at one position at a time. The result
    averages up to `max_prompts` prompts that line up with the one whose index is `prompt`.
    """
    if edge is not None and by is not None:
        raise InputError("Give a site to patch by, or an edge, but not both.")
    site = "residual" if by is None else by
    check_choice("site", site, SITES)
    key = None if edge is None else parse_edge(edge)
    if max_prompts is not None:
        check_count("The most prompts", max_prompts)
    model = load(model, progress=progress)
    task = make_task(model, task, seed=seed, bos=bos)
    if prompt is not None:
        check_count("The prompt's index", prompt, 0, len(task) - 1)
    if key is not None:
        locate(Wiring(model.network), key)
    elif task.corrupt is None:
        raise InputError(
            f"The task {task.name} has no corrupt prompts, so there is no run to patch into. "
            "Give each prompt a corrupt pair, or use a built-in task that has them."
        )
    rows = choose_rows(task, site != "head", prompt, max_prompts)
    return patch(model, task, rows, key or site, progress)


def _as_graph(circuit: CircuitLike) -> Graph:
    if isinstance(circuit, Evaluation):
        return circuit.graph
    if isinstance(circuit, str | os.PathLike):
        return load_graph(circuit)
    if isinstance(circuit, nx.MultiDiGraph):
        return circuit
    return new_graph({}, ((key, {}) for key in _edge_keys(circuit)))


def _edge_keys(edges: Iterable[EdgeLike]) -> list[EdgeKey]:
    if isinstance(edges, str | Edge):
        return [parse_edge(edges)]
    if not isinstance(edges, Iterable):
        raise InputError(f"{edges!r} is not a list of edges. Give one such as ['L4H11:L5H1:K'].")
    return [parse_edge(edge) for edge in edges]


def _edited(graph: Graph, add: list[EdgeKey], remove: list[EdgeKey]) -> dict[EdgeKey, dict]:
    edges = {parse_edge(edge[:3]): edge[3] for edge in graph.edges(keys=True, data=True)}
    edges = {key: {} for key in add} | edges
    for key in dict.fromkeys(remove):
        if edges.pop(key, None) is None:
            raise InputError(f"The circuit has no edge {':'.join(key)} to remove. Check its name.")
    return edges
