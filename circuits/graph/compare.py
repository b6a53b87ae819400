"""What two graphs share, and where they differ.

Edges are the same if their ends and kind are. Two circuits by position are compared by their
(edge, position) pairs. If either is a circuit of nodes, both are compared by their nodes.
"""

import pandas as pd

from circuits.core.parts import Node, is_head, node_order
from circuits.graph.build import (
    Graph,
    Key,
    Record,
    is_by_position,
    new_graph,
    positions_of,
    unit_of,
)
from circuits.graph.circuit_graphs import node_weights, whole_mlp
from circuits.graph.queries import strength, subgraph

BOTH, FIRST, SECOND = "both", "first", "second"
EDGE_COLUMNS = ["writer", "reader", "kind"]

Item = tuple[str, ...]
"""What is compared: (writer, reader, kind) or (node,), then a position if both graphs have them."""


def between_heads(graph: Graph) -> Graph:
    keys = graph.edges(keys=True)
    heads = set(filter(is_head, graph))
    if unit_of(graph) != "edge":
        return graph.subgraph(heads).copy()
    return subgraph(graph, (key for key in keys if key[0] in heads and key[1] in heads))


def overlap(first: Graph, second: Graph) -> pd.DataFrame:
    """A row for each item of either, with its strength and rank in each; the best ranked first."""
    by_position = is_by_position(first) and is_by_position(second)
    names = _position_names(second) | _position_names(first) if by_position else {}
    units = {unit_of(first), unit_of(second)}
    if units == {"edge"}:
        columns, sizes = EDGE_COLUMNS, [_edge_sizes(graph, names) for graph in (first, second)]
    else:
        whole = units != {"neuron"}
        columns, sizes = ["node"], [_node_sizes(graph, names, whole) for graph in (first, second)]
    sides = [*map(_ranked, sizes)]
    rows = []
    for key in sides[0] | sides[1]:
        (one, one_rank), (other, other_rank) = (side.get(key, (None, None)) for side in sides)
        where = SECOND if one_rank is None else FIRST if other_rank is None else BOTH
        rows.append((*key, where, one, other, one_rank, other_rank))
    rows.sort(key=lambda row: min(rank for rank in row[-2:] if rank is not None))
    kinds = {"strength_first": float, "strength_second": float}
    kinds |= {"rank_first": "Int64", "rank_second": "Int64"}  # type: ignore[dict-item]
    table = pd.DataFrame(rows, columns=[*columns, *["at"] * by_position, "found_in", *kinds])
    return table.astype(kinds)


def union_graph(first: Graph, second: Graph, rows: pd.DataFrame) -> Graph:
    """These rows of `overlap` as one graph, for drawing.

    Two graphs' strengths may be in different units, so an edge's `score` is its share of the
    largest in its own graph; a shared edge takes the larger share, and an edge at several
    positions its largest.
    """
    sizes = rows[["strength_first", "strength_second"]].abs()
    shares = (sizes / sizes.max()).max(axis="columns").fillna(1.0)
    keys = zip(rows["writer"], rows["reader"], rows["kind"], strict=True)
    edges: dict[Key, Record] = {}
    for key, share, row in zip(keys, shares, rows.to_dict("records"), strict=True):
        edge = edges.setdefault(key, {"score": share})
        edge["score"] = max(edge["score"], share)
        if "at" in row:
            edge.setdefault("at", []).append(f"{row['at']} ({row['found_in']})")
    union = new_graph({}, edges.items())
    for graph in (second, first):
        for name in union.nodes & graph.nodes:
            texts = {field: graph.nodes[name].get(field) for field in ("label", "name", "note")}
            union.nodes[name].update({field: text for field, text in texts.items() if text})
    return union


def differ(first: Graph, second: Graph, *fields: str) -> bool:
    pairs = [(first.graph.get(field), second.graph.get(field)) for field in fields]
    return any(one != other and None not in (one, other) for one, other in pairs)


def caveats(first: Graph, second: Graph, of_reports: bool = False) -> tuple[str, ...]:
    """Reasons why the overlap may not mean what it seems to."""
    notes = []
    if of_reports and differ(first, second, "fingerprint"):
        notes.append(
            "The models differ, so boxes are matched by position, attention and what they carry. "
            "The table of edges goes by heads' names, which need not correspond."
        )
    elif differ(first, second, "n_layers", "n_heads", "d_model"):
        notes.append("The models differ in shape, so heads of the same name are unrelated.")
    elif differ(first, second, "fingerprint"):
        notes.append(
            "The graphs come from different weights. Heads of the same name correspond only if "
            "one model was trained from the other."
        )
    if len(units := {unit_of(first), unit_of(second)}) > 1:
        note = (
            f"One circuit is of {'s and the other of '.join(sorted(units))}s, so their nodes are "
        )
        notes.append(
            note + "compared" + ", and a neuron counts as its MLP" * ("neuron" in units) + "."
        )
    only_heads = [all(map(is_head, graph)) for graph in (first, second) if len(graph)]
    if len(set(only_heads)) > 1 and units == {"edge"}:
        notes.append(
            "Only one graph has the embedding, MLPs or logits. Compare edges between heads "
            "only, for a like-for-like figure."
        )
    return (*notes, *_position_caveats(first, second, "edges" if units == {"edge"} else "nodes"))


def _position_caveats(first: Graph, second: Graph, items: str) -> list[str]:
    if is_by_position(first) != is_by_position(second):
        return [f"Only one graph has positions, so whole {items} are compared, wherever they hold."]
    if not is_by_position(first):
        return []
    one, other = _position_names(first), _position_names(second)
    unmatched = [(other | one)[name] for name in sorted(one.keys() ^ other.keys())]
    if not unmatched:
        return []
    return [
        f"Positions are matched by name, and only one graph has {', '.join(unmatched)[:200]}. "
        "If the two tasks name the same tokens differently, the overlap is understated."
    ]


def _position_names(graph: Graph) -> dict[str, str]:
    """Each name by its folded case, since case does not matter."""
    kept = graph.edges if unit_of(graph) == "edge" else graph.nodes
    used = [name for *_, data in kept(data=True) for name in positions_of(data)]
    listed = positions_of({"at": graph.graph.get("positions")})
    return {name.casefold(): name for name in [*used, *listed]}


def _ranked(sizes: dict[Item, float]) -> dict[Item, tuple[float, int]]:
    """Among equals, the order is that given."""
    keys = sorted(sizes, key=lambda key: -sizes[key])
    return {key: (sizes[key], rank) for rank, key in enumerate(keys, 1)}


def _edge_sizes(graph: Graph, names: dict[str, str]) -> dict[Item, float]:
    """With `names`, the items are (edge, position) pairs."""
    order = {name: node_order(name) for name in graph}
    sizes: dict[Item, float] = {}
    for *key, data in graph.edges(keys=True, data=True):
        if names:
            sizes |= {(*key, names[at]): size for at, size in _by_position(data, names).items()}
        else:
            sizes[tuple(key)] = strength(data)
    keys = sorted(sizes, key=lambda key: (order[key[0]], order[key[1]], key[2:]))
    return {key: sizes[key] for key in keys}


def _node_sizes(graph: Graph, names: dict[str, str], whole: bool) -> dict[Item, float]:
    """With `whole`, neurons are added up into their MLPs."""
    sizes: dict[Item, float] = {}
    for part, weight in node_weights(graph).items():
        node = str(whole_mlp(part.writer) if whole else part.writer)
        held = [names[part.at.casefold()]] if names and part.at else names.values()
        keys: list[Item] = [(node, at) for at in held]
        for key in keys or [(node,)]:
            sizes[key] = sizes.get(key, 0.0) + weight
    return dict(sorted(sizes.items(), key=lambda each: (Node.parse(each[0][0]), each[0])))


def _by_position(edge: Record, names: dict[str, str]) -> dict[str, float]:
    """An edge's strength at each position where it holds: its score there, or else its own."""
    scores = {at.casefold(): score for at, score in (edge.get("scores") or {}).items()}
    held = [at.casefold() for at in positions_of(edge)] or names
    return {at: strength(edge if scores.get(at) is None else {"score": scores[at]}) for at in held}
