"""Two graphs: the edges that they share, and those where they differ."""

import streamlit as st

from circuits.dashboard import address, compared_graphs, display, frame, jobs
from circuits.dashboard.text import sentence
from circuits.graph.drawing import MAX_DRAWN
from circuits.reporting.exchange import DRAWN, compare_graphs
from circuits.scores.measures import MEASURES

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

    with st.container(horizontal=True, vertical_alignment="bottom", gap="large"):
        most = max(DRAWN, min(len(first.graph.edges) + len(second.graph.edges), MAX_DRAWN))
        count = address.choose_number(
            st.slider, "Strongest edges drawn", "compared", DRAWN, 5, most, width=260
        )
        heads_only = address.switch(st.toggle, "Only edges between heads", "heads_only")
    names = first.name, second.name
    display.name_results("", {"subject": f"{first.name[:18]} and {second.name[:18]}"})
    result = compare_graphs(first.graph, second.graph, heads_only=heads_only, names=names)
    for note in result.notes:
        st.warning(sentence(note))
    with st.container(horizontal=True):
        st.metric("Edges in both", f"{len(result.shared):,}")
        st.metric("Only in the first", f"{len(result.only_first):,}")
        st.metric("Only in the second", f"{len(result.only_second):,}")
        st.metric("Jaccard", f"{result.jaccard:.2f}", help="Edges in both, over edges in either.")
        st.metric("Heads in both", len(result.shared_heads))

    table = result.frame()
    if len(table):
        display.show_network(chart := result.chart(count), "comparison")
        display.offer_figure(chart, "comparison", table.head(count))
        st.caption(
            "Width is an edge's strength beside the strongest of its own graph. Q enters a head at "
            "the top, K in the middle and V at the bottom."
        )
    display.show_table(table, "comparison")
    options = {"heads_only": heads_only or None, "names": names}
    display.show_code(
        "# Download any of the study's own graphs as JSON, under the name that is given here.",
        "both = " + display.call("compare_graphs", first.code, second.code, **options),
        "print(both)",
        table="both.frame()",
        chart=f"both.chart({count})",
        model=any(source in MEASURES for source in sources.values()),
    )
