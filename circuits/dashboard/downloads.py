"""Download buttons whose files hold what was typed a moment before the click."""

import time
from collections.abc import Callable
from typing import Any

import streamlit as st

_GRACE, _PATIENCE = 0.3, 10.0  # seconds


def offer(
    label: str, content: Callable[[], bytes], filename: str, mime: str, primary: bool = False
) -> None:
    """`content` runs only on a click, in a thread of its own.

    A click also ends the typing in a box, and the page runs again for that at the same time. So
    the download lets that run start and end, and then takes the newest `content`.
    """
    newest = st.session_state.setdefault("_downloads", {})
    newest[filename], drawing = content, st.session_state["_drawing"]

    def settled() -> bytes:
        time.sleep(_GRACE)
        if drawing.acquire(timeout=_PATIENCE):
            drawing.release()
        return newest.get(filename, content)()

    kind: Any = "primary" if primary else "secondary"
    st.download_button(
        label, settled, filename, mime, f"save_{filename}", on_click="ignore", type=kind
    )
