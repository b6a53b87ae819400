"""Scores against effects: how far each measure can be trusted."""

import math

import streamlit as st

from circuits.ablation.verification import trust
from circuits.charts.ablation import scatter
from circuits.core.parts import KINDS
from circuits.dashboard import address, display, experiments, frame, pickers
from circuits.dashboard.jobs import compute
from circuits.dashboard.models import require_model


def use_threshold(threshold: float) -> None:
    address.put(source="scores", rule="threshold", threshold=round(threshold, 4), graph=None)
    frame.go_to("graph")


with frame.page(
    "Trust in the scores",
    "Do high scores mean real edges? Ablate every edge, and compare what changes in each reader "
    "with each measure's scores. Then take the best measure and threshold to the graph.",
):
    model = require_model()
    row = st.container(horizontal=True, vertical_alignment="bottom")
    experiment = experiments.pick_experiment(model, row)
    with row:
        text = pickers.calibration_text()
    result = compute(
        experiment.key("trust", repr(text)),
        lambda progress: trust(model, text=text, progress=progress, **experiment.options),
        "Ablate every edge and compare",
    )
    if result is None:
        st.stop()

    st.subheader("Each measure", anchor=False)
    st.caption(
        "The rank correlation of the scores with the change in the reader's output, and the share "
        "of the 100 highest scores that are among the 100 largest changes."
    )
    tabulate = result.frame
    table = compute(experiment.key("trust table", repr(text)), lambda _: tabulate())
    wide = table.pivot(index="measure", columns="kind").reindex(list(result.scores))
    wide = wide.reindex(columns=KINDS, level="kind")
    wide.columns = [f"{name.replace('_', ' ')}, {kind}" for name, kind in wide.columns]
    display.show_table(wide.round(2).reset_index(), "trust", result.frame)

    st.subheader("Score against effect", anchor=False)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        measure = address.choose(st.selectbox, "Measure", "measure", list(result.scores), width=170)
        suggested = result.suggested_threshold(measure)
        default = max(0.0, math.floor(1e4 * (suggested or 0.0)) / 1e4)
        threshold = address.choose_number(
            st.number_input,
            "Threshold on the excess",
            "threshold",
            default,
            0.0,
            100.0,
            format="%.4f",
            width=200,
        )
        st.button("Draw the graph at this threshold", on_click=use_threshold, args=(threshold,))
    if suggested is None:
        st.info(f"No edge changes its reader's output by {result.cutoff:.0%}, so none survives.")
    else:
        st.markdown(
            f"An edge *survives* if ablating it changes its reader's output by {result.cutoff:.0%} "
            f"or more. The threshold that best tells those from the rest is **{default:.4f}**."
        )
    for column, kept in zip(
        st.columns(3), result.survival(measure, threshold).itertuples(), strict=True
    ):
        share = f"{kept.survive:.0%}" if kept.edges else "none"
        column.metric(f"Survivors among the {kept.edges:,} {kept.kind} edges selected", share)
    points = result.points(measure)
    chart = scatter(points, measure, result.cutoff, threshold)
    display.show_chart(chart, "trust", points, pickers.open_edge)
    st.caption(
        "The highest edges on either axis, and a sample of the rest. Click one to verify it."
    )
    code = experiment.code("result", "trust", text=text)
    display.show_code(code, "result.frame()", f"result.chart({measure!r}, {threshold!r})")
