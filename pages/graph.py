"""The graph of heads: selected from scores or from effects, or opened from a file."""

import streamlit as st

from circuits.dashboard import (
    address,
    display,
    experiments,
    frame,
    graph_view,
    pickers,
    saved_graphs,
)
from circuits.dashboard.edge_selection import TABLE, Selected, annotation_code, pick_selection
from circuits.dashboard.evidence import offer_verification, pick_evidence
from circuits.dashboard.models import require_weights
from circuits.graph.build import EdgeValues
from circuits.models.model import Weights


def pick_values(
    weights: Weights, row: st.delta_generator.DeltaGenerator
) -> tuple[EdgeValues, str, list[str]]:
    """Every edge's score or effect, its name in Python, and the lines that compute it."""
    with row:
        sources = ["scores", "effects"]
        source = address.choose(st.selectbox, "Edges from", "source", sources, width=110)
        get_scores = pickers.pick_measure(weights) if source == "scores" else None
    if get_scores:
        scores, line = get_scores()
        return scores, source, [line]
    experiment = experiments.at_chosen_position(experiments.require_experiment())
    with row:
        experiments.pick_position(experiment)
    sweep = experiment.code("sweep", position=experiment.setup.position)
    lines = [experiment.task_code(), f"effects = {sweep}"]
    return experiments.require_sweep(experiment), source, lines


def show_selection() -> None:
    weights = require_weights()
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    values, name, lines = pick_values(weights, controls)
    with controls:
        selection = pick_selection(values)
    evidence, actions = pick_evidence(weights)
    check = graph_view.in_model(weights.arch)
    pins = graph_view.pins(check)
    selected = Selected.of(values, selection).with_pinned(pins)
    add_missed = address.get("missed") != "False"
    selected = selected.with_confirmed(evidence.confirmed(), add_missed)
    node = graph_view.focus(check)
    part = selected if node is None else selected.around(node)
    plain = part.graph()
    graph = evidence.annotate(plain)
    with actions:
        offer_verification(graph, evidence, pick_position=name == "scores")
        graph_view.offer_search(graph, check, [str(head) for head in weights.arch.heads])
    advice = "No edge is selected. Lower the threshold, or allow more kinds and layers."
    whole = lambda: selected.graph(most=None)  # noqa: E731
    saved = lambda: selected.with_confirmed(evidence.ever_confirmed(), add_missed).graph(None)  # noqa: E731
    view = graph_view.GraphView("graph", graph, len(part), whole, selected.record, advice, saved)
    graph_view.show_graph(view, evidence)
    added = len(selected) - selected.passing
    more = f", and {added:,} more are added because they are confirmed or pinned" * bool(added)
    st.caption(f"{selected.passing:,} edges are selected{more}. The JSON holds them all.")

    lines += selected.code(name)
    if node is not None:
        ends = f"[*graph.in_edges('{node}', keys=True), *graph.out_edges('{node}', keys=True)]"
        lines.append(f"graph = graph.edge_subgraph({ends}).copy()")
    lines += [*annotation_code(plain, graph, evidence), 'circuits.save_graph(graph, "graph.json")']
    display.show_code(
        *lines,
        table=TABLE,
        chart=display.call(
            "chart",
            "graph",
            fold_weak=graph_view.folds_weak() or None,
            pinned=[str(part) for part in pins] or None,
        ),
    )


with frame.page(
    "graph",
    "Graph",
    "Which heads really talk? The scores propose edges, and **Verify** tests them by ablation. "
    "Click an edge or a head to inspect it.",
):
    with frame.section():
        if (opened := saved_graphs.opened_graph()) is not None:
            saved_graphs.show_opened(opened)
        else:
            if address.get("graph"):
                st.warning("The graph that this link refers to is not in this study.")
            show_selection()
    saved_graphs.offer_opening()
