"""Choosing a task: a built-in one, typed prompts, a table or a file. It follows the user."""

import hashlib
from typing import Any

import streamlit as st

from circuits.dashboard import address, display, task_drafts
from circuits.dashboard.jobs import compute
from circuits.dashboard.models import model_key
from circuits.dashboard.text import sentence
from circuits.models.model import Model
from circuits.tasks.check import describe
from circuits.tasks.files import parse_table
from circuits.tasks.making import check_task, make_task
from circuits.tasks.registry import DEFAULT_TASK, METRICS, TASKS
from circuits.tasks.task import Task

OWN_SOURCES = {"typed": "My own text", "table": "My own table", "file": "My own file"}

_AUTOMATIC, _UNUSED = "(automatic)", "(none)"
_QUICK_PARAMETERS = 4e8  # the check then takes seconds on a CPU

Options = dict[str, Any]


def pick_task(model: Model, n_prompts: int | None = None) -> Task:
    """`n_prompts` is the page's own default size for a built-in task."""
    with st.container(horizontal=True, vertical_alignment="bottom"):
        source = address.choose(
            st.selectbox,
            "Task",
            "task",
            [*TASKS, *OWN_SOURCES],
            DEFAULT_TASK,
            format_func=lambda name: OWN_SOURCES.get(name, name),
            width=190,
        )
        settings = st.popover("Task options")
    with settings:
        options = _own_options(model) if source in OWN_SOURCES else _size(source, n_prompts)
        options |= {} if _switch("Add the start token", "bos", True) else {"bos": False}
    if source == "file":
        task = _file_task(model, settings, options)
    else:
        widgets = {"typed": task_drafts.typed_prompts, "table": task_drafts.edited_table}
        given = widgets[source](model) if source in widgets else source
        _remember_code(given, options)
        key = "task", model_key(model), repr(given), repr(options)
        task = compute(key, lambda _: make_task(model, given, **options))
    st.caption(sentence(f"{TASKS[source].description if source in TASKS else ''} {describe(task)}"))
    return task


def task_code() -> str:
    """The line of Python that makes the task last picked."""
    return st.session_state.get("_task_code", "task = " + display.call("make_task", "model"))


def show_task_check(model: Model, task: Task) -> None:
    """How the prompts and answers tokenise, and whether the model can do the task."""
    arch = model.arch
    slow = model.device.type == "cpu" and 12 * arch.n_layers * arch.d_model**2 > _QUICK_PARAMETERS
    check = compute(
        ("task check", model_key(model), task.name, task.digest),
        lambda progress: check_task(model, task, progress=progress),
        "Check that the model can do it" if slow else None,
    )
    if check is None:
        return
    findings = sentence(" ".join(check.findings))
    if check.warnings:
        st.warning(f"{sentence(' '.join(check.warnings))}\n\n{findings}")
    else:
        st.success(f"The model can do this task. {findings}")
    st.code("\n".join(check.first_prompt()), None, wrap_lines=True)
    with st.expander("Every prompt's tokens and metric"):
        display.show_table(check.frame(), "task")


def _size(name: str, n_prompts: int | None) -> Options:
    known = TASKS[name]
    default = min(n_prompts or known.n_prompts, known.most)
    count = address.choose_number(
        st.number_input, "Prompts", f"prompts_{name}", default, 1, known.most
    )
    seed = address.choose_number(st.number_input, "Seed", "task_seed", 0, 0, 2**31)
    return ({} if count == known.n_prompts else {"n_prompts": count}) | (
        {"seed": seed} if seed else {}
    )


def _own_options(model: Model) -> Options:
    hint = "\n\n".join(f"**{name}**: {meaning}" for name, meaning in METRICS.items())
    metric = address.choose(st.selectbox, "Metric", "metric", [_AUTOMATIC, *METRICS], help=hint)
    has_template = getattr(model.vocabulary.tokenizer, "chat_template", None)
    options = {
        "metric": metric != _AUTOMATIC and metric,
        "chat": has_template and _switch("Wrap prompts in the chat template", "chat"),
        "verbatim": _switch("Keep spaces exactly as typed", "verbatim"),
    }
    return {name: value for name, value in options.items() if value}


def _switch(label: str, name: str, default: bool = False) -> bool:
    return st.checkbox(label, **address.bind(name, address.option(name, [True, False], default)))


def _file_task(model: Model, settings: Any, options: Options) -> Task:
    if (upload := task_drafts.uploaded_file()) is None:
        st.stop()
    name, content = upload
    identity = name, hashlib.sha256(content).hexdigest()
    chosen = {role: address.get(f"column_{role}") for role in task_drafts.TABLE_COLUMNS}
    named = {role: None if to == _UNUSED else to for role, to in chosen.items() if to}
    offered: tuple[str, ...] = ()
    try:
        table = compute(
            ("task file", identity, repr(named)), lambda _: parse_table(name, content, named)
        )
        offered = table.columns
    finally:  # a column choice that spoils the file must stay there to be undone
        with settings:
            for role, column in chosen.items():
                _pick_column(role, column or _AUTOMATIC, offered)
    options = options | ({"columns": named} if named else {})
    _remember_code(name if name not in TASKS else f"./{name}", options)
    key = "task", model_key(model), identity, repr(options)
    return compute(key, lambda _: make_task(model, table, **options))


def _pick_column(role: str, current: str, offered: tuple[str, ...]) -> None:
    choices = [_AUTOMATIC, *([] if role == "clean" else [_UNUSED]), *offered, current]
    st.selectbox(
        f"Column for {role}",
        list(dict.fromkeys(choices)),
        accept_new_options=True,
        **address.bind(f"column_{role}", current, lambda to: None if to == _AUTOMATIC else to),
    )


def _remember_code(given: object, options: Options) -> None:
    line = display.call("make_task", "model", repr(given), **options)
    st.session_state["_task_code"] = f"task = {line}"
