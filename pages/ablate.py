"""Any parts removed, swapped, steered or scaled together, or only a circuit kept."""

from dataclasses import replace

import streamlit as st

from circuits.dashboard import address, display, experiments, frame, interventions, pickers
from circuits.dashboard.display import Code
from circuits.dashboard.interventions import CHANGES, Change, Scene
from circuits.dashboard.task_choice import show_task
from circuits.dashboard.task_views import show_means
from circuits.dashboard.transfers import slug
from circuits.study import contents, reports, searches
from circuits.tasks.positions import position_names
from circuits.tasks.registry import TASKS

WHOLE, OWN = "Everything else", "The task's own"
HINT = (
    "With spaces between: a head L9H9, MLP0, a neuron L10N7, the stream resid6, an edge "
    "L8H6:L9H9:Q, or a box of the report by its name or id. A part may end in a position: @END."
)


def pick_parts(scene: Scene, how: str) -> list[str]:
    boxes = reports.boxes(
        address.study(), scene.experiment.model.fingerprint, address.get("report")
    )
    mark = address.get("group") or ""  # what was last clicked in the figure
    default = mark if mark in boxes or "@" in mark else pickers.selected()
    bound = address.bind("parts", address.get("parts") or default or "L0H0")
    typed = st.text_input("Remove" if how == "remove" else "Parts", help=HINT, **bound)
    return reports.typed_parts(typed, boxes)


def pick_removal(scene: Scene, parts: list[str]) -> Change:
    study, reference = address.study(), None
    items = {item.key: item for item in contents.listed(study, "report", "circuit", "graph")}
    names = {WHOLE: WHOLE} | contents.labels(list(items.values()))
    hint = "Any of the study's reports and circuits. To remove nothing more, type none."
    kept = address.choose(
        st.selectbox, "Keep", "keep", [*names], format_func=names.get, help=hint, width=260
    )
    if scene.experiment.ablation == "mean":
        over = address.choose(st.selectbox, "Mean over", "reference", [OWN, *TASKS], width=170)
        reference = None if over == OWN else over
    change = interventions.removal(scene, parts, reference)
    if kept == WHOLE:
        return change
    file = f"{slug(names[kept].removesuffix('.json'))}.json"
    graph = searches.graph_of(study, items[kept])
    return replace(
        change,
        words=f"{change.words} and only {names[kept]} kept",
        options=change.options | {"keep": graph},
        written=change.written | {"keep": file},
        lines=[f"# Download the circuit's graph as {file}."],
        stored=graph,
    )


def show_change(scene: Scene, change: Change) -> None:
    model = scene.experiment.model
    result = interventions.measured(scene, change, "Run" if "edits" in change.options else "Ablate")
    subject = ", ".join(change.parts) or "nothing"
    st.text(interventions.finding(change, result, subject), width="stretch")
    show_means(result.summary(), "means")
    display.show_chart(result.chart(), "ablated", result.frame())
    tops = ("top_clean", "top_ablated")
    tokens = {name: model.vocabulary.pieces(result.frame()[name].tolist()) for name in tops}
    display.show_table(result.frame().assign(**tokens), "prompts", result.frame())

    if address.get("change") == "swap":
        st.subheader("In which directions", anchor=False)
        with frame.section():
            interventions.show_directions(scene, change)
    st.subheader("The text that follows", anchor=False)
    sampling, generating = interventions.pick_sampling(len(scene.task)), list[str]()
    with frame.section():
        button = f"Continue {sampling['prompts']} of the {len(scene.task):,}, drawn at random"
        texts, generating = interventions.continued(scene, change, button, **sampling)
        if texts is not None:
            display.show_table(texts, "texts")
    pieces = {name: Code(f"model.vocabulary.pieces(table[{name!r}].tolist())") for name in tops}
    display.show_code(
        scene.experiment.task_code(),
        *change.lines,
        f"found = {change.code(scene)}",
        "print(found.summary())",
        *generating,
        table="found.frame()",
        shown=f"table.assign(**{pieces})",
        chart="circuits.chart(found)",
    )


with frame.page(
    "ablate",
    "Ablate",
    "What does the model do when these parts change? Remove, swap, steer or scale any of them "
    "together, or keep only a circuit. Then compare each prompt's metric and text.",
):
    experiment = experiments.require_experiment()
    scene = Scene(experiment, experiment.task)
    how = address.option("change", [*CHANGES])
    ablation = experiment.ablation if how == "remove" else None
    show_task(scene.task, experiment.setup.source, ablation)
    address.choose(
        st.radio, "Change", "change", [*CHANGES], format_func=CHANGES.get, horizontal=True
    )
    row = st.container(horizontal=True, vertical_alignment="bottom")
    st.text(f"The task's positions: {', '.join(position_names(scene.task))}.")
    with row:
        parts = pick_parts(scene, how)
    about = experiment.about(ablation=ablation, subject=" ".join([how, *parts]))
    display.name_results(experiment.model.name, about)
    if how == "steer":
        code = interventions.show_steering(scene, parts)[1]
        lines = experiment.task_code(), f"found = {code}", "print(found.continuations())"
        display.show_code(*lines, table="found.frame()", chart="found.chart()")
    elif how == "remove":
        with row:
            change = pick_removal(scene, parts)
        show_change(scene, change)
    else:
        show_change(scene, interventions.pick_change(scene, parts, how))
