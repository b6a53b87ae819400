"""What a circuit's graph and tables store: its edges' scores, its figures and their caveats."""

import math
from typing import Any

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.ablation.removal import prompt_texts
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import Edge, Part
from circuits.discovery.attribution import Attribution
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import TARGET
from circuits.discovery.ranking import Ranking
from circuits.graph.build import Graph, Key, Record, new_graph
from circuits.scores.result import FromModel

# Below any of these, a circuit is said not to do the task.
LEAST_ACCURACY = 0.75  # of the model's own
LEAST_AGREEMENT = 0.5
LEAST_FAITHFULNESS = 0.5


def ranking_table(
    full_graph: ComputationGraph, edges: Ranking, scores: Attribution
) -> pd.DataFrame:
    """A row for each edge, or each (edge, position) pair, in this order."""
    rows = []
    for part, score, share in _scored(full_graph, edges, scores):
        at = {} if part.at is None else {"at": part.at}
        ends = dict(zip(("writer", "reader", "kind"), _key(part), strict=True))
        rows.append(ends | at | {"score": score, "kl_share": share})
    return pd.DataFrame(rows)


def circuit_graph(
    judge: Evaluator, circuit: Circuit, figures: CircuitMetrics, scores: Attribution
) -> Graph:
    """By position, an edge's two scores are the sums of those at its positions."""
    edges: dict[Key, Record] = {}
    for part, score, share in _scored(judge.full_graph, circuit.flatten().nonzero()[:, 0], scores):
        data = edges.setdefault(_key(part), {"score": 0.0, "kl_share": 0.0})
        data.update(score=data["score"] + score, kl_share=data["kl_share"] + share)
        if part.at is not None:
            data.setdefault("at", []).append(part.at)
            data.setdefault("scores", {})[part.at] = score
            data.setdefault("kl_shares", {})[part.at] = share
    record = circuit_record(judge.experiment, judge.full_graph, figures) | {"measure": "eap-ig"}
    return new_graph(record, edges.items())


def circuit_record(
    experiment: Experiment, full_graph: ComputationGraph, figures: CircuitMetrics
) -> dict[str, Any]:
    """What a circuit's graph stores about the model, and about the prompts it was judged on."""
    model = experiment.model
    origin = FromModel(model.name, model.fingerprint, model.arch).origin()
    positions = {} if full_graph.positions is None else {"positions": list(full_graph.positions)}
    failing = {"failing": figures.failing()}
    return origin | experiment.record() | positions | figures.record() | failing


def prompt_table(experiment: Experiment, figures: CircuitMetrics) -> pd.DataFrame:
    """A row for each prompt that a circuit was judged on."""
    table = pd.DataFrame({"prompt": prompt_texts(experiment.model, experiment.task)})
    names = ("metric_full", "metric", "kl", "agreement", "accuracy_full", "accuracy")
    table = table.assign(**{name: figures.per_prompt[name] for name in names})
    return table.rename(columns={"metric": "metric_circuit"})


def caveats(experiment: Experiment, figures: CircuitMetrics, target: float = TARGET) -> list[str]:
    notes = []
    if figures.kl_recovered >= target and (shortfall := _shortfall(figures)):
        notes.append(
            f"This circuit recovers {figures.kl_recovered:.2f} of the KL, but it does not do the "
            f"task as the model does: {shortfall}, and it is {figures.means['kl']:.2g} nats from "
            "the model. Use a larger one."
        )
    if experiment.task.corrupt is None and experiment.ablation == "mean":
        notes.append(
            "The task has no corrupt prompts, so an edge outside the circuit carries its writer's "
            "mean. That removes more than a corrupt pair would, and circuits come out larger."
        )
    if math.isnan(figures.faithfulness):
        notes.append(
            "Ablating every edge leaves the metric as it was, so faithfulness has no value."
        )
    return notes


def _shortfall(figures: CircuitMetrics) -> str | None:
    means = figures.means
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


def _key(part: Part) -> Key:
    assert isinstance(part.what, Edge)
    return part.what.key
