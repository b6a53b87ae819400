"""The study's task, as every page gets it. It is chosen in the sidebar and on the Task page."""

import re
from dataclasses import replace
from typing import Any

import streamlit as st

import circuits
from circuits.core.errors import InputError
from circuits.dashboard import address, display, frame, jobs
from circuits.dashboard.models import forward_seconds, model_key
from circuits.dashboard.study.task_source import MAX_SEED, OWN_KINDS, TaskSource
from circuits.dashboard.text import sentence
from circuits.models.model import Model
from circuits.tasks.check import describe
from circuits.tasks.registry import TASKS
from circuits.tasks.task import Task

_COLUMN_FLAG = re.compile(r" \(--column [^)]*\)")


def task_source(n_prompts: int | None = None) -> TaskSource:
    """`n_prompts` is a page's own size for a built-in task, unless the user has chosen one."""
    source = TaskSource.of(address.study(), address.choices())
    if n_prompts is None or source.kind not in TASKS:
        return source
    size = {"n_prompts": min(n_prompts, TASKS[source.kind].most)}
    return replace(source, options=size | dict(source.options))


def text_options() -> dict[str, Any]:
    """The study's seed and start token, where they are not the defaults, for a verb on a text."""
    seed, bos = address.number("task_seed", 0, 0, MAX_SEED), address.get("bos") != "False"
    return ({"seed": seed} if seed else {}) | ({} if bos else {"bos": False})


def set_option(name: str, value: object) -> None:
    """From a callback: sets any option of `make_task` to a JSON value. None is its default."""
    source = task_source()
    options = {n: v for n, v in {**source.options, name: value}.items() if v is not None}
    address.put_task(replace(source, options=options).choices(address.study()))


def require_task(model: Model, n_prompts: int | None = None) -> Task:
    """The task, tokenised for this model. If it cannot be, halts with the cause and a way on."""
    try:
        source = task_source(n_prompts)
        key = "task", model_key(model), source.key
        return jobs.compute(key, lambda _: _make(model, source), title="Reading the prompts")
    except InputError as error:
        st.error(sentence(error))
        if st.session_state["_page"] != "task":
            frame.link("task", "Mend the task")
        jobs.halt()


def _make(model: Model, source: TaskSource) -> Task:
    try:
        return source.make(model)
    except InputError as error:  # the remedy that the library names is the command line's
        raise InputError(_COLUMN_FLAG.sub(" under Columns, on the Task page", str(error))) from None


def describe_task(task: Task, source: TaskSource) -> str:
    about = describe(task)
    if source.kind in TASKS:
        return f"{about} {TASKS[source.kind].description}"
    if source.kind == "file":
        return about
    return f"{OWN_KINDS[source.kind]}, {source.describe()}{about.removeprefix(task.name)}"


def show_task(task: Task, source: TaskSource, ablation: str | None = None) -> None:
    """One line that names the task of a page's results."""
    how = f" Ablation: {ablation}." if ablation else ""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(sentence(describe_task(task, source)) + how, width="content")
        frame.link("task", "Change the task")


def show_task_check(model: Model, task: Task, whole: bool = True) -> None:
    """Whether the model can do the task; and with `whole`, how its prompts tokenise."""
    slow = forward_seconds(model, min(4096, len(task) * task.longest)) > 20
    with frame.section():
        check = jobs.compute(
            ("task check", model_key(model), task.name, task.digest),
            lambda progress: circuits.check_task(model, task, progress=progress),
            "Check that the model can do it" if slow else None,
            title="Checking the task",
        )
        if check is None:
            return
        findings = sentence(" ".join(check.findings))
        if check.warnings:
            st.warning(f"{sentence(' '.join(check.warnings))}\n\n{findings}")
        else:
            st.success(f"The model can do this task. {findings}")
        if whole:
            st.code("\n".join(check.first_prompt()), None, wrap_lines=True)
            with st.expander("Every prompt's tokens and metric"):
                display.show_table(check.frame(), "task")
