"""A graph as the tables that `charts.network` draws: which edges, how wide, and the title."""

import heapq
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import pandas as pd

from circuits.core.parts import is_head
from circuits.core.verdicts import Cutoffs
from circuits.graph.build import Graph, Key, Record, positions_of, roles_of
from circuits.graph.experiments import ExperimentKey, describe_experiment, verification_in
from circuits.graph.layout import Layout, caption, lay_out
from circuits.graph.queries import edge_name, has_own_effects, members, strength, subgraph

MAX_DRAWN = 5000
"""Past this many edges the weakest are left out, unless they are confirmed or pinned."""


def drawing(
    graph: Graph,
    layout: Layout | None = None,
    *,
    experiment: ExperimentKey | None = None,
    fold_weak: bool = False,
    pinned: Collection[str] = (),
    total: int | None = None,
) -> dict[str, Any]:
    """The fields of a `charts.network.Drawing`, with the verdicts of `experiment` alone.

    `layout` may be that of a larger graph. `pinned` names nodes and edges that are always drawn.
    `total` is the size of the selection, if `graph` holds only its strongest part.
    """
    edges = {(u, v, kind): data for u, v, kind, data in graph.edges(keys=True, data=True)}
    records = tested_edges(graph, experiment)
    by_effect = shows_effects(graph, records)
    weak = weak_edges(graph, records, pinned) if fold_weak else set()
    unfolded = [key for key in edges if key not in weak]
    keys = _within_limit(unfolded, edges, records, pinned)
    if len(keys) < len(edges):
        alone = {name: graph.nodes[name] for name in pinned if name in graph}
        graph = subgraph(graph, keys)
        graph.add_nodes_from(alone.items())
    layout = layout or lay_out(graph)
    own = ("score", "excess", *(["effect"] * has_own_effects(graph, experiment)))
    rows = [
        {"id": edge_name(key), "kind": key[2], "route": layout.routes[key]}
        | {"pinned": edge_name(key) in pinned}
        | _describe(edges[key], records.get(key, {}), own, by_effect)
        for key in keys
    ]
    nodes = [_node(name, data, layout, name in pinned) for name, data in graph.nodes(data=True)]
    return {
        "nodes": _table(nodes, ["id", "column", "y", "short", "caption", "role", "pinned"]),
        "edges": _table(rows, ["id", "kind", "route", "strength", "look", "pinned"]),
        "columns": [_column_name(depth) for depth in layout.depths] or [""],
        "height": layout.height,
        "routed": layout.routed,
        "weight": "Size of effect" if by_effect else _score_name(graph),
        "title": _title(graph, records, len(keys), len(weak), total or len(edges)),
    }


def tested_edges(graph: Graph, experiment: ExperimentKey | None) -> dict[Key, Record]:
    """Each edge's record in this experiment, if it has one."""
    edges = graph.edges(keys=True, data=True) if experiment else ()
    found = {(u, v, kind): verification_in(data, experiment) for u, v, kind, data in edges}
    return {key: record for key, record in found.items() if record is not None}


def shows_effects(graph: Graph, records: dict[Key, Record]) -> bool:
    """Whether width is the effect, as after a sweep. A few single verdicts leave it the score."""
    measured = sum(record.get("effect") is not None for record in records.values())
    return measured > 0 and measured >= min(20, graph.number_of_edges() / 2)


def weak_edges(graph: Graph, records: dict[Key, Record], pinned: Collection[str]) -> set[Key]:
    """Those that can be folded into a count."""
    if not shows_effects(graph, records):
        return set()
    weak = (key for key, record in records.items() if record["verdict"] == "weak")
    return {key for key in weak if edge_name(key) not in pinned}


def _within_limit(
    keys: list[Key], edges: dict[Key, Record], records: dict[Key, Record], pinned: Collection[str]
) -> list[Key]:
    if len(keys) <= MAX_DRAWN:
        return keys
    confirmed = {key for key, record in records.items() if record["verdict"] == "confirmed"}
    always = {key for key in keys if key in confirmed or edge_name(key) in pinned}
    others = (key for key in keys if key not in always)
    room = max(0, MAX_DRAWN - len(always))
    return [*sorted(always), *heapq.nlargest(room, others, key=lambda key: strength(edges[key]))]


def _title(
    graph: Graph, records: dict[Key, Record], drawn: int, weak: int, total: int
) -> tuple[str, ...]:
    model = str(graph.graph.get("model") or "")[-200:]
    sample = next(iter(records.values()), graph.graph if "ablation" in graph.graph else None)
    if sample is not None:
        about = describe_experiment(sample)[:300]
    else:
        about = f"{graph.graph['measure']} scores, untested" if graph.graph.get("measure") else ""
    notes = []
    if records:
        confirmed = sum(record["verdict"] == "confirmed" for record in records.values())
        untested = f", {total - len(records):,} untested" * (total > len(records))
        notes.append(f"Of {total:,} edges, {confirmed:,} confirmed{untested}.")
    if weak:
        notes.append(f"{weak:,} weak {'edge is' if weak == 1 else 'edges are'} folded away.")
    if left_out := total - weak - drawn:
        notes.append(
            f"{drawn:,} of {total:,} edges are drawn: the {left_out:,} weakest are left out."
        )
    if sample and sample.get("cutoffs", usual := asdict(Cutoffs())) != usual:
        notes.append(f"Cut-offs: {str(sample['cutoffs'])[1:-1][:200]}.".replace("'", ""))
    heading = ": ".join(filter(None, [model, about]))
    return (heading, " ".join(notes)) if heading or notes else ()


def _score_name(graph: Graph) -> str:
    if graph.graph.get("measure") == "effect":
        return "Size of effect"
    excess = any(value is not None for *_, value in graph.edges(data="excess"))
    return "Excess score" if excess else "Size of score"


def _column_name(depth: float) -> str:
    """Only a layer of heads has one: the other nodes carry their whole names."""
    return f"L{depth:.0f}" if depth >= 0 and depth % 1 == 0 else ""


def _node(name: str, data: Record, layout: Layout, pinned: bool) -> Record:
    column, y = layout.nodes[name]
    short = name[name.index("H") :] if is_head(name) else name.replace("MLP", "M")
    row = {"id": name, "column": column, "y": y, "short": short, "pinned": pinned}
    row |= {"caption": "\n".join(caption(data)), "role": str(data.get("label") or "")[:500]}
    merged = {"members": " ".join(members(name, data))} if "merged" in data else {}
    return row | _texts(data | {"roles": roles_of(data)}, "name", "note", "roles") | merged


def _describe(data: Record, record: Record, own: tuple[str, ...], by_effect: bool) -> Record:
    numbers = {name: data.get(name) for name in own}
    numbers |= {name: record[name] for name in ("effect", "output_change") if name in record}
    shown = {name: f"{value:.4g}" for name, value in numbers.items() if value is not None}
    if "effect" in shown and not record.get("exact", data.get("exact", True)):
        shown["effect"] += " (estimate)"
    effect, look = record.get("effect") or 0.0, record.get("verdict", "untested")
    verdict = look + ", though not selected" * bool(data.get("missed") and look == "confirmed")
    if look == "confirmed":
        look = "harms" if effect > 0 else "helps"
    size = abs(effect) if by_effect else strength(data)
    texts = _texts(data | {"at": ", ".join(positions_of(data))}, "at", "note")
    return {"strength": size, "look": look, "verdict": verdict} | shown | texts


def _table(rows: list[Record], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows).fillna("") if rows else pd.DataFrame(columns=columns)


def _texts(data: Record, *names: str) -> Record:
    return {name: str(data[name])[:500] for name in names if data.get(name)}
