"""The graph page's selection: its widgets, the graphs that they choose, and their Python."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import streamlit as st
import torch

from circuits.ablation.graphs import RUN_IN_FULL
from circuits.core.parts import KINDS, Edge, Node, node_fields
from circuits.dashboard import address
from circuits.dashboard.display import call
from circuits.dashboard.evidence import Evidence
from circuits.dashboard.experiments import pick_cutoffs
from circuits.graph.build import EdgeValues, Graph, Key, Record, add_edges, graph_of
from circuits.graph.drawing import MAX_DRAWN, tested_edges
from circuits.graph.selection import DEFAULT_EDGES, Selection, highest
from circuits.scores.table import cell_of

_SLIDER_EDGES = 150  # for more, a threshold is the better handle
TABLE = """pandas.DataFrame(
    {"writer": u, "reader": v, "kind": k} | data | data.get("verifications", [{}])[-1]
    for u, v, k, data in graph.edges(keys=True, data=True)
).filter(["writer", "reader", "kind", "score", "excess", "verdict", "effect"])"""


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


def annotation_code(plain: Graph, graph: Graph, evidence: Evidence) -> list[str]:
    """The lines that turn `plain`, which the program calls `graph`, into the annotated graph."""
    return [*_text_lines(graph, evidence), *_verdict_lines(plain, graph, evidence)]


def _text_lines(graph: Graph, evidence: Evidence) -> list[str]:
    lines, fields = [], ["label", "name", "note"]
    if (roles := evidence.found[0].graph.get("roles")) is not None:
        options = {name: roles.get(name) for name in ("seed", "bos")}
        lines = [
            f"labels = {call('head_roles', 'model', **options)}.labels()",
            "graph.add_nodes_from((h, {'label': labels[h]}) for h in labels if h in graph)",
        ]
        fields.remove("label")
    for name, data in graph.nodes(data=True):
        lines += [f"graph.nodes[{name!r}][{n!r}] = {data[n]!r}" for n in fields if data.get(n)]
    notes = graph.edges(keys=True, data="note")
    return lines + [f"graph.edges[{(u, v, k)!r}]['note'] = {x!r}" for u, v, k, x in notes if x]


def _verdict_lines(plain: Graph, graph: Graph, evidence: Evidence) -> list[str]:
    own, records = (tested_edges(each, evidence.shown) for each in (plain, graph))
    exact = [key for key, record in records.items() if record.get("exact", True)]
    new = [key for key in exact if key not in own or not own[key]["exact"]]
    if not new:
        return []
    experiment = evidence.experiment
    if experiment is None or not evidence.is_current:
        return ["# The verdicts on the page come from prompts that are not in this study."]
    task = [] if own else [experiment.task_code()]  # a graph of effects has made it already
    options = {"position": experiment.setup.position, "exact": 0}
    if len(records) == len(graph.edges) and len(exact) >= min(len(records), RUN_IN_FULL):
        return [*task, f"graph = {experiment.code('verify_graph', 'graph', **options)}"]
    part = f"graph.edge_subgraph({new!r}).copy()"
    return [
        *task,
        f"tested = {experiment.code('verify_graph', part, **options)}",
        "graph.add_edges_from(tested.edges(keys=True, data=True))",
    ]
