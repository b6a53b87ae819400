"""The prompts that a user typed or uploaded, and the widgets that take them.

A draft is kept in the session, so it survives a change of page or model, and in the cache folder
under a name that the address holds, so it survives a reload.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

import pandas as pd
import streamlit as st

from circuits.core.errors import InputError
from circuits.core.files import cache_folder, read_file, write_file
from circuits.dashboard import address
from circuits.models.model import Model
from circuits.tasks.prose import task_texts
from circuits.tasks.records import MAX_BYTES

TABLE_COLUMNS = {
    "clean": "The prompt.",
    "corrupt": "Optional: the prompt with what decides the answer changed; equally many tokens.",
    "answer": "Optional: the right next token.",
    "wrong": "Optional: a next token to compare it with.",
}
_CAPITALS = [
    *(("Paris", "France"), ("Rome", "Italy"), ("Madrid", "Spain"), ("Berlin", "Germany")),
    *(("Tokyo", "Japan"), ("Moscow", "Russia")),
]


def typed_prompts(model: Model) -> list[str]:
    draft = _recall("typed")
    st.session_state["task_typed"] = (
        "\n".join(_example_texts(model)) if draft is None else draft.decode(errors="replace")
    )
    text = st.text_area(
        "Prompts, one a line",
        key="task_typed",
        on_change=lambda: _keep("typed", st.session_state["task_typed"].encode(errors="replace")),
    )
    return text.split("\n")


def edited_table(model: Model) -> list[dict[str, str]]:
    """Edits are relative to the rows that the editor was given: so new rows, new key."""
    page = (st.context.url or "").partition("?")[0]
    turn, drawn_on, base = st.session_state.get("_task_editor", (0, None, []))
    if drawn_on != page or f"task_editor_{turn}" not in st.session_state:
        turn, base = turn + 1, _recalled_rows() or _example_rows(model)
        st.session_state["_task_editor"] = turn, page, base
    config = {
        name: st.column_config.TextColumn(help=hint, width=330 if index < 2 else 90)
        for index, (name, hint) in enumerate(TABLE_COLUMNS.items())
    }
    edited = st.data_editor(
        pd.DataFrame(base, columns=list(TABLE_COLUMNS), dtype="string").fillna(""),
        num_rows="dynamic",
        column_config=config,
        placeholder="",
        key=f"task_editor_{turn}",
    )
    cells = edited.fillna("").to_dict("records")
    rows = [{name: text for name, text in row.items() if text} for row in cells]
    if rows != (_recalled_rows() or _example_rows(model)):
        _keep("table", json.dumps(rows).encode())
    return rows


def uploaded_file() -> tuple[str, bytes] | None:
    """The last file that was uploaded, on any page: its name and its content."""

    def take() -> None:
        if (upload := st.session_state["task_upload"]) is not None:
            _keep("file", upload.name.encode(errors="replace") + b"\0" + upload.getvalue())
            address.put(**{f"column_{role}": None for role in TABLE_COLUMNS})

    st.file_uploader(
        "CSV or JSON Lines with the column clean, and optionally corrupt, answer and wrong; "
        "or text with a prompt a line",
        key="task_upload",
        on_change=take,
        max_upload_size=MAX_BYTES // 10**6,
    )
    if (draft := _recall("file")) is None:
        return None
    name, _, content = draft.partition(b"\0")
    return name.decode(errors="replace"), content


def _keep(source: str, data: bytes) -> None:
    name = hashlib.sha256(data).hexdigest()[:24]
    st.session_state[f"_draft_{source}"] = name, data
    address.put(**{f"task_{source}": name})
    with suppress(OSError, InputError):  # on a read-only disk it lasts until a reload
        _path(name).parent.mkdir(parents=True, exist_ok=True)
        write_file(_path(name), data)


def _recall(source: str) -> bytes | None:
    name, data = st.session_state.get(f"_draft_{source}", (None, None))
    wanted = address.get(f"task_{source}")
    if wanted is None and name is not None:
        address.put(**{f"task_{source}": name})
    elif wanted not in (None, name):
        if not re.fullmatch("[0-9a-f]{24}", wanted) or not _path(wanted).is_file():
            st.warning("The prompts that this link refers to are not on this machine.")
            return data
        data = read_file(_path(wanted), 2 * MAX_BYTES)
        st.session_state[f"_draft_{source}"] = wanted, data
    return data


def _path(name: str) -> Path:
    return cache_folder() / "tasks" / name


def _recalled_rows() -> list[dict[str, str]] | None:
    with suppress(ValueError):
        return json.loads(_recall("table") or "null")
    return None


def _example_texts(model: Model) -> list[str]:
    return [] if model.vocabulary.tokenizer is None else list(task_texts(model)[:2])


def _example_rows(model: Model) -> list[dict[str, str]]:
    if model.own_text:
        return [{"clean": text} for text in _example_texts(model)]
    prompt = "The city of {} is the capital of".format
    return [
        {"clean": prompt(city), "corrupt": prompt(other), "answer": country, "wrong": rival}
        for (city, country), (other, rival) in zip(_CAPITALS, _CAPITALS[::-1], strict=True)
    ]
