"""One edge, ablated: its verdict, what changes in the reader, and the controls."""

import streamlit as st

from circuits.core.parts import Part
from circuits.dashboard import address, display, experiments, frame, jobs, pickers, verdict_view
from circuits.dashboard.task_choice import show_task
from circuits.explain.edge_share import edge_share

SCOPES = {"edge": "Only this edge", "head": "The whole writer"}

with frame.page(
    "verify",
    "Verify an edge",
    "Is this edge real? Take the writer's output away from the reader, and see whether the reader "
    "and the task notice. The verdict is kept on the graph.",
):
    experiment = experiments.at_chosen_position(experiments.require_experiment())
    model, setup, task = experiment.model, experiment.setup, experiment.task
    with st.container(horizontal=True, vertical_alignment="bottom"):
        edge = pickers.pick_edge(model)
        experiments.pick_position(experiment)
        scope = address.choose(
            st.selectbox, "Ablate", "scope", list(SCOPES), format_func=SCOPES.get, width=190
        )
        with st.popover("Cut-offs"):
            experiments.pick_cutoffs()
    show_task(task, setup.source, experiment.ablation)
    display.name_results(model.name, experiment.about(scope=scope))
    if record := experiment.found(edge, scope):
        verdict_view.show_verdict(record, setup.cutoffs)
    one_pass, asked = experiments.pass_seconds(model, setup, task), address.was_asked_for("verify")
    result = experiments.verify(setup, edge, scope, record, one_pass, asked)
    if result is None:
        jobs.halt()

    share = None
    if edge.between_heads and setup.position is None:  # a share is of all positions
        share = jobs.compute(setup.key("share", edge), lambda _: edge_share(model, edge, task))
    verdict_view.show_figures(result, edge, share)
    with st.container(horizontal=True):
        frame.link("graph", "Back to the graph")
        if edge.between_heads:
            frame.link("edge", "What does this edge carry?")
        if edge.reader.is_head:
            frame.link("head", "What does its reader do?")

    if result.pattern_clean is not None:
        st.subheader(f"Where {edge.reader} attends", anchor=False)
        verdict_view.show_patterns(result)
    else:
        display.show_chart(result.chart(), "prompts", result.frame())
    with st.expander("Every quantity, with its standard error"):
        display.show_table(result.frame(), "verification")

    st.subheader(f"Control: {edge.reader}'s other writers", anchor=False)
    st.caption(f"The same ablation of each earlier writer, in this input of {edge.reader} alone.")
    quick = edge.between_heads and one_pass < experiments.QUICK_SECONDS
    with frame.section(), display.results_of(model.name, experiment.about()):
        button = None if quick else "Ablate each other writer"
        if (table := experiments.controls(experiment, edge, "edge", button)) is not None:
            verdict_view.show_controls(table, edge)

    if edge.between_heads:
        st.subheader(f"{edge.reader} without each earlier head", anchor=False)
        st.caption("Each head in turn is ablated for everything downstream, so all paths count.")
        table = experiments.controls(experiment, edge, "head", "Ablate each earlier head")
        if table is not None:
            display.name_results(model.name, experiment.about(scope="head"))
            verdict_view.show_each_head(table, result, edge)

    part = repr(str(Part(edge, setup.position)))
    display.show_code(
        experiment.task_code(),
        f"result = {experiment.code('verify', part, scope=scope, controls=True)}",
        "print(result, result.controls)",
        table="result.frame()",
        chart="circuits.chart(result)",
    )
