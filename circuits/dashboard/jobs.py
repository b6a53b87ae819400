"""Slow work on a page: asked for, shown with progress, and remembered."""

from collections.abc import Callable, Hashable
from typing import TypeVar, overload

import streamlit as st

from circuits.core.progress import Progress
from circuits.dashboard.store import RESULTS, CancelledError, Store
from circuits.dashboard.text import sentence

T = TypeVar("T")


@overload
def compute(key: Hashable, work: Callable[[Progress], T], *, store: Store = ...) -> T: ...
@overload
def compute(
    key: Hashable, work: Callable[[Progress], T], button: str | None, *, store: Store = ...
) -> T | None: ...


def compute(
    key: Hashable,
    work: Callable[[Progress], T],
    button: str | None = None,
    *,
    store: Store = RESULTS,
) -> T | None:
    """`work(progress)`'s result, computed once for each `key`.

    `key` must hold all that the result depends on: start it with a name and `model_key(model)`.
    With `button`, returns None until that is pressed. `work` runs in a thread of its own, so it
    must not call Streamlit; and its result should not hold the model.
    """
    slot = st.empty()
    job = store.find(key)
    if job is None:
        stopped = st.session_state.get("_stopped") == key
        label = button or ("Start again" if stopped else None)
        if label and not slot.button(label, type="primary", key=f"start_{hash(key)}"):
            if button is None:
                st.stop()
            return None
        st.session_state["_stopped"] = None
        job = store.start(key, work)
    if not job.finished.wait(0.15):
        with slot.container(horizontal=True, vertical_alignment="bottom"):
            bar = st.empty()
            if st.button("Stop", key=f"stop_{hash(key)}"):
                job.cancelled.set()
        while not job.finished.wait(0.1):
            bar.progress(job.done, "Stopping…" if job.cancelled.is_set() else sentence(job.label))
    slot.empty()
    if job.error is None:
        return job.result
    store.forget(key)
    if isinstance(job.error, CancelledError):
        st.session_state["_stopped"] = key
        st.rerun()
    raise job.error
