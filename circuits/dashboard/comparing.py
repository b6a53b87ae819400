"""Where each of the two graphs on the comparison page comes from."""

import hashlib
from typing import NamedTuple

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, display, work
from circuits.dashboard.models import require_weights
from circuits.dashboard.opening import opened_graph
from circuits.dashboard.pickers import cached_scores
from circuits.dashboard.text import sentence
from circuits.graph.build import Graph
from circuits.graph.verbs import build_graph, graph_from_bytes
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES

_FILE, _OPENED = "file", "opened"
_LABELS = {_FILE: "A graph file", _OPENED: "The graph opened on the Graph page"}


class Side(NamedTuple):
    graph: Graph
    name: str
    code: str  # an expression that gives the graph


def pick_source(side: str) -> str:
    """Draws the widgets for the `first` or `second` graph. Nothing here stops the page."""
    sources = [_FILE, *([_OPENED] if opened_graph() is not None else [])]
    sources += list(MEASURES) if address.get("model") else []
    at_hand = [source for source in (_OPENED, DEFAULT_MEASURE) if source in sources]
    source = address.choose(
        st.selectbox,
        f"{side.title()} graph",
        f"{side}_from",
        sources,
        at_hand[0] if at_hand and side == "first" else _FILE,
        format_func=lambda name: _LABELS.get(name, f"This model's {name} scores"),
    )
    if source == _FILE:
        _offer_upload(side)
    return source


def side_of(side: str, source: str) -> Side | None:
    """None until its file has been uploaded."""
    if source in MEASURES:
        graph = build_graph(cached_scores(require_weights(), source))
        code = display.call("build_graph", display.call("score", "model", repr(source)))
        return Side(graph, f"{source} scores", code)
    if source == _OPENED:
        graph, name = opened_graph(), "opened.json"
    else:
        graph, name = (
            work.recall(f"opened {address.get(side)}"),
            address.get(f"{side}_name") or side,
        )
    return None if graph is None else Side(graph, name, repr(name))


def _offer_upload(side: str) -> None:
    """A file that cannot be used leaves the last one in place."""
    key = f"{side}_upload"

    def take() -> None:
        problem = None
        if (upload := st.session_state[key]) is not None:
            content = upload.getvalue()
            name = hashlib.sha256(content).hexdigest()[:16]
            try:
                work.keep(f"opened {name}", graph_from_bytes(upload.name, content))
                address.put(**{side: name, f"{side}_name": upload.name})
            except InputError as error:
                problem = str(error)
        st.session_state[f"_{key}_problem"] = problem

    st.file_uploader(f"{side.title()} file: our JSON, or EAP-IG's", key=key, on_change=take)
    if st.session_state[key] is not None and (problem := st.session_state.get(f"_{key}_problem")):
        st.error(sentence(problem))
