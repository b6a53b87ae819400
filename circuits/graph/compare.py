"""What two graphs share, and where they differ. Edges are the same if their ends and kind are."""

import pandas as pd

from circuits.core.parts import is_head, node_order
from circuits.graph.build import Graph, Key, new_graph
from circuits.graph.queries import strength, subgraph

BOTH, FIRST, SECOND = "both", "first", "second"


def between_heads(graph: Graph) -> Graph:
    keys = graph.edges(keys=True)
    heads = set(filter(is_head, graph))
    return subgraph(graph, (key for key in keys if key[0] in heads and key[1] in heads))


def edge_overlap(first: Graph, second: Graph) -> pd.DataFrame:
    """A row for each edge of either, with its strength and rank in each; the best ranked first."""
    sides = _ranked(first), _ranked(second)
    rows = []
    for key in sides[0] | sides[1]:
        (one, one_rank), (other, other_rank) = (side.get(key, (None, None)) for side in sides)
        where = SECOND if one_rank is None else FIRST if other_rank is None else BOTH
        rows.append((*key, where, one, other, one_rank, other_rank))
    rows.sort(key=lambda row: min(rank for rank in row[-2:] if rank is not None))
    kinds = {"strength_first": float, "strength_second": float}
    kinds |= {"rank_first": "Int64", "rank_second": "Int64"}  # type: ignore[dict-item]
    table = pd.DataFrame(rows, columns=["writer", "reader", "kind", "found_in", *kinds])
    return table.astype(kinds)


def union_graph(first: Graph, second: Graph, rows: pd.DataFrame) -> Graph:
    """These rows of `edge_overlap` as one graph, for drawing.

    Two graphs' strengths may be in different units, so an edge's `score` is its share of the
    largest in its own graph; a shared edge takes the larger share.
    """
    sizes = rows[["strength_first", "strength_second"]].abs()
    shares = (sizes / sizes.max()).max(axis="columns").fillna(1.0)
    keys = zip(rows["writer"], rows["reader"], rows["kind"], strict=True)
    union = new_graph(
        {}, ((key, {"score": share}) for key, share in zip(keys, shares, strict=True))
    )
    for graph in (second, first):
        for name in union.nodes & graph.nodes:
            texts = {field: graph.nodes[name].get(field) for field in ("label", "name", "note")}
            union.nodes[name].update({field: text for field, text in texts.items() if text})
    return union


def caveats(first: Graph, second: Graph) -> tuple[str, ...]:
    """Reasons why the overlap may not mean what it seems to."""

    def differ(*fields: str) -> bool:
        pairs = [(first.graph.get(field), second.graph.get(field)) for field in fields]
        return any(one != other and None not in (one, other) for one, other in pairs)

    notes = []
    if differ("n_layers", "n_heads", "d_model"):
        notes.append("The models differ in shape, so heads of the same name are unrelated.")
    elif differ("fingerprint"):
        notes.append(
            "The graphs come from different weights. Heads of the same name correspond only if "
            "one model was trained from the other."
        )
    only_heads = [all(map(is_head, graph)) for graph in (first, second) if len(graph)]
    if len(set(only_heads)) > 1:
        notes.append(
            "Only one graph has the embedding, MLPs or logits. Compare edges between heads "
            "only, for a like-for-like figure."
        )
    return tuple(notes)


def _ranked(graph: Graph) -> dict[Key, tuple[float, int]]:
    order = {name: node_order(name) for name in graph}
    sizes = {(u, v, kind): strength(data) for u, v, kind, data in graph.edges(keys=True, data=True)}
    keys = sorted(sizes, key=lambda key: (-sizes[key], order[key[0]], order[key[1]], key[2]))
    return {key: (sizes[key], rank) for rank, key in enumerate(keys, 1)}
