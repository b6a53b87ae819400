"""The circuit behind a task."""

from functools import partial

import streamlit as st

from circuits.charts.discovery import curve_chart
from circuits.dashboard import address, display, frame
from circuits.dashboard import discovery as parts
from circuits.dashboard.models import model_key, require_model
from circuits.dashboard.task_picker import pick_task, show_task_check, task_code
from circuits.dashboard.text import sentence
from circuits.discovery.options import MAX_PROMPTS, STEPS, TARGET, search_prompts
from circuits.discovery.verbs import discover
from circuits.graph.queries import edge_table

with frame.page(
    "Discover a circuit",
    "Which edges make the model do this? Choose a task, check that the model can do it, and run "
    "the search. Then remove or add edges to see what each is worth.",
):
    model = require_model()
    task = pick_task(model, search_prompts(address.get("task", "induction")))
    show_task_check(model, task)
    with st.expander("Search settings"), st.container(horizontal=True):
        number = partial(address.choose_number, st.number_input)
        options: dict = {
            "target": number("KL to recover", "target", TARGET, 0.01, 1.0, step=0.05),
            "steps": number(
                "Steps (0 for a quick answer)", "search_steps", STEPS, 0, 5000, step=50
            ),
            "max_prompts": number("Most prompts", "max_prompts", MAX_PROMPTS, 2, 10_000),
        }
    key = "discover", model_key(model), task.name, task.digest, repr(options)
    found = parts.run_search(key, partial(discover, model, task, **options))
    if found is None:
        st.caption("On GPT-2 and two cores: a quick answer in half a minute, the rest in a few.")
        st.stop()
    result, shortlist = found

    st.subheader("How much each size explains", anchor=False)
    where = "held out from the search" if result.held_out else "that the search saw"
    st.caption(
        f"Each circuit is run with every other edge ablated, on {len(result.judged_on)} prompts "
        f"{where}. Go by KL recovered: faithfulness passes 1 when opposing heads are left out."
    )
    for note in result.notes:
        st.warning(sentence(note))
    plot = st.container()

    st.subheader("The circuit", anchor=False)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        size = parts.pick_size(key, result)
        edits = parts.pick_edits(result.graphs[size], shortlist)
    with plot:
        display.show_chart(curve_chart(result.curve, size), "curve", result.curve)
    circuit = parts.edited(model, key, result, size, edits)
    parts.show_figures(circuit, parts.edited(model, key, result, size, {}))
    parts.show_circuit(model, circuit.graph)
    with st.expander("Its edges"):
        display.show_table(edge_table(circuit.graph).drop(columns="strength"), "circuit-edges")
    with st.expander("The shortlist"):
        display.show_table(shortlist, "ranking")

    graph = f"found.graphs[{size}]"
    display.show_code(
        task_code(),
        "found = " + display.call("discover", "model", "task", **options),
        "circuits.chart(found)",
        "circuit = " + display.call("evaluate_circuit", "model", graph, "found.judged_on", **edits),
        "circuits.save_graph(circuit.graph, 'circuit.json')",
    )
    frame.link("patching", "See where in the prompt it happens")
