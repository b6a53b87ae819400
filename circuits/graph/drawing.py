"""A graph as the tables that `charts.network` draws."""

from typing import Any

import pandas as pd

from circuits.graph.build import Graph, Record
from circuits.graph.layout import Layout, lay_out
from circuits.graph.queries import edge_name, latest_verification, members, strength

MAX_DRAWN = 150
"""More edges than this cannot be read. Draw `queries.strongest(graph, MAX_DRAWN)` instead."""


def drawing(graph: Graph, layout: Layout | None = None) -> dict[str, Any]:
    """The fields of a `charts.network.Drawing`. `layout` may be that of a larger graph."""
    layout = layout or lay_out(graph)
    nodes = [
        {
            "id": name,
            "column": layout.nodes[name][0],
            "y": layout.nodes[name][1],
            "text": name,
            "role": data.get("name") or data.get("label") or "",
        }
        | _texts(data, "label", "name", "note")
        | ({"members": " ".join(members(name, data))} if "merged" in data else {})
        for name, data in graph.nodes(data=True)
    ]
    edges = [
        {"id": edge_name((u, v, kind)), "kind": kind, "route": layout.routes[u, v, kind]}
        | _describe(data)
        for u, v, kind, data in graph.edges(keys=True, data=True)
    ]
    return {
        "nodes": _table(nodes, ["id", "column", "y", "text", "role"]),
        "edges": _table(edges, ["id", "kind", "route", "strength", "verdict"]),
        "n_columns": max(1, len(layout.depths)),
        "height": layout.height,
    }


def _table(rows: list[Record], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows).fillna("") if rows else pd.DataFrame(columns=columns)


def _texts(data: Record, *names: str) -> Record:
    return {name: str(data[name])[:500] for name in names if data.get(name)}


def _describe(data: Record) -> Record:
    latest = latest_verification(data) or {}
    verdict = latest.get("verdict", "untested")
    numbers = {name: data.get(name) for name in ("score", "excess", "effect")}
    numbers |= {name: latest[name] for name in ("effect", "output_change") if name in latest}
    shown = {name: f"{value:.4g}" for name, value in numbers.items() if value is not None}
    if "effect" in shown and not latest.get("exact", data.get("exact", True)):
        shown["effect"] += " (estimate)"
    missed = data.get("missed") and verdict == "confirmed"
    head = {"strength": strength(data), "verdict": "missed" if missed else verdict}
    return head | shown | _texts(latest, "task", "ablation") | _texts(data, "note")
