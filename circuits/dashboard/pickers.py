"""The widgets for choices that follow the user: the measure, the edge and the head."""

from collections.abc import Callable
from typing import Any

import streamlit as st

import circuits
from circuits.core.errors import InputError
from circuits.core.parts import Edge, Node, is_head, parse_head
from circuits.dashboard import address, frame, jobs
from circuits.dashboard.display import call
from circuits.dashboard.models import model_key, require_model
from circuits.graph.build import Graph
from circuits.graph.queries import edge_name, strength
from circuits.models.architecture import Architecture
from circuits.models.model import Weights
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES
from circuits.scores.result import Scores

_QUICK_OPERATIONS = 3e11  # a few seconds on a laptop


def cached_scores(weights: Weights, measure: str = DEFAULT_MEASURE, **options: Any) -> Scores:
    """Asks first where it would take long, and halts the page until then."""
    button = None if _scores_quickly(weights) else "Compute the scores"
    source = require_model() if MEASURES[measure].needs_text else weights
    scores = jobs.compute(
        ("scores", model_key(weights), measure, repr(options)),
        lambda _: circuits.score(source, measure, **options),
        button,
        title=f"Scoring by {measure}",
    )
    return jobs.halt() if scores is None else scores


def _scores_quickly(weights: Weights) -> bool:
    arch = weights.arch
    return arch.n_edges * arch.d_model**2 < _QUICK_OPERATIONS or weights.device.type == "cuda"


def pick_measure(weights: Weights) -> Callable[[], tuple[Scores, str]]:
    """Draws the measure's widgets. What it returns computes the scores, and the line that does."""
    measure = address.choose(st.selectbox, "Measure", "measure", list(MEASURES), width=140)
    options: dict[str, Any] = {}
    if weights.arch.positions == "rotary":
        most = weights.arch.n_ctx - 1
        hint = "With rotary positions, Q and K scores depend on how far back the key is."
        distance = address.choose_number(
            st.number_input, "Query–key distance", "distance", 0, 0, most, help=hint, width=150
        )
        options |= {"distance": distance} if distance else {}
    if MEASURES[measure].needs_text:
        options |= {"text": text} if (text := calibration_text()) else {}

    def scores() -> tuple[Scores, str]:
        line = "scores = " + call("score", "model", repr(measure), **options)
        return cached_scores(weights, measure, **options), line

    return scores


def calibration_text() -> list[str] | None:
    with st.popover("Calibration text"):
        text = edit_text("A passage a line. Empty means the built-in prose.", "calibration")
    return [line for line in text.splitlines() if line.strip()] or None


def edit_text(label: str, name: str) -> str:
    """A box for a text that the study keeps as the choice `name`."""

    def keep(text: str) -> None:
        address.put_input(name, text.encode(errors="replace"))

    text = ""
    with frame.section():
        text = (address.get_input(name) or b"").decode(errors="replace")
    return st.text_area(label, **address.show_value(f"text_{name}", text, keep))


def selected() -> str | None:
    """What the inspector shows: whichever of a node and an edge was selected last."""
    return address.get("node") or address.get("head") or address.get("edge")


def select(name: str | None) -> None:
    """From a callback. Selecting a head keeps the edge, for the pages that are about one."""
    address.put(test=None)
    if name is None:
        address.put(node=None, head=None, edge=None)
    elif is_head(name):
        address.put(node=None, head=name)
    elif _is_edge(name):
        address.put(node=None, head=None, edge=name)
    else:  # an MLP, either end of the model, or something that a folded drawing has merged
        address.put(node=name)


def _is_edge(name: str) -> bool:
    try:
        return bool(Edge.parse(name))
    except InputError:
        return False


def check_part(arch: Architecture, part: Node | Edge) -> None:
    """Raises if the model has no such node or edge."""
    for node in part[:2] if isinstance(part, Edge) else [part]:
        if node.is_head:
            arch.head(node)
        elif node.is_mlp and node.layer >= arch.n_layers:
            raise InputError(f"This model has no {node}. Its last layer is {arch.n_layers - 1}.")


def default_edges(weights: Weights) -> list[str]:
    """The default graph's, with the K edges first."""
    graph = circuits.build_graph(cached_scores(weights)) if _scores_quickly(weights) else Graph()
    edges = graph.edges(keys=True, data=True)
    ranked = sorted(edges, key=lambda edge: (edge[2] != "K", -strength(edge[3])))
    return [edge_name(edge[:3]) for edge in ranked] or ["L0H0:L1H0:K"]


def pick_edge(weights: Weights) -> Edge:
    """Offers the default graph's edges, and takes any other that is typed."""

    def chosen(typed: str) -> None:
        name, marked, position = typed.partition("@")
        at = {"position": position.strip() or None} if marked else {}
        address.put(edge=name.strip(), head=None, node=None, **at)

    offered = default_edges(weights)
    current = address.get("edge") or offered[0]
    st.selectbox(
        "Edge (writer:reader:kind)",
        list(dict.fromkeys([current, *offered])),
        accept_new_options=True,
        help="Choose one of the default graph's edges, or type any, such as L4H11:L5H1:K.",
        width=230,
        **address.show_value("choice_edge", current, chosen),
    )
    try:
        check_part(weights.arch, edge := Edge.parse(current))
    except InputError:
        address.drop("edge")
        raise
    return edge


def pick_head(weights: Weights) -> Node:
    """The selected head: by default the selected edge's reader, else the last layer's first."""
    names = [str(head) for head in weights.arch.heads]
    reader = (address.get("edge") or "").split(":")[1:2]
    fallback = next((name for name in reader if name in names), names[-weights.arch.n_heads])
    current = None
    try:
        current = str(weights.arch.head(address.get("head") or fallback))
    except InputError:
        address.drop("head")
        raise
    finally:  # with the error goes a box to choose another
        st.selectbox("Head", names, width=140, **address.show_value("choice_head", current, select))
    return parse_head(current)


def open_edge(name: str) -> None:
    """From a callback: selects an edge and opens Verify. The click counts as asking for the run."""
    select(name)
    address.ask_for("verify")
    frame.go_to("verify")


def open_head(name: str, **how: object) -> None:
    """From a callback: explains a head afresh, on the text at hand unless `how` says otherwise."""
    select(name)
    address.put(**{"head_view": None} | how)
    frame.go_to("head")


def open_head_on_task(name: str, **how: object) -> None:
    open_head(name, **{"text_source": "task", "lift_from": None, "lift_to": None} | how)
