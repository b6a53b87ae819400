"""A search's circuits at every size, judged on held-out prompts beside the baselines."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from circuits.ablation.circuit import full_graph_of
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit
from circuits.core.progress import portion, track
from circuits.discovery.evaluator import Evaluator, deal
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import SIZES, SIZES_IF_SHORT, Options
from circuits.discovery.profiles import measure_profiles
from circuits.discovery.ranking import composition_ranking, random_ranking
from circuits.discovery.records import caveats, circuit_graph, prompt_table
from circuits.discovery.results import Discovery
from circuits.discovery.search import Found, Search, best_of, plain_rankings, search, split
from circuits.discovery.task_roles import add_roles
from circuits.tasks.task import Task

CONTROL_SIZES = (10, 30, 100, 300, 1000)
MOST_ORDERED = 50_000


def discover_sizes(
    experiment: Experiment,
    options: Options,
    composition: Tensor | None,
    on_shortlist: Callable[[pd.DataFrame], None] | None,
) -> Discovery:
    """`composition` is every edge's excess score, for the baseline that is chosen by it."""
    task, full_graph = experiment.task, full_graph_of(experiment, options.positions)
    seen, held_out = split(task, options.max_prompts, options.seed)
    assert seen is not None
    if held_out is not None:  # refused now if they cannot fit, but not held during the search
        deal(experiment.on(held_out), full_graph, searched=False)
    with portion(0, 0.02):
        judge = searched = Evaluator(experiment.on(seen), full_graph)
    with portion(0.02, 0.7):
        learnt = search(searched, options, on_shortlist)
    if held_out is not None:
        with portion(0.7, 0.72):
            judge = Evaluator(experiment.on(held_out), full_graph, searched=False)
    with portion(0.72, 0.88):
        found = dict(_circuits(learnt, judge, options))
    chosen = _choose(found, options)
    if options.positions:
        circuit = learnt.pruned(found[chosen].circuit)
        found[chosen] = found[chosen]._replace(circuit=circuit, figures=judge.judge(circuit))
    rows = [curve_row("discovered", size, *each[1:]) for size, each in found.items()]
    if options.baselines:
        with portion(0.88, 1):
            rows += _baselines(learnt, judge, composition, [*found], chosen, options.seed)
    profiles = full_graph.positions and measure_profiles(searched.experiment, full_graph.positions)
    order = (
        {} if options.positions else {"order": _order(learnt, found), "n_edges": full_graph.n_edges}
    )
    graphs = {}
    for size, each in found.items():
        graph = graphs[size] = circuit_graph(judge, each.circuit, each.figures, learnt.scores)
        notes = _outcome(each, options) if size == chosen else []
        notes += split_notes(task, held_out, options)
        notes += caveats(experiment, each.figures, options.target)
        about = provenance(task, seen, held_out, options) | order
        graph.graph.update(about, ranking=each.source, size=size, notes=notes)
        if profiles:
            add_roles(graph, profiles)
    prompts = prompt_table(judge.experiment, found[chosen].figures)
    curve = pd.DataFrame(rows)
    return Discovery(graphs[chosen], prompts, graphs, curve, seen, held_out, experiment.reference)


def curve_row(
    method: str, size: int, circuit: Circuit, figures: CircuitMetrics
) -> dict[str, object]:
    names = "kl_recovered", "faithfulness", "kl", "agreement", "accuracy"
    row = {"method": method, "size": size, "edges": int(circuit.sum())}
    return row | {name: figures.means[name] for name in names}


def provenance(task: Task, seen: Task, held_out: Task | None, options: Options) -> dict[str, Any]:
    counts = {"n_search": len(seen), "n_held_out": 0 if held_out is None else len(held_out)}
    seeds = {"task_seed": task.seed, "seed": options.seed}
    return task.record() | counts | seeds | {"selection": options.record()}


def split_notes(task: Task, held_out: Task | None, options: Options) -> list[str]:
    notes = []
    if held_out is None:
        notes.append(
            "With one distinct prompt, none can be held out: the figures are on the prompt that "
            "was searched, and flatter the circuit. Add prompts."
        )
    elif len(held_out) < 4:
        count = f"{len(held_out)} held-out prompt{'s' * (len(held_out) > 1)}"
        notes.append(f"The figures rest on only {count}. Add prompts.")
    if len(task) > options.max_prompts:
        notes.append(
            f"A random {options.max_prompts:,} of the {len(task):,} prompts were used. Raise the "
            "most prompts to use them all."
        )
    return notes


def _circuits(learnt: Search, judge: Evaluator, options: Options) -> Iterator[tuple[int, Found]]:
    """Each size's circuit is picked on the search prompts, then judged on the held-out ones."""
    n_edges, best = judge.full_graph.n_edges, -float("inf")
    wanted = [*SIZES, *(SIZES_IF_SHORT if options.edges is None else [options.edges])]
    sizes = sorted({min(size, n_edges) for size in wanted})
    for size in track(sizes, "Running circuits"):
        if options.edges is None and size > SIZES[-1] and best >= options.target:
            continue
        source, circuit = learnt.circuit(size)
        figures = judge.judge(circuit)
        best = max(best, figures.kl_recovered)
        yield size, Found(source, circuit, figures)


def _choose(found: Mapping[int, Found], options: Options) -> int:
    if options.edges is not None:
        return min(options.edges, max(found))
    recovered = {size: each.figures.kl_recovered for size, each in found.items()}
    enough = (size for size in found if recovered[size] >= options.target)
    return next(enough, max(recovered, key=recovered.__getitem__))


def _order(learnt: Search, found: Mapping[int, Found]) -> list[int]:
    """Edges by their number in the full graph: each size's circuit in turn, and then the rest."""
    edges, ranking = (
        learnt.evaluator.full_graph.edges.flatten(),
        next(iter(learnt.rankings.values())),
    )
    first_size = torch.full(edges.shape, len(found))
    for number, each in reversed(list(enumerate(found.values()))):
        first_size[each.circuit.flatten()] = number
    ordered = ranking[first_size[ranking].argsort(stable=True)][:MOST_ORDERED]
    return (edges.cumsum(0) - 1)[ordered].tolist()


def _baselines(
    learnt: Search,
    judge: Evaluator,
    composition: Tensor | None,
    sizes: list[int],
    chosen: int,
    seed: int,
) -> list[dict[str, object]]:
    """Attribution gets its better ranking on the held-out prompts themselves, which favours it."""
    plain = "EAP-IG" if judge.full_graph.positions is None else "attribution"
    methods = {plain: plain_rankings(judge, learnt.scores)}
    if composition is not None:
        methods["composition"] = {"": composition_ranking(judge.full_graph, composition)}
    methods["random"] = {"": random_ranking(judge.full_graph, seed)}
    few = {*CONTROL_SIZES, chosen, sizes[-1]}
    jobs = [(name, size) for name in methods for size in sizes if name == "EAP-IG" or size in few]
    return [
        curve_row(name, size, *best_of(judge, methods[name], size)[1:])
        for name, size in track(jobs, "Running the baselines")
    ]


def _outcome(found: Found, options: Options) -> list[str]:
    if options.edges is not None or found.figures.kl_recovered >= options.target:
        return []
    return [f"No circuit recovered {options.target:g} of the KL. This is the best one found."]
