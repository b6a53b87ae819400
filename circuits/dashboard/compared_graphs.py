"""Where each of the two graphs on the comparison page comes from."""

import re
from typing import NamedTuple

import streamlit as st

import circuits
from circuits.dashboard import address, display
from circuits.dashboard.models import require_weights
from circuits.dashboard.pickers import cached_scores
from circuits.dashboard.saved_graphs import opened_graph
from circuits.dashboard.transfers import offer_upload, slug
from circuits.graph.build import Graph
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES
from circuits.study import contents, graph_files, searches
from circuits.study.study import Study

_FILE, _OPENED = "file", "opened"
_LABELS = {_FILE: "A graph file", _OPENED: "The graph opened on the Graph page"}


class Side(NamedTuple):
    graph: Graph
    name: str
    code: str  # an expression that gives the graph


def pick_source(side: str) -> str:
    """Draws the widgets for the `first` or `second` graph. Nothing here halts the page."""
    items = _own(address.study())
    labels = _LABELS | {key: f"{item.kind.title()}: {item.name}" for key, item in items.items()}
    sources = [_FILE, *([_OPENED] if opened_graph() is not None else []), *items]
    sources += list(MEASURES) if address.get("model") else []
    at_hand = [source for source in (_OPENED, DEFAULT_MEASURE) if source in sources]
    newest = [key for key, item in reversed(items.items()) if item.kind != "graph"]
    if side == "second":
        at_hand = [key for key in newest if key != address.get("first_from", newest[0])]
    else:
        at_hand = [*at_hand[: _OPENED in at_hand], *newest, *at_hand]
    source = address.choose(
        st.selectbox,
        f"{side.title()} graph",
        f"{side}_from",
        sources,
        at_hand[0] if at_hand and not _file(side) else _FILE,
        format_func=lambda name: labels.get(name, f"This model's {name} scores"),
    )
    if source == _FILE:
        _offer_upload(side)
    return source


def side_of(side: str, source: str) -> Side | None:
    """None until its file has been uploaded."""
    if source in MEASURES:
        graph = circuits.build_graph(cached_scores(require_weights(), source))
        code = display.call("build_graph", display.call("score", "model", repr(source)))
        return Side(graph, f"{source} scores", code)
    if item := _own(address.study()).get(source):
        graph = searches.graph_of(address.study(), item)
        file = item.name if item.name.endswith(".json") else f"{slug(item.name)}.json"
        return None if graph is None else Side(graph, item.name, repr(file))
    choice = address.get("graph") if source == _OPENED else _file(side)
    if not choice or (graph := graph_files.read(address.study(), choice)) is None:
        return None
    name = graph_files.name_of(address.study(), choice)
    if choice == address.get(side):
        name = address.get(f"{side}_name") or name
    return Side(graph, name, repr(name))


def _own(study: Study) -> dict[str, contents.Item]:
    items = contents.listed(study, "report", "circuit", "graph")
    return {f"{item.kind}:{item.key}": item for item in items}


def _file(side: str) -> str | None:
    """Release 0.1.0 called the choice `first`, which is also the Graph page's first layer."""
    older = address.get(side) if re.fullmatch("[0-9a-f]{16}", address.get(side) or "") else None
    return address.get(f"{side}_graph", older)


def _offer_upload(side: str) -> None:
    def use(choice: str) -> None:
        address.put(**{f"{side}_graph": choice, f"{side}_from": _FILE})

    current = side_of(side, _FILE)
    offer_upload(
        f"{side.title()} file: our JSON, or EAP-IG's",
        side,
        lambda name, data: use(graph_files.keep(address.study(), name, data)),
        current.name if current else None,
        lambda: use(""),
    )
