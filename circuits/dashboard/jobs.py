"""Slow work on a page: asked for, shown with its progress and Stop, and remembered.

A page never waits long for a job. It draws the progress, ends, and runs again when the job has.
"""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar, overload

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, tabs
from circuits.dashboard.job_queue import JOBS, Job
from circuits.dashboard.text import sentence
from circuits.models.presets import short_name

T = TypeVar("T")
Work = Callable[[Job], T]

_PATIENCE = {False: 1.5, True: 0.3}  # seconds before progress is drawn, by whether it was asked for
_POLL = 0.5


class Halt(Exception):  # noqa: N818 (it is no error)
    """Ends a page or a section early. Unlike `st.stop`, it lets the sidebar be finished."""


def halt() -> NoReturn:
    raise Halt


@overload
def compute(key: Hashable, work: Work[T], *, title: str = ..., size: str = ...) -> T: ...
@overload
def compute(
    key: Hashable,
    work: Work[T],
    button: str | None,
    *,
    asked: bool = ...,
    title: str | None = ...,
    size: str = ...,
    preview: Callable[[Any], None] | None = ...,
) -> T | None: ...


def compute(
    key: Hashable,
    work: Work[T],
    button: str | None = None,
    *,
    asked: bool = False,
    title: str | None = None,
    size: str = "result",
    preview: Callable[[Any], None] | None = None,
) -> T | None:
    """`work(job)`'s result, computed once for each `key`.

    `key` must hold all that the result depends on: start it with a name and `model_key(model)`.
    With `button`, the work waits for that to be pressed, unless another click has `asked` for it,
    and None is returned until it ends. Without one it starts at once, and halts the page if slow.
    `work` runs in a thread of its own, so it must not call Streamlit or `address`; and its result
    should not hold the model. `preview` draws whatever the work sets as `job.preview`.
    """
    slot = st.empty()  # even if unused: what follows would move, and so lose the cursor
    job = JOBS.find(key)
    if job is not None and job.finished.is_set() and job.error is None:
        return job.result

    def begin() -> Job:
        name = title or (button or "").partition(" (")[0]
        return start(key, name, work, asked=button is not None, size=size)

    if asked or (job is None and button is None):
        job = begin()
    elif job is None or job.finished.is_set() or _has_left(job):
        if job is not None and job.error is not None and not _is_lasting(job):
            _raise(key, job.error)
        with slot.container():
            pressed = _offer(job, button or "Start again", preview)
        job = begin() if pressed else None
    if job is not None and not follow(job, slot, preview):
        if job.error is None and not job.asked:
            return job.result
        if job.error is not None and not _is_lasting(job):
            _raise(key, job.error)
        st.rerun()  # the page above this point read the study before the job changed it
    return None if button is not None else halt()


def action(
    key: Hashable,
    work: Work[object],
    button: str,
    title: str | None = None,
    preview: Callable[[Any], None] | None = None,
) -> None:
    """A button for work that leaves its result in the study or on the disk, and can be redone."""
    if (job := JOBS.find(key)) and job.finished.is_set() and job.error is None:
        JOBS.forget(key)

    def done(job: Job) -> bool:
        work(job)
        return True

    if compute(key, done, button, title=title, preview=preview):
        st.rerun()


def start(key: Hashable, title: str, work: Work[Any], **options: Any) -> Job:
    model = short_name(address.get("model") or "")
    job = JOBS.start(key, title or f"Preparing a page on {model}", work, **options)
    job.place = job.place or (st.session_state.get("_page", "app.py"), address.choices())
    st.session_state.setdefault("_left_jobs", set()).discard(job)
    return job


def is_active(key: Hashable) -> bool:
    job = JOBS.find(key)
    return job is not None and not job.finished.is_set()


def follow(job: Job, slot: Any, preview: Callable[[Any], None] | None = None) -> bool:
    """Waits a moment, then draws the job's progress. Returns whether it is still under way."""
    first_look = tabs.this_tab() not in job.tabs
    job.tabs.add(tabs.this_tab())
    if job.finished.wait(_PATIENCE[job.asked] * first_look):
        slot.empty()
        return False

    @st.fragment(run_every=_POLL if preview is None else 2 * _POLL)
    def show() -> None:
        if job.finished.is_set() or _has_left(job):
            st.rerun()
        with st.container(horizontal=True, vertical_alignment="bottom"):
            _show_progress(job)
            st.button("Stop", key=f"stop_{id(job)}", on_click=stop, args=(job,))
        if preview is not None and job.preview is not None:
            preview(job.preview)

    with slot.container(key=f"awaited_{id(job)}"):
        show()
    return True


def stop(job: Job) -> None:
    """A job that another open tab also waits for goes on for that tab."""
    others = (tab for tab in job.tabs - {tabs.this_tab()} if tabs.is_open(tab))
    if tabs.this_tab() in job.tabs and any(others):
        job.tabs.discard(tabs.this_tab())
        st.session_state.setdefault("_left_jobs", set()).add(job)
    else:
        JOBS.stop(job)


def show_list(earlier: list[Job], link: Callable[[str, dict[str, str], str], None]) -> None:
    """Every job on the server. `link` draws a way back to a job's page and choices.

    `earlier` are those that were active when the page began. If one has ended since, the page may
    have read the study too soon, so it runs again. The end of another page's job is announced.
    """
    listed = JOBS.active()
    if missed := [job for job in earlier if job.asked and job not in listed]:
        st.session_state["_ended_jobs"] = missed
        st.rerun()
    for job in st.session_state.pop("_ended_jobs", ()):
        if (
            job.asked
            and not job.stopped
            and job.place
            and job.place[0] != st.session_state["_page"]
        ):
            outcome = "done." if job.error is None else f"failed. {sentence(job.error)}"
            st.toast(f"{sentence(job.title)}: {outcome}", duration="long")

    @st.fragment(run_every=2 * _POLL)
    def show() -> None:
        if ended := [job for job in listed if job.finished.is_set()]:
            st.session_state["_ended_jobs"] = ended
            st.rerun()
        st.caption("Running")
        for job in JOBS.active():
            with st.container(gap=None):
                _show_progress(job, job.title)
                with st.container(horizontal=True):
                    st.button("Stop", f"end_{id(job)}", on_click=stop, args=(job,), type="tertiary")
                    if job.place is not None:
                        link(*job.place, f"show_{id(job)}")

    if listed:
        with st.container(border=True, gap="small", key="job_list"):
            show()


def _show_progress(job: Job, title: str | None = None) -> None:
    words = title or job.label
    if title and job.waiting:
        words = f"Waiting: {title}"
    st.progress(job.done, "Stopping…" if job.cancelled.is_set() else sentence(words))


def _offer(job: Job | None, label: str, preview: Any) -> bool:
    """The button, under what became of the last try."""
    if job is not None and isinstance(job.error, InputError):
        st.error(sentence(job.error))
    pressed = st.button(label, type="primary", key=tabs.button_key(label))
    if job is not None and job.stopped:
        st.caption("Stopped.")
        if preview is not None and job.preview is not None and not pressed:
            preview(job.preview)
    elif job is not None and _has_left(job):
        st.caption("Stopped in this tab. It goes on for another tab that waits for it.")
    return pressed


def _is_lasting(job: Job) -> bool:
    """Whether its end is remembered, so that it does not start again unasked."""
    costly = job.asked or job.seconds > 1
    return job.stopped or (isinstance(job.error, InputError) and costly)


def _raise(key: Hashable, error: BaseException) -> NoReturn:
    JOBS.forget(key)
    raise error


def _has_left(job: Job) -> bool:
    return job in st.session_state.get("_left_jobs", ())
