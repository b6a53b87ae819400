"""The training page's settings, and a run drawn live while it trains in the background."""

from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st

from circuits.charts.export import chart_spec
from circuits.core.files import cache_folder, expand
from circuits.dashboard import address, jobs
from circuits.dashboard.job_queue import JOBS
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
_DIVERGED = 10  # times the loss at the start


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
    return expand(typed) if typed else default


def saved_run(folder: Path, recipe: Recipe) -> Run | None:
    """What the folder holds of this recipe's run."""
    run = runs.open_run(folder) if runs.is_run(folder) else None
    return run if run and run.recipe == recipe and run.history else None


def is_training(folder: Path, recipe: Recipe) -> bool:
    return jobs.is_active(("train", folder, recipe))


def has_diverged(folder: Path, recipe: Recipe, run: Run | None) -> bool:
    """Resuming such a run would only repeat it."""
    job = JOBS.find(("train", folder, recipe))
    if job is not None and "diverged" in str(job.error):
        return True
    return run is not None and run.history[-1][1] > _DIVERGED * max(run.history[0][1], 1.0)


def offer_training(folder: Path, recipe: Recipe, label: str) -> None:
    """The button that trains, and while it does the run's curves, with Stop."""
    device = address.get("device")

    def work(job: jobs.Job) -> None:
        watch = partial(setattr, job, "preview")
        train(folder, **vars(recipe), device=device, watch=watch)

    def draw(run: Run) -> None:
        if is_training(folder, recipe):
            st.caption(f"Step {run.step:,} of {recipe.steps:,}")
            st.vega_lite_chart(chart_spec(run.chart()), width="content")

    title = f"Training a toy for {recipe.steps:,} steps"
    jobs.action(("train", folder, recipe), work, label, title, draw)
