"""What a report measures beside its search: the task, the boxes' roles, and the evidence."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from circuits.ablation.experiment import Experiment
from circuits.ablation.removal import prompt_texts
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import KINDS, Edge, Node, Part
from circuits.core.progress import portion
from circuits.discovery import evidence
from circuits.discovery.arrows import arrow_edges, figure_circuit
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import CircuitMetrics, estimate
from circuits.discovery.options import TARGET
from circuits.discovery.profiles import Profiles
from circuits.discovery.prompts import distinct_sample
from circuits.discovery.ranking import as_circuit
from circuits.discovery.reasons import leading_parts
from circuits.discovery.records import LEAST_FAITHFULNESS
from circuits.discovery.task_roles import Roles, depth_of, name_apart
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import circuit_parts
from circuits.graph.figure import Arrow, Figure
from circuits.models.model import Model
from circuits.scores.scoring import score
from circuits.scores.table import cell_of
from circuits.tasks.check import check_task
from circuits.tasks.positions import token_names
from circuits.tasks.task import Task
from circuits.tasks.token_ids import tokens_of

SURELY_ABLE = 0.5  # a model whose first choice is right this often needs no check of the task
SHOWN_PROMPTS = 5
TOKENS_FOR_HEADS = 20_000  # in all the runs that each remove one head, which are on a sample
MUCH_SHARED = 0.25  # of an arrow's edges


def add_figure(
    graph: Graph, figure: Figure, profiles: Profiles, able: bool, renumber: bool = True
) -> None:
    """Gives the graph its `groups`, deepest first, and its `arrows`, and each head its `roles`."""
    roles = Roles(graph, profiles, able)
    roles.give_to_heads()
    groups = sorted(map(roles.of_box, figure.boxes), key=lambda x: (-depth_of(x), -x["weight"]))
    ids = {group["id"]: f"G{number}" for number, group in enumerate(groups, 1) if renumber}
    arrows, parallel = [], graph.graph.get("parallel_attn_mlp", False)
    weights = {Part(use.edge, use.at): use.weight for own in roles.outputs.values() for use in own}
    for arrow in figure.arrows:
        ends = {
            end: ids.get(x, x) for end, x in (("source", arrow.source), ("target", arrow.target))
        }
        weight = sum(weights.get(part, 0.0) for part in figure.under(arrow, parallel))
        arrows.append(arrow.record() | ends | {"weight": weight})
    for group in groups:
        group["id"] = ids.get(group["id"], group["id"])
    name_apart(groups)
    graph.graph.update(groups=groups, arrows=arrows)


def add_evidence(graph: Graph, judge: Evaluator, circuit: Circuit, profiles: Profiles) -> None:
    """The tests of the circuit, and the effect of removing each box, arrow and head."""
    about, experiment = graph.graph, judge.experiment
    with portion(0, 0.5):
        _add_removals(graph, judge, circuit)
    groups = about["groups"]
    with portion(0.5, 0.85):
        writer = evidence.strongest_writer(groups, profiles)
        effects, backed_up = (
            evidence.in_the_model(experiment, groups, writer) if groups else ([], None)
        )
    for group, effect in zip(groups, effects, strict=True):
        group["removed"]["metric_in_model"] = effect
    rose = backed_up["rose"] if backed_up else []
    about["backups"] = [each["head"] for each in rose if not each["suppresses"]]
    metrics, texts = judge.judge(circuit), prompt_texts(experiment.model, judge.task)
    failures = [
        {"prompt": texts[row]}
        | {name: float(metrics.per_prompt[name][row]) for name in ("kl", "metric", "metric_full")}
        for row in metrics.failing()[:SHOWN_PROMPTS]
    ]
    with portion(0.85, 1):
        heads = _heads_by_weight(graph)
        about["evidence"] = {
            "failures": failures,
            "necessary": evidence.necessary(judge, circuit),
            "specific": evidence.specific(judge, circuit, heads, about["seed"]) if heads else [],
            "backed_up": backed_up,
        }


def _add_removals(graph: Graph, judge: Evaluator, circuit: Circuit) -> None:
    about, full_graph = graph.graph, judge.full_graph
    figure = Figure.of(about)
    drawn = figure_circuit(full_graph, figure)
    about["drawn"] = judge.judge(drawn).record()
    boxes = {box.id: partial(full_graph.circuit, box.parts) for box in figure.boxes}
    with portion(0, 0.2):
        removed = evidence.minimal(judge, circuit, boxes, "Removing each box")
    for group in about["groups"]:
        group["removed"] = removed[group["id"]]
    with portion(0.2, 0.6):
        _weigh_arrows(graph, judge, figure)
    heads = {str(x): partial(full_graph.circuit, [Part(x)]) for x in _heads_by_weight(graph)}
    task = judge.task
    sample = distinct_sample(task, max(2, TOKENS_FOR_HEADS // task.longest // max(1, len(heads))))
    with portion(0.6, 0.65):
        if len(sample) < len(set(task.clean)):
            judge = Evaluator(judge.experiment.on(sample), full_graph, searched=False)
    with portion(0.65, 1):
        for name, change in evidence.minimal(judge, circuit, heads, "Removing each head").items():
            graph.nodes[name]["removed"] = change | {"n": len(judge.task)}


def _weigh_arrows(graph: Graph, judge: Evaluator, figure: Figure) -> None:
    """An arrow's weight is the change in KL recovered without it.

    Where its heads are in another box too, that box's arrows may stand for the same edges. Then
    its weight is the change without those edges, up to that without the box that it enters.
    """
    full_graph, about = judge.full_graph, graph.graph

    def all_but(arrow: Arrow) -> Circuit:
        rest = tuple(each for each in figure.arrows if each != arrow)
        return figure_circuit(full_graph, replace(figure, arrows=rest))

    removals: dict[tuple[Arrow, bool], Callable[[], Circuit]] = {}
    for arrow in figure.arrows:
        removals[arrow, False] = partial(lambda own: ~all_but(own), arrow)
        edges = arrow_edges(full_graph, figure, arrow)
        if all_but(arrow).view(-1)[edges].float().mean() > MUCH_SHARED:
            removals[arrow, True] = partial(as_circuit, full_graph, edges)
    lost = evidence.minimal(
        judge, figure_circuit(full_graph, figure), removals, "Removing each arrow"
    )
    boxes = {
        group["id"]: abs(group["removed"]["kl_recovered"]["mean"]) for group in about["groups"]
    }
    for record, arrow in zip(about["arrows"], figure.arrows, strict=True):
        record["removed"] = lost[arrow, False]
        record["weight"] = abs(lost[arrow, False]["kl_recovered"]["mean"])
        if (arrow, True) in lost:
            shared = min(abs(lost[arrow, True]["kl_recovered"]["mean"]), boxes.get(arrow.target, 0))
            record["weight"] = max(record["weight"], shared)


def _heads_by_weight(graph: Graph) -> list[Node]:
    def weight(name: str) -> float:
        edges = graph.out_edges(name, data=True)
        return sum(abs(data.get("kl_share", 0.0)) for *_, data in edges)

    heads = sorted(node for node in map(Node.parse, graph) if node.is_head)
    return sorted(heads, key=lambda head: -round(weight(str(head)), 7))


def add_reasons(graph: Graph, experiment: Experiment, profiles: Profiles) -> None:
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
        role.update({name: estimate(values) for name, values in measured.items()})


def add_composition(graph: Graph, model: Model, cache: bool) -> None:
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


def check_of(task: Task, searched: Evaluator) -> Record:
    """Whether the model can do the task, and the warnings of the task's check."""
    ends = searched.ends
    gaps = (ends["metric_full"] - ends["metric_empty"]).double()
    clear = gaps.mean() > 2 * gaps.std(correction=0) / len(gaps) ** 0.5
    if ends["accuracy_full"].mean() >= SURELY_ABLE and clear and not task.unread:
        return {"able": True, "check": []}
    found = check_task(searched.experiment.model, task)
    return {"able": found.able, "check": list(found.warnings)}


def partial_note(metrics: CircuitMetrics, selection: Record) -> list[str]:
    faithful = not metrics.faithfulness < LEAST_FAITHFULNESS
    if metrics.kl_recovered >= min(TARGET, selection["target"]) and faithful:
        return []
    more = "" if faithful else f", with a faithfulness of {metrics.faithfulness:.2f}"
    larger = "more edges" if "edges" in selection else "more boxes and arrows"
    return [
        f"This is only part of the mechanism: it recovers {metrics.kl_recovered:.2f} of the "
        f"KL{more}. Allow {larger}, or find a larger circuit with discover and the unit node."
    ]


def add_stability(graph: Graph, full_graph: ComputationGraph, circuits: list[Circuit]) -> None:
    stacked = torch.stack(circuits)
    pairs = Counter(map(full_graph.part, stacked.flatten(1).nonzero()[:, 1].tolist()))
    for part in circuit_parts(graph):
        data = graph.edges[part.what.key]  # type: ignore[union-attr]
        data.setdefault("stability", {})[part.at] = pairs[part] / len(circuits)
    kept = zip(
        full_graph.writers, stacked.flatten(1, 2).any(1).float().mean(0).tolist(), strict=True
    )
    heads = {str(x): share for x, share in kept if x.is_head and (share or str(x) in graph)}
    graph.graph["evidence"]["stable"] = {"searches": len(circuits), "heads": heads}


def example_of(model: Model, task: Task) -> Record:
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
