"""Scores against effects: how far each measure can be trusted."""

import math

import streamlit as st

from circuits.ablation.trust import trust
from circuits.charts.ablation import scatter
from circuits.core.parts import KINDS
from circuits.dashboard import address, display, experiments, frame, jobs, pickers
from circuits.dashboard.task_choice import show_task


def use_threshold(threshold: float) -> None:
    """Every narrowing is dropped, so that the graph holds the edges that were counted here."""
    narrowing = dict.fromkeys(("graph", "distance", "kinds", "top_k", "first", "last", "focus"))
    address.put(source="scores", rule="threshold", threshold=threshold, **narrowing)
    frame.go_to("graph")


with frame.page(
    "trust",
    "Trust in the scores",
    "Do high scores mean real edges? Ablate every edge, and compare what changes in each reader "
    "with each measure's scores. Then take the best measure and threshold to the graph.",
):
    experiment = experiments.require_experiment()
    model, setup = experiment.model, experiment.setup
    show_task(experiment.task, setup.source, experiment.ablation)
    display.name_results(model.name, experiment.about())
    with st.container(horizontal=True):
        with st.popover("Cut-offs"):
            experiments.pick_cutoffs()
        text = pickers.calibration_text()
    result = jobs.compute(
        setup.key("trust", setup.cutoffs, repr(text)),
        lambda _: trust(model, text=text, **experiment.options),
        "Ablate every edge and compare",
    )
    if result is None:
        jobs.halt()

    st.subheader("Each measure", anchor=False)
    has_top = model.arch.n_edges > 100 * len(KINDS)  # or the top 100 would be every edge
    top = ", and the share of the 100 highest scores that are among the 100 largest changes"
    st.caption(
        f"The rank correlation of the scores with the change in the reader's output{top * has_top}."
    )
    tabulate = result.frame
    table = jobs.compute(setup.key("trust table", setup.cutoffs, repr(text)), lambda _: tabulate())
    wide = table.pivot(index="measure", columns="kind").reindex(list(result.scores))
    wide = wide.reindex(columns=KINDS, level="kind")
    wide = wide if has_top else wide[["spearman"]]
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
        share = f"{kept.survive:.0%} of {kept.edges:,}" if kept.edges else "none selected"
        column.metric(f"Selected {kept.kind} edges that survive", share)
    points = result.points(measure)
    chart = scatter(points, measure, result.cutoff, threshold)
    display.show_chart(chart, "trust", points, pickers.open_edge)
    st.caption(
        "The highest edges on either axis, and a sample of the rest. Click one to verify it."
    )
    display.show_code(
        experiment.task_code(),
        f"result = {experiment.code('trust', text=text)}",
        f"print(result.survival({measure!r}, {threshold!r}))",
        table="result.frame()",
        chart=f"result.chart({measure!r}, {threshold!r})",
    )
