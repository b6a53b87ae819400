"""Between the kernels' (reader, writer) matrices and edges by name, in tables and graphs."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from circuits.core.errors import InputError
from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Node, is_head, parse_head
from circuits.discovery.attribution import Attribution
from circuits.discovery.bench import Figures, Scale
from circuits.discovery.ranking import Ranking
from circuits.engine.wiring import Circuit, EdgeKey, Wiring
from circuits.graph.build import Record
from circuits.models.model import Model
from circuits.scores.origin import FromModel
from circuits.tasks.task import Task

EdgeLike = Any
"""`L4H11:L5H1:K`, `embed:MLP0:in`, `L9H9:logits`, or a graph's (source, target, key)."""

_MLP = re.compile("m(?:lp)?([0-9]{1,6})")
_ENDS = {str(EMBED): str(EMBED), "input": str(EMBED), str(LOGITS): str(LOGITS)}


def parse_edge(edge: EdgeLike) -> EdgeKey:
    """In any letter case. An edge into an MLP or the logits may leave out its `in`."""
    given = edge if isinstance(edge, tuple | list) else str(edge).split(":")
    parts = [str(part).strip().lower() for part in given]
    if len(parts) in (2, 3):
        source, target = (_node(edge, part) for part in parts[:2])
        key = parts[2] if len(parts) == 3 else INTO
        if is_head(target) and key.upper() in KINDS:
            return source, target, key.upper()
        if not is_head(target) and key == INTO:
            return source, target, INTO
    raise _not_an_edge(edge)


def _node(edge: EdgeLike, name: str) -> str:
    if mlp := _MLP.fullmatch(name):
        return str(Node.mlp(int(mlp[1])))
    try:
        return _ENDS.get(name) or str(parse_head(name))
    except InputError:
        raise _not_an_edge(edge) from None


def _not_an_edge(edge: EdgeLike) -> InputError:
    return InputError(
        f"{edge!r} is not an edge. Write the writer, the reader and, into a head, Q, K or V, as in "
        "L4H11:L5H1:K, embed:MLP0 or L9H9:logits."
    )


def locate(wiring: Wiring, key: EdgeKey) -> tuple[int, int]:
    """An edge's (reader, writer), checked against the model."""
    source, target, kind = key
    for node in (source, target):
        if node != str(LOGITS) and node not in wiring.writer_index:
            raise InputError(
                f"This model has no {node}. Its nodes run from {wiring.writers[1]} to "
                f"{wiring.writers[-1]}, between embed and logits."
            )
    reader, writer = wiring.reader_index.get((target, kind)), wiring.writer_index.get(source)
    if reader is None or writer is None or not wiring.edges[reader, writer]:
        raise InputError(
            f"{target} cannot read {source}: a node reads only what this model computes before "
            "it. Name the earlier node first."
        )
    return reader, writer


def circuit_of(wiring: Wiring, keys: Iterable[EdgeKey]) -> Circuit:
    circuit = wiring.nothing()
    for key in keys:
        circuit[locate(wiring, key)] = True
    return circuit


def edge_records(
    wiring: Wiring, edges: Ranking, scores: Attribution
) -> list[tuple[EdgeKey, Record]]:
    columns = edges.tolist(), scores.metric.view(-1)[edges], scores.kl.view(-1)[edges]
    return [
        (wiring.key(*divmod(edge, len(wiring.writers))), {"score": float(a), "kl_share": float(b)})
        for edge, a, b in zip(*columns, strict=True)
    ]


def ranking_table(wiring: Wiring, edges: Ranking, scores: Attribution) -> pd.DataFrame:
    return pd.DataFrame(
        dict(zip(("writer", "reader", "kind"), key, strict=True)) | data
        for key, data in edge_records(wiring, edges, scores)
    )


def circuit_record(model: Model, task: Task, scale: Scale, figures: Figures) -> Mapping[str, Any]:
    """What a circuit's graph stores about the model, and about the prompts it was judged on."""
    return {
        **FromModel(model.name, model.fingerprint, model.arch).origin(),
        **task.record(),
        "ablation": "mean" if task.corrupt is None else "resample",
        "faithfulness": None if math.isnan(figures.faithfulness) else figures.faithfulness,
        "kl_recovered": figures.kl_recovered,
        "metric_circuit": figures.metric,
        "metric_full": scale.full_metric,
        "metric_empty": scale.empty_metric,
        "kl_empty": scale.empty_kl,
    }


def caveats(task: Task, figures: Figures) -> list[str]:
    notes = []
    if task.corrupt is None:
        notes.append(
            "The task has no corrupt prompts, so an edge outside the circuit carries its writer's "
            "mean. That removes more than a corrupt pair would, and circuits come out larger."
        )
    if math.isnan(figures.faithfulness):
        notes.append(
            "Ablating every edge leaves the metric as it was, so faithfulness has no value."
        )
    return notes
