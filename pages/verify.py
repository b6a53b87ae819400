"""One edge, ablated: its verdict, what changes in the reader, and the controls."""

import streamlit as st

from circuits.dashboard import address, display, experiments, frame, pickers, verdict_view
from circuits.dashboard.jobs import compute
from circuits.dashboard.models import require_model
from circuits.explain.verbs import edge_share

SCOPES = {"edge": "Only this edge", "head": "The whole writer"}

with frame.page(
    "Verify an edge",
    "Is this edge real? Take the writer's output away from the reader, and see whether the reader "
    "and the task notice. The verdict is kept on the graph.",
):
    model = require_model()
    row = st.container(horizontal=True, vertical_alignment="bottom")
    with row:
        edge = pickers.pick_edge(model)
        scope = address.choose(
            st.selectbox, "Ablate", "scope", list(SCOPES), format_func=SCOPES.get, width=190
        )
    experiment = experiments.pick_experiment(model, row)
    clicked = st.session_state.pop("asked_for", None) == str(edge)
    result = experiments.verify(experiment, edge, scope, None if clicked else "Verify")
    if result is None:
        st.stop()

    share = compute(
        experiment.key("share", edge), lambda _: edge_share(model, edge, experiment.task)
    )
    verdict_view.show_verdict(result, edge, share)
    with st.container(horizontal=True):
        frame.link("graph", "Back to the graph")
        frame.link("edge", "What does this edge carry?")
        frame.link("head", "What does its reader do?")

    st.subheader(f"Where {edge.reader} attends", anchor=False)
    verdict_view.show_patterns(result)
    with st.expander("Every quantity, with its standard error"):
        display.show_table(result.frame(), "verification")

    st.subheader(f"Control: {edge.reader}'s other writers", anchor=False)
    st.caption(f"The same ablation of each head, in {edge.reader}'s {edge.kind} input alone.")
    verdict_view.show_controls(experiments.controls(experiment, edge, "edge", None), edge)

    st.subheader(f"{edge.reader} without each earlier head", anchor=False)
    st.caption(
        "Each head in turn is ablated for everything downstream, so paths through others count."
    )
    table = experiments.controls(experiment, edge, "head", "Ablate each earlier head")
    if table is not None:
        verdict_view.show_each_head(table, result, edge)

    code = experiment.code("result", "verify", repr(str(edge)), scope=scope, controls=True)
    display.show_code(code, "result.frame(), result.controls", "circuits.chart(result)")
