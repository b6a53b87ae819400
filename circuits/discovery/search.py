"""The search: shortlist edges, learn gates on them, grow circuits, and judge each for real."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.progress import Progress, portion, track
from circuits.core.wiring import Circuit
from circuits.discovery.attribution import Attribution, attribute
from circuits.discovery.evaluator import Evaluator, Figures
from circuits.discovery.gates import learn_order
from circuits.discovery.options import SHORTLIST, SIZES, SIZES_IF_SHORT, Options
from circuits.discovery.ranking import Ranking, composition_ranking, grow, random_ranking, rank
from circuits.discovery.records import caveats, circuit_record, edge_records, ranking_table
from circuits.discovery.results import Discovery
from circuits.graph.build import Graph, new_graph
from circuits.tasks.task import Task

CONTROL_SIZES = (10, 30, 100, 300, 1000)


class Found(NamedTuple):
    source: str  # the ranking that it was grown from
    circuit: Circuit
    figures: Figures


def search(
    experiment: Experiment,
    options: Options,
    composition: Tensor | None,
    on_shortlist: Callable[[pd.DataFrame], None] | None,
    progress: Progress,
) -> Discovery:
    """`composition` is every edge's excess score, for the baseline that is chosen by it."""
    task = experiment.task
    seen, held_out = split(task, options.max_prompts, options.seed)
    evaluator = Evaluator(experiment.on(seen), portion(progress, 0, 0.02))
    judge = (
        evaluator
        if held_out is None
        else Evaluator(experiment.on(held_out), portion(progress, 0.02, 0.04))
    )
    scores = attribute(evaluator, progress=portion(progress, 0.04, 0.22))
    ranking, length = shortlist(evaluator, scores), max(SHORTLIST, 3 * (options.edges or 0))
    if on_shortlist is not None:
        on_shortlist(ranking_table(evaluator.wiring, ranking[:length], scores))
    learning = portion(progress, 0.22, 0.72)
    ranking[:length] = learn_order(evaluator, ranking[:length], options.steps, learning)
    rankings = {"gates" if options.steps else "shortlist": ranking} | plain_rankings(
        evaluator, scores
    )
    found = dict(_circuits(evaluator, judge, rankings, options, portion(progress, 0.72, 0.88)))
    rows = [curve_row("discovered", size, *each[1:]) for size, each in found.items()]
    chosen = _choose(found, options)
    if options.baselines:
        comparing = portion(progress, 0.88, 1)
        rows += _baselines(judge, scores, composition, [*found], chosen, options.seed, comparing)
    notes = _notes(experiment, held_out, found[chosen], options)
    graphs = {}
    for size, each in found.items():
        graphs[size] = _graph(judge, each, scores)
        graphs[size].graph.update(
            _provenance(task, seen, held_out, options), size=size, notes=notes
        )
    graphs[chosen].graph["notes"] = _outcome(found[chosen], options) + notes
    return Discovery(
        graphs[chosen], graphs, pd.DataFrame(rows), seen, held_out, experiment.reference
    )


def split(task: Task, most: int, seed: int) -> tuple[Task, Task | None]:
    """(search, held out): a seeded half each, the odd one going to the search.

    Copies of a prompt stay together, so a task with one distinct prompt has none to hold out.
    Of more than `most` prompts, a sample is used.
    """
    rng = random.Random(int(seed))
    copies: dict[tuple[int, ...], list[int]] = {}
    for row in rng.sample(range(len(task)), min(most, len(task))):
        copies.setdefault(task.clean[row], []).append(row)
    groups = list(copies.values())
    search, held_out = (sorted(row for rows in groups[i::2] for row in rows) for i in (0, 1))
    return task.take(search), task.take(held_out) if held_out else None


def shortlist(evaluator: Evaluator, scores: Attribution) -> Ranking:
    """Every edge, by its share of all attribution to the metric plus its share of all to the KL."""
    sizes = scores.metric.abs(), scores.kl.abs()
    metric, kl = (size / size.sum().clamp(min=1e-30) for size in sizes)
    return rank(evaluator.wiring, metric + kl)


def plain_rankings(evaluator: Evaluator, scores: Attribution) -> dict[str, Ranking]:
    """The two ways in which EAP and EAP-IG rank edges."""
    wiring = evaluator.wiring
    return {"signed": rank(wiring, scores.metric), "absolute": rank(wiring, scores.metric.abs())}


def best_of(evaluator: Evaluator, rankings: Mapping[str, Ranking], size: int) -> Found:
    """The ranking whose circuit of this size recovers the most KL, or the first in a tie."""
    circuits = {name: grow(evaluator.wiring, ranking, size) for name, ranking in rankings.items()}
    tried = (Found(name, circuit, evaluator.judge(circuit)) for name, circuit in circuits.items())
    return max(tried, key=lambda each: each.figures.kl_recovered)


def curve_row(method: str, size: int, circuit: Circuit, figures: Figures) -> dict[str, object]:
    return {
        "method": method,
        "size": size,
        "edges": int(circuit.sum()),
        "kl_recovered": figures.kl_recovered,
        "faithfulness": figures.faithfulness,
    }


def _circuits(
    evaluator: Evaluator,
    judge: Evaluator,
    rankings: Mapping[str, Ranking],
    options: Options,
    progress: Progress,
) -> Iterator[tuple[int, Found]]:
    """Each size's circuit is picked on the search prompts, then judged on the held-out ones."""
    n_edges, best = evaluator.wiring.n_edges, -float("inf")
    wanted = [*SIZES, *(SIZES_IF_SHORT if options.edges is None else [options.edges])]
    for size in track(
        sorted({min(size, n_edges) for size in wanted}), progress, "Running circuits"
    ):
        if options.edges is None and size > SIZES[-1] and best >= options.target:
            continue
        picked = best_of(evaluator, rankings, size)
        figures = judge.judge(picked.circuit)
        best = max(best, figures.kl_recovered)
        yield size, picked._replace(figures=figures)


def _choose(found: Mapping[int, Found], options: Options) -> int:
    if options.edges is not None:
        return min(options.edges, max(found))
    recovered = {size: each.figures.kl_recovered for size, each in found.items()}
    enough = (size for size in found if recovered[size] >= options.target)
    return next(enough, max(recovered, key=recovered.__getitem__))


def _baselines(
    judge: Evaluator,
    scores: Attribution,
    composition: Tensor | None,
    sizes: list[int],
    chosen: int,
    seed: int,
    progress: Progress,
) -> list[dict[str, object]]:
    """EAP-IG gets its better ranking on the held-out prompts themselves, which favours it."""
    methods = {"EAP-IG": plain_rankings(judge, scores)}
    if composition is not None:
        methods["composition"] = {"": composition_ranking(judge.wiring, composition)}
    methods["random"] = {"": random_ranking(judge.wiring, seed)}
    few = {*CONTROL_SIZES, chosen, sizes[-1]}
    jobs = [(name, size) for name in methods for size in sizes if name == "EAP-IG" or size in few]
    return [
        curve_row(name, size, *best_of(judge, methods[name], size)[1:])
        for name, size in track(jobs, progress, "Running the baselines")
    ]


def _graph(judge: Evaluator, found: Found, scores: Attribution) -> Graph:
    record = circuit_record(judge.experiment, judge.scale, found.figures)
    edges = edge_records(judge.wiring, found.circuit.flatten().nonzero()[:, 0], scores)
    return new_graph({**record, "measure": "eap-ig", "ranking": found.source}, edges)


def _provenance(task: Task, seen: Task, held_out: Task | None, options: Options) -> dict:
    selection = {name: value for name, value in asdict(options).items() if value is not None}
    del selection["baselines"]  # they do not change the circuit
    counts = {"n_search": len(seen), "n_held_out": 0 if held_out is None else len(held_out)}
    seeds = {"task_seed": task.seed, "seed": selection.pop("seed")}
    return task.record() | counts | seeds | {"selection": selection}


def _outcome(found: Found, options: Options) -> list[str]:
    if options.edges is not None or found.figures.kl_recovered >= options.target:
        return []
    return [f"No circuit recovered {options.target:g} of the KL. This is the best one found."]


def _notes(
    experiment: Experiment, held_out: Task | None, found: Found, options: Options
) -> list[str]:
    task, notes = experiment.task, []
    if held_out is None:
        notes.append(
            "With one distinct prompt, none can be held out: the figures are on the prompt that "
            "was searched, and flatter the circuit. Add prompts."
        )
    elif len(held_out) < 4:
        notes.append(f"The figures rest on {len(held_out)} held-out prompt(s). Add prompts.")
    if len(task) > options.max_prompts:
        notes.append(
            f"A random {options.max_prompts:,} of the {len(task):,} prompts were used. Raise the "
            "most prompts to use them all."
        )
    return notes + caveats(experiment, found.figures)
