"""The graph page's selection: its widgets, and the graphs that they choose."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import streamlit as st
import torch

from circuits.core.parts import KINDS, Edge, Node, node_fields
from circuits.dashboard import address
from circuits.dashboard.experiments import pick_cutoffs
from circuits.graph.build import EdgeValues, Graph, Key, Record, add_edges, graph_of
from circuits.graph.drawing import MAX_DRAWN
from circuits.graph.selection import DEFAULT_EDGES, Selection, highest
from circuits.scores.table import cell_of

_SLIDER_EDGES = 150  # for more, a threshold is the better handle


def pick_selection(values: EdgeValues) -> Selection:
    """Goes in a horizontal container."""
    of_effects = values.record()["measure"] == "effect"
    rules = {"edges": "The largest"} if of_effects else {"standout": "Standing out"}
    rules["threshold"] = "Threshold"
    hint = (
        "An edge stands out when it is high both among its reader's inputs and among its writer's "
        "outputs. A plain threshold favours the few heads that compose with everything."
    )
    rule = address.choose(
        st.selectbox, "Select by", "rule", list(rules), format_func=rules.get, help=hint, width=150
    )
    chosen: dict[str, Any] = {}
    if rule == "threshold":
        chosen[rule] = _pick_threshold(
            values, "Least effect size" if of_effects else "Least excess"
        )
    else:
        count = address.number("edges", DEFAULT_EDGES, 1, MAX_DRAWN)
        chosen[rule] = st.slider(
            "Edges", 1, max(count, _SLIDER_EDGES), **address.bind("edges", count)
        )
    with st.popover("Narrow it"):
        chosen |= _pick_limits(len(values.strength) // values.n_heads)
        address.switch(st.toggle, "Add confirmed edges that are not selected", "missed", True)
        pick_cutoffs()
    return Selection(**chosen)


def _pick_threshold(values: EdgeValues, label: str) -> float:
    sizes = values.strength.nan_to_num(0).flatten()
    top = sizes.topk(min(DEFAULT_EDGES, max(1, len(sizes) // 20))).values
    default = max(0.0, round(float(top[-1]), 4))
    least = address.number("threshold", default, 0.0, 1e9)
    most = max(round(float(top[0]), 4), least, 0.0001)
    return st.slider(
        label, 0.0, most, step=0.0001, format="%.4f", **address.bind("threshold", least)
    )


def _pick_limits(n_layers: int) -> dict[str, Any]:
    top_k = address.choose_number(
        st.number_input, "Top k for each reader and kind (0: all)", "top_k", 0, 0, 10_000
    )
    shown = [kind for kind in KINDS if kind in (address.get("kinds") or "QKV")]
    kinds = st.pills(
        "Kinds", KINDS, selection_mode="multi", **address.bind("kinds", shown, "".join)
    )
    last = n_layers - 1
    with st.container(horizontal=True):
        first = address.choose_number(st.number_input, "From layer", "first", 0, 0, last)
        until = address.choose_number(st.number_input, "To layer", "last", last, first, last)
    return {
        "top_k": top_k or None,
        "kinds": kinds if 0 < len(kinds) < len(KINDS) else None,
        "layers": None if (first, until) == (0, last) else (first, until),
    }


@dataclass(frozen=True)
class Selected:
    """A selection of up to millions of edges. Only a download builds the whole of it."""

    values: EdgeValues
    selection: Selection
    kept: torch.Tensor
    always: dict[Edge, str] = field(default_factory=dict)  # why each is drawn: missed, or pinned
    heads: tuple[str, ...] = ()  # pinned, so drawn even with no edge

    @classmethod
    def of(cls, values: EdgeValues, selection: Selection) -> "Selected":
        return cls(values, selection, selection.keep(values.strength, values.n_heads))

    @property
    def passing(self) -> int:
        return int(self.kept.sum())

    @property
    def added(self) -> dict[Edge, Record]:
        """The edges that are drawn though the selection leaves them out, with their attributes."""
        outside = (edge for edge in self.always if not self._has(self.kept, edge))
        return {edge: self.record(edge) | {self.always[edge]: True} for edge in outside}

    def __len__(self) -> int:
        return self.passing + len(self.added)

    def record(self, edge: Edge) -> Record:
        """An edge's score or effect, selected or not. Only an edge between heads has one."""
        cells = [cell_of(edge, self.values.n_heads)] if edge.between_heads else []
        return next(iter(self.values.edge_records(cells)), {})

    def with_confirmed(self, keys: Iterable[Key], add_missed: bool) -> "Selected":
        """A confirmed edge is never left out for being weak. It does obey the kinds and layers."""
        limits = Selection(self.selection.kinds, self.selection.layers)
        allowed = (
            limits.keep(self.values.strength, self.values.n_heads) if add_missed else self.kept
        )
        edges = (edge for edge in map(Edge.parse, keys) if self._has(allowed, edge))
        return replace(self, always=self.always | dict.fromkeys(edges, "missed"))

    def with_pinned(self, parts: Iterable[Node | Edge]) -> "Selected":
        edges = {part: "pinned" for part in parts if isinstance(part, Edge)}
        heads = tuple(str(part) for part in parts if isinstance(part, Node))
        return replace(self, always=edges | self.always, heads=heads)

    def around(self, node: Node) -> "Selected":
        """What feeds one head, and what it feeds."""
        touching = torch.zeros_like(self.kept)
        if node.is_head:
            index = node.layer * self.values.n_heads + node.index
            touching[index] = touching[:, index] = True
        always = {edge: why for edge, why in self.always.items() if node in edge[:2]}
        return replace(self, kept=self.kept & touching, always=always, heads=(str(node),))

    def graph(self, most: int | None = MAX_DRAWN) -> Graph:
        """Its `most` strongest edges, with those that are confirmed or pinned."""
        kept = self.kept
        if most is not None and self.passing > most:
            kept = highest(self.values.strength.flatten(), kept.flatten(), most).view_as(kept)
            for edge in self.always:
                if self._has(self.kept, edge):
                    kept[cell_of(edge, self.values.n_heads)] = True
        graph = graph_of(self.values, kept, self.selection)
        add_edges(graph, [(edge.key, record) for edge, record in self.added.items()])
        graph.add_nodes_from((name, node_fields(name)) for name in self.heads)
        return graph

    def code(self, name: str) -> list[str]:
        """The lines that build `graph` from the values, which the program calls `name`."""
        options = "".join(f", {rule}={value!r}" for rule, value in self.selection.record().items())
        lines = [f"graph = circuits.build_graph({name}{options})"]
        if added := self.added:
            lines += ["graph.add_edges_from([  # confirmed or pinned, though not selected"]
            lines += [f"    {(*edge.key, record)!r}," for edge, record in added.items()] + ["])"]
        return lines + [f"graph.add_nodes_from({list(self.heads)!r})"] * bool(self.heads)

    def _has(self, cells: torch.Tensor, edge: Edge) -> bool:
        inside = edge.between_heads and edge.reader.layer < len(cells) // self.values.n_heads
        inside = inside and max(edge.writer.index, edge.reader.index) < self.values.n_heads
        return inside and bool(cells[cell_of(edge, self.values.n_heads)])
