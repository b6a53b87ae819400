"""The parts of the report page: the job, the figure, and the user's names for its groups."""

from functools import partial
from typing import Any

import streamlit as st

import circuits
from circuits.charts.export import chart_spec
from circuits.dashboard import address, display, jobs, transfers
from circuits.dashboard.experiments import Experiment
from circuits.graph.files import graph_bytes
from circuits.reporting.reports import Report
from circuits.reporting.sentences import estimate
from circuits.study import graph_files, reports, searches
from circuits.study.study import graph_id


def require_report(
    experiment: Experiment, options: dict[str, Any], code: list[str]
) -> tuple[str, Report]:
    """The study's report with these settings, and its id. Halts the page until there is one."""
    model, task, study = experiment.model, experiment.task, experiment.setup.study
    file_id = graph_id(f"report {searches.search_id(model.fingerprint, task, options)}")
    file_id = address.get("report") or file_id
    if file_id in study.index["graphs"] and (graph := graph_files.read(study, file_id)):
        return file_id, Report(graph)

    def run(job: jobs.Job) -> None:
        show = partial(setattr, job, "preview")
        found = circuits.report(model, task, on_draft=show, **options)
        name = experiment.task_name()
        found.graph.graph.update(task=name, repeat=code)
        reports.keep(study, file_id, found, f"Report of {model.name} on {name}", {})

    title = f"Reporting on {experiment.setup.source.describe()}"
    jobs.action(("report", study.id, file_id), run, "Make the report", title, _show_draft)
    st.caption("On GPT-2 and two cores: a first figure in half a minute, and the rest in four.")
    return jobs.halt()


def _show_draft(chart: Any) -> None:
    st.vega_lite_chart(chart_spec(chart), width="content")


def offer_files(report: Report) -> None:
    with st.container(horizontal=True):
        page = "Download the report", lambda: report.html().encode(), "report.html", "text/html"
        transfers.offer_download(*page, type="primary")
        content = partial(graph_bytes, report.graph)
        transfers.offer_download("Download its graph", content, "report.json", "application/json")


def show_figure(report: Report) -> tuple[list[str], bool]:
    """A click opens a group into its heads, or closes it. Returns how the figure is drawn."""
    groups = {group["id"]: group for group in report.graph.graph["groups"]}
    opened = [name for name in (address.get("opened") or "").split() if name in groups]

    def toggle(name: str) -> None:
        if name in groups:
            address.put(opened=" ".join(sorted({*opened} ^ {name})) or None, group=name)

    whole = address.switch(st.toggle, "Draw the slightest groups too", "slight")
    display.show_chart(report.chart(opened, whole), "mechanism", report.frame(), toggle)
    st.caption("Click a group to open it into its heads, and one of those to close it again.")
    return opened, whole


def show_group(file_id: str, report: Report) -> None:
    """One group's measurements, with boxes for the user's own name for it and for its role."""
    groups = {group["id"]: group for group in report.graph.graph["groups"]}
    if not groups:
        return
    labels = {name: f"{name}: {group['name']}, at {group['at']}" for name, group in groups.items()}
    study = address.study()

    def rename(field: str, text: str) -> None:
        given = text.strip() or group.get(f"measured_{field}", group[field])
        words = {f"{field}s": {group["id"]: given}}
        reports.change(study, file_id, "rename", lambda stored: stored.rename(**words))

    with st.container(horizontal=True, vertical_alignment="bottom"):
        chosen = address.choose(
            st.selectbox, "Group", "group", [*groups], format_func=labels.get, width=300
        )
        group = groups[chosen]
        for field, width in (("name", 220), ("role", 560)):
            bound = address.show_value(f"group_{field}", group[field], partial(rename, field))
            st.text_input(
                field.title(), width=width, help="Clear it to get the measured one back.", **bound
            )
    change = estimate(group["removed"]["kl_recovered"], signed=True)
    st.text(f"{' '.join(group['members'])}. Without it, the KL recovered changes by {change}.")
    for name in group["members"]:
        for role in report.graph.nodes[name].get("roles", ()):
            if role["at"] == group["at"]:
                st.text(f"{name}: {role['role']}; direct effect {estimate(role['direct'], True)}.")


def show_evidence(report: Report) -> None:
    count = report.graph.graph["n_held_out"]
    st.caption(
        f"On {count} prompts unseen by the search and the choice of size, with 95% intervals."
    )
    for claim in report.claims():
        left, right = st.columns([1, 7])
        left.markdown(f"**{claim['name']}**")
        right.text(claim["text"], width="stretch")
