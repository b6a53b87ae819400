"""MIB's choice of circuits, from its published definition, on the JSON of an export."""

import re

import networkx as nx
import numpy as np

SHARES = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]


def our_key(name):
    writer, reader, kind = re.fullmatch(r"(.+)->([^<]+)(?:<(.)>)?", name).groups()
    ours = [
        re.sub(r"^a(\d+)\.h", r"L\1H", end).replace("input", "embed") for end in (writer, reader)
    ]
    return *(re.sub(r"^m", "MLP", end) for end in ours), kind.upper() if kind else "in"


def ranking(content, absolute):
    """Every edge, in float32 as MIB holds its scores."""
    scores = {name: np.float32(edge["score"]) for name, edge in content["edges"].items()}
    best_first = sorted(scores, key=lambda name: -(abs(scores[name]) if absolute else scores[name]))
    return [our_key(name) for name in best_first]


def pruned(edges):
    graph = nx.DiGraph([edge[:2] for edge in edges])
    graph.add_nodes_from(["embed", "logits"])
    live = nx.descendants(graph, "embed") & nx.ancestors(graph, "logits") | {"embed", "logits"}
    return {edge for edge in edges if set(edge[:2]) <= live}


def circuits_of(content, absolute):
    ranked = ranking(content, absolute)
    return [pruned(ranked[: int(share * len(ranked))]) for share in SHARES]
