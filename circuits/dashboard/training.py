"""The training page's settings, and a run drawn live while it trains in the background."""

from pathlib import Path
from typing import Any

import streamlit as st

from circuits.core.files import cache_folder
from circuits.dashboard import address
from circuits.dashboard.store import RESULTS, CancelledError, Job
from circuits.models.hub import local_path
from circuits.training import runs
from circuits.training.recipe import DATA, LIMITS, MAX_SEED, POSITIONS, Recipe
from circuits.training.runs import Run
from circuits.training.verbs import train

_HINTS = {
    "positions": "shortformer adds positions to queries and keys only; learned adds them to the "
    "residual stream.",
    "data": "chains: each sequence has its own words and their successors. repeats: a stretch is "
    "copied to a random place, and the loss counts only the copy.",
}
_LIVE: dict[Path, Run] = {}  # runs in training, which are ahead of their files


def pick_recipe() -> Recipe:
    def number(name: str, least: Any, most: Any, **style: Any) -> Any:
        label, default = name.replace("_", " ").capitalize(), getattr(Recipe, name)
        return address.choose_number(
            st.number_input, label, f"train_{name}", default, least, most, width=130, **style
        )

    with st.container(horizontal=True):
        settings = {name: number(name, 1, most) for name, most in LIMITS.items()}
        settings["seed"] = number("seed", 0, MAX_SEED)
    with st.container(horizontal=True):
        for name, options in (("positions", POSITIONS), ("data", DATA)):
            settings[name] = address.choose(
                st.selectbox,
                name.capitalize(),
                f"train_{name}",
                options,
                help=_HINTS[name],
                width=150,
            )
        for name in ("learning_rate", "init_scale"):
            settings[name] = number(name, 0.0, 100.0, step=0.001, format="%g")
    return Recipe(**settings)


def pick_folder(recipe: Recipe) -> Path:
    """By default a folder named after the settings, so that each choice of them has its own."""
    default = cache_folder() / "runs" / "-".join(map(str, vars(recipe).values()))
    with st.expander("Where it is saved"):
        shown = address.bind("train_folder", address.get("train_folder", ""), lambda x: x or None)
        typed = st.text_input("Folder", placeholder=str(default), **shown).strip()
    return local_path(typed) if typed else default


def saved_run(folder: Path, recipe: Recipe) -> Run | None:
    """What the folder holds of this recipe's run, unless that is being trained."""
    run = runs.open_run(folder) if runs.is_run(folder) else None
    return run if run and run.recipe == recipe and run.history else None


def start(folder: Path, recipe: Recipe) -> None:
    def watch(run: Run) -> None:
        _LIVE[folder] = run

    device = address.get("device")
    RESULTS.start(
        ("train", folder),
        lambda progress: train(
            folder, **vars(recipe), device=device, watch=watch, progress=progress
        ),
    )


def watch_training(folder: Path) -> None:
    """Draws the folder's run until it ends or is stopped. Returns at once if it is not training."""
    job = RESULTS.find(("train", folder))
    if job is None:
        return
    slot = st.empty()
    with slot.container():
        _draw_until_finished(job, folder)
    slot.empty()
    RESULTS.forget(("train", folder))
    _LIVE.pop(folder, None)
    if job.error is not None and not isinstance(job.error, CancelledError):
        raise job.error


def _draw_until_finished(job: Job, folder: Path) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        bar = st.empty()
        st.button("Stop", on_click=job.cancelled.set)
    curves, drawn = st.empty(), None
    while not job.finished.is_set():
        run = _LIVE.get(folder)
        bar.progress(job.done, f"Step {run.step:,} of {run.recipe.steps:,}" if run else "Starting")
        if run is not None and run is not drawn:
            curves.altair_chart(run.chart(), width="content")
            drawn = run
        job.finished.wait(1.0)
