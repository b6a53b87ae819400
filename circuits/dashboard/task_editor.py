"""The Task page's widgets for the user's own prompts: text, a table, templates or a file."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pandas as pd
import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, jobs, transfers
from circuits.dashboard.study_panel import open_item
from circuits.dashboard.task_choice import set_option
from circuits.dashboard.task_options import AUTOMATIC, bind_option
from circuits.dashboard.text import literal
from circuits.dashboard.transfers import offer_upload
from circuits.models.model import Model
from circuits.study import contents
from circuits.study.task_source import UNUSED, TaskSource, value_columns
from circuits.tasks.readers.files import BINARY_SUFFIXES, parse_table
from circuits.tasks.readers.records import MAX_BYTES
from circuits.tasks.readers.templates import read_templates, slot_columns

TABLE_COLUMNS = {
    "clean": "The prompt.",
    "corrupt": "Optional: the prompt with what decides the answer changed.",
    "answer": "Optional: the right continuation, of any number of tokens.",
    "wrong": "Optional: a continuation to compare it with.",
}
_POSITION_HINT = "The prompt's text at this position. Mary#2 is the second Mary."
_ENCODINGS = ("UTF-8", "cp1252", "utf-16", "cp1250", "cp1251", "gb18030", "cp932", "mac_roman")
_MOST_TEMPLATES = 100

Rows = list[dict[str, str]]


def pick_earlier_task() -> None:
    """The user's own tasks that have results in this study, or were put aside for another."""
    study, items = address.study(), {}
    for item in contents.listed(study, "task"):
        with suppress(InputError):
            about = TaskSource.of(study, item.choices).describe()
            items[item.name if about == item.name else f"{item.name}: {about}"] = item
    if items:
        bound = address.show_value("earlier_task", None, lambda new: open_item(items[new]))
        st.selectbox("Prompts used before", list(items), placeholder="Choose", width=300, **bound)


def edit_prompts(model: Model, source: TaskSource) -> None:
    if source.kind == "typed":
        text = "\n".join(source.or_example(model).prompts)
        bound = address.show_value(
            "task_typed", text, lambda new: address.put_input("task_typed", _utf8(new))
        )
        st.text_area("Prompts, one a line", height=160, **bound)
    elif source.kind == "table":
        _edit_table(source.or_example(model).prompts)
    elif source.kind == "template":
        _edit_templates(source.or_example(model))
    elif source.kind == "file":
        _edit_file(source)


def _edit_table(rows: Rows) -> None:
    """A position is a column. Every row keeps its cell, so that an empty column is remembered."""
    positions = list(dict.fromkeys(name for row in rows for name in row if name.startswith("@")))

    def keep(edited: Rows, positions: list[str] = positions) -> Rows:
        rows = [
            {name: row[name] for name in TABLE_COLUMNS if row.get(name)}
            | {name: row.get(name) or "" for name in positions}
            for row in edited
        ]
        address.put_input("task_table", json.dumps(rows).encode())
        return rows

    def rename(names: list[str]) -> None:
        keep(rows or [{}], [f"@{name.strip().lstrip('@')}" for name in names])

    _edit_rows(rows, TABLE_COLUMNS | dict.fromkeys(positions, _POSITION_HINT), keep)
    names = [name[1:] for name in positions]
    st.multiselect(
        "Named positions",
        names,
        accept_new_options=True,
        placeholder="Type a name, such as country",
        help="Each gets a column. With none, the stretches where a pair differs are X1, X2, …",
        width=420,
        **address.show_value("task_positions", names, rename),
    )


def _edit_templates(source: TaskSource) -> None:
    """The values of a slot that no template has are kept, since it may be being retyped."""
    document = source.document

    def keep(name: str, value: list) -> list:
        current = TaskSource.of(address.study(), address.choices())
        latest = document if current.content is None else current.document
        address.put_input("task_template", json.dumps(latest | {name: value}).encode())
        return value

    hints = {
        "answer": TABLE_COLUMNS["answer"],
        "wrong": "Optional. By default, the answer of the row that fills the corrupt prompt.",
    }
    left, right = st.columns([5, 4])
    with left:
        st.caption("Sentences, with slots in braces. Each slot names a position.")
        _type_templates("own", document["templates"], partial(keep, "templates"))
    with right:
        st.caption("Values, one a line. Each row is paired with another for its corrupt prompt.")
        columns = {name: hints.get(name, "") for name in value_columns(document["templates"])}
        _type_values(document["values"], columns, partial(keep, "values"))


def _type_templates(name: str, templates: list[str], keep: Callable[[list[str]], object]) -> None:
    """A box for each, and one more. They report each pause, and are never reset mid-typing."""
    texts = [*templates, ""][:_MOST_TEMPLATES]
    keys = [f"template_{name}_{index}" for index in range(len(texts))]

    def typed() -> None:
        found = [st.session_state.get(key, "") for key in keys] + templates[len(keys) :]
        while found and not found[-1]:
            found.pop()
        keep(found)

    with st.container(gap="xsmall"):
        for number, (key, text) in enumerate(zip(keys, texts, strict=True), 1):
            if st.session_state.get(key) != text:
                st.session_state[key] = text
            st.text_input(
                f"Template {number}",
                key=key,
                on_change=typed,
                live="500ms",
                placeholder="Add one, such as: The capital of {country} is",
                label_visibility="collapsed",
            )


def _type_values(rows: Rows, hints: Mapping[str, str], keep: Callable[[Rows], object]) -> None:
    """A box for each column. A grid opens an editor for each cell, and drops the keys meanwhile."""
    names = list(hints)

    def typed() -> None:
        found: Rows = [{name: row[name] for name in row if name not in hints} for row in rows]
        for column in reversed(range(len(names))):
            lines = st.session_state.get(f"values_{names[column]}", "").rstrip("\n").split("\n")
            found += [{} for _ in lines[len(found) :]]
            for row, line in zip(found, lines, strict=False):  # a spreadsheet pastes with tabs
                cells = zip(names[column:], line.replace("↵", "\n").split("\t"), strict=False)
                row |= {name: cell for name, cell in cells if cell}
        while found and not found[-1]:
            found.pop()
        keep(found)

    with st.container(horizontal=True, key="value_columns"):
        for name, hint in hints.items():
            cells = (str(row.get(name) or "").replace("\n", "↵") for row in rows)
            bound = address.show_value(f"values_{name}", "\n".join(cells), lambda _: typed())
            height = 60 + 22 * min(max(len(rows) + 1, 6), 20)
            st.text_area(literal(name), help=hint or None, height=height, width=120, **bound)


def _edit_rows(rows: Rows, hints: Mapping[str, str], keep: Callable[[Rows], Rows]) -> None:
    """Edits are relative to the rows that the editor was given: so other rows, another editor."""
    columns = list(hints)
    turn, base, edited = st.session_state.get("_task_editor", (0, [], None))
    if (rows, columns) != edited or f"task_editor_{turn}" not in st.session_state:
        turn, base = turn + 1, rows
        st.session_state["_task_editor"] = turn, base, (rows, columns)

    def changed() -> None:
        edits = st.session_state[f"task_editor_{turn}"]
        now = [row | edits["edited_rows"].get(number, {}) for number, row in enumerate(base)]
        now = [row for number, row in enumerate(now) if number not in edits["deleted_rows"]]
        filled = [{n: text for n, text in row.items() if text} for row in now + edits["added_rows"]]
        st.session_state["_task_editor"] = turn, base, (keep(filled), columns)

    config = {
        name: st.column_config.TextColumn(
            help=hint or None, width=330 if name in ("clean", "corrupt") else 100
        )
        for name, hint in hints.items()
    }
    st.data_editor(
        pd.DataFrame(base, columns=columns, dtype="string").fillna(""),
        num_rows="dynamic",
        column_config=config,
        placeholder="",
        key=f"task_editor_{turn}",
        on_change=changed,
    )


def _edit_file(source: TaskSource) -> None:
    def take(name: str | None, data: bytes = b"") -> None:
        """The columns, the encoding and the variables were the last file's."""
        options = {
            n: v for n, v in source.options.items() if n not in ("columns", "encoding", "donors")
        }
        address.put_input("task_file", None if name is None else _utf8(name) + b"\0" + data)
        choices = replace(source, content=None, options=options).choices(address.study())
        address.put_task(choices)

    offer_upload(
        "CSV, JSON, .xlsx or .parquet with the column clean, and optionally corrupt, answer, wrong "
        "and positions such as @country; or text with a prompt a line",
        "task",
        take,
        None if source.content is None else source.file[0],
        lambda: take(None),
        max_upload_size=MAX_BYTES // 10**6,
    )
    if source.content is None:
        jobs.halt()
    columns = st.container()  # filled last: a slow file halts the page, and typing must go on
    given = source.options.get("templates")
    templates = list(map(str, given)) if isinstance(given, list) else []
    if templates:
        st.session_state["_had_templates"] = True  # it stays open while the only one is retyped
    opened = "_had_templates" in st.session_state
    with st.expander("Use its rows as values for templates", expanded=opened):
        _type_templates("file", templates, lambda new: set_option("templates", new or None))
    with columns:
        _pick_columns(source)


def _pick_columns(source: TaskSource) -> None:
    name, data = source.file
    st.markdown("**Columns**")
    offered = jobs.compute(("columns", source.key), lambda _: _columns(source))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        for role in TABLE_COLUMNS:
            _pick_column(role, offered)
        if not name.lower().endswith(BINARY_SUFFIXES) or "encoding" in source.options:
            current = str(source.options.get("encoding", _ENCODINGS[0]))
            st.selectbox(
                "Encoding",
                list(dict.fromkeys([*_ENCODINGS, current])),
                accept_new_options=True,
                help="Excel's plain CSV is cp1252 in Western languages.",
                width=130,
                **bind_option("encoding", current, _ENCODINGS[0]),
            )
        if any(column.startswith("@") for column in offered) or address.get("column_positions"):
            reads = address.get("column_positions") is None
            bound = address.bind("column_positions", reads, lambda on: None if on else UNUSED)
            st.checkbox("Read positions", **bound)
        transfers.offer_download(
            "Download the file", lambda: data, "task", "application/octet-stream", file_name=name
        )


def _columns(source: TaskSource) -> tuple[str, ...]:
    """No columns for a file that cannot be read. Making the task then says why."""
    options, slots = source.options, {}
    with suppress(InputError):
        slots = slot_columns(read_templates(options.get("templates", []), False))
    try:
        named, encoding = options.get("columns", {}), options.get("encoding")
        return parse_table(*source.file, named, encoding, set(slots.values())).columns
    except InputError:
        return ()


def _pick_column(role: str, offered: tuple[str, ...]) -> None:
    current = address.get(f"column_{role}") or AUTOMATIC
    columns = [column for column in offered if not column.startswith("@")]
    choices = [AUTOMATIC, *([] if role == "clean" else [UNUSED]), *columns, current]
    st.selectbox(
        f"Column for {role}",
        list(dict.fromkeys(choices)),
        accept_new_options=True,
        help="Type its number, from 1, if the columns have no names." if role == "clean" else None,
        width=150,
        **address.bind(f"column_{role}", current, lambda to: None if to == AUTOMATIC else to),
    )


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
