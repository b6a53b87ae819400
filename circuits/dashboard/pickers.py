"""The widgets for choices that follow the user: measure, edge, head and ablation."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from circuits.core.parts import Edge, Node, parse_head
from circuits.core.verdicts import ABLATIONS, Ablation, Cutoffs
from circuits.dashboard import address, frame
from circuits.dashboard.display import call
from circuits.dashboard.jobs import compute
from circuits.dashboard.models import model_key, require_model
from circuits.graph.build import Graph
from circuits.graph.queries import edge_name, strength
from circuits.graph.verbs import build_graph
from circuits.models.model import Weights
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES
from circuits.scores.result import Scores
from circuits.scores.scoring import score
from circuits.tasks.replacement import choose_ablation
from circuits.tasks.task import Task

_QUICK_OPERATIONS = 3e11  # a few seconds on a laptop


def cached_scores(weights: Weights, measure: str = DEFAULT_MEASURE, **options: Any) -> Scores:
    """Asks first where it would take long, and stops the page until then."""
    button = None if _scores_quickly(weights) else "Compute the scores"
    source = require_model() if MEASURES[measure].needs_text else weights
    key = "scores", model_key(weights), measure, repr(options)
    scores = compute(
        key, lambda progress: score(source, measure, progress=progress, **options), button
    )
    if scores is None:
        st.stop()
    return scores


def _scores_quickly(weights: Weights) -> bool:
    arch = weights.arch
    return arch.n_edges * arch.d_model**2 < _QUICK_OPERATIONS or weights.device.type == "cuda"


def pick_measure(weights: Weights) -> Callable[[], tuple[Scores, str]]:
    """Draws the measure's widgets. What it returns computes the scores, and the line that does."""
    measure = address.choose(st.selectbox, "Measure", "measure", list(MEASURES), width=170)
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
        text = st.text_area(
            "A passage a line. Empty means the built-in prose.",
            key="calibration_text",
            persist_state="session",
        )
    return [line for line in text.splitlines() if line.strip()] or None


def pick_edge(weights: Weights) -> Edge:
    """Offers the default graph's edges, and takes any other that is typed."""
    graph = build_graph(cached_scores(weights)) if _scores_quickly(weights) else Graph()
    edges = graph.edges(keys=True, data=True)
    ranked = sorted(edges, key=lambda edge: (edge[2] != "K", -strength(edge[3])))
    offered = [edge_name(edge[:3]) for edge in ranked] or ["L0H0:L1H0:K"]
    current = address.get("edge") or offered[0]
    name = st.selectbox(
        "Edge (writer:reader:kind)",
        list(dict.fromkeys([current, *offered])),
        accept_new_options=True,
        help="Choose one of the default graph's edges, or type any, such as L4H11:L5H1:K.",
        width=230,
        **address.bind("edge", current),
    )
    return weights.arch.edge(name)


def pick_head(weights: Weights) -> Node:
    """The selected head: by default the selected edge's reader, else the last layer's first."""
    names = [str(head) for head in weights.arch.heads]
    reader = (address.get("edge") or "").split(":")[1:2]
    fallback = next((name for name in reader if name in names), names[-weights.arch.n_heads])
    current = str(weights.arch.head(address.get("head") or fallback))
    return parse_head(st.selectbox("Head", names, width=140, **address.bind("head", current)))


def open_edge(name: str, page: str = "verify") -> None:
    """From a callback: selects an edge and opens it. The click counts as asking for the run."""
    address.put(edge=name, head=None)
    st.session_state["asked_for"] = name
    frame.go_to(page)


def open_head(name: str) -> None:
    address.put(head=name)
    frame.go_to("head")


def pick_ablation(task: Task) -> Ablation:
    offered = [name for name in ABLATIONS if name != "resample" or task.corrupt is not None]
    hint = "What the writer's output becomes: zero, its mean, or its value on a corrupt prompt."
    default = choose_ablation(task, None)
    return address.choose(
        st.selectbox, "Ablation", "ablation", offered, default, help=hint, width=140
    )


def pick_cutoffs() -> Cutoffs:
    labels = {
        "effect": "Confirmed: least size of the effect",
        "stderrs": "Confirmed: least standard errors",
        "output_change": "Local: least change in the reader's output",
    }
    with st.popover("Cut-offs"):
        values = {
            name: address.choose_number(
                st.number_input,
                label,
                f"min_{name}",
                getattr(Cutoffs, name),
                0.0,
                1000.0,
                format="%g",
            )
            for name, label in labels.items()
        }
    return Cutoffs(**values)
