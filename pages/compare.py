"""Two graphs: the edges that they share, and those where they differ."""

import streamlit as st

from circuits.dashboard import address, compared_graphs, display, frame, jobs
from circuits.dashboard.text import sentence
from circuits.graph.drawing import MAX_DRAWN
from circuits.reporting.exchange import DRAWN, Comparison, compare_graphs
from circuits.scores.measures import MEASURES


def show_boxes(result: Comparison) -> tuple[str, str]:
    """Returns the expressions for its table and its chart, as does `show_overlap`."""
    st.text(repr(result), width="stretch")
    display.show_chart(result.chart(), "comparison", result.boxes)
    display.show_table(result.boxes(), "boxes")
    return "both.boxes()", "both.chart()"


def show_overlap(result: Comparison) -> tuple[str, str]:
    table, count = result.frame(), DRAWN
    unit = "Nodes" if "node" in table else "Edges"
    with st.container(horizontal=True):
        st.metric(f"{unit} in both", f"{len(result.shared):,}")
        st.metric("Only in the first", f"{len(result.only_first):,}")
        st.metric("Only in the second", f"{len(result.only_second):,}")
        st.metric("Jaccard", f"{result.jaccard:.2f}", help="Those in both, over those in either.")
        st.metric("Heads in both", len(result.shared_heads))
    if unit == "Nodes":
        display.show_chart(result.chart(count), "comparison", table)
    elif len(table):
        most = max(DRAWN, min(len(table), MAX_DRAWN))
        label = "Strongest edges drawn"
        count = address.choose_number(st.slider, label, "compared", DRAWN, 5, most, width=260)
        display.show_network(chart := result.chart(count), "comparison")
        display.offer_figure(chart, "comparison", table.head(count))
        st.caption(
            "Width is an edge's strength beside the strongest of its own graph. Q enters a head at "
            "the top, K in the middle and V at the bottom."
        )
    display.show_table(table, "comparison")
    return "both.frame()", f"both.chart({count})"


with frame.page(
    "compare",
    "Compare two graphs",
    "Do two methods, tasks or tools find the same edges? Choose two of the study's reports and "
    "circuits, or a file such as one from EAP-IG, then look at where they differ.",
):
    sources = {}
    for side, column in zip(("first", "second"), st.columns(2), strict=True):
        with column:
            sources[side] = compared_graphs.pick_source(side)
    first, second = (compared_graphs.side_of(side, source) for side, source in sources.items())
    if first is None or second is None:
        st.info("Choose both graphs. The reports and circuits that you make are offered here.")
        jobs.halt()

    names = first.name, second.name
    display.name_results("", {"subject": f"{first.name[:18]} and {second.name[:18]}"})
    result = compare_graphs(first.graph, second.graph, names=names)
    by_boxes = result.of_reports and not address.switch(st.toggle, "Edge by edge", "by_edges")
    heads_only = not by_boxes and address.switch(st.toggle, "Only between heads", "heads_only")
    if heads_only:
        result = compare_graphs(first.graph, second.graph, heads_only=True, names=names)
    for note in result.notes:
        st.warning(sentence(note))
    table, chart = show_boxes(result) if by_boxes else show_overlap(result)
    options = {"heads_only": heads_only or None, "names": names}
    display.show_code(
        "# Download any of the study's own graphs as JSON, under the name that is given here.",
        "both = " + display.call("compare_graphs", first.code, second.code, **options),
        "print(both)",
        table=table,
        chart=chart,
        model=any(source in MEASURES for source in sources.values()),
    )
