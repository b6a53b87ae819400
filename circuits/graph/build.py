"""Graphs of heads, as `networkx.MultiDiGraph`s keyed by kind.

- A **node** is `L4H11`, `MLP3`, `embed` or `logits`. It has `layer` and `head` where they apply,
  and may have a role as `label`, and the user's own `name` and `note`.
- An **edge**'s key is Q, K or V, or `in` into an MLP or the logits. It may have `score`, `excess`
  and `z`, or `effect` and `exact`; and `verifications`, a list of records, the newest last.
- In a **circuit by position**, an edge has `at`, the names of the positions where it holds, and a
  head has `roles`. An edge without `at` holds at every position.
- A **circuit of nodes** or of neurons has its `unit`. Each kept node has `at`, and every edge
  between kept nodes is on without being listed. `embed` is always kept.
- The **graph** has `format` and `version`, and what it takes to repeat it.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import networkx as nx

from circuits.core.errors import InputError
from circuits.core.parts import KINDS, all_heads, node_fields, node_order
from circuits.core.version import __version__
from circuits.graph.selection import Kept, Selection
from circuits.scores.table import Cell, PerEdge

FORMAT = "head-circuits"
VERSION, VERSION_BY_POSITION, VERSION_OF_NODES = 1, 2, 3
Graph: TypeAlias = nx.MultiDiGraph
Key = tuple[str, str, str]
Record = dict[str, Any]


class EdgeValues(Protocol):
    """A number for every edge: `Scores`, or a `Sweep`."""

    @property
    def n_heads(self) -> int: ...

    @property
    def strength(self) -> PerEdge: ...

    def record(self) -> Record: ...

    def edge_records(self, cells: list[Cell]) -> list[Record]: ...


def new_graph(record: Mapping[str, Any], edges: Iterable[tuple[Key, Record]] = ()) -> Graph:
    """A graph of these edges and their nodes, with `record` saying where they came from."""
    graph = Graph()
    graph.graph.update({"format": FORMAT, "version": VERSION, "product_version": __version__})
    graph.graph.update(copy.deepcopy(dict(record)))
    add_edges(graph, edges)
    graph.graph["version"] = version_of(graph)
    return graph


def positions_of(edge: Record) -> list[str]:
    """The names in an edge's or a node's `at`. It is empty for one that holds at every position."""
    at = edge.get("at")  # in a version 1 file, this may be a key of the user's own
    return [str(name) for name in at] if isinstance(at, list | tuple) else []


def roles_of(node: Record) -> str:
    """A head's `roles` in words, as in `name mover at END`."""
    roles = node["roles"] if isinstance(node.get("roles"), list) else []
    known = (role for role in roles if isinstance(role, dict))
    return ", ".join(f"{role.get('role')} at {role.get('at')}" for role in known)


def unit_of(graph: Graph) -> str:
    """What a circuit is a set of: `edge`, `node` or `neuron`."""
    unit = graph.graph.get("unit")  # in an older file, this may be a key of the user's own
    meant = graph.graph.get("version") == VERSION_OF_NODES or not graph.number_of_edges()
    return unit if meant and unit in ("node", "neuron") else "edge"


def is_report(graph: Graph) -> bool:
    return {"groups", "example"} <= graph.graph.keys()


def is_by_position(graph: Graph) -> bool:
    kept = graph.edges if unit_of(graph) == "edge" else graph.nodes
    return any(isinstance(at, list | tuple) for *_, at in kept(data="at"))


def version_of(graph: Graph) -> int:
    """The oldest version of graph JSON that can hold this graph."""
    if unit_of(graph) != "edge":
        return VERSION_OF_NODES
    return VERSION_BY_POSITION if is_by_position(graph) else VERSION


def add_edges(graph: Graph, edges: Iterable[tuple[Key, Record]]) -> None:
    edges = list(edges)
    names = {name for key, _ in edges for name in key[:2]}
    graph.add_nodes_from((name, node_fields(name)) for name in sorted(names, key=node_order))
    graph.add_edges_from((*key, data) for key, data in edges)


def graph_of(values: EdgeValues, kept: Kept, selection: Selection) -> Graph:
    cells = [(writer, reader, kind) for writer, reader, kind in kept.nonzero().tolist()]
    names = [str(head) for head in all_heads(len(kept) // values.n_heads, values.n_heads)]
    keys = [(names[writer], names[reader], KINDS[kind]) for writer, reader, kind in cells]
    record = values.record() | {"selection": selection.record()}
    return new_graph(record, zip(keys, values.edge_records(cells), strict=True))


def check_same_model(graph: Graph, name: str, fingerprint: str) -> None:
    """Goes by the weights' fingerprint. A graph from another tool has none, and passes."""
    if graph.graph.get("fingerprint") not in (None, fingerprint):
        raise InputError(
            f"This graph was made from other weights ({graph.graph.get('model')}) than those of "
            f"{name}. Use the model that it was made from, or build a new graph."
        )
