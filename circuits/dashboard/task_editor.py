"""The Task page's widgets: the user's own prompts, and the options of any task."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, downloads, jobs
from circuits.dashboard.study.task_source import MAX_SEED, UNUSED, TaskSource
from circuits.dashboard.task_choice import set_option
from circuits.dashboard.uploads import offer_upload
from circuits.models.model import Model
from circuits.tasks.files import parse_table
from circuits.tasks.records import MAX_BYTES
from circuits.tasks.registry import METRICS, TASKS

TABLE_COLUMNS = {
    "clean": "The prompt.",
    "corrupt": "Optional: the prompt with what decides the answer changed; equally many tokens.",
    "answer": "Optional: the right next token.",
    "wrong": "Optional: a next token to compare it with.",
}
_AUTOMATIC = "(automatic)"


def bind_option(name: str, value: object, default: object) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and sets the option `name` of `make_task`."""
    return address.show_value(
        f"option_{name}", value, lambda new: set_option(name, None if new == default else new)
    )


def pick_options(model: Model, source: TaskSource) -> None:
    """Goes in a horizontal container."""

    def switch(label: str, name: str, default: bool = False) -> None:
        st.checkbox(label, **bind_option(name, source.options.get(name, default), default))

    if known := TASKS.get(source.kind):
        for label, name, default, least, most in (
            ("Prompts", "n_prompts", known.n_prompts, 1, known.most),
            ("Seed", "seed", 0, 0, MAX_SEED),
        ):
            bound = bind_option(name, source.options.get(name, default), 0)
            st.number_input(label, least, most, width=130, **bound)
    else:
        hint = "\n\n".join(f"**{name}**: {meaning}" for name, meaning in METRICS.items())
        bound = bind_option("metric", source.options.get("metric", _AUTOMATIC), _AUTOMATIC)
        st.selectbox("Metric", [_AUTOMATIC, *METRICS], help=hint, width=220, **bound)
        if getattr(model.vocabulary.tokenizer, "chat_template", None) or "chat" in source.options:
            switch("Wrap prompts in the chat template", "chat")
        switch("Keep spaces exactly as typed", "verbatim")
    switch("Add the start token", "bos", True)


def pick_earlier_task() -> None:
    """The user's own tasks that have verdicts or circuits in this study."""
    study, labels = address.study(), {}
    for task in study.index["tasks"].values():
        with suppress(InputError):
            about = TaskSource.of(study, task["choices"]).describe()
            label = task["name"] if about == task["name"] else f"{task['name']}: {about}"
            labels[label] = task["choices"]
    if labels:
        bound = address.show_value("earlier_task", None, lambda new: address.put_task(labels[new]))
        st.selectbox("Prompts used before", list(labels), placeholder="Choose", width=300, **bound)


def edit_prompts(model: Model, source: TaskSource) -> None:
    if source.kind == "typed":
        text = "\n".join(source.or_example(model).prompts)
        bound = address.show_value(
            "task_typed", text, lambda new: address.put_input("task_typed", _utf8(new))
        )
        st.text_area("Prompts, one a line", height=160, **bound)
    elif source.kind == "table":
        _edit_table(source.or_example(model).prompts)
    elif source.kind == "file":
        _edit_file(source)


def _edit_table(rows: list[dict[str, str]]) -> None:
    """Edits are relative to the rows that the editor was given: so other rows, another editor."""
    turn, base, edited = st.session_state.get("_task_editor", (0, [], None))
    if rows != edited or f"task_editor_{turn}" not in st.session_state:
        turn, base = turn + 1, rows
        st.session_state["_task_editor"] = turn, base, rows
    config = {
        name: st.column_config.TextColumn(help=hint, width=330 if index < 2 else 90)
        for index, (name, hint) in enumerate(TABLE_COLUMNS.items())
    }
    st.data_editor(
        pd.DataFrame(base, columns=list(TABLE_COLUMNS), dtype="string").fillna(""),
        num_rows="dynamic",
        column_config=config,
        placeholder="",
        key=f"task_editor_{turn}",
        on_change=partial(_keep_table, turn, base),
    )


def _keep_table(turn: int, base: list[dict[str, str]]) -> None:
    edits = st.session_state[f"task_editor_{turn}"]
    changed = [row | edits["edited_rows"].get(number, {}) for number, row in enumerate(base)]
    kept = [row for number, row in enumerate(changed) if number not in edits["deleted_rows"]]
    rows = [
        {name: row[name] for name in TABLE_COLUMNS if row.get(name)}
        for row in [*kept, *edits["added_rows"]]
    ]
    st.session_state["_task_editor"] = turn, base, rows
    address.put_input("task_table", json.dumps(rows).encode())


def _edit_file(source: TaskSource) -> None:
    unmapped = dict.fromkeys(f"column_{role}" for role in TABLE_COLUMNS)

    def take(name: str, data: bytes) -> None:
        address.put_input("task_file", _utf8(name) + b"\0" + data, **unmapped)

    offer_upload(
        "CSV or JSON Lines with the column clean, and optionally corrupt, answer and wrong; "
        "or text with a prompt a line",
        "task",
        take,
        None if source.content is None else source.file[0],
        lambda: address.put_input("task_file", None, **unmapped),
        max_upload_size=MAX_BYTES // 10**6,
    )
    if source.content is None:
        jobs.halt()
    name, data = source.file
    st.markdown("**Columns**")
    offered = jobs.compute(("columns", source.key), lambda _: _columns(source))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        for role in TABLE_COLUMNS:
            _pick_column(role, offered)
        downloads.offer("Download the file", lambda: data, name, "application/octet-stream")


def _columns(source: TaskSource) -> tuple[str, ...]:
    """No columns for a file that cannot be read. Making the task then says why."""
    try:
        return parse_table(*source.file, source.options.get("columns", {})).columns
    except InputError:
        return ()


def _pick_column(role: str, offered: tuple[str, ...]) -> None:
    current = address.get(f"column_{role}") or _AUTOMATIC
    choices = [_AUTOMATIC, *([] if role == "clean" else [UNUSED]), *offered, current]
    st.selectbox(
        f"Column for {role}",
        list(dict.fromkeys(choices)),
        accept_new_options=True,
        width=170,
        **address.bind(f"column_{role}", current, lambda to: None if to == _AUTOMATIC else to),
    )


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
