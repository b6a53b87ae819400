"""The dashboard's first page: a model, the two ways in, and the study. It is drawn before torch."""

import streamlit as st

from circuits.dashboard import address, frame, study_panel
from circuits.models.presets import PRESETS, TOY, full_name


def choose(name: str) -> None:
    if name := full_name(name.strip().strip('"')):  # Windows copies a path in quotes
        address.switch_model(name)
        address.ask_for(("download", name))


def pick_model() -> None:
    offers = [(p.name, f"{p.parameters} parameters, {p.download_mb} MB", p.about) for p in PRESETS]
    offers.append((TOY, "No download", "2 layers of 4 heads, trained here on first use"))
    for row in (offers[:3], offers[3:]):
        for column, (name, size, about) in zip(st.columns(3), row, strict=True):
            kind = "primary" if name == full_name(address.get("model") or "") else "secondary"
            with column.container(gap="xxsmall"):
                st.button(name.split("/")[-1], on_click=choose, args=(name,), type=kind)  # type: ignore[arg-type]
                st.caption(f"{size}. {about}")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.text_input(
            "Any other hub name, or a folder",
            placeholder="Qwen/Qwen2.5-0.5B, or ./runs/my model",
            **address.show_value("typed_model", "", choose),
        )
        with st.popover("Device and memory"):
            bound = address.bind("device", address.get("device", ""), lambda x: x.strip() or None)
            hint = "cpu, cuda or mps. Several, as in cuda:0,cuda:1, each hold some of the layers."
            st.text_input(
                "Device", placeholder="CUDA if there is one, else cpu", help=hint, **bound
            )
            hint = "bfloat16 holds the weights in half the memory. The arithmetic stays float32."
            address.choose(st.radio, "Weights", "dtype", ["float32", "bfloat16"], help=hint)
            hint = "fast allows bfloat16 products in scores, estimates and searches."
            address.choose(st.radio, "Precision", "precision", ["float32", "fast"], help=hint)
            hint = "Reads each layer when it is run, as is always done if the model would not fit."
            address.switch(st.checkbox, "Stream the layers", "stream", help=hint)


def open_example() -> None:
    from circuits.dashboard import report_choice  # it imports torch

    report_choice.open_example()


def start_from_templates() -> None:
    if not address.get("model"):
        address.switch_model(PRESETS[0].name)
    address.switch_task("template")
    frame.go_to("task")


def show_ways_in() -> None:
    weights, behaviour = st.columns(2, border=True)
    with weights:
        st.markdown("**Start from the weights**")
        st.caption(
            "Which heads could talk? Draw the edges that score high, test them by ablation, and "
            "see what those that matter carry. A saved graph opens there too, with no model."
        )
        frame.link("graph", "Draw the graph")
    with behaviour:
        st.markdown("**Start from a behaviour**")
        st.caption(
            "How does the model do this? Give your prompts or take a built-in task, and get a "
            "report: its circuit, what each group of heads does, the evidence and the figure."
        )
        with st.container(horizontal=True):
            frame.link("task", "Choose the prompts")
            frame.link("report", "Make a report")


with frame.page(
    "app.py",
    "Head Circuits",
    "Which attention heads talk to each other? Choose a model, then start from its weights or "
    "from a behaviour. Both ways end at claims that ablation has tested.",
):
    with st.container(horizontal=True, vertical_alignment="center"):
        st.button("See a finished example", on_click=open_example, type="primary")
        st.button("Start your own from templates", on_click=start_from_templates)
        st.caption("The example is a saved report on GPT-2's IOI. It needs no model.")
    st.subheader("Choose a model", anchor=False)
    pick_model()
    current = st.container()
    st.subheader("Choose a way in", anchor=False)
    show_ways_in()
    st.subheader("This study", anchor=False)
    study_panel.show_studies()

    if address.get("model"):
        with current:
            with st.spinner("Starting torch"):
                from circuits.dashboard.models import require_weights, show_architecture
            show_architecture(require_weights())
