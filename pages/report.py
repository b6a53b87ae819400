"""The one place to work on a mechanism: its figure, and beside it whatever is clicked."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, display, frame, graph_view, report_choice, study_panel
from circuits.dashboard.report_inspector import Workbench, show_inspector
from circuits.dashboard.task_views import show_means
from circuits.dashboard.text import sentence
from circuits.dashboard.transfers import filename, offer_download
from circuits.graph.files import graph_bytes
from circuits.reporting.reports import Report
from circuits.study import contents, graph_files, reports
from circuits.study.task_source import TaskSource
from circuits.tasks.registry import TASKS


def offer_files(bench: Workbench) -> None:
    report, carry = bench.report, False

    def content() -> bytes:
        graph = report.graph
        return graph_bytes(graph_files.with_prompts(bench.study, graph) if carry else graph)

    page = "Download the report", lambda: report.html().encode(), "report.html", "text/html"
    offer_download(*page, type="primary")
    offer_download("Download its graph", content, "report.json", "application/json")
    carry = graph_view.offer_prompts(bench.study, report.graph)


def offer_undo(bench: Workbench) -> None:
    if step := reports.last_change(bench.study, bench.key):
        undo = frame.reporting(partial(reports.undo, bench.study, bench.key, step))
        st.button(f"Undo {sentence(step['what'][:40])}", "undo", on_click=undo)


def show_figure(bench: Workbench) -> str:
    """Returns the expression that draws it."""
    report, mark = bench.report, address.get("group")
    opened = [name for name in (address.get("opened") or "").split() if name in bench.groups]
    whole, drawing = address.get("slight") == "True", st.container()
    with st.container(horizontal=True, vertical_alignment="center"):
        every = " ".join(bench.groups)
        bound = address.bind("opened", bool(opened), lambda on: every if on else None)
        st.toggle("List every member", **bound)
        if "arrows" not in report.graph.graph:
            address.switch(st.toggle, "Draw the slightest groups too", "slight")
        drawn = report.graph, opened, whole
        if st.session_state.get("_figure", [None])[0] != drawn:  # laying it out takes a while
            st.session_state["_figure"] = drawn, report.chart(opened, whole)
        display.offer_figure(chart := st.session_state["_figure"][1], "mechanism", report.frame())
    with drawing:
        display.show_network(chart, "mechanism", mark, bench.select, own_size=True)
    return f"found.chart({opened!r}, {whole})"


def show_evidence(bench: Workbench) -> None:
    about = bench.report.graph.graph
    st.caption(
        f"On {about['n_held_out']} prompts unseen by the search and the choice of size, with 95% "
        "intervals."
    )
    for number, claim in enumerate(bench.report.claims(filename("report.json"))):
        name, finding = st.columns([1, 7])
        name.markdown(f"**{sentence(claim['name'])}**")
        finding.text(claim["text"], width="stretch")
        if repeat := claim["command"] or claim["python"]:
            finding.code(repeat, None, wrap_lines=True)
        if claim in about.get("own_claims", ()):
            less = partial(lambda gone, own: [x for x in own if x != gone], claim)
            unpin = partial(bench.change_claims, "the unpinning", less)
            name.button("Unpin", f"unpin_{number}", on_click=unpin, type="tertiary")
    show_means(bench.report.summary(), "figures")


def show_other_tasks(bench: Workbench) -> None:
    sources = {name: TaskSource(name) for name in TASKS}
    for item in contents.listed(bench.study, "task"):
        with suppress(InputError):
            sources = {item.name: TaskSource.of(bench.study, item.choices)} | sources

    def run_on(name: str) -> None:
        def make(report: Report) -> Report:
            assert report.experiment is not None
            return report.also(replace(sources[name].make(report.experiment.model), name=name))

        bench.rerun(f"the run on {name}", make)

    hint = "The task must have the figure's positions. Your own are written on the Task page."
    bound = address.show_value("also", None, run_on)
    st.selectbox("Run the figure on", sources, help=hint, width=300, **bound)
    if len(table := bench.report.frame("also")):
        show_means(table, "other-tasks")


with frame.page(
    "report",
    "Report",
    "How does the model do this? The figure is the circuit that was tested. Click into it.",
):
    with (tools := st.container(horizontal=True, vertical_alignment="center")):
        listing = st.container(width=300)
        options = report_choice.pick_settings()
        report_choice.offer_others()
    key = None
    try:
        with st.container():
            key, report = report_choice.require_report(options)
    finally:
        with listing:
            look = {"label_visibility": "collapsed", "placeholder": "The study's reports"}
            study_panel.pick_item("Reports", "report", key, **look)
    bench, about = Workbench(address.study(), key, report), report.graph.graph
    display.name_results(about["model"], about | {"measure": None, "titled": True})
    with tools:
        offer_files(bench)
        offer_undo(bench)
    with st.container():
        for note in report.notes:
            (st.warning if note in about.get("warnings", report.notes) else st.caption)(
                sentence(note)
            )
    with st.container(horizontal=True, key="graph_and_inspector", wrap=False):
        with st.container(key="mechanism"):
            chart = show_figure(bench)
        opened = "inspector_open" if address.get("group") else "inspector"
        with st.container(border=True, width=340, key=opened), frame.section():
            show_inspector(bench)
    with st.expander("The evidence"):
        show_evidence(bench)
    with st.expander("All boxes and arrows, and what they carry"):
        for table in ("groups", "arrows", "variables")[: 3 if bench.is_editable else 1]:
            if len(rows := report.frame(table)):
                show_means(rows, table)
    if bench.is_editable:
        with st.expander("Does it hold on other prompts?"):
            show_other_tasks(bench)
    display.show_code(
        "# Download its graph first. This made it:",
        *(f"#   {line}" for code in about.get("repeat", ()) for line in code.splitlines()),
        f"found = circuits.Report(circuits.load_graph({filename('report.json')!r}))",
        'print(*found.account(), sep="\\n")',
        table="found.summary()",
        chart=chart,
        model=False,
    )
