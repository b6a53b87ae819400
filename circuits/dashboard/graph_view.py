"""A graph on a page: its drawing, the focus on one head, the user's notes, and its downloads."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from circuits.charts.figures import graph_chart
from circuits.charts.network import WIDTH
from circuits.core.parts import is_head
from circuits.dashboard import address, display, frame, work
from circuits.dashboard.pickers import open_edge, open_head
from circuits.graph import queries
from circuits.graph.build import Graph
from circuits.graph.drawing import MAX_DRAWN
from circuits.graph.files import graph_bytes

_EXPORTS = {
    "html": ("Interactive HTML", "html", "text/html"),
    "eap": ("EAP-IG JSON", "eap.json", "application/json"),
    "graphml": ("GraphML", "graphml", "application/xml"),
    "dot": ("DOT", "dot", "text/vnd.graphviz"),
}


def show_graph(
    graph: Graph,
    name: str = "graph",
    *,
    drawn: Graph | None = None,
    whole: Callable[[], Graph] | None = None,
    around: Callable[[str], Graph] | None = None,
    testable: bool = True,
) -> None:
    """Draws `graph`, or `drawn` in its place, with the user's verdicts and notes on it.

    Where `graph` is only the strongest part of a selection, `whole` builds all of it for the
    downloads and `around` the part at one head. `testable` says that its model is the current one.
    """
    owner = work.owner_of(graph)
    notes = work.recall(owner)
    focus = address.get("focus") if (address.get("focus") or "") in graph else None
    if focus:
        _focus_bar(focus, testable)
        drawn = around(focus) if around else queries.around(graph, focus)
    shown = graph if drawn is None else drawn
    if shown.number_of_edges() > MAX_DRAWN:
        show_too_large(shown.number_of_edges())
        shown = queries.strongest(shown, MAX_DRAWN)
    shown = work.annotated(shown, notes)
    if shown.number_of_edges():
        chart = graph_chart(shown, focus or address.get("edge"))
        if chart.width > WIDTH:
            st.caption("The later layers are to the right: scroll the drawing sideways.")
        display.show_chart(chart, name, queries.edge_table(shown), partial(_pick, graph, testable))
    else:
        st.info("No edge is selected. Lower the threshold, or allow more kinds and layers.")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        _downloads(lambda: work.annotated(whole() if whole else graph, work.recall(owner)), name)
        _notes(shown, graph, owner, name)
        if testable:
            _edge_list(shown, graph, name)


def show_too_large(total: int) -> None:
    st.warning(
        f"{total:,} edges are too many to read, so the {MAX_DRAWN} strongest are drawn. "
        "The downloads hold them all."
    )


def _is_testable(edge: str) -> bool:
    parts = edge.split(":")
    return len(parts) == 3 and all(is_head(part) and " " not in part for part in parts[:2])


def _pick(graph: Graph, testable: bool, picked: str) -> None:
    if picked in graph:
        address.put(focus=None if address.get("focus") == picked else picked)
    elif testable and _is_testable(picked):
        open_edge(picked)


def _focus_bar(focus: str, testable: bool) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"What feeds **{focus}**, and what it feeds.", width="content")
        st.button("Show the whole graph", on_click=partial(address.put, focus=None))
        if testable and is_head(focus):
            st.button(f"Explain {focus}", on_click=open_head, args=(focus,))


def _edge_list(shown: Graph, graph: Graph, name: str) -> None:
    table, key = queries.edge_table(shown), f"edge_list_{name}"
    names = map(
        queries.edge_name, zip(table["writer"], table["reader"], table["kind"], strict=True)
    )
    st.selectbox(
        "Verify an edge",
        list(filter(_is_testable, names)),
        None,
        key=key,
        placeholder="Verify an edge…",
        label_visibility="collapsed",
        on_change=lambda: _pick(graph, True, st.session_state[key] or ""),
        width=220,
    )


def _downloads(build: Callable[[], Graph], name: str) -> None:
    from circuits.reporting.exchange import export_bytes

    content = lambda: graph_bytes(build())  # noqa: E731
    display.download("Download JSON", content, f"{name}.json", "application/json", primary=True)
    with st.popover("Other formats"):
        for form, (label, suffix, mime) in _EXPORTS.items():
            export = partial(lambda form: export_bytes(build(), form), form)
            display.download(label, export, f"{name}.{suffix}", mime)


def _notes(shown: Graph, graph: Graph, owner: str, name: str) -> None:
    nodes = [node for node in shown if node in graph]
    keys = [key for key in shown.edges(keys=True) if graph.has_edge(*key)]
    edges = {queries.edge_name(key): key for key in keys}
    with st.popover("Names and notes", disabled=not nodes), frame.show_errors():
        subject = st.selectbox("Head or edge", [*nodes, *edges], key=f"note_subject_{name}")
        if subject is None:
            return
        data = shown.edges[edges[subject]] if subject in edges else shown.nodes[subject]
        fields = ("note",) if subject in edges else ("name", "note")

        def save(field: str, key: str) -> None:
            if subject in edges:
                work.record_edge_note(owner, edges[subject], st.session_state[key])
            else:
                work.record_nodes(owner, {subject: {field: st.session_state[key]}})

        for field in fields:
            key = f"{field}_{name}_{owner}_{subject}"
            st.text_input(
                field.title(), data.get(field) or "", key=key, on_change=save, args=(field, key)
            )
