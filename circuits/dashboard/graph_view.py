"""A graph on a page: the search box, the drawing with the inspector beside it, and downloads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import streamlit as st

import circuits
from circuits.charts.export import chart_bytes
from circuits.charts.network import Drawing, network_chart
from circuits.core.errors import InputError
from circuits.core.parts import Edge, Node, Part, node_order
from circuits.dashboard import address, display, frame, inspector, pickers, transfers
from circuits.dashboard.evidence import Evidence
from circuits.discovery.records import node_table
from circuits.graph import queries
from circuits.graph.build import Graph, Record
from circuits.graph.drawing import drawing, tested_edges, weak_edges
from circuits.graph.files import graph_bytes
from circuits.models.architecture import Architecture
from circuits.reporting.exchange import export_bytes, export_caveats
from circuits.study import graph_files
from circuits.study.study import Study

_OFFERED_EDGES = 200
_EXPORTS = {
    "html": ("Interactive HTML", "html", "text/html"),
    "eap": ("EAP-IG JSON", "eap.json", "application/json"),
    "graphml": ("GraphML", "graphml", "application/xml"),
    "dot": ("DOT", "dot", "text/vnd.graphviz"),
}


@dataclass(frozen=True)
class GraphView:
    """`drawn` has the evidence on it, and may be only the strongest of `total` edges."""

    name: str  # of its files
    drawn: Graph
    total: int
    whole: Callable[[], Graph]  # for the downloads, without the evidence
    attributes: Callable[[Edge], Record]  # of any edge, drawn or not
    if_empty: str  # what to do about a graph with no edges
    saved: Callable[[], Graph] | None = None  # for the JSON, if that holds more than `whole`
    always: Sequence[str] = ()  # edges that are never folded away, beside the pinned
    subject: str = ""  # more words for its files' names


def pins(check: Callable[[Node | Edge], object]) -> list[Node | Edge]:
    """The pinned heads and edges, less those that `check` refuses by raising."""
    parts = (_checked(name, check) for name in (address.get("pins") or "").split())
    return [part for part in parts if part is not None]


def focus(check: Callable[[Node | Edge], object]) -> Node | None:
    part = _checked(address.get("focus") or "", check)
    return part if isinstance(part, Node) else None


def in_model(arch: Architecture) -> Callable[[Node | Edge], None]:
    return partial(pickers.check_part, arch)


def in_graph(graph: Graph) -> Callable[[Node | Edge], None]:
    def check(part: Node | Edge) -> None:
        if not (graph.has_edge(*part.key) if isinstance(part, Edge) else str(part) in graph):
            raise InputError(f"This graph has no {part}. Choose one of those offered.")

    return check


def _checked(name: str, check: Callable[[Node | Edge], object]) -> Node | Edge | None:
    try:
        check(part := Part.parse(name).what)
    except InputError:
        return None
    return part


def offer_search(
    graph: Graph, check: Callable[[Node | Edge], object], heads: Sequence[str]
) -> None:
    """Finds any head or edge, selects it, and pins it so that it is always drawn."""
    pinned = [str(part) for part in pins(check)]

    def changed(names: list[str]) -> None:
        parts = [Part.parse(name) for name in names]
        for part in parts:
            check(part.what)
        spelt = list(dict.fromkeys(str(part.what) for part in parts))
        at = {"position": parts[-1].at} if parts and parts[-1].at else {}
        address.put(pins=" ".join(spelt) or None, **at)
        if new := [name for name in spelt if name not in pinned]:
            pickers.select(new[-1])

    edges = map(queries.edge_name, queries.strongest(graph, _OFFERED_EDGES).edges(keys=True))
    st.multiselect(
        "Find and pin",
        list(dict.fromkeys([*pinned, *sorted(heads, key=node_order), *edges])),
        accept_new_options=True,
        placeholder="Find and pin a head, or an edge as L4H11:L5H1:K",
        label_visibility="collapsed",
        **address.show_value("pinned", pinned, frame.reporting(changed)),
    )


def show_graph(view: GraphView, evidence: Evidence) -> None:
    with st.container(horizontal=True, key="graph_and_inspector", wrap=False):
        with st.container():
            _draw(view, evidence)
        opened = "inspector_open" if pickers.selected() else "inspector"
        with st.container(border=True, width=340, key=opened), frame.section():
            inspector.show_inspector(view.drawn, view.attributes, evidence)


def show_nodes(graph: Graph, name: str, subject: str = "") -> None:
    """A circuit of nodes, which lists no edges."""
    study, carry = address.study(), False

    def content() -> bytes:
        return graph_bytes(graph_files.with_prompts(study, graph) if carry else graph)

    about = graph.graph | {"subject": subject, "titled": True}
    with display.results_of(str(graph.graph.get("model") or ""), about):
        display.show_chart(circuits.chart(graph), name, node_table(graph))
        with st.container(horizontal=True, vertical_alignment="center"):
            transfers.offer_download("Download JSON", content, f"{name}.json", "application/json")
            carry = offer_prompts(study, graph)


def folds_weak() -> bool:
    return address.get("weak") != "True"


def _draw(view: GraphView, evidence: Evidence) -> None:
    graph, pinned = view.drawn, {*(address.get("pins") or "").split(), *view.always}
    focused = address.get("focus") if (address.get("focus") or "") in graph else None
    if focused:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(f"What feeds **{focused}**, and what it feeds.", width="content")
            st.button("Show the whole graph", on_click=partial(address.put, focus=None))
    folds = folds_weak()
    tables = Drawing(
        **drawing(
            graph,
            experiment=evidence.shown,
            fold_weak=folds,
            pinned=pinned,
            total=view.total,
        )
    )
    chart = network_chart(tables)
    if len(tables.nodes):
        display.show_network(chart, view.name, pickers.selected(), pickers.select)
    if not graph.number_of_edges():
        st.info(view.if_empty)
    elif not len(tables.edges):
        st.info("Every one of these edges is weak in this experiment, so all are folded away.")
    elif tables.zooms:
        st.caption("Scroll to zoom, drag to pan, and double-click to see it all again.")
    with st.container(horizontal=True, vertical_alignment="center"):
        if weak := len(weak_edges(graph, tested_edges(graph, evidence.shown), pinned)):
            address.switch(st.toggle, f"Show {weak:,} weak edge{'s' * (weak > 1)}", "weak")

        def listed() -> Graph:
            return (
                graph
                if focused and "kl_recovered" not in graph.graph
                else evidence.annotate(view.whole())
            )

        about = graph.graph | next(iter(tested_edges(graph, evidence.shown).values()), {})
        about |= {"subject": view.subject, "titled": True}
        with display.results_of(str(graph.graph.get("model") or ""), about):
            table = lambda: queries.edge_table(listed(), evidence.shown)  # noqa: E731
            display.offer_figure(chart, view.name, table)
            _offer_json(view, evidence)
            _offer_exports(view, tables, lambda: _as_drawn(listed(), evidence, pinned, folds))


def _as_drawn(graph: Graph, evidence: Evidence, pinned: set[str], folds: bool) -> Graph:
    """With one experiment's verdicts. A circuit keeps its weak edges: its figures are with them."""
    graph, records = graph.copy(), tested_edges(graph, evidence.shown)
    for *key, data in graph.edges(keys=True, data=True):
        if data.pop("verifications", None) and tuple(key) in records:
            data["verifications"] = [records[tuple(key)]]
    if folds and "kl_recovered" not in graph.graph:
        weak = weak_edges(graph, records, pinned)
        return queries.subgraph(graph, [key for key in graph.edges(keys=True) if key not in weak])
    return graph


def _offer_json(view: GraphView, evidence: Evidence) -> None:
    study, carry = evidence.study, False

    def content() -> bytes:
        graph = evidence.annotate((view.saved or view.whole)())
        return graph_bytes(graph_files.with_prompts(study, graph) if carry else graph)

    transfers.offer_download("Download JSON", content, f"{view.name}.json", "application/json")
    carry = offer_prompts(study, view.drawn)


def offer_prompts(study: Study, graph: Graph) -> bool:
    """Whether a download should carry the user's own tasks that the graph was tested on."""
    hint = "Whoever opens the file can then read your prompts, and run its tests again."
    own = graph_files.own_tasks(study, graph)
    return bool(own) and address.switch(st.checkbox, "With my prompts", "with_prompts", help=hint)


def _offer_exports(view: GraphView, tables: Drawing, drawn: Callable[[], Graph]) -> None:
    def export(form: str) -> bytes:
        if form == "html":
            return chart_bytes(network_chart(tables, zoom=True), form)
        return export_bytes(drawn(), form)

    with st.popover("Other formats"):
        for form, (label, suffix, mime) in _EXPORTS.items():
            transfers.offer_download(label, partial(export, form), f"{view.name}.{suffix}", mime)
            for caveat in export_caveats(view.drawn, form):
                st.caption(caveat)
