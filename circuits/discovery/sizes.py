"""A search's circuits at every size, judged on held-out prompts beside the baselines."""

from collections.abc import Callable, Iterable, Mapping

import pandas as pd
import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit
from circuits.core.progress import portion, track
from circuits.discovery.evaluator import Evaluator, plan_batches
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import SIZES, SIZES_IF_SHORT, Options
from circuits.discovery.profiles import measure_profiles
from circuits.discovery.prompts import Split
from circuits.discovery.ranking import composition_ranking, random_ranking
from circuits.discovery.records import caveats, circuit_graph, prompt_table
from circuits.discovery.results import Discovery
from circuits.discovery.search import Found, Search, best_of, plain_rankings, search
from circuits.discovery.task_roles import add_roles

CONTROL_SIZES = (10, 30, 100, 300, 1000)
MOST_ORDERED = 50_000
MOST_NODES = 300  # larger circuits of nodes are run only until one reaches the target


def discover_sizes(
    experiment: Experiment,
    options: Options,
    composition: Tensor | None,
    on_shortlist: Callable[[pd.DataFrame], None] | None,
) -> Discovery:
    """`composition` is every edge's excess score, for the baseline that is chosen by it."""
    prompts = Split(experiment, options)
    full_graph = prompts.full_graph
    with portion(0, 0.72):
        learnt, judge = search_prompts_of(prompts, on_shortlist)
    with portion(0.72, 0.88):
        found, chosen = _circuits(learnt, judge, options)
    if full_graph.positions is not None:
        circuit = learnt.pruned(found[chosen].circuit)
        found[chosen] = found[chosen]._replace(circuit=circuit, metrics=judge.judge(circuit))
    rows = [curve_row("discovered", size, *each[1:]) for size, each in found.items()]
    if options.baselines:
        with portion(0.88, 0.98):
            rows += _baselines(learnt, judge, composition, [*found], chosen, options.seed)
    about, profiles = prompts.record(), None
    if full_graph.positions is None:
        about |= {"order": _order(learnt, found), "n_edges": full_graph.n_edges}
    elif options.unit == "edge":
        with portion(0.98, 1):
            profiles = measure_profiles(prompts.search, full_graph.positions)
    graphs = {}
    for size, each in found.items():
        graph = graphs[size] = circuit_graph(judge, each.circuit, each.metrics, learnt.scores)
        notes = _outcome(each, options) if size == chosen else []
        notes += prompts.warnings() + prompts.notes()
        notes += caveats(experiment, each.metrics, options.target)
        graph.graph.update(about, ranking=each.source, size=size, notes=notes)
        if profiles:
            add_roles(graph, profiles)
    table, curve = prompt_table(prompts.test, found[chosen].metrics), pd.DataFrame(rows)
    parts = prompts.search.task, prompts.held_out, experiment.reference, experiment.task
    return Discovery(graphs[chosen], table, graphs, curve, *parts)


def search_prompts_of(
    prompts: Split,
    on_shortlist: Callable[[pd.DataFrame], None] | None = None,
    on_attribution: Callable[[Search], None] | None = None,
) -> tuple[Search, Evaluator]:
    """How `discover` and `report` both begin: the search, and the prompts that choose a size."""
    full_graph = prompts.full_graph
    plan_batches(prompts.choice, full_graph, searched=False)  # refused now if they cannot fit
    with portion(0, 0.12):
        choice = searched = Evaluator(prompts.search, full_graph)
    with portion(0.12, 0.95):
        learnt = search(searched, prompts.options, on_shortlist, on_attribution)
    if prompts.held_out is not None:
        with portion(0.95, 1):
            choice = Evaluator(prompts.choice, full_graph, searched=False)
    return learnt, choice


def run_sizes(
    circuit_of: Callable[[int], tuple[str, Circuit]],
    judge: Evaluator,
    sizes: Iterable[int],
    enough: Callable[[Mapping[int, Found]], bool],
) -> dict[int, Found]:
    """Each size's circuit and its metrics, in this order, until there are `enough`."""
    found: dict[int, Found] = {}
    for size in track(dict.fromkeys(sizes), "Running circuits"):
        if not (found and enough(found)):
            source, circuit = circuit_of(size)
            found[size] = Found(source, circuit, judge.judge(circuit))
    return found


def curve_row(
    method: str, size: int, circuit: Circuit, metrics: CircuitMetrics
) -> dict[str, object]:
    names = "kl_recovered", "faithfulness", "kl", "agreement", "accuracy"
    row = {"method": method, "size": size, "edges": int(circuit.sum())}
    return row | {name: metrics.means[name] for name in names}


def _circuits(learnt: Search, judge: Evaluator, options: Options) -> tuple[dict[int, Found], int]:
    """Each size's circuit is picked on the search prompts, then judged on the held-out ones.

    The chosen size is the one asked for, or else the first to reach the target, or else the best.
    """
    most = judge.full_graph.n_edges
    usual = [size for size in SIZES if options.unit == "edge" or size <= MOST_NODES]
    larger = [size for size in (*SIZES, *SIZES_IF_SHORT) if size not in usual]
    sizes = [min(size, most) for size in (*usual, *([options.size] if options.size else larger))]

    def reaching(found: Mapping[int, Found]) -> list[int]:
        return [size for size in found if found[size].metrics.kl_recovered >= options.target]

    def enough(found: Mapping[int, Found]) -> bool:
        return not options.size and max(found) >= usual[-1] and bool(reaching(found))

    found = run_sizes(learnt.circuit, judge, sorted(sizes), enough)
    best = max(found, key=lambda size: found[size].metrics.kl_recovered)
    return found, min(options.size, most) if options.size else min(reaching(found), default=best)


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
    if options.size or found.metrics.kl_recovered >= options.target:
        return []
    return [f"No circuit recovered {options.target:g} of the KL. This is the best one found."]
