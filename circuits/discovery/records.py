"""What a circuit's graph and tables store: its edges' scores, its figures and their caveats."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.core.wiring import Wiring
from circuits.discovery.attribution import Attribution
from circuits.discovery.evaluator import Figures, Scale
from circuits.discovery.ranking import Ranking
from circuits.graph.build import Key, Record
from circuits.scores.origin import FromModel


def edge_records(wiring: Wiring, edges: Ranking, scores: Attribution) -> list[tuple[Key, Record]]:
    columns = edges.tolist(), scores.metric.view(-1)[edges], scores.kl.view(-1)[edges]
    return [
        (
            wiring.edge(*divmod(edge, len(wiring.writers))).key,
            {"score": float(a), "kl_share": float(b)},
        )
        for edge, a, b in zip(*columns, strict=True)
    ]


def ranking_table(wiring: Wiring, edges: Ranking, scores: Attribution) -> pd.DataFrame:
    return pd.DataFrame(
        dict(zip(("writer", "reader", "kind"), key, strict=True)) | data
        for key, data in edge_records(wiring, edges, scores)
    )


def circuit_record(experiment: Experiment, scale: Scale, figures: Figures) -> Mapping[str, Any]:
    """What a circuit's graph stores about the model, and about the prompts it was judged on."""
    model = experiment.model
    return {
        **FromModel(model.name, model.fingerprint, model.arch).origin(),
        **experiment.record(),
        "faithfulness": None if math.isnan(figures.faithfulness) else figures.faithfulness,
        "kl_recovered": figures.kl_recovered,
        "metric_circuit": figures.metric,
        "metric_full": scale.full_metric,
        "metric_empty": scale.empty_metric,
        "kl_empty": scale.empty_kl,
    }


def caveats(experiment: Experiment, figures: Figures) -> list[str]:
    notes = []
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
