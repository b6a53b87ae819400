"""From prompts to a tested mechanism and its figure."""

from dataclasses import replace
from functools import partial

import streamlit as st

from circuits.dashboard import address, display, experiments, frame, reports
from circuits.dashboard.models import require_model
from circuits.dashboard.task_choice import require_task, show_task, show_task_check, task_source
from circuits.dashboard.text import sentence
from circuits.discovery import options as defaults

with frame.page(
    "report",
    "Report",
    "How does the model do this? Find the circuit by position, see what each group of heads does, "
    "and read the evidence. Then name the groups, and download the report.",
):
    model = require_model()
    size = defaults.search_prompts(address.get("task", "induction"), positions=True)
    task = require_task(model, size)
    setup = replace(experiments.chosen_setup(), source=task_source(size))
    experiment = experiments.Experiment(setup, model, task)
    show_task(task, setup.source, experiment.ablation)
    show_task_check(model, task, whole=False)
    display.name_results(model.name, experiment.about())
    with st.expander("Settings"), st.container(horizontal=True):
        number = partial(address.choose_number, st.number_input)
        searches = defaults.SEARCHES_ON_A_GPU * (model.device.type == "cuda")
        target, steps = defaults.REPORT_TARGET, defaults.STEPS_OF_A_FIGURE
        options: dict = {
            "target": number("KL recovered", "report_target", target, 0.01, 1.0),
            "edges": number("Pairs (0 for that target)", "pairs", 0, 0, 5000, step=50) or None,
            "steps": number("Steps", "report_steps", steps, 0, 5000, step=50),
            "stability": number("Searches for stability", "stability", searches, 0, 20),
            "ablation": experiment.ablation,
        }
    lines = [
        experiment.task_code(),
        "found = " + display.call("report", "model", "task", **options),
    ]
    code = ["import circuits", f"model = circuits.load({setup.request.name!r})", *lines]
    file_id, report = reports.require_report(
        experiment, options, [*code, 'found.save("report.html")']
    )

    for note in report.notes:
        st.warning(sentence(note))
    reports.offer_files(report)
    opened, whole = reports.show_figure(report)
    st.subheader("The groups", anchor=False)
    reports.show_group(file_id, report)
    with st.expander("All groups"):
        display.show_table(report.frame(), "groups")
    st.subheader("The evidence", anchor=False)
    reports.show_evidence(report)
    display.show_table(report.summary(), "figures")

    display.show_code(
        *lines, "print(found)", table="found.summary()", chart=f"found.chart({opened!r}, {whole})"
    )
    frame.link("ablate", "Test a claim of your own")
