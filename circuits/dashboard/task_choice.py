"""The study's task, as every page gets it. It is chosen in the sidebar and on the Task page."""

from dataclasses import replace
from typing import Any

import streamlit as st

import circuits
from circuits.core.errors import InputError
from circuits.dashboard import address, display, frame, jobs
from circuits.dashboard.models import forward_seconds, model_key
from circuits.dashboard.text import sentence
from circuits.models.model import Model
from circuits.study.task_source import MAX_SEED, OWN_KINDS, UNUSED, TaskSource
from circuits.tasks.bad_rows import OptionError
from circuits.tasks.check import unread_problem
from circuits.tasks.registry import TASKS
from circuits.tasks.task import Task
from circuits.tasks.token_views import describe

SHOWN_PROMPTS = 200

_REMEDIES = {
    "columns": "Choose the columns under Columns, on the Task page.",
    "encoding": "Choose it under Encoding, on the Task page.",
    "only_correct": "Untick that option on the Task page, to see the check.",
}


def task_source(n_prompts: int | None = None) -> TaskSource:
    """`n_prompts` is a page's own size for a built-in task, unless the user has chosen one."""
    source = TaskSource.of(address.study(), address.choices())
    if n_prompts is None or source.kind not in TASKS:
        return source
    size = {"n_prompts": min(n_prompts, TASKS[source.kind].most)}
    return replace(source, options=size | dict(source.options))


def text_options() -> dict[str, Any]:
    """The seed and start token for a verb on a text: the task's, until others are chosen."""
    seed = address.number("text_seed", address.number("task_seed", 0, 0, MAX_SEED), 0, MAX_SEED)
    bos = address.get("text_bos", address.get("bos")) != "False"
    return ({"seed": seed} if seed else {}) | ({} if bos else {"bos": False})


def set_option(name: str, value: object) -> None:
    """From a callback: sets any option of `make_task` to a JSON value. None is its default."""
    source = task_source()
    options = {n: v for n, v in {**source.options, name: value}.items() if v is not None}
    address.put_task(replace(source, options=options).choices(address.study()))


def require_task(
    model: Model, n_prompts: int | None = None, source: TaskSource | None = None
) -> Task:
    """The task, tokenised for this model. If it cannot be, halts with the cause and a way on."""
    try:
        given = source or task_source(n_prompts)
        key = "task", model_key(model), given.key
        made = jobs.compute(key, lambda _: _make(model, given), title="Reading the prompts")
    except InputError as error:
        made = OptionError(str(error))
    if isinstance(made, OptionError):
        _show_refusal(made)
        jobs.halt()
    if made.unread:
        _offer_answers(made)
    return made


def _make(model: Model, source: TaskSource) -> Task | OptionError:
    """A fault in the table is a result like any other: it stays until the table changes."""
    try:
        return source.make(model)
    except OptionError as error:
        return OptionError(error.problem, "", error.option)  # without the frames that hold rows


def _show_refusal(error: OptionError) -> None:
    """With this page's remedy, in place of the command line's."""
    first, *causes = error.problem.splitlines()
    lines = [sentence(first), *(f"- {sentence(cause.removeprefix('- '))}" for cause in causes)]
    st.error("\n".join([*lines, "", _REMEDIES.get(error.option, "")]))
    with st.container(horizontal=True, vertical_alignment="center"):
        if error.option == "skip_bad_rows":
            st.button("Go on without them", on_click=set_option, args=("skip_bad_rows", True))
        if "no variable" in error.problem:  # one that the pairs came from has been typed away
            st.button("Use the task's own pairs", on_click=set_option, args=("donors", None))
        if st.session_state["_page"] != "task":
            frame.link("task", "Mend the task")


def _offer_answers(task: Task) -> None:
    """On every page, since each would otherwise report on another task than the one meant."""
    st.warning(sentence(unread_problem(task.unread)))
    st.selectbox(
        "Which column holds the answers?",
        [*task.unread, UNUSED],
        format_func=lambda name: "None: score the prompts themselves" if name == UNUSED else name,
        placeholder="Choose",
        width=320,
        **address.show_value("unread_answers", None, lambda new: address.put(column_answer=new)),
    )


def describe_task(task: Task, source: TaskSource) -> str:
    about = describe(task)
    if source.kind in TASKS:
        return f"{about} {TASKS[source.kind].description}"
    if source.kind == "file":
        return about
    return f"{OWN_KINDS[source.kind]}, {source.describe()}{about.removeprefix(task.name)}"


def show_task(task: Task, source: TaskSource, ablation: str | None = None) -> None:
    """One line that names the task of a page's results."""
    display.count_left_out(task.left_out())
    how = f" Ablation: {ablation}." if ablation else ""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(sentence(describe_task(task, source)) + how, width="content")
        frame.link("task", "Change the task")


def show_prompts(task: Task) -> None:
    """The first prompts as the task holds them, with their positions and how pairs line up."""
    shown = task.take(range(min(len(task), SHOWN_PROMPTS))).frame()
    for name in shown.filter(regex="^(answer|wrong|variable:.*:answer)$").columns:
        shown[name] = [cell if isinstance(cell, str) else " | ".join(cell) for cell in shown[name]]
    config = {
        "named_tokens": st.column_config.TextColumn("positions"),
        "lines_up": st.column_config.TextColumn("lines up: clean <- corrupt"),
    }
    if task.corrupt is not None:  # or long prompts push those two out of sight
        config |= {name: st.column_config.TextColumn(width=240) for name in ("clean", "corrupt")}
    height = 38 + 35 * min(len(shown), 6)
    with st.container(key="task_prompts"):
        st.dataframe(shown, hide_index=True, height=height, column_config=config)
    if len(task) > SHOWN_PROMPTS:
        st.caption(f"The first {SHOWN_PROMPTS} of {len(task):,} prompts.")


def show_task_check(model: Model, task: Task, whole: bool = True) -> None:
    """Whether the model can do the task; and with `whole`, how its prompts tokenise."""
    slow = forward_seconds(model, min(4096, len(task) * task.longest)) > 20
    with frame.section():
        check = jobs.compute(
            ("task check", model_key(model), task.name, task.digest, task.unread, task.origins),
            lambda _: circuits.check_task(model, task),
            "Check that the model can do it" if slow else None,
            title="Checking the task",
        )
        if check is None:
            return
        findings = sentence(" ".join(check.findings))
        warnings = check.warnings[bool(check.unread) :]  # `require_task` has given that one
        if warnings:
            st.warning(f"{sentence(' '.join(warnings))}\n\n{findings}")
        elif check.unread:
            st.caption(findings)
        else:
            st.success(f"The model can do this task. {findings}")
        if whole:
            display.count_left_out(task.left_out())
            uneven = ["", "Pairs of unequal length:", *check.uneven_pairs] * bool(
                check.uneven_pairs
            )
            st.code("\n".join([*check.first_prompt(), *uneven]), None, wrap_lines=True)
            with st.expander("Every prompt's tokens and metric"):
                display.show_table(check.frame(), "task")
