"""What a browser tab holds between runs. Only here are Streamlit's private names used.

Should one of them go, Back stops restoring choices or Stop ends a job for every tab, but pages
still open. `tests/dashboard/test_layout.py` checks that they are there.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import streamlit as st
from streamlit import runtime


def _context(name: str) -> Any:
    find = getattr(runtime.scriptrunner, "get_script_run_ctx", lambda: None)
    return getattr(find(), name, None)


def came_back() -> bool:
    """Whether this run is for the browser's Back or Forward."""
    return bool(_context("is_history_navigation"))


def this_tab() -> str:
    return _context("session_id") or st.session_state.setdefault("_tab", uuid.uuid4().hex)


def is_open(tab: str) -> bool:
    server = runtime.get_instance() if runtime.exists() else None
    return getattr(server, "is_active_session", lambda _: False)(tab)


@contextmanager
def drawing(page: str) -> Iterator[None]:
    """Around a page. Notes which widgets the browser is known to have."""
    state = st.session_state
    if page != state.get("_page") or came_back():
        state["_in_browser"] = set()
    state["_sent"], state["_buttons"] = set(), []
    yield
    state["_in_browser"] = state["_sent"]


def set_widget(key: str, value: object, steady: bool = False) -> None:
    """A value that is sent again can undo a change that the user makes while the page runs.

    So a `steady` widget gets only a new one. It must not be in a menu or an expander, where the
    browser builds it later, from the latest run alone.
    """
    state = st.session_state
    if not (steady and key in state["_in_browser"] and key in state and state[key] == value):
        state["_in_browser"].discard(key)
        state[key] = value
    state["_sent"].add(key)


def button_key(label: str) -> str:
    """Outlasts a change of choices, since one click can both end the typing and press a button."""
    words = "".join(filter(str.isalpha, label.partition(" (")[0]))
    st.session_state["_buttons"].append(words)
    return f"start_{words}_{st.session_state['_buttons'].count(words)}"
