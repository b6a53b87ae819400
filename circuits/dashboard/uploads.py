"""A file uploader that shows the file in use, whatever became of the last upload."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard.text import literal, sentence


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

    st.file_uploader(label, key=key, on_change=uploaded, **settings)
    if refusal := st.session_state.pop(f"_refused_{name}", None):
        st.error(sentence(refusal))
    if in_use is not None:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(f"In use: {literal(in_use)}", width="content")
            if remove is not None:
                st.button("Remove", key=f"remove_{name}", on_click=remove, type="tertiary")  # type: ignore[arg-type]
