"""The circuit behind a task."""

from dataclasses import replace
from functools import partial

import streamlit as st

from circuits.charts.discovery import curve_chart
from circuits.dashboard import address, display, experiments, frame
from circuits.dashboard import discovery as parts
from circuits.dashboard.models import require_model
from circuits.dashboard.task_choice import require_task, show_task, show_task_check, task_source
from circuits.dashboard.text import sentence
from circuits.discovery.options import MAX_PROMPTS, STEPS, TARGET, search_prompts
from circuits.graph.queries import edge_table

with frame.page(
    "discover",
    "Discover a circuit",
    "Which edges make the model do this? Check that it can do the task, and run the search. Then "
    "remove or add edges to see what each is worth.",
):
    model = require_model()
    size = search_prompts(address.get("task", "induction"))
    task = require_task(model, size)
    setup = replace(experiments.chosen_setup(), source=task_source(size))
    experiment = experiments.Experiment(setup, model, task)
    show_task(task, setup.source, experiment.ablation)
    show_task_check(model, task, whole=False)
    with st.expander("Search settings, and earlier searches"), st.container(horizontal=True):
        number = partial(address.choose_number, st.number_input)
        options: dict = {
            "target": number("KL to recover", "target", TARGET, 0.01, 1.0, step=0.05),
            "steps": number(
                "Steps (0 for a quick answer)", "search_steps", STEPS, 0, 5000, step=50
            ),
            "max_prompts": number("Most prompts", "max_prompts", MAX_PROMPTS, 2, 10_000),
            "ablation": experiment.ablation,
        }
        parts.pick_earlier_search()
    search, found = parts.require_search(experiment, options)

    st.subheader("How much each size explains", anchor=False)
    about = found.graphs[found.size].graph
    where = "held out from the search" if found.held_out else "that the search saw"
    st.caption(
        f"Each circuit is run with every other edge ablated ({experiment.ablation}), on "
        f"{len(found.judged_rows)} prompts {where}. Go by KL recovered: faithfulness passes 1 when "
        "opposing heads are left out."
    )
    for note in about.get("notes", ()):
        st.warning(sentence(note))
    plot = st.container()

    st.subheader("The circuit", anchor=False)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        size = parts.pick_size(search, found)
        edits = parts.pick_edits(search, found, size)
    with plot:
        display.show_chart(curve_chart(found.curve, size), "curve", found.curve)
    circuit = parts.edited(experiment, search, found, size, edits)
    parts.show_figures(circuit, found.graphs[size], edits)
    parts.show_circuit(experiment, circuit, edits)
    with st.expander("Its edges"):
        display.show_table(edge_table(circuit).drop(columns="strength"), "circuit-edges")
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
            **edits,
        ),
        "print(circuit)",
        "circuits.save_graph(circuit.graph, 'circuit.json')",
        table="found.frame()",
        chart="circuits.chart(found)",
    )
    frame.link("patching", "See where in the prompt it happens")
