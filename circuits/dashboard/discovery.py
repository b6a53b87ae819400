"""The parts of the discovery page: the search with its quick answer, edits, and the drawing."""

import hashlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from circuits.core.progress import Progress
from circuits.dashboard import address, display
from circuits.dashboard.graph_view import show_graph
from circuits.dashboard.jobs import compute
from circuits.dashboard.models import model_key
from circuits.dashboard.store import RESULTS, CancelledError
from circuits.discovery.results import Discovery, Evaluation
from circuits.discovery.verbs import evaluate_circuit
from circuits.explain.verbs import head_roles
from circuits.graph import queries
from circuits.graph.build import Graph
from circuits.graph.drawing import MAX_DRAWN
from circuits.models.model import Model

DRAWN = 40
_FOLDINGS = {"none": "Each head", "role": "Heads by role", "layer": "Heads by layer"}


def run_search(
    key: Hashable, discover: Callable[..., Discovery]
) -> tuple[Discovery, pd.DataFrame] | None:
    """(result, shortlist) of `discover`. The shortlist is shown while the rest is computed."""
    early: list[pd.DataFrame] = []

    def search(progress: Progress) -> Discovery:
        return discover(on_shortlist=early.append, progress=progress)

    def until_shortlist(progress: Progress) -> pd.DataFrame:
        RESULTS.forget(key)  # an earlier search will not report its shortlist again
        job = RESULTS.start(key, search)
        try:
            while not early and not job.finished.wait(0.05):
                progress(job.label, job.done)
        except CancelledError:
            job.cancelled.set()
            raise
        if job.error is not None:
            raise job.error
        return early[0]

    shortlist = compute(("shortlist", key), until_shortlist, "Find the circuit")
    if shortlist is None:
        return None
    status, quick = st.container(), st.empty()
    job = RESULTS.find(key)
    if job is None or job.result is None:
        with quick.container():
            st.subheader("Quick answer", anchor=False)
            st.caption("The shortlist, ranked by EAP-IG. These are estimates: no circuit has run.")
            display.show_table(shortlist, "shortlist")
    with status:
        result = compute(key, search)
    quick.empty()
    return result, shortlist


def pick_size(key: Hashable, result: Discovery) -> int:
    """A size belongs to one search and edits to one size, so each is forgotten with its owner."""
    _forget_unless("search", hashlib.sha256(repr(key).encode()).hexdigest()[:8], "size", "edited")
    size = address.choose(
        st.selectbox,
        "Size",
        "size",
        list(result.graphs),
        result.graph.graph["size"],
        format_func="{:,} edges".format,
        width=150,
    )
    _forget_unless("edited", str(size), "add", "remove")
    return size


def _forget_unless(owner: str, value: str, *choices: str) -> None:
    if address.get(owner) != value:
        address.put(**dict.fromkeys(choices) | {owner: value})


def pick_edits(graph: Graph, shortlist: pd.DataFrame) -> dict[str, list[str]]:
    """The `add` and `remove` arguments of `evaluate_circuit`."""
    present = _names(queries.edge_table(graph))
    absent = [name for name in _names(shortlist) if tuple(name.split(":")) not in graph.edges]
    chosen = {name: (address.get(name) or "").split() for name in ("remove", "add")}
    chosen["remove"] = [name for name in chosen["remove"] if name in present]

    def bound(name: str) -> dict:
        return address.bind(
            name, chosen[name], lambda edges: " ".join(e.replace(" ", "") for e in edges) or None
        )

    st.multiselect("Remove edges", present, placeholder="Strongest first", **bound("remove"))
    st.multiselect(
        "Add edges",
        list(dict.fromkeys([*chosen["add"], *absent[:300]])),
        accept_new_options=True,
        placeholder="Choose, or type any edge",
        **bound("add"),
    )
    return {name: edges for name, edges in chosen.items() if edges}


def edited(
    model: Model, key: Hashable, result: Discovery, size: int, edits: dict[str, Any]
) -> Evaluation:
    graph = result.graphs[size]
    if not edits:
        return Evaluation(graph)
    run = partial(evaluate_circuit, model, graph, result.judged_on, **edits)
    return compute(("edited", key, size, repr(edits)), lambda progress: run(progress=progress))


def show_figures(now: Evaluation, before: Evaluation) -> None:
    """The circuit's size and figures, and how far the edits have moved them."""
    rows = {
        "Edges": (lambda each: each.graph.number_of_edges(), ",d"),
        "KL recovered": (lambda each: each.kl_recovered, ".3f"),
        "Faithfulness": (lambda each: each.faithfulness, ".3f"),
    }
    with st.container(horizontal=True):
        for label, (read, form) in rows.items():
            moved = None if now.graph is before.graph else f"{read(now) - read(before):+{form}}"
            st.metric(label, f"{read(now):{form}}", moved, delta_color="off", width=170)


def show_circuit(model: Model, graph: Graph) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        folding = address.choose(
            st.radio, "Draw", "fold", list(_FOLDINGS), format_func=_FOLDINGS.get, horizontal=True
        )
        count = address.choose_number(
            st.slider, "Strongest edges drawn", "drawn", DRAWN, 5, MAX_DRAWN, width=260
        )
    if folding == "role":
        roles = compute(("roles", model_key(model)), lambda p: head_roles(model, progress=p))
        graph = graph.copy()
        labels = roles.labels()
        graph.add_nodes_from((head, {"label": labels[head]}) for head in labels if head in graph)
    whole = graph if folding == "none" else queries.folded(graph, folding)  # type: ignore[arg-type]
    if whole.number_of_edges() > count:
        st.caption(
            f"The {count} strongest of {whole.number_of_edges():,} edges, by EAP-IG score. Click a "
            "head for all of its own. The downloads hold the whole circuit."
        )
    show_graph(graph, "circuit", drawn=queries.strongest(whole, count))


def _names(table: pd.DataFrame) -> list[str]:
    return list(table["writer"] + ":" + table["reader"] + ":" + table["kind"])
