"""The dashboard's first page: choose a model. It is drawn before torch is imported."""

import streamlit as st

from circuits.dashboard import address, frame
from circuits.models.presets import PRESETS, TOY, full_name


def choose(name: str) -> None:
    if name := name.strip():
        address.switch_model(full_name(name))
        address.allow_download(full_name(name))


with frame.page(
    "Head Circuits",
    "Which attention heads talk to each other? Choose a model, look at its composition scores, "
    "draw them as a graph, and test the edges by ablation.",
):
    current = st.container()
    offers = [(p.name, f"{p.parameters} parameters, {p.download_mb} MB", p.about) for p in PRESETS]
    offers.append((TOY, "No download", "2 layers of 4 heads, trained here on first use"))
    for row in (offers[:3], offers[3:]):
        for column, (name, size, about) in zip(st.columns(3, border=True), row, strict=True):
            kind = "primary" if name == address.get("model") else "secondary"
            column.button(name.split("/")[-1], on_click=choose, args=(name,), type=kind)  # type: ignore[arg-type]
            column.caption(f"{size}  \n{about}")

    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.text_input(
            "Any other hub name, or a folder",
            key="typed_model",
            placeholder="Qwen/Qwen2.5-0.5B, or ./runs/my model",
            on_change=lambda: choose(st.session_state["typed_model"]),
        )
        with st.popover("Device and memory"):
            st.text_input(
                "Device",
                placeholder="CUDA if there is one, else cpu",
                **address.bind(
                    "device", address.get("device", ""), lambda text: text.strip() or None
                ),
            )
            hint = "bfloat16 holds the weights in half the memory. The arithmetic stays float32."
            address.choose(st.radio, "Weights", "dtype", ["float32", "bfloat16"], help=hint)
    frame.link("graph", "Or open a saved graph, which needs no model")

    if address.get("model"):
        with current, frame.show_errors():
            with st.spinner("Starting torch"):
                from circuits.dashboard.models import require_weights, show_architecture
            show_architecture(require_weights())
