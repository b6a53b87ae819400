"""The two figures of the MIB benchmark's circuit track (Mueller and others, 2025).

At each of ten shares of the model's edges, MIB takes the edges of highest score, drops those on no
path from the embedding to the logits, and measures faithfulness. CPR is the area under that curve.
CMD is the area between the curve and 1, with edges ranked by the size of their score.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.errors import InputError
from circuits.core.parts import Edge
from circuits.core.progress import portion, track
from circuits.discovery.evaluator import Evaluator
from circuits.graph.build import Graph, Record, is_by_position
from circuits.graph.eap_scores import mib_scores

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_IN_BFLOAT16 = ("qwen2", "gemma2", "llama")  # the families of MIB's larger models


def mib_figures(experiment: Experiment, graph: Graph) -> Record:
    """`cpr` and `cmd` for the scores that an export of `graph` holds, their curves and notes."""
    full_graph = experiment.model.full_graph
    scores = _score_matrix(full_graph, graph)
    sizes = [int(share * full_graph.n_edges) for share in SHARES]
    rankings = {
        "signed": _ranking(full_graph, scores),
        "absolute": _ranking(full_graph, scores.abs()),
    }
    with portion(0, 0.1):
        evaluator = Evaluator(experiment, full_graph)
    curves: dict[str, list[float]] = {name: [] for name in rankings}
    runs = [(name, size) for size in sizes for name in rankings]
    with portion(0.1, 1):
        for name, size in track(runs, "Running MIB's circuits"):
            curves[name].append(
                evaluator.judge(_top(full_graph, rankings[name], size)).faithfulness
            )
    if math.isnan(curves["signed"][0]):
        raise InputError(
            f"Ablating every edge leaves the metric of {experiment.task.name} as it was, so MIB's "
            "figures have no value. Give each prompt a corrupt pair that changes the answer."
        )
    return {
        "cpr": _area(curves["signed"]),
        "cmd": _area([abs(1 - value) for value in curves["absolute"]]),
        "mib": {"shares": list(SHARES), "sizes": sizes, **curves},
        "notes": _notes(experiment, graph, int(scores.count_nonzero()), sizes),
    }


def _score_matrix(full_graph: ComputationGraph, graph: Graph) -> Tensor:
    """(writer, reader) in float32, as MIB holds it. Edges that the model lacks are refused."""
    scores = {key: score for key, score in mib_scores(graph).items() if score}
    cells = torch.tensor([full_graph.locate(Edge.parse(key)) for key in scores], dtype=torch.long)
    matrix = torch.zeros(full_graph.edges.shape, dtype=torch.float32)
    matrix[cells.view(-1, 2).unbind(1)] = torch.tensor([*scores.values()], dtype=torch.float32)
    return matrix.T


def _ranking(full_graph: ComputationGraph, scores: Tensor) -> Tensor:
    """Each edge's (writer, reader), the highest score first. Ties go to the earlier writer."""
    cells = full_graph.edges.T.nonzero()
    return cells[scores[cells.unbind(1)].argsort(descending=True, stable=True)]


def _top(full_graph: ComputationGraph, ranking: Tensor, size: int) -> Circuit:
    circuit = full_graph.nothing()
    circuit.T[ranking[:size].unbind(1)] = True
    return full_graph.connected(circuit)


def _area(values: list[float]) -> float:
    """By trapezoids, on a linear axis from the first share to the last."""
    points = pairwise(zip(SHARES, values, strict=True))
    return sum((right - left) * (one + other) / 2 for (left, one), (right, other) in points)


def _notes(experiment: Experiment, graph: Graph, n_scored: int, sizes: list[int]) -> list[str]:
    notes = []
    if is_by_position(graph):
        notes.append("MIB has no positions, so CPR and CMD keep each edge at all of them.")
    if n_scored < sizes[-2]:
        notes.append(
            f"Only {n_scored:,} of the model's {sizes[-1]:,} edges have a score. MIB's larger "
            "circuits are filled up with unscored edges, in an order that means nothing, and those "
            "sizes weigh most in CPR and CMD."
        )
    if experiment.ablation != "resample" or experiment.task.metric != "logit-difference":
        notes.append(
            "MIB's own figures use resample ablation and the logit difference. These use "
            f"{experiment.ablation} ablation and {experiment.task.metric}, so they do not compare."
        )
    if differences := list(_differences(experiment)):
        notes.append(
            f"MIB's own code gives other figures for this model: it {'; it '.join(differences)}."
        )
    return notes


def _differences(experiment: Experiment) -> Iterator[str]:
    model = experiment.model
    if model.arch.family in _IN_BFLOAT16:
        yield "runs this family in bfloat16"
    if model.vocabulary.tokenizer is not None and not experiment.task.start_token:
        yield "puts a start token before every prompt, or the end token if the model has none"
    if model.attention(0).post_norm.kind != "none":
        yield "takes the norm that follows a layer's heads afresh for each reader, not once for all"
