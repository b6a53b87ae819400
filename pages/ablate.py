"""Any nodes and edges removed together, or only a circuit kept."""

import pandas as pd
import streamlit as st

import circuits
from circuits.ablation.generation import MAX_GENERATED
from circuits.ablation.removal import prompt_texts
from circuits.core.parts import parse_parts
from circuits.dashboard import address, display, experiments, frame, jobs, pickers
from circuits.dashboard.task_choice import show_task
from circuits.study import graph_files
from circuits.tasks.positions import position_names
from circuits.tasks.registry import TASKS

CONTINUED = 4  # prompts
WHOLE, OWN = "Everything else", "The task's own"

with frame.page(
    "ablate",
    "Ablate",
    "What does the model do without these parts? Remove any nodes and edges together, or keep only "
    "a circuit, and compare each prompt's metric and text.",
):
    experiment = experiments.require_experiment()
    model, task, study = experiment.model, experiment.task, experiment.setup.study
    show_task(task, experiment.setup.source, experiment.ablation)
    display.name_results(model.name, experiment.about())
    graphs = {WHOLE: WHOLE} | {
        name: each["name"] for name, each in study.index["graphs"].items() if each["name"]
    }
    with st.container(horizontal=True, vertical_alignment="bottom"):
        hint = "Nodes and edges, with spaces between: L9H9 MLP0 L8H6:L9H9:Q L9H9:logits@END."
        bound = address.bind("parts", address.get("parts") or pickers.selected() or "L0H0")
        typed = st.text_input("Remove", help=hint, **bound).replace(",", " ").split()
        hint = "The circuits are this study's reports, and the graphs opened on the Graph page."
        kept = address.choose(
            st.selectbox, "Keep", "keep", [*graphs], format_func=graphs.get, help=hint, width=260
        )
        options: dict = {"ablation": experiment.ablation}
        if experiment.ablation == "mean":
            over = address.choose(st.selectbox, "Mean over", "reference", [OWN, *TASKS], width=170)
            options["reference"] = None if over == OWN else over
    st.text(
        f"The task's positions: {', '.join(position_names(task))}. To remove nothing, type none."
    )
    parts = [str(part) for part in parse_parts([] if typed == ["none"] else typed)]
    keep = None if kept == WHOLE else graph_files.read(study, kept)
    key = experiment.setup.key(tuple(parts), kept, repr(options))

    result = (
        jobs.compute(
            ("ablate", *key),
            lambda _: circuits.ablate(model, parts, task, keep=keep, **options),
            "Ablate",
        )
        or jobs.halt()
    )
    for note in result.notes:
        st.warning(note)
    display.show_table(result.summary(), "means")
    display.show_chart(result.chart(), "ablated", result.frame())
    table = result.frame()
    for column in ("top_clean", "top_ablated"):
        table[column] = model.vocabulary.pieces(table[column].tolist())
    display.show_table(table, "prompts", result.frame())

    st.subheader("The text that follows", anchor=False)
    count = address.choose_number(
        st.number_input, "Tokens", "tokens", 8, 1, MAX_GENERATED, width=150
    )
    few = task.take(range(len(task))[:CONTINUED])

    def continued(_: jobs.Job) -> pd.DataFrame:
        # The mean is over the whole task, as it is above.
        own = {"reference": task} if options.get("reference", "") is None else {}
        how = {"remove": parts, "keep": keep, **options, **own}
        texts = {"prompt": prompt_texts(model, few)}
        texts["clean"] = circuits.generate(model, few, tokens=count)
        texts["ablated"] = circuits.generate(model, few, tokens=count, **how)
        return pd.DataFrame(texts)

    with frame.section():
        button = f"Continue the first {len(few)} prompts"
        if (texts := jobs.compute(("generate", count, *key), continued, button)) is not None:
            display.show_table(texts, "texts")

    file = {} if keep is None else {"keep": "circuit.json"}
    display.show_code(
        experiment.task_code(),
        *["# Save the circuit's graph as circuit.json."] * len(file),
        "found = " + display.call("ablate", "model", repr(parts), "task", **file, **options),
        table="found.frame()",
        chart="circuits.chart(found)",
    )
