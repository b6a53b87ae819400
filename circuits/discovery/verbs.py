"""`discover` finds a task's circuit, and `evaluate_circuit` judges any circuit."""

import copy
from collections.abc import Callable, Iterable

import pandas as pd

from circuits.ablation.circuit import KeptCircuit, full_graph_of, in_units
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import ComputationGraph
from circuits.core.devices import verb
from circuits.core.errors import InputError
from circuits.core.parts import Edge, Node, NodeKind, Part, PartLike, parse_parts
from circuits.core.progress import Progress, portion, silent
from circuits.discovery.evaluator import judge_once
from circuits.discovery.mib import mib_figures
from circuits.discovery.options import (
    MAX_PROMPTS,
    TARGET,
    Options,
    default_steps,
    search_prompts,
)
from circuits.discovery.profiles import measure_profiles
from circuits.discovery.records import caveats, circuit_record, graph_of_units, prompt_table
from circuits.discovery.results import Discovery, Evaluation
from circuits.discovery.sizes import discover_sizes
from circuits.discovery.task_roles import add_roles
from circuits.graph.build import Graph, Record, check_same_model, unit_of
from circuits.graph.circuit_graphs import (
    CircuitLike,
    as_graph,
    circuit_parts,
    parse_edges,
    with_every_edge,
)
from circuits.graph.eap_scores import import_notes, ranking_record
from circuits.models.loading import ModelLike, load
from circuits.scores.scoring import score
from circuits.tasks.make_task import TaskLike, make_task


@verb
def discover(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    positions: bool = False,
    edges: int | None = None,
    unit: str = "edge",
    nodes: int | None = None,
    target: float = TARGET,
    ablation: str | None = None,
    reference: TaskLike = None,
    steps: int | None = None,
    max_prompts: int = MAX_PROMPTS,
    baselines: bool = True,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    on_shortlist: Callable[[pd.DataFrame], None] | None = None,
    progress: Progress = silent,
) -> Discovery:
    """Finds a small circuit that behaves like the model on a task.

    Half of the prompts are held out from the search, and all figures are on those.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task, or anything that `make_task` takes.
        positions: Keeps each edge only at the named positions where it is needed, and gives each
            head its roles there. Sizes then count (edge, position) pairs.
        edges: The most edges to keep. Without it, `target` decides.
        unit: `node` finds a circuit of heads and MLPs, each at some named positions, with every
            edge between them on. It is far cheaper than one of edges on a deep model. `neuron`
            finds one of heads and the MLPs' neurons.
        nodes: The most (node, position) pairs to keep, if that is the unit.
        target: The share of the KL that the smallest circuit must recover.
        ablation: What an edge outside the circuit carries: `resample` (the default where the task
            has pairs), `mean` or `zero`.
        reference: The prompts whose mean it carries, in place of the task's own.
        steps: Of gate learning: by default 100, 400 by position, 60 for nodes or 200 for neurons.
            0 gives a quick answer from the shortlist alone.
        max_prompts: Of a larger task, a random sample of this many is used.
        baselines: Whether to run EAP-IG's, the composition scores' and random circuits too.
        seed: Draws a built-in task's prompts, and which prompts are held out.
        bos: Whether prompts begin with the start token.
        cache: Whether a stored search may be used, and this one stored.
        on_shortlist: Called with the shortlist's ranking as soon as it is known.
        progress: Called with a label and the share that is done.
    """
    options = Options(
        edges,
        target,
        default_steps(steps, positions, unit),
        max_prompts,
        baselines,
        seed,
        positions,
        cache,
        unit,
        nodes,
    )
    positions = positions or unit != "edge"
    model = load(model)
    task = make_task(model, task, seed=seed, bos=bos, n_prompts=search_prompts(task, positions))
    experiment, composition = Experiment.of(model, task, ablation, reference, seed, bos), None
    if baselines and not positions and model.arch.n_layers > 1:
        with portion(0, 0.01):
            composition = score(model).excess
    with portion(0.01, 1):
        return discover_sizes(experiment, options, composition, on_shortlist)


@verb
def evaluate_circuit(
    model: ModelLike,
    circuit: CircuitLike,
    task: TaskLike = None,
    *,
    add: Iterable[PartLike] = (),
    remove: Iterable[PartLike] = (),
    ablation: str | None = None,
    reference: TaskLike = None,
    mib: bool = False,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Evaluation:
    """Runs a circuit on all of a task's prompts, with every other edge ablated.

    Args:
        model: A loaded model, or anything that `load` takes.
        circuit: A graph or its file, a result of `discover` or of this, or a list of edges. It is
            not changed.
        task: A task, or anything that `make_task` takes. For the result of `discover` it defaults
            to the held-out prompts, with the search's own ablation.
        add: Edges to add, such as `L4H11:L5H1:K`, `embed:MLP0` or `L9H9:logits@END`; or nodes,
            if the circuit is of nodes.
        remove: Those to leave out, at one position or at all.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean an ablated edge carries, in place of the task's own.
        mib: Whether to add the MIB benchmark's `cpr` and `cmd` to the result's `graph.graph`.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    whole = None
    if task is None:
        if not isinstance(circuit, Discovery):
            raise InputError("Name the task to run this circuit on, as in task='induction'.")
        task, whole = circuit.judged_on, circuit.whole
        if ablation is None and reference is None:
            ablation, reference = circuit.graph.graph["ablation"], circuit.reference
    given = as_graph(circuit)
    by_node = (unit := unit_of(given)) != "edge"
    added, removed = (_parse_nodes(x, unit) if by_node else parse_edges(x) for x in (add, remove))
    if mib and unit == "neuron":
        raise InputError(
            "MIB's figures are of edges between whole nodes. This circuit has neurons."
        )
    model = load(model)
    check_same_model(given, model.name, model.fingerprint)
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    if whole is not None:
        experiment = Experiment(model, whole, ablation, experiment.reference).on(experiment.task)
    full_graph, kept = _edited(experiment, circuit_parts(given), added, removed, unit)
    with portion(0, 0.05 if mib else 0.8):
        metrics = judge_once(KeptCircuit(experiment, full_graph, full_graph.circuit(kept)))
    record = {name: given.graph[name] for name in ("measure", "baseline") if name in given.graph}
    record |= circuit_record(experiment, full_graph, metrics)
    record |= ranking_record(given, bool(added or removed))
    record["notes"] = [*import_notes(given), *experiment.warn_of_leak()]
    record["notes"] += caveats(experiment, metrics)
    graph = graph_of_units(record, _units(given, kept))
    if not by_node:
        graph.add_nodes_from((x, copy.deepcopy(given.nodes[x])) for x in [*graph] if x in given)
    if full_graph.positions is not None and not by_node:
        with portion(0.05, 0.05) if mib else portion(0.8, 1):
            add_roles(graph, measure_profiles(experiment, full_graph.positions))
    if mib:
        with portion(0.05, 1):
            areas = mib_figures(experiment, with_every_edge(graph) if by_node else graph)
        graph.graph.update(areas, notes=record["notes"] + areas["notes"])
    return Evaluation(graph, prompt_table(experiment, metrics))


def _parse_nodes(names: Iterable[PartLike], unit: str) -> list[Part]:
    for part in (parts := parse_parts(names)):
        kinds = NodeKind.HEAD, NodeKind.NEURON if unit == "neuron" else NodeKind.MLP
        if not (isinstance(part.what, Node) and part.what.kind in kinds):
            other = "a neuron" if unit == "neuron" else "an MLP"
            raise InputError(
                f"{part} is not a head or {other}, and this circuit is made of those. Name one, as "
                "in L9H9@END; or run the circuit with ablate, which can remove any part."
            )
    return parts


def _edited(
    experiment: Experiment, given: list[Part], added: list[Part], removed: list[Part], unit: str
) -> tuple[ComputationGraph, list[Part]]:
    """If any part has a position, then every part is listed at each of its positions."""
    by_position = unit != "edge" or any(part.at for part in (*given, *added, *removed))
    full_graph = full_graph_of(experiment, by_position)
    everywhere = full_graph.positions or [None]

    def spelt_out(part: Part) -> list[Part]:
        part = experiment.check(part)
        return [part] if part.at else [part._replace(at=at) for at in everywhere]

    kept = dict.fromkeys(each for part in (*added, *given) for each in spelt_out(part))
    for part in removed:
        if not (present := [each for each in spelt_out(part) if each in kept]):
            kind = "edge" if unit == "edge" else "node"
            raise InputError(f"The circuit has no {kind} {part} to remove. Check its name.")
        for each in present:
            del kept[each]
    return in_units(experiment, full_graph, unit), list(kept)


def _units(given: Graph, kept: list[Part]) -> dict[Node | Edge, Record]:
    """What the given graph holds on each edge or node that is kept, with its positions now."""
    units: dict[Node | Edge, Record] = {}
    for what, at in kept:
        if what not in units:
            own = (
                given.edges.get(what.key) if isinstance(what, Edge) else given.nodes.get(str(what))
            )
            units[what] = copy.deepcopy(own or {}) | ({"at": []} if at else {})
        if at:
            units[what]["at"].append(at)
    return units
