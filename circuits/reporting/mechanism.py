"""From prompts to a tested mechanism: the search, its size, the roles and the evidence."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import torch

from circuits.ablation.circuit import full_graph_of
from circuits.ablation.experiment import Experiment
from circuits.ablation.removal import prompt_texts
from circuits.core.computation_graph import Circuit
from circuits.core.errors import InputError
from circuits.core.parts import KINDS, Edge, Node, Part
from circuits.core.progress import portion, track
from circuits.discovery import evidence
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import CircuitMetrics, finite
from circuits.discovery.options import SIZES, Options
from circuits.discovery.profiles import Profiles, measure_profiles
from circuits.discovery.reasons import leading_parts
from circuits.discovery.records import caveats, circuit_graph
from circuits.discovery.search import Search, search, split
from circuits.discovery.sizes import provenance, split_notes
from circuits.discovery.task_roles import add_roles
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import circuit_parts
from circuits.models.model import Model
from circuits.scores.scoring import score
from circuits.scores.table import cell_of
from circuits.tasks.positions import token_names
from circuits.tasks.task import Task, tokens_of

DRAFT_SIZE = 400
NEARLY = 0.02  # of the best size's figures, where none reaches the target
_SHOWN_PROMPTS = 5
_SEARCH, _CHOICE, _TEST = range(3)


@dataclass(frozen=True)
class _Parts:
    """Half of the prompts are searched, a quarter choose the size, and a quarter test it."""

    search: Task
    choice: Task
    test: Task


def find_mechanism(
    experiment: Experiment,
    options: Options,
    repeats: int,
    workers: Executor | None,
    on_draft: Callable[[Graph], None] | None,
) -> Graph:
    """The circuit's graph, with all of a report. `repeats` more searches test stability."""
    task, full_graph = experiment.task, full_graph_of(experiment, by_position=True)
    parts = _split(task, options)
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0, 0.05):
        searched = Evaluator(experiment.on(parts.search), full_graph)
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.05, 0.08):
        profiles = measure_profiles(searched.experiment, full_graph.positions or ())

    def drawn(learnt: Search, judge: Evaluator, circuit: Circuit) -> Graph:
        graph = circuit_graph(judge, circuit, judge.judge(circuit), learnt.scores)
        add_roles(graph, profiles)
        graph.graph["example"] = _example(experiment.model, task)
        return graph

    def draft(rough: Search) -> None:
        if on_draft is not None:
            graph = drawn(rough, searched, rough.circuit(DRAFT_SIZE)[1])
            graph.graph["draft"] = True
            on_draft(graph)

    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.08, 0.65):
        learnt = search(searched, options, None, draft)
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.65, 0.67):
        choice = Evaluator(experiment.on(parts.choice), full_graph, searched=False)
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.67, 0.73):
        size, curve, notes = _choose_size(learnt, choice, options)
    del choice
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.73, 0.75):
        judge = Evaluator(experiment.on(parts.test), full_graph, searched=False)
    source, circuit = learnt.circuit(size)
    circuit = learnt.pruned(circuit)
    graph = drawn(learnt, judge, circuit)
    notes += split_notes(task, parts.test, options)
    notes += caveats(experiment, judge.judge(circuit), options.target)
    graph.graph.update(provenance(task, parts.search, parts.test, options))
    graph.graph.update(n_choice=len(parts.choice), ranking=source, size=size, notes=notes)
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.75, 0.97):
        tested = _test(graph, judge, circuit, profiles, options.seed)
    graph.graph["evidence"] = tested | {"sizes": curve}
    with portion(0, 1 / (1 + 0.6 * repeats)), portion(0.97, 0.99):
        _add_reasons(graph, searched.experiment, profiles)
    _add_composition(graph, experiment.model, options.cache)
    if repeats:
        with portion(1 / (1 + 0.6 * repeats), 1):
            found = evidence.stable(searched, options, size, repeats, workers)
        _add_stability(graph, searched, found)
    return graph


def _split(task: Task, options: Options) -> _Parts:
    turns = _SEARCH, _TEST, _CHOICE, _SEARCH
    searched, choice, test = split(task, options.max_prompts, options.seed, turns)
    if searched is None or choice is None or test is None:
        raise InputError(
            f"A report needs at least three different prompts from {task.name}: to search on, to "
            "choose the size on, and to test on. Add prompts; 64 or more give useful intervals."
        )
    return _Parts(searched, choice, test)


def _choose_size(
    learnt: Search, choice: Evaluator, options: Options
) -> tuple[int, list[Record], list[str]]:
    """The smallest size at which KL recovered and agreement both reach the target."""
    wanted = SIZES if options.edges is None else (options.edges,)
    tried: dict[int, CircuitMetrics] = {}
    notes: list[str] = []

    def lesser(size: int) -> float:
        return min(tried[size].kl_recovered, tried[size].means["agreement"])

    for size in track(
        sorted({min(n, choice.full_graph.n_edges) for n in wanted}), "Running circuits"
    ):
        tried[size] = choice.judge(learnt.circuit(size)[1])
        if options.edges is not None or lesser(size) >= options.target:
            break
    else:
        sums = {n: each.kl_recovered + each.means["agreement"] for n, each in tried.items()}
        size = next(n for n in tried if sums[n] >= max(sums.values()) - 2 * NEARLY)
        notes.append(
            f"No size reached {options.target:g} in both KL recovered and agreement. This is the "
            f"smallest whose mean of the two is within {NEARLY:g} of the best."
        )
        if (most := max(each.kl_recovered for each in tried.values())) < options.target:
            notes.append(
                f"No circuit of up to {max(tried):,} pairs recovers over {most:.2f} of the KL, so "
                "this is only part of the mechanism. Ask for a larger one, as with --edges "
                f"{3 * max(tried)} (edges={3 * max(tried)})."
            )
    names = "kl_recovered", "agreement", "faithfulness"
    curve = [{"size": n} | {x: finite(each.means[x]) for x in names} for n, each in tried.items()]
    return size, curve, notes


def _test(
    graph: Graph, judge: Evaluator, circuit: Circuit, profiles: Profiles, seed: int
) -> Record:
    """Also gives each group and head the effect of its removal, and the graph its `backups`."""
    groups, experiment = graph.graph["groups"], judge.experiment
    by_group = {group["id"]: evidence.members_of(group) for group in groups}
    by_head = {name: [Part(node)] for name in graph if (node := Node.parse(name)).is_head}
    with portion(0, 0.5):
        removed = evidence.minimal(judge, circuit, by_group | by_head)
    with portion(0.5, 0.75):
        in_model = evidence.in_the_model(experiment, by_group) if groups else {}
    for group in groups:
        group["removed"] = removed[group["id"]] | {"metric_in_model": in_model[group["id"]]}
    for name in by_head:
        graph.nodes[name]["removed"] = removed[name]
    writer = evidence.strongest_writer(groups, profiles)
    backed_up = writer and evidence.backed_up(experiment, writer)
    rose = backed_up["rose"] if backed_up else []
    graph.graph["backups"] = [each["head"] for each in rose if not each["suppresses"]]
    figures, texts = judge.judge(circuit), prompt_texts(experiment.model, judge.task)
    failures = [
        {"prompt": texts[row]}
        | {name: float(figures.per_prompt[name][row]) for name in ("kl", "metric", "metric_full")}
        for row in figures.failing()[:_SHOWN_PROMPTS]
    ]
    with portion(0.8, 1):
        return {
            "failures": failures,
            "necessary": evidence.necessary(judge, circuit),
            "specific": evidence.specific(judge, circuit, seed),
            "backed_up": backed_up,
        }


def _add_reasons(graph: Graph, experiment: Experiment, profiles: Profiles) -> None:
    roles = {
        Part(Node.parse(name), role["at"]): role
        for name, own in graph.nodes(data="roles")
        for role in own or ()
    }
    for part, lifts in leading_parts(experiment, [*roles]).items() if roles else ():
        role, cell = roles[part], profiles.cell(part.writer, part.at or "")
        attention = profiles.attention[cell][profiles.targets.index(role["attends"])]
        measured = {"attention_paid": attention, "attended_logit": profiles.attended_logit[cell]}
        measured["direct"] = profiles.direct[cell]
        role.update(lifts, n=int((~attention.isnan()).sum()))
        role.update({name: evidence.estimate(values) for name, values in measured.items()})


def _add_composition(graph: Graph, model: Model, cache: bool) -> None:
    """Each edge between heads gets its Frobenius score, and that score's rank among its kind."""
    edges = [edge for edge in map(Edge.parse, graph.edges(keys=True)) if edge.between_heads]
    if not edges:
        return
    scores = score(model, cache=cache)
    for edge in edges:
        value = scores.values[cell_of(edge, scores.n_heads)]
        rank = 1 + int((scores.values[..., KINDS.index(edge.kind)] > value).sum())
        graph.edges[edge.key]["composition"] = {"score": float(value), "rank": rank}
    graph.graph["composition"] = {"baseline": scores.baseline, "edges": model.arch.n_edges // 3}


def _add_stability(graph: Graph, searched: Evaluator, circuits: list[Circuit]) -> None:
    full_graph, stacked = searched.full_graph, torch.stack(circuits)
    cells = stacked.flatten(1).nonzero()[:, 1].tolist()
    pairs = Counter(map(full_graph.part, cells))
    for part in circuit_parts(graph):
        data = graph.edges[part.what.key]  # type: ignore[union-attr]
        data.setdefault("stability", {})[part.at] = pairs[part] / len(circuits)
    kept = stacked.flatten(1, 2).any(1).float().mean(0).tolist()
    heads = {
        str(node): share
        for node, share in zip(full_graph.writers, kept, strict=True)
        if node.is_head
    }
    heads = {name: share for name, share in heads.items() if share or name in graph}
    graph.graph["evidence"]["stable"] = {"searches": len(circuits), "heads": heads}


def _example(model: Model, task: Task) -> Record:
    """The shortest prompt among those whose positions come in the commonest order."""
    names = [token_names(task, row) for row in range(len(task))]
    orders = [tuple(dict.fromkeys(each)) for each in names]
    most = max(map(len, orders))
    usual = Counter(order for order in orders if len(order) == most).most_common(1)[0][0]
    row = min(
        (row for row in range(len(task)) if orders[row] == usual), key=lambda row: len(names[row])
    )
    vocabulary, first = model.vocabulary, int(task.clean[row][0] == model.vocabulary.bos)
    prompt = list(task.clean[row][first:])
    tokens = vocabulary.pieces(prompt)
    if " ".join(tokens) == vocabulary.decode(prompt):  # whole words or ids, without their spaces
        tokens[1:] = [f" {token}" for token in tokens[1:]]
    example = {"tokens": tokens, "names": names[row][first:]}
    texts: dict[str, Any] = {"corrupt": task.corrupt and task.corrupt[row][first:]}
    for name, column in (("answer", task.answers), ("wrong", task.wrong)):
        texts[name] = column and tokens_of(column[row][0])
    return example | {name: vocabulary.decode(list(ids)) for name, ids in texts.items() if ids}
