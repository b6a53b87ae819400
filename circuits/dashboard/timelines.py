"""The timeline page's choices, and moving between a run, its timeline and its checkpoints."""

from typing import Any

import streamlit as st

import circuits
from circuits.core.errors import InputError
from circuits.core.verdicts import ABLATIONS
from circuits.dashboard import address, frame, jobs
from circuits.dashboard.display import call
from circuits.dashboard.job_queue import JOBS
from circuits.dashboard.task_choice import task_source
from circuits.dashboard.text import sentence
from circuits.models.hub import is_folder
from circuits.models.presets import TOY
from circuits.scores.measures import MEASURES
from circuits.study.task_source import TaskSource
from circuits.tasks.registry import DEFAULT_TASK
from circuits.training.series import MAX_CHECKPOINTS, find_series
from circuits.training.timeline import Timeline
from circuits.training.verbs import timeline


def pick_timeline() -> tuple[str, dict[str, Any]]:
    """The run, and the options for `circuits.timeline` but for the task, which is the study's."""

    def text(label: str, name: str, default: str, **style: Any) -> str:
        shown = address.bind(name, address.get(name, default), lambda typed: typed.strip() or None)
        return st.text_input(label, **shown, **style).strip()

    with st.container(horizontal=True):
        hint = "toy, a training run, a folder of checkpoints, or a hub name: EleutherAI/pythia-70m"
        run = text("Run", "run", TOY, help=hint)
        measure = address.choose(st.selectbox, "Measure", "measure", list(MEASURES), width=150)
        edge = text("Edge to follow", "timeline_edge", "", placeholder="induction edge", width=170)
    with st.expander("Fewer checkpoints, or a cluster"), st.container(horizontal=True):
        at_most = address.choose_number(
            st.number_input, "Checkpoints (0 is all)", "timeline_most", 0, 0, MAX_CHECKPOINTS
        )
        # Not in the address: a link must not choose whose cluster this machine trusts.
        scheduler = st.text_input("Dask scheduler", key="scheduler", persist_state="session")
    return run, {
        "measure": measure,
        "edge": edge or None,
        "ablation": address.get("ablation") if address.get("ablation") in ABLATIONS else None,
        "at_most": at_most or None,
        "scheduler": scheduler.strip() or None,
    } | address.placement()


def cached_timeline(run: str, options: dict[str, Any]) -> tuple[Timeline, list[str]] | None:
    """The timeline and the lines that build it. None until it is asked for."""
    source = task_source()
    files = find_series(run).sources if run != TOY and is_folder(run) else None
    key = "timeline", run, files, source.key, repr(options)
    asked, title = address.was_asked_for("timeline"), f"Building the timeline of {run}"
    found = jobs.compute(
        key, lambda _: _build(run, source, options), "Build the timeline", asked=asked, title=title
    )
    if found is None:
        return None
    result, code, remark = found
    if remark:
        st.info(sentence(remark))
    if result.warnings:
        st.warning("\n\n".join(map(sentence, result.warnings[:20])))
        st.button("Look again", on_click=_look_again, args=(key,))
    return result, code


def _build(
    run: str, source: TaskSource, options: dict[str, Any]
) -> tuple[Timeline, list[str], str]:
    """A toy cannot read the prompts that were written for another model, and then gets its own."""
    remark = ""
    if source.kind != DEFAULT_TASK or source.options.keys() - {"seed", "bos"}:
        last = find_series(run).sources[-1].name
        model = circuits.load(last, device="cpu")
        try:
            task = source.make(model)
        except InputError:
            remark = (
                f"This run cannot read the study's task, {source.describe()}, so its edge is "
                f"ablated on {DEFAULT_TASK}. The study's task is unchanged."
            )
            source = TaskSource()
        else:
            line = "timeline = " + call("timeline", repr(run), "task=task", **options)
            code = [f"model = circuits.load({last!r})", source.code(model), line]
            return timeline(run, task=task, **options), code, remark
    options = {"task": source.kind, **source.options, **options}
    return (
        timeline(run, **options),
        ["timeline = " + call("timeline", repr(run), **options)],
        remark,
    )


def _look_again(key: tuple[object, ...]) -> None:
    JOBS.forget(key)
    address.ask_for("timeline")


def follow(mark: str) -> None:
    """From a click on the graph: follows an edge. A head's name has no colon."""
    if ":" in mark:
        address.put(timeline_edge=mark)
        address.ask_for("timeline")


def open_timeline(run: str) -> None:
    address.put(run=run, timeline_edge=None, timeline_step=None)
    address.ask_for("timeline")
    frame.go_to("timeline")


def use_model(name: str) -> None:
    """Makes a checkpoint the current model, and keeps the choices that led to it."""
    address.switch_model(name)
    address.ask_for(("download", name))
