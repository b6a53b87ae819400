"""Opening a saved graph. A file that cannot be used leaves the user's work as it was."""

import hashlib

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, frame, work
from circuits.dashboard.graph_view import show_graph
from circuits.dashboard.models import require_weights
from circuits.dashboard.text import literal, sentence
from circuits.graph.build import Graph, check_same_model
from circuits.graph.verbs import graph_from_bytes


def offer_upload() -> None:
    def opened() -> None:
        st.session_state["_upload_error"] = None
        if (upload := st.session_state["graph_file"]) is None:
            return
        try:
            graph = graph_from_bytes(upload.name, upload.getvalue())
        except InputError as error:
            st.session_state["_upload_error"] = str(error)
            return
        name = hashlib.sha256(upload.getvalue()).hexdigest()[:16]
        work.keep(f"opened {name}", graph)
        address.put(graph=name, focus=None)

    with st.expander("Open a saved graph", expanded=not address.get("model")):
        st.file_uploader("Graph JSON, ours or EAP-IG's", key="graph_file", on_change=opened)
    if message := st.session_state.get("_upload_error"):
        st.error(sentence(message))


def opened_graph() -> Graph | None:
    return work.recall(f"opened {address.get('graph')}") if address.get("graph") else None


def show_opened(graph: Graph) -> None:
    name = graph.graph.get("model")
    with st.container(horizontal=True, vertical_alignment="center"):
        source = literal(name) if name else "a model that it does not name"
        st.markdown(
            f"An opened graph of {source}: {graph.number_of_edges():,} edges.", width="content"
        )
        st.button("Close it", on_click=lambda: address.put(graph=None, focus=None))
        if name and name != address.get("model"):
            st.button("Use its model", on_click=address.switch_model, args=(name,))
    testable = False
    if address.get("model"):
        with frame.show_errors():
            weights = require_weights()
            check_same_model(graph, weights.name, weights.fingerprint)
            testable = True
            if graph.graph.get("fingerprint") and st.session_state.get("_absorbed") != address.get(
                "graph"
            ):
                work.absorb(graph)
                st.session_state["_absorbed"] = address.get("graph")
    show_graph(graph, testable=testable)
