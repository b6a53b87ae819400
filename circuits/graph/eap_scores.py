"""The score that MIB sees for each edge of a graph.

MIB ignores which edges a file marks. It ranks all of the model's edges again, by score for one of
its figures and by the score's size for the other. Only positive scores rank alike both ways, so a
circuit stays on top only if its edges have the largest scores and none is negative.
"""

import copy
from numbers import Real
from typing import Any

import numpy as np

from circuits.core.computation_graph import ComputationGraph
from circuits.core.errors import InputError
from circuits.graph.build import Graph, Key, Record

SOURCE = "eap-ig"
ABOUT_THE_FILE = "The file"  # how each note of an import begins
FILE_SCORES = "eap_scores"
"""In an imported graph: by edge name, the file's scores that the graph's edges do not carry."""


def mib_scores(graph: Graph) -> dict[Key, float]:
    """An edge that is not listed scores 0.

    An imported graph keeps its file's scores, and so does a graph whose own already keep it on top.
    Any other gets ranks: 1 for the last edge that it knows of, and more for each before it.
    """
    own = {(u, v, kind): own_score(data) for u, v, kind, data in graph.edges(keys=True, data=True)}
    scores = {key: score or 0.0 for key, score in own.items()}
    if graph.graph.get("source") == SOURCE:
        return scores | _file_scores(graph)
    order = _order(graph)
    if not order and all(score >= np.finfo(np.float32).tiny for score in scores.values()):
        return scores
    by_size = sorted(scores, key=lambda key: (-abs(scores[key]), key))
    ranking = dict.fromkeys([*(key for key in order if key in own), *by_size, *order])
    return {key: float(len(ranking) - rank) for rank, key in enumerate(ranking)}


def ranking_record(graph: Graph, edited: bool) -> Record:
    """What a copy of the graph needs in order to be ranked alike.

    A file's scores would undo an edit, so an edited import ranks by its own edges alone.
    """
    names = ("order", "n_edges") if edited else ("order", "n_edges", "source", FILE_SCORES)
    return {name: copy.copy(graph.graph[name]) for name in names if name in graph.graph}


def import_notes(graph: Graph) -> list[str]:
    """What was left out of the file that a graph came from, or looked wrong in it."""
    return [note for note in graph.graph.get("notes", ()) if note.startswith(ABOUT_THE_FILE)]


def own_score(edge: Record) -> float | None:
    """Our `effect` is ablated minus clean, which is their score with the other sign."""
    score, effect = finite(edge.get("score")), finite(edge.get("effect"))
    return score if score is not None or effect is None else 0.0 - effect


def finite(value: Any) -> float | None:
    usable = isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= 1e300  # type: ignore[operator]
    return float(value) if usable else None


def _file_scores(graph: Graph) -> dict[Key, float]:
    stored = graph.graph.get(FILE_SCORES, {})
    if not isinstance(stored, dict):
        raise _damaged(FILE_SCORES, "it is not an object")
    scores = {}
    for name, score in stored.items():
        if name.count(":") != 2 or finite(score) is None:
            raise _damaged(FILE_SCORES, f"{name[:80]!r} is not an edge with a number")
        writer, reader, kind = name.split(":")
        scores[writer, reader, kind] = float(score)
    return scores


def _order(graph: Graph) -> list[Key]:
    """A search's ranking. It is stored as indices into the model's edges, reader by reader."""
    order = graph.graph.get("order")
    if not isinstance(order, list) or not order or any(finite(index) is None for index in order):
        return []  # in a version 1 file, this may be a key of the user's own
    order = [int(index) for index in order]  # some editors write whole numbers with a point
    full_graph = _searched_graph(graph, graph.graph.get("n_edges", len(order)))
    if not 0 <= min(order) <= max(order) < full_graph.n_edges:
        raise _damaged("order", f"a model of its shape has only {full_graph.n_edges:,} edges")
    return [edge.key for edge in full_graph.edges_at(order)]


def _searched_graph(graph: Graph, n_edges: int) -> ComputationGraph:
    """A graph's shape does not say whether the model has MLPs, but its count of edges does."""
    shape = [graph.graph.get(name) for name in ("n_layers", "n_heads")]
    if None in shape:
        raise _damaged("order", "the graph does not record its model's layers and heads")
    (n_layers, n_heads), parallel = map(int, shape), bool(graph.graph.get("parallel_attn_mlp"))
    bare = ComputationGraph(n_heads, [False] * n_layers, parallel)
    return (
        bare if bare.n_edges == n_edges else ComputationGraph(n_heads, [True] * n_layers, parallel)
    )


def _damaged(field: str, cause: str) -> InputError:
    return InputError(
        f"The graph's {field} is damaged: {cause}. Remove it, or make the graph again."
    )
