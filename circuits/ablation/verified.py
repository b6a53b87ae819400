"""A sweep's findings, written onto a graph."""

import copy

from circuits.ablation.every_edge import Sweep
from circuits.core.parts import Edge, is_head
from circuits.graph.build import EdgeValues, Graph, add_edges, add_verification
from circuits.scores.table import cell_of, edge_at


def head_edges(graph: Graph) -> list[Edge]:
    """Its edges between heads, which are those that a sweep covers."""
    return [
        Edge.parse(key) for key in graph.edges(keys=True) if is_head(key[0]) and is_head(key[1])
    ]


def with_effects(graph: Graph, sweep: Sweep, scores: EdgeValues | None) -> Graph:
    """A copy whose edges hold their effects, plus the confirmed edges that it had `missed`."""
    verified = copy.deepcopy(graph)
    for writer, reader, kind in sweep.exact.nonzero().tolist():
        cell = writer, reader, kind
        key = edge_at(cell, sweep.n_heads).key
        if not graph.has_edge(*key) and sweep.verification(cell)["verdict"] == "confirmed":
            add_edges(
                verified, [(key, (scores or sweep).edge_records([cell])[0] | {"missed": True})]
            )
    for edge in head_edges(verified):
        data, record = verified.edges[edge.key], sweep.verification(cell_of(edge, sweep.n_heads))
        add_verification(data, record)
        same_sweep = all(
            graph.graph.get(name) == record[name] for name in ("task_digest", "ablation")
        )
        if same_sweep and data.get("exact") is False:  # selected by an estimate, now improved on
            data.update(effect=record["effect"], exact=record["exact"])
    return verified
