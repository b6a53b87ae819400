"""Which report the page shows: one of the study's, a file, the example, or one to be made."""

from dataclasses import replace
from functools import partial
from importlib import resources
from typing import Any

import streamlit as st

import circuits
from circuits.charts.export import chart_spec
from circuits.dashboard import address, display, experiments, jobs, study_panel, transfers
from circuits.dashboard.experiments import Experiment
from circuits.dashboard.interventions import Scene
from circuits.dashboard.models import require_model
from circuits.dashboard.task_choice import require_task, show_task, show_task_check, task_source
from circuits.discovery import options as defaults
from circuits.graph.build import check_same_model
from circuits.models.presets import short_name
from circuits.reporting.reports import Report
from circuits.study import contents, reports, searches
from circuits.study.study import graph_id
from circuits.study.task_source import TaskSource

_SETTINGS = {  # `report`'s options, and their names in the address
    "boxes": "boxes",
    "arrows": "arrows",
    "target": "report_target",
    "edges": "pairs",
    "steps": "report_steps",
    "stability": "stability",
}
_RELEASED = {"target": 0.85, "edges": None, "steps": 400, "stability": 0}  # 08b3010's defaults


def pick_settings() -> dict[str, Any]:
    """Those of `report`'s options that the user has set."""

    def pick(label: str, name: str, default: Any, least: Any, most: Any, **look: Any) -> None:
        choice = _SETTINGS[name]
        if address.get(choice) not in (None, "0" * (name == "edges")):
            options[name] = address.number(choice, default or least, least, most)
        st.number_input(
            label, least, most, **look, **address.bind(choice, options.get(name, default))
        )

    options: dict[str, Any] = {}
    with st.popover("Settings"):
        st.caption("Other settings make another report. This one stays in the list.")
        pick("Most boxes", "boxes", defaults.MOST_BOXES, 2, defaults.LARGEST_FIGURE[0])
        pick("Most arrows", "arrows", defaults.MOST_ARROWS, 2, defaults.LARGEST_FIGURE[1])
        pick("KL to recover", "target", defaults.REPORT_TARGET, 0.01, 1.0)
        pick("Steps of learning", "steps", None, 0, 5000, placeholder="automatic", step=10)
        pick("Searches for stability", "stability", None, 0, 20, placeholder="automatic")
        hint = "Searches edge by edge for this many (edge, position) pairs, which is slower."
        pick("Pairs", "edges", None, 1, 5000, placeholder="none", step=50, help=hint)
    usual = {"boxes": defaults.MOST_BOXES, "arrows": defaults.MOST_ARROWS}
    return {name: value for name, value in options.items() if value != usual.get(name)}


def offer_others() -> None:
    def take(name: str, data: bytes) -> None:
        _open(reports.keep_file(address.study(), name, data))

    with st.popover("Open"):
        st.button("The saved example: GPT-2's IOI", on_click=open_example)
        transfers.offer_upload("A report's graph, as JSON", "report", take)


def open_example() -> None:
    """From a callback. The study gets a copy of its own, to edit."""
    data = resources.files("circuits.dashboard").joinpath("example.json").read_bytes()
    _open(reports.keep_file(address.study(), study_panel.EXAMPLE, data))


def _open(key: str) -> None:
    if item := contents.find(address.study(), "report", key):
        study_panel.open_item(item)


def require_report(options: dict[str, Any]) -> tuple[str, Report]:
    """The chosen report, or else the one with these settings. Halts the page until there is one."""
    study, chosen = address.study(), address.get("report")
    if chosen and (report := reports.read(study, chosen)):
        return chosen, report
    if chosen:
        st.warning("The report that this link refers to is not in this study.")
    if not address.get("model"):
        st.button("See a saved example: GPT-2's IOI", on_click=open_example, type="primary")
    model = require_model()
    size = defaults.search_prompts(address.get("task", "induction"), positions=True)
    task = require_task(model, size)
    setup = replace(experiments.chosen_setup(), source=task_source(size))
    experiment = Experiment(setup, model, task)
    options = options | {"ablation": experiment.ablation}
    key, earlier = (
        graph_id(f"report {searches.search_id(model.fingerprint, task, each)}")
        for each in (options | {"variables": task.variables_digest}, _RELEASED | options)
    )
    if report := reports.read(study, key):
        return key, report
    if report := reports.read(study, earlier):  # a link from that release, or its settings
        st.caption("An earlier release made this report. A new one draws exactly what it tests.")
        _offer_search(experiment, key, options, "Make it anew")
        return earlier, report
    show_task(task, setup.source, experiment.ablation)
    show_task_check(model, task, whole=False)
    _offer_search(experiment, key, options, "Make the report")
    return jobs.halt()


def _offer_search(experiment: Experiment, key: str, options: dict[str, Any], button: str) -> None:
    model, setup = experiment.model, experiment.setup

    def run(job: jobs.Job) -> None:
        draft = partial(setattr, job, "preview")
        found = circuits.report(model, experiment.task, on_draft=draft, **options)
        task, loading = experiment.task_name(), display.call("load", repr(setup.request.name))
        making = display.call("report", "model", "task", **options) + '.save("report.html")'
        code = ["import circuits", f"model = {loading}", experiment.task_code(), making]
        found.graph.graph.update(task=task, repeat=code)
        choices = setup.source.or_example(model).choices(setup.study) | {
            "model": setup.request.name
        }
        choices |= {_SETTINGS.get(name, name): str(value) for name, value in options.items()}
        own = [f"{value} {name}" for name, value in options.items() if name != "ablation"]
        name = ", ".join([f"Report of {short_name(model.name)} on {task}", *own])
        reports.keep(setup.study, key, found, name, choices)

    def show_draft(chart: Any) -> None:
        st.vega_lite_chart(chart_spec(chart), width="content")

    title = f"Reporting on {setup.source.describe()}"
    jobs.action(("report", setup.study.id, key), run, button, title, show_draft)


def require_scene(key: str, report: Report) -> Scene:
    """The report's own model and test prompts, whatever the sidebar says. Halts until they load."""
    study, about = address.study(), report.graph.graph
    if (origin := reports.origin(study, key)) is None:
        st.info("The prompts behind this report are not in this study, so it cannot be run here.")
        jobs.halt()
    if origin.get("model") != address.get("model"):
        st.button("Use its model", on_click=lambda: address.reopen(origin, report=key))
        jobs.halt()
    model, source = require_model(), TaskSource.of(study, origin)
    check_same_model(report.graph, model.name, model.fingerprint)
    setup = replace(experiments.chosen_setup(), source=source, ablation=about["ablation"])
    experiment = Experiment(setup, model, require_task(model, source=source))
    if "test_rows" not in about:
        return Scene(experiment, experiment.task)
    return Scene(experiment, report.held_out(experiment.task), "found.held_out(task)")
