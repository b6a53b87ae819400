"""`discover` finds a task's circuit, and `evaluate_circuit` judges any circuit."""

import copy
from collections.abc import Callable, Iterable

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.core.devices import analysis_mode
from circuits.core.errors import InputError
from circuits.core.parts import Edge, EdgeLike
from circuits.core.progress import Progress, portion, silent
from circuits.discovery.evaluator import judge_once
from circuits.discovery.options import MAX_PROMPTS, STEPS, TARGET, Options, search_prompts
from circuits.discovery.records import caveats, circuit_record
from circuits.discovery.results import Discovery, Evaluation
from circuits.discovery.search import search
from circuits.graph.build import Graph, Record, check_same_model, new_graph
from circuits.graph.circuit_graphs import CircuitLike, as_graph, parse_edges
from circuits.models.loading import ModelLike, load
from circuits.scores.scoring import score
from circuits.tasks.making import TaskLike, make_task


@analysis_mode()
def discover(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    edges: int | None = None,
    target: float = TARGET,
    ablation: str | None = None,
    reference: TaskLike = None,
    steps: int = STEPS,
    max_prompts: int = MAX_PROMPTS,
    baselines: bool = True,
    seed: int = 0,
    bos: bool = True,
    on_shortlist: Callable[[pd.DataFrame], None] | None = None,
    progress: Progress = silent,
) -> Discovery:
    """Finds a small circuit that behaves like the model on a task.

    Half of the prompts are held out from the search, and all figures are on those.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task, or anything that `make_task` takes.
        edges: The most edges to keep. Without it, `target` decides.
        target: The share of the KL that the smallest circuit must recover.
        ablation: What an edge outside the circuit carries: `resample` (the default where the task
            has pairs), `mean` or `zero`.
        reference: The prompts whose mean it carries, in place of the task's own.
        steps: Of gate learning. 0 gives a quick answer from the shortlist alone.
        max_prompts: Of a larger task, a random sample of this many is used.
        baselines: Whether to run EAP-IG's, the composition scores' and random circuits too.
        seed: Draws a built-in task's prompts, and which prompts are held out.
        bos: Whether prompts begin with the start token.
        on_shortlist: Called with the shortlist's ranking as soon as it is known.
        progress: Called with a label and the share that is done.
    """
    options = Options(edges, target, steps, max_prompts, baselines, seed)
    model = load(model, progress=progress)
    task = make_task(model, task, seed=seed, bos=bos, n_prompts=search_prompts(task))
    experiment, composition = Experiment.of(model, task, ablation, reference, seed, bos), None
    if baselines and model.arch.n_layers > 1:
        composition = score(model, progress=portion(progress, 0, 0.01)).excess
    return search(experiment, options, composition, on_shortlist, portion(progress, 0.01, 1))


@analysis_mode()
def evaluate_circuit(
    model: ModelLike,
    circuit: CircuitLike,
    task: TaskLike = None,
    *,
    add: Iterable[EdgeLike] = (),
    remove: Iterable[EdgeLike] = (),
    ablation: str | None = None,
    reference: TaskLike = None,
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
        add: Edges to add, such as `L4H11:L5H1:K`, `embed:MLP0` or `L9H9:logits`.
        remove: Edges to leave out.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean an ablated edge carries, in place of the task's own.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    if task is None:
        if not isinstance(circuit, Discovery):
            raise InputError("Name the task to run this circuit on, as in task='induction'.")
        task = circuit.judged_on
        if ablation is None and reference is None:
            ablation, reference = circuit.graph.graph["ablation"], circuit.reference
    given = as_graph(circuit)
    kept = _edited(given, add, remove)
    model = load(model, progress=progress)
    check_same_model(given, model.name, model.fingerprint)
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    figures, scale = judge_once(experiment, model.wiring.circuit(kept), progress)
    record = {name: given.graph[name] for name in ("measure", "baseline") if name in given.graph}
    record |= {**circuit_record(experiment, scale, figures), "notes": caveats(experiment, figures)}
    graph = new_graph(record, ((edge.key, copy.deepcopy(data)) for edge, data in kept.items()))
    graph.add_nodes_from((name, given.nodes[name]) for name in list(graph) if name in given)
    return Evaluation(graph)


def _edited(
    graph: Graph, add: Iterable[EdgeLike], remove: Iterable[EdgeLike]
) -> dict[Edge, Record]:
    edges = {Edge.parse(edge[:3]): edge[3] for edge in graph.edges(keys=True, data=True)}
    edges = {Edge.parse(part.what): {} for part in parse_edges(add)} | edges
    for part in parse_edges(remove):
        if edges.pop(Edge.parse(part.what), None) is None:
            raise InputError(f"The circuit has no edge {part} to remove. Check its name.")
    return edges
