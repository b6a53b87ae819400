"""The circuit behind a task."""

from dataclasses import replace
from functools import partial

import streamlit as st

from circuits.ablation.removal import prompt_texts
from circuits.charts.discovery import curve_chart
from circuits.dashboard import address, display, experiments, frame, study_panel
from circuits.dashboard import discovery as parts
from circuits.dashboard.display import Code
from circuits.dashboard.models import require_model
from circuits.dashboard.task_choice import require_task, show_task, show_task_check, task_source
from circuits.discovery.options import MAX_PROMPTS, TARGET, UNITS, default_steps, search_prompts

with frame.page(
    "discover",
    "Discover a circuit",
    "Which edges, or nodes, make the model do this? Check that it can do the task, and search. "
    "Then remove or add some to see what each is worth.",
):
    model = require_model()
    hint = "Keeps each edge only at the task's named positions that need it."
    with st.container(horizontal=True, vertical_alignment="center", gap="large"):
        look: dict = {"format_func": "{}s".format, "horizontal": True}
        unit = address.choose(st.radio, "A circuit of", "unit", UNITS, **look)
        by_position = unit == "edge" and address.switch(
            st.toggle, "By position", "positions", help=hint
        )
    size = search_prompts(address.get("task", "induction"), by_position or unit != "edge")
    task = require_task(model, size)
    setup = replace(experiments.chosen_setup(), source=task_source(size))
    experiment = experiments.Experiment(setup, model, task)
    show_task(task, setup.source, experiment.ablation)
    display.name_results(model.name, experiment.about())
    show_task_check(model, task, whole=False)
    with st.expander("Search settings, and earlier searches"), st.container(horizontal=True):
        number = partial(address.choose_number, st.number_input)
        steps = default_steps(None, by_position, unit)
        options: dict = {
            "target": number("KL to recover", "target", TARGET, 0.01, 1.0, step=0.05),
            "steps": number(
                "Steps (0 for a quick answer)", "search_steps", steps, 0, 5000, step=50
            ),
            "max_prompts": number("Most prompts", "max_prompts", MAX_PROMPTS, 2, 10_000),
            "ablation": experiment.ablation,
        }
        options |= {"positions": True} if by_position else {}
        options |= {} if unit == "edge" else {"unit": unit}
        study_panel.pick_item("Circuits found before", "circuit")
    search, found = parts.require_search(experiment, options)

    st.subheader("How much each size explains", anchor=False)
    where = "held out from the search" if found.held_out else "that the search saw"
    st.caption(
        f"Each circuit is run with every other {unit} ablated ({experiment.ablation}), on "
        f"{len(found.judged_rows)} prompts {where}. Go by KL recovered: faithfulness passes 1 when "
        "opposing heads are left out."
    )
    plot = st.container()

    st.subheader("The circuit", anchor=False)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        size = parts.pick_size(search, found)
        edits = parts.pick_edits(search, found, size)
    with plot:
        display.show_chart(curve_chart(found.curve, size, unit), "curve", found.curve)
    circuit = parts.edited(experiment, search, found, size, edits)
    judged = prompt_texts(model, task.take(found.judged_rows))
    parts.show_figures(circuit, found.graphs[size], edits, judged)
    parts.show_circuit(experiment, circuit, edits)
    with st.expander(f"Its {unit}s"):
        display.show_table(parts.parts_table(circuit), f"circuit-{unit}s")
    with st.expander("The shortlist"):
        display.show_table(found.shortlist, "ranking")

    graph = f"found.graphs[{size}]"
    display.show_code(
        experiment.task_code(),
        "found = " + display.call("discover", "model", "task", **options),
        "circuit = "
        + display.call(
            "evaluate_circuit",
            "model",
            graph,
            "found.judged_on",
            ablation=experiment.ablation,
            reference=Code("task") if experiment.ablation == "mean" else None,
            **edits,
        ),
        "print(circuit)",
        "circuits.save_graph(circuit.graph, 'circuit.json')",
        table="found.frame()",
        chart="circuits.chart(found)",
    )
    frame.link("patching", "See where in the prompt it happens")
