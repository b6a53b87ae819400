"""Uploads that show the file in use, and downloads that hold what is on the screen."""

import re
import time
from collections.abc import Callable
from typing import Any

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address
from circuits.dashboard.text import literal, sentence

_GRACE, _PATIENCE = 0.3, 10.0  # seconds
_IN_A_NAME = ("model", "task", "measure", "ablation", "position", "subject")


def filename(name: str) -> str:
    """`circuit.json` becomes `gpt2-ioi-resample-circuit.json`, after the page's results."""
    about = {"model": address.get("model")} | (st.session_state.get("_results_of") or {})
    about["model"] = re.split(r"[/\\]", str(about["model"] or "").rstrip("/\\"))[-1]
    return "-".join([*filter(None, (slug(about.get(x) or "") for x in _IN_A_NAME)), name])


def slug(text: object) -> str:
    return re.sub(r"[^\w-]+", "-", str(text))[:40].strip("-")


def offer_download(
    label: str, content: Callable[[], bytes], name: str, mime: str, **look: Any
) -> None:
    """`content` runs only on a click, in a thread of its own. `name` is unique on the page.

    A click also ends the typing in a box, and the page runs again for that at the same time. So
    the download lets that run start and end, and then takes the newest `content`.
    """
    newest = st.session_state.setdefault("_downloads", {})
    newest[name], drawing = content, st.session_state["_drawing"]

    def settled() -> bytes:
        time.sleep(_GRACE)
        if drawing.acquire(timeout=_PATIENCE):
            drawing.release()
        return newest.get(name, content)()

    look = {"file_name": filename(name), "key": f"save_{name}", "on_click": "ignore"} | look
    st.download_button(label, settled, mime=mime, **look)


def offer_upload(
    label: str,
    name: str,
    take: Callable[[str, bytes], object],
    in_use: str | None = None,
    remove: Callable[[], object] | None = None,
    **settings: Any,
) -> None:
    """`take` gets a file's name and bytes. If it raises, the file `in_use` stays in use.

    Streamlit's own list of files knows nothing of a reload or a refusal, so it is emptied at once.
    """
    turn = st.session_state.get(f"_uploads_{name}", 0)
    key = f"upload_{name}_{turn}"

    def uploaded() -> None:
        if (file := st.session_state[key]) is None:
            return
        st.session_state[f"_uploads_{name}"] = turn + 1
        try:
            take(file.name, file.getvalue())
        except InputError as error:
            st.session_state[f"_refused_{name}"] = str(error)

    limit = settings.get("max_upload_size") or st.get_option("server.maxUploadSize")
    label += f" (up to {limit} MB)"  # Streamlit's own hint, which the page hides, rounds to 1 GB
    st.file_uploader(label, key=key, on_change=uploaded, **settings)
    if refusal := st.session_state.pop(f"_refused_{name}", None):
        st.error(sentence(refusal))
    if in_use is not None:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(f"In use: {literal(in_use)}", width="content")
            if remove is not None:
                st.button("Remove", key=f"remove_{name}", on_click=remove, type="tertiary")  # type: ignore[arg-type]
