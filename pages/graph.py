"""The graph of heads: selected from scores or from effects, or opened from a file."""

import streamlit as st

from circuits.dashboard import address, display, experiments, frame, opening, pickers, work
from circuits.dashboard.graph_view import show_graph, show_too_large
from circuits.dashboard.models import require_model, require_weights
from circuits.dashboard.selecting import Selected, pick_selection
from circuits.graph.build import EdgeValues
from circuits.graph.drawing import MAX_DRAWN


def show_selection() -> None:
    weights = require_weights()
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        source = address.choose(
            st.selectbox, "Edges from", "source", ["scores", "effects"], width=120
        )
        get_scores = pickers.pick_measure(weights) if source == "scores" else None
    values: EdgeValues
    if get_scores:
        experiment, (values, code) = None, get_scores()
    else:
        experiment = experiments.pick_experiment(require_model())
        values, code = experiments.require_sweep(experiment)
    with controls:
        selection = pick_selection(values)
    selected = Selected.of(values, selection)
    if address.get("missed"):
        selected = selected.with_missed(work.recall(weights.fingerprint))
    if len(selected) > MAX_DRAWN:
        show_too_large(len(selected))
    graph = selected.strongest()
    show_graph(graph, whole=selected.whole, around=selected.around)

    st.subheader("Test the whole graph", anchor=False)
    name = "scores" if get_scores else "effects"
    lines = [code, "graph = " + display.call("build_graph", name, **selection.record())]
    lines += experiments.offer_graph_tests(weights, graph, experiment)
    display.show_code(*lines, 'circuits.save_graph(graph, "graph.json")', "circuits.chart(graph)")


with frame.page(
    "Graph",
    "Which edges are worth testing? Click an edge to verify it by ablation, or a head to see what "
    "feeds it and what it feeds.",
):
    main = st.container()
    opening.offer_upload()  # drawn first, since what fills `main` may stop the page
    with main:
        if (opened := opening.opened_graph()) is not None:
            opening.show_opened(opened)
        else:
            show_selection()
