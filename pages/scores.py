"""Every edge's composition score."""

import streamlit as st

from circuits.charts import scores as charts
from circuits.dashboard import address, display, frame, pickers
from circuits.dashboard.models import require_weights
from circuits.graph.queries import edge_table
from circuits.graph.verbs import build_graph
from circuits.scores.measures import MEASURES

with frame.page(
    "scores",
    "Composition scores",
    "Which heads *could* talk, judging by their weights? Click a pair of layers to open its heads, "
    "and a pair of heads to test it. Then draw the graph.",
):
    weights = require_weights()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        get_scores = pickers.pick_measure(weights)
        summary = address.choose(
            st.radio, "Show each pair of layers by its", "summary", ["max", "mean"], horizontal=True
        )
    scores, code = get_scores()
    display.name_results(weights.name, {"measure": scores.measure})
    meaning = ": what unrelated heads score" if scores.baseline else ""
    st.caption(
        f"{MEASURES[scores.measure].sees} White is the baseline, {scores.baseline:.4f}{meaning}. "
        + " ".join(scores.notes)
    )
    layers = charts.layer_table(scores.values, scores.n_heads, summary)
    display.show_chart(
        charts.heatmaps(layers, scores.baseline, "layer"),
        "layers",
        layers,
        lambda pair: address.put(pair=pair),
    )

    st.subheader("Head by head", anchor=False)
    best = layers["id"][layers["score"].idxmax()]
    pair = address.choose(
        st.selectbox,
        "Layers",
        "pair",
        list(layers["id"].unique()),
        best,
        format_func=lambda pair: "Layer {} writes, layer {} reads".format(*pair.split(":")),
        width=280,
    )
    heads = charts.head_table(scores, *map(int, pair.split(":")))
    chart = charts.heatmaps(heads, scores.baseline, "head")
    display.show_chart(chart, "heads", heads, pickers.open_edge)

    st.subheader("Beside random heads", anchor=False)
    counts = charts.histogram_table(scores)
    display.show_chart(charts.histogram(counts, scores.baseline), "histogram", counts)

    st.subheader("The strongest edges", anchor=False)
    st.caption(f"Click a column to sort these. The download holds all {weights.arch.n_edges:,}.")
    table = edge_table(build_graph(scores, edges=display.MAX_ROWS)).drop(columns="strength")
    display.show_table(table, "scores", scores.frame)
    shown = "table.sort_values('excess', ascending=False)"
    display.show_code(code, table="scores.frame()", shown=shown, chart="circuits.chart(scores)")
    frame.link("graph", "Draw the graph")
