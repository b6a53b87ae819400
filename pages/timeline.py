"""Loss, behaviour and scores over a model's checkpoints."""

import streamlit as st

from circuits.dashboard import address, display, frame, jobs, timelines
from circuits.dashboard.text import literal, sentence
from circuits.graph.experiments import describe_experiment
from circuits.graph.queries import edge_table
from circuits.tasks.registry import LEFT_OUT
from circuits.training.timeline import Timeline


def one_step(timeline: Timeline, code: list[str]) -> None:
    steps = list(timeline.checkpoints)
    step = address.option("timeline_step", steps, steps[-1])
    if len(steps) > 1:
        st.select_slider("Step", steps, **address.bind("timeline_step", step))
    name = timeline.checkpoints[step]
    if address.get("model") == name:
        st.success(f"{literal(name)} is the current model.")
        frame.link("scores", "See its scores")
    else:
        st.button("Use as the current model", on_click=timelines.use_model, args=(name,))
    if timeline.edge is not None:
        st.caption(
            "Edges that outscore random heads, on one layout and scale. Click one to follow."
        )
        edges = edge_table(timeline.graph(step))
        chart = timeline.chart(step)
        display.show_network(chart, "step-graph", str(timeline.edge), timelines.follow)
        display.offer_figure(chart, "step-graph", edges)
    display.show_code(
        *code,
        *([f"graph = timeline.graph({step})"] if timeline.edge else []),
        f"model = circuits.load(timeline.checkpoints[{step}])",
        table="timeline.frame().merge(timeline.edge_frame(), 'left', 'step')",
        chart="circuits.chart(timeline)",
        model=False,
    )


with frame.page(
    "timeline",
    "Timeline",
    "When does a circuit appear, and do the scores see it coming? Compare the scores with what the "
    "heads do, then step through the graph and open any checkpoint.",
):
    run, options = timelines.pick_timeline()
    if (built := timelines.cached_timeline(run, options)) is None:
        st.caption("Each result is saved as it comes. A hub model downloads every checkpoint.")
        jobs.halt()

    timeline, code = built
    st.markdown(timeline.summary())
    table = timeline.frame().merge(timeline.edge_frame(), "left", "step")
    record = timeline.points[-1].ablation or {}
    display.name_results(run, {"measure": timeline.measure})
    display.count_left_out({name: record[name] for name in LEFT_OUT if name in record})
    display.show_chart(timeline.chart(), "timeline", table)
    ablated = f" The edge is ablated on {sentence(describe_experiment(record))}." if record else ""
    st.caption(
        f"Loss is on {timeline.points[-1].text}.{ablated} Distrust a high score while the "
        "effective rank is near 1 and ablating the edge does nothing."
    )
    with st.expander("The numbers"):
        display.show_table(table, "timeline")
        display.show_table(timeline.head_frame(), "timeline-heads")

    st.subheader("One step at a time", anchor=False)
    one_step(timeline, code)
