"""What a circuit's graph and tables store: its scores, its metrics and their caveats."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.ablation.removal import prompt_texts
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import Edge, Node, Part, node_fields
from circuits.discovery.attribution import Attribution
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import TARGET
from circuits.discovery.ranking import Ranking
from circuits.graph.build import Graph, Record, new_graph
from circuits.graph.circuit_graphs import node_weights
from circuits.scores.result import FromModel

# Below any of these, a circuit is said not to do the task.
LEAST_ACCURACY = 0.75  # of the model's own
LEAST_AGREEMENT = 0.5
LEAST_FAITHFULNESS = 0.5


def ranking_table(
    full_graph: ComputationGraph, edges: Ranking, scores: Attribution
) -> pd.DataFrame:
    """A row for each edge or node, at each position if there are any, in this order."""
    rows = []
    for part, score, share in _scored(full_graph, edges, scores):
        at = {} if part.at is None else {"at": part.at}
        ends = {"node": str(part.what)}
        if isinstance(part.what, Edge):
            ends = dict(zip(("writer", "reader", "kind"), part.what.key, strict=True))
        rows.append(ends | at | {"score": score, "kl_share": share})
    return pd.DataFrame(rows)


def node_table(graph: Graph) -> pd.DataFrame:
    """A row for each (node, position) pair of a circuit of nodes, the strongest first."""
    rows = []
    for node, at in sorted(weights := node_weights(graph), key=lambda part: -weights[part]):
        data = graph.nodes[str(node)]
        rows.append((str(node), at, *(data.get(x, {}).get(at) for x in ("scores", "kl_shares"))))
    return pd.DataFrame(rows, columns=["node", "at", "score", "kl_share"])


def circuit_graph(
    judge: Evaluator, circuit: Circuit, metrics: CircuitMetrics, scores: Attribution
) -> Graph:
    """By position, an edge's or a node's two scores are the sums of those at its positions."""
    units: dict[Node | Edge, Record] = {}
    for part, score, share in _scored(judge.full_graph, circuit.flatten().nonzero()[:, 0], scores):
        data = units.setdefault(part.what, {"score": 0.0, "kl_share": 0.0})
        data.update(score=data["score"] + score, kl_share=data["kl_share"] + share)
        if part.at is not None:
            data.setdefault("at", []).append(part.at)
            data.setdefault("scores", {})[part.at] = score
            data.setdefault("kl_shares", {})[part.at] = share
    record = circuit_record(judge.experiment, judge.full_graph, metrics)
    return graph_of_units(record | {"measure": "node-ig" if "unit" in record else "eap-ig"}, units)


def graph_of_units(record: Record, units: Mapping[Node | Edge, Record]) -> Graph:
    """A circuit's graph, from the data of each of its edges or each of its nodes."""
    graph = new_graph(record, ((x.key, data) for x, data in units.items() if isinstance(x, Edge)))
    for node in sorted(x for x in units if isinstance(x, Node)):
        graph.add_node(str(node), **node_fields(str(node)) | units[node])
    return graph


def circuit_record(
    experiment: Experiment, full_graph: ComputationGraph, metrics: CircuitMetrics
) -> dict[str, Any]:
    """What a circuit's graph stores about the model, and about the prompts it was judged on."""
    model = experiment.model
    origin = FromModel(model.name, model.fingerprint, model.arch).origin()
    positions = {} if full_graph.positions is None else {"positions": list(full_graph.positions)}
    unit = {} if full_graph.unit == "edge" else {"unit": full_graph.unit}
    failing = {"failing": metrics.failing()}
    return origin | experiment.record() | positions | unit | metrics.record() | failing


def prompt_table(experiment: Experiment, metrics: CircuitMetrics) -> pd.DataFrame:
    """A row for each prompt that a circuit was judged on."""
    table = pd.DataFrame({"prompt": prompt_texts(experiment.model, experiment.task)})
    names = ("metric_full", "metric", "kl", "agreement", "accuracy_full", "accuracy")
    table = table.assign(**{name: metrics.per_prompt[name] for name in names})
    return table.rename(columns={"metric": "metric_circuit"})


def caveats(experiment: Experiment, metrics: CircuitMetrics, target: float = TARGET) -> list[str]:
    notes = []
    if metrics.kl_recovered >= target and (shortfall := _shortfall(metrics)):
        notes.append(
            f"This circuit recovers {metrics.kl_recovered:.2f} of the KL, but it does not do the "
            f"task as the model does: {shortfall}, and it is {metrics.means['kl']:.2g} nats from "
            "the model. Use a larger one."
        )
    if experiment.task.corrupt is None and experiment.ablation == "mean":
        notes.append(
            "The task has no corrupt prompts, so an edge outside the circuit carries its writer's "
            "mean. That removes more than a corrupt pair would, and circuits come out larger."
        )
    if math.isnan(metrics.faithfulness):
        notes.append(
            "Ablating every edge leaves the metric as it was, so faithfulness has no value."
        )
    return notes


def _shortfall(metrics: CircuitMetrics) -> str | None:
    means = metrics.means
    if means["accuracy"] < LEAST_ACCURACY * means["accuracy_full"]:
        return "it is right {accuracy:.0%} of the time, against {accuracy_full:.0%}".format(**means)
    if means["agreement"] < LEAST_AGREEMENT:
        return f"its top token is the model's only {means['agreement']:.0%} of the time"
    if means["faithfulness"] < LEAST_FAITHFULNESS:
        return f"its faithfulness on the metric is only {means['faithfulness']:.2f}"
    return None


def _scored(
    full_graph: ComputationGraph, edges: Ranking, scores: Attribution
) -> list[tuple[Part, float, float]]:
    columns = (each.view(-1)[edges].tolist() for each in (scores.metric, scores.kl))
    return list(zip(map(full_graph.part, edges.tolist()), *columns, strict=True))
