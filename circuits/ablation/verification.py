"""`verify` one edge, `sweep` them all, and see how far to `trust` the scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from circuits.ablation.controls import other_writers
from circuits.ablation.edge import SCOPES, Scope, Verification, settings_record, verify_edge
from circuits.ablation.every_edge import Sweep, estimate_all, run_in_full
from circuits.ablation.trust import Trust
from circuits.ablation.verified import head_edges, with_effects
from circuits.core.cache import cached
from circuits.core.devices import analysis_mode
from circuits.core.errors import check_choice, check_count
from circuits.core.parts import Edge
from circuits.core.progress import Progress, portion, silent
from circuits.core.verdicts import Cutoffs
from circuits.graph.build import Graph, check_same_model
from circuits.graph.queries import strongest
from circuits.models.loading import ModelLike, load
from circuits.scores.measures import MEASURES
from circuits.scores.scoring import check_has_edges, identity, score
from circuits.tasks.making import TaskLike, make_task
from circuits.tasks.replacement import choose_ablation

EdgeLike = str | Edge | tuple[str, str, str]


@analysis_mode()
def verify(
    model: ModelLike,
    edge: EdgeLike,
    task: TaskLike = "induction",
    *,
    ablation: str | None = None,
    scope: Scope = "edge",
    controls: bool = False,
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Verification:
    """Ablates one edge, and judges it by what changes in its reader and in the task's metric.

    `scope="head"` ablates the writer for everything downstream. `controls` repeats the ablation
    for each of the reader's writers, into the result's `controls` table.
    """
    check_choice("scope", scope, SCOPES)
    edge = Edge.parse(edge)
    model = load(model, progress=progress)
    edge, task = model.arch.edge(edge), make_task(model, task, seed=seed, bos=bos)
    how, split = choose_ablation(task, ablation), 0.3 if controls else 1.0
    result = verify_edge(
        model, edge, task, how, scope=scope, cutoffs=cutoffs, progress=portion(progress, 0, split)
    )
    if not controls:
        return result
    table = other_writers(model, edge, task, how, scope, portion(progress, split, 1))
    return replace(result, controls=table)


@analysis_mode()
def sweep(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    ablation: str | None = None,
    exact: int = 20,
    also: Sequence[EdgeLike] = (),
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    progress: Progress = silent,
) -> Sweep:
    """Every edge's exact local effect and estimated task effect.

    The `exact` edges with the largest estimates, and those named in `also`, are then run in full.
    """
    check_count("The number of exact runs", exact, 0)
    model = load(model, progress=progress)
    check_has_edges(model)
    named = [model.arch.edge(edge) for edge in also]
    task = make_task(model, task, seed=seed, bos=bos)
    how, split = choose_ablation(task, ablation), 10 / (10 + 0.5 * (exact + len(named)))
    key = ["sweep", identity(model), task.digest, how]
    entry = cached(key, lambda: estimate_all(model, task, how, portion(progress, 0, split)), cache)
    settings = settings_record(task, how, "edge", cutoffs or Cutoffs())
    result = Sweep(model.name, model.fingerprint, model.arch, settings, **entry)
    largest = result.largest(exact)
    rest = sorted(set(named) - set(largest))
    middle = split + (1 - split) * len(largest) / max(1, len(largest) + len(rest))
    # Two entries, so that the largest edges are run once, whichever others come with them.
    for edges, start, stop in ((largest, split, middle), (rest, middle, 1.0)):
        if edges:
            work = partial(run_in_full, model, task, how, edges, portion(progress, start, stop))
            result = result.with_exact(edges, cached([key, edges], work, cache))
    return result


def verify_graph(
    model: ModelLike,
    graph: Graph,
    task: TaskLike = "induction",
    *,
    ablation: str | None = None,
    exact: int = 20,
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    progress: Progress = silent,
) -> Graph:
    """A copy of the graph with a verification on every edge between heads.

    Its 150 strongest edges are run in full, and any others get estimates. The sweep's `exact`
    largest are run too: those that are confirmed and not in the graph are added, marked `missed`.
    """
    model = load(model, progress=progress)
    check_same_model(graph, model.name, model.fingerprint)
    for edge in head_edges(graph):
        model.arch.edge(edge)
    drawn = head_edges(strongest(graph, 150))
    options: dict[str, Any] = {"ablation": ablation, "cutoffs": cutoffs, "seed": seed, "bos": bos}
    effects = sweep(model, task, exact=exact, also=drawn, cache=cache, progress=progress, **options)
    measure, scores = graph.graph.get("measure"), None
    if measure in MEASURES and not MEASURES[measure].needs_text:
        scores = score(model, measure, distance=graph.graph.get("distance", 0), cache=cache)
    return with_effects(graph, effects, scores)


def trust(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    measures: Sequence[str] | None = None,
    ablation: str | None = None,
    text: Any = None,
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Trust:
    """Compares each measure's scores with every edge's exact local effect on a task.

    By default that is all measures, less those that need text if the model cannot read any.
    """
    for measure in measures or ():
        check_choice("measure", measure, MEASURES)
    model = load(model, progress=progress)
    reads = model.vocabulary.tokenizer is not None or text is not None
    names = measures or [name for name, known in MEASURES.items() if reads or not known.needs_text]
    options: dict[str, Any] = {"ablation": ablation, "cutoffs": cutoffs, "seed": seed, "bos": bos}
    effects = sweep(model, task, exact=0, progress=portion(progress, 0, 0.4), **options)
    scores = {}
    for index, name in enumerate(names):
        share = portion(portion(progress, 0.4, 1), index / len(names), (index + 1) / len(names))
        own_text = text if MEASURES[name].needs_text else None
        scores[name] = score(model, name, text=own_text, bos=bos, progress=share)
    return Trust(effects, scores)
