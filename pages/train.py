"""Train a small attention-only model, and watch induction form."""

import streamlit as st

from circuits.dashboard import address, display, frame, jobs, timelines, training
from circuits.dashboard.text import literal

with frame.page(
    "train",
    "Train a toy",
    "Do these settings grow an induction circuit? Train a small attention-only model and watch, "
    "then open its timeline. The defaults take about half a minute.",
):
    recipe = training.pick_recipe()
    folder = training.pick_folder(recipe)
    run = training.saved_run(folder, recipe)
    busy = training.is_training(folder, recipe)
    if not busy and training.has_diverged(folder, recipe, run):
        st.error(
            "This run diverged: its loss grew without bound, and resuming would repeat that. Lower "
            "the learning rate or the init scale above, and train again."
        )
        jobs.halt()
    if busy or run is None or run.step < recipe.steps:
        label = "Train" if run is None else f"Resume from step {run.step:,}"
        training.offer_training(folder, recipe, label)
    if run is not None and not training.is_training(folder, recipe):
        _, loss, previous, induction = run.history[-1]
        st.markdown(
            f"At step {run.step:,} the loss is {loss:.3g}. The best previous-token head scores "
            f"**{previous:.2f}**, and the best induction head **{induction:.2f}**."
        )
        with st.container(horizontal=True):
            st.button("Open its timeline", on_click=timelines.open_timeline, args=(str(folder),))
            st.button("Use as the current model", on_click=timelines.use_model, args=(str(folder),))
        display.show_chart(run.chart(), "training", run.frame())
        st.caption(f"{len(run.checkpoints)} checkpoints are in {literal(folder)}.")
        line = display.call(
            "train", repr(str(folder)), **vars(recipe), device=address.get("device")
        )
        display.show_code(
            f"run = {line}", table="run.frame()", chart="circuits.chart(run)", model=False
        )
