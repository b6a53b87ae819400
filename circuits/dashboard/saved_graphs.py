"""Opening a saved graph. A file that cannot be used leaves the user's work as it was."""

from functools import partial

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, frame, graph_view, study_panel
from circuits.dashboard.evidence import offer_verification, pick_evidence
from circuits.dashboard.models import require_weights
from circuits.dashboard.text import literal, sentence
from circuits.dashboard.transfers import offer_upload
from circuits.graph import queries
from circuits.graph.build import Graph, check_same_model, unit_of
from circuits.graph.circuit_graphs import describe_size
from circuits.models.model import Weights
from circuits.study import findings, graph_files

_VIEW_CHOICES = dict.fromkeys(("focus", "pins", "experiment", "node"))


def offer_opening() -> None:
    study, chosen = address.study(), address.get("graph")

    def take(name: str, data: bytes) -> None:
        _open(graph_files.keep(study, name, data))

    with st.expander("Open a saved graph", expanded=not address.get("model")):
        in_use = graph_files.name_of(study, chosen) if chosen and opened_graph() else None
        offer_upload("Graph JSON, ours or EAP-IG's", "graph", take, in_use, partial(_open, None))
        study_panel.pick_item("Opened before", "graph", width=400)


def _open(choice: str | None) -> None:
    address.put(graph=choice, **_VIEW_CHOICES)


def opened_graph() -> Graph | None:
    return graph_files.read(address.study(), address.get("graph"))


def show_opened(graph: Graph) -> None:
    choice, model = address.get("graph") or "", graph.graph.get("model")
    with st.container(horizontal=True, vertical_alignment="center"):
        file = literal(graph_files.name_of(address.study(), choice))
        source = literal(model) if model else "a model that it does not name"
        st.markdown(f"{file}, a graph of {source}: {describe_size(graph)}.", width="content")
        st.button("Close it", on_click=_open, args=(None,))
        use_model = st.empty()
    if not _merge_or_ask(choice, graph):
        return
    if unit_of(graph) != "edge":
        graph_view.show_nodes(graph, "graph")
        return
    weights = _weights_of(graph)
    if model and weights is None and model != address.get("model"):
        use_model.button(
            "Use its model", on_click=lambda: address.switch_model(model, graph=choice)
        )
    evidence, actions = pick_evidence(weights, graph)
    check = graph_view.in_graph(graph)
    node = graph_view.focus(check)
    part = graph if node is None else queries.around(graph, str(node))
    drawn = evidence.annotate(part)
    with actions:
        offer_verification(drawn, evidence)
        graph_view.offer_search(graph, check, list(graph))
    view = graph_view.GraphView(
        "graph",
        drawn,
        drawn.number_of_edges(),
        lambda: graph,
        lambda edge: graph.get_edge_data(*edge.key, default={}),
        "This file has no edges. Close it, or open another.",
    )
    graph_view.show_graph(view, evidence)


def _weights_of(graph: Graph) -> Weights | None:
    """The study's model, if the graph can be tested on it."""
    if not address.get("model"):
        return None
    with frame.section():
        weights = require_weights()
        try:
            check_same_model(graph, weights.name, weights.fingerprint)
        except InputError:
            st.info(
                f"This graph was made from other weights than those of {sentence(weights.name)}, "
                "so it cannot be verified until you use its model."
            )
            return None
        return weights
    return None


def _merge_or_ask(choice: str, graph: Graph) -> bool:
    """Adds the file's verdicts, names and notes to the study. False while a question is open."""
    study = address.study()
    if graph_files.is_merged(study, choice):
        return True
    differing = findings.disagreements(findings.read(study, findings.owner_of(graph)), graph)
    merge = partial(graph_files.merge, study, choice, graph)
    if not differing:
        merge(False)
        return True
    st.warning(
        "This file disagrees with what the study holds. Nothing has changed yet. Whatever only "
        "one of them holds is kept either way."
    )
    st.dataframe([row._asdict() for row in differing], hide_index=True)
    with st.container(horizontal=True):
        st.button("Take the file's", on_click=merge, args=(True,), type="primary")
        st.button("Keep what is here", on_click=merge, args=(False,))
    return False
