"""What surrounds every page: its title, the sidebar, and the display of a user's mistakes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import streamlit as st

from circuits.core.errors import InputError
from circuits.core.verdicts import ABLATIONS
from circuits.dashboard import address, jobs, tabs
from circuits.dashboard.job_queue import JOBS
from circuits.dashboard.text import sentence
from circuits.models.presets import short_name
from circuits.study.task_source import OWN_KINDS, TaskSource, kind_of
from circuits.tasks.registry import TASKS

PLACES = {
    "Model and study": {"app.py": "Model and study"},
    "Task": {"task": "Task"},
    "Mechanism": {"report": "Report", "discover": "Discover a circuit"},
    "Head graph": {
        "graph": "Graph",
        "scores": "Scores",
        "verify": "Verify an edge",
        "trust": "Trust in the scores",
    },
    "Explain": {
        "roles": "Head roles",
        "head": "This head",
        "edge": "This edge",
        "output": "Effect on the output",
    },
    "Intervene": {"ablate": "Ablate and steer", "patching": "Patching"},
    "Compare": {"compare": "Compare"},
    "Training": {"train": "Train a toy", "timeline": "Timeline"},
}
"""The sidebar, in the order of the work. A place's pages are a row of links above each of them."""

_AUTOMATIC = "automatic"
_OPTIONS = {
    "bos": "no start token",
    "chat": "as a chat",
    "system": "with a system prompt",
    "reply": "with the reply begun",
    "verbatim": "spaces as typed",
    "columns": "chosen columns",
    "templates": "in templates",
    "answer": "first token of each answer",
    "skip_bad_rows": "bad rows skipped",
    "donors": "paired with donors",
    "only_correct": "only those it gets right",
}
_STYLE = """<style>
.stMainBlockContainer {padding: 2rem 1.5rem; max-width: 1800px}
.stMainBlockContainer h1 {font-size: 2rem; padding: 0.5rem 0 0}
[data-testid=stHeader] {background: none}
[data-testid=stFileUploaderDropzoneInstructions] {display: none}
[data-testid=stHeader], [data-testid=stToolbar] {pointer-events: none}
[data-testid=stHeader] button {pointer-events: auto}
[class*=st-key-inspector] [kind=tertiary], .st-key-job_list [kind=tertiary] {min-height: 1.6rem}
.st-key-value_columns textarea {white-space: pre}
[data-testid=stSidebarHeader] {height: 2rem; margin: 0}
.stVegaLiteChart {display: block; max-width: 100%; overflow-x: auto}
.stVegaLiteChart svg.marks {max-width: 100%; height: auto !important}
.st-key-graph_and_inspector {overflow: visible; align-items: flex-start}
.st-key-graph_and_inspector > div:first-child {min-width: 0}
.st-key-graph_and_inspector [data-testid=stElementToolbar] {top: -0.5rem !important}
@media (min-width: 1181px) {  /* the drawing stays in view beside a long inspector */
  .st-key-graph_and_inspector > div:first-child {position: sticky; top: 0.5rem}
}
[class*=st-key-inspector] [data-testid=stText] * {font-size: 0.875rem}
@media (max-width: 1180px) {  /* no room beside the drawing: the inspector becomes a sheet below */
  .st-key-graph_and_inspector {flex-direction: column; align-items: stretch; overflow: visible}
  .st-key-graph_and_inspector > div {width: 100%; flex: none}
  .st-key-graph_and_inspector > div:has(.st-key-inspector_open) {
    position: sticky; bottom: 0; max-height: 42vh; overflow-y: auto; z-index: 10;
    background: Canvas
  }
}
</style>"""
# Streamlit adds a step to the history for each change of page and each change of address. One
# click can make several, so all but the first replace it.
_ONE_STEP_A_CLICK = """<script>
if (!window.headCircuitsHistory) {
  const state = window.headCircuitsHistory = {acted: false};
  const push = history.pushState.bind(history);
  for (const name of ["pointerdown", "keydown", "click", "change", "drop"])
    addEventListener(name, () => { state.acted = true; }, true);
  history.pushState = (...step) => {
    state.acted ? push(...step) : history.replaceState(...step);
    state.acted = false;
  };
}
</script>"""


def script(name: str) -> str:
    return name if name.endswith(".py") else f"pages/{name}.py"


@contextmanager
def page(name: str, title: str, purpose: str) -> Iterator[None]:
    """The whole body of a page goes inside. `purpose` says what it answers and what to do next.

    `name` is its entry in `PLACES`. To end the page early, call `jobs.halt`, not `st.stop`.
    """
    st.set_page_config(
        page_title=f"{title} · Head Circuits", layout="wide", initial_sidebar_state=240
    )
    drawing = st.session_state.setdefault("_drawing", threading.Lock())
    st.session_state.pop("_results_of", None)
    with tabs.drawing(name):
        address.read_address(name)
        if (destination := st.session_state.pop("_go_to", name)) != name:
            st.switch_page(script(destination), query_params=address.choices())
        job_list, earlier = _sidebar(name), JOBS.active()
        _show_siblings(name)
        st.title(title, anchor=False)
        st.markdown(purpose)
        notices = st.empty()
        with _held(drawing), section():
            yield
        _show_notices(notices)
    with job_list.container():
        jobs.show_list(earlier, _link_to_job)


@contextmanager
def section() -> Iterator[None]:
    """Ends at a user's mistake, which it shows in place of a traceback, or at `jobs.halt`."""
    try:
        yield
    except InputError as error:
        st.error(sentence(error))
    except jobs.Halt:
        pass


def reporting(callback: Callable[..., object]) -> Callable[..., None]:
    """For a widget's callback: a mistake in it is shown at the top of the page."""

    @wraps(callback)
    def guarded(*arguments: Any) -> None:
        try:
            callback(*arguments)
        except InputError as error:
            st.session_state["_mistake"] = str(error)

    return guarded


def go_to(name: str) -> None:
    """From a callback: the next run opens this page."""
    st.session_state["_go_to"] = name


def link(name: str, label: str) -> None:
    icon = ":material/arrow_forward:"
    st.page_link(script(name), label=label, icon=icon, query_params=address.choices())


def show_device(description: str) -> None:
    st.session_state["_device_slot"].caption(f"on {description}")


def pick_task_kind(where: str) -> None:
    def chosen(kind: str) -> None:
        address.switch_task(kind)
        if kind in OWN_KINDS:
            go_to("task")

    shown = address.show_value(f"task_in_{where}", kind_of(address.choices()), chosen, steady=True)
    kinds = [*TASKS, *OWN_KINDS]
    st.selectbox("Task", kinds, format_func=lambda k: OWN_KINDS.get(k, k), width=220, **shown)


@contextmanager
def _held(lock: Any) -> Iterator[None]:
    """A download waits for this lock. A run that is being replaced may still hold it."""
    taken = lock.acquire(blocking=False)
    try:
        yield
    finally:
        if taken:
            lock.release()


def _show_siblings(name: str) -> None:
    pages = next(pages for pages in PLACES.values() if name in pages)
    with st.container(horizontal=True, key="siblings"):
        for each, label in pages.items() if len(pages) > 1 else ():
            st.page_link(script(each), label=label, query_params=address.choices())


def _sidebar(name: str) -> Any:
    """Returns the place for the list of jobs, which is known only at the end of the page."""
    with st.sidebar:
        with st.container(border=True, gap="xsmall", key="study_box"):
            _show_study()
        job_list = st.empty()
        with st.container(gap="xsmall", key="places"):
            for place, pages in PLACES.items():
                opens = name if name in pages else next(iter(pages))  # so that it is lit
                st.page_link(script(opens), label=place, query_params=address.choices())
        st.html(_STYLE)
        st.html(_ONE_STEP_A_CLICK, unsafe_allow_javascript=True)
    return job_list


def _show_study() -> None:
    with st.container(gap=None):
        st.caption(sentence(address.study().name))
        st.text(short_name(address.get("model") or "No model yet"))
        st.session_state["_device_slot"] = st.empty()
    pick_task_kind("sidebar")
    try:
        source = TaskSource.of(address.study(), address.choices())
        words = [source.describe()] if source.kind in OWN_KINDS else []
        words += [_option_in_words(*option) for option in source.options.items()]
    except InputError:
        words = ["not in this study"]
    if words:
        st.text(", ".join(words))
    hint = (
        "What an ablated output becomes: zero, its mean, or its value on the corrupt prompt. "
        "Automatic is resample where the task has corrupt prompts, and else mean."
    )
    ablation = address.option("ablation", [_AUTOMATIC, *ABLATIONS])
    bound = address.bind("ablation", ablation, lambda new: None if new == _AUTOMATIC else new)
    st.selectbox("Ablation", [_AUTOMATIC, *ABLATIONS], help=hint, **bound)
    if selected := [
        f"{name} {address.get(name)}" for name in ("edge", "head") if address.get(name)
    ]:
        st.text("\n".join(line[:40] for line in selected))


def _option_in_words(name: str, value: object) -> str:
    plain = {"n_prompts": f"{value} prompt{'s' * (value != 1)}", "encoding": f"read as {value}"}
    return (_OPTIONS | plain).get(name, f"{name} {value}".replace("_", " "))[:40]


def _show_notices(slot: Any) -> None:
    folder, mistake = address.study().folder, st.session_state.pop("_mistake", None)
    if not (mistake or folder.failure or folder.set_aside):
        return
    with slot.container():
        if mistake:
            st.error(sentence(mistake))
        if folder.failure:
            st.error(
                f"**The study is not saved.** {sentence(folder.failure)} Your work lasts until the "
                "server stops. Make room and save again, or download the study on the first page."
            )
            st.button("Save again", on_click=folder.save)
        if folder.set_aside:
            st.warning("\n\n".join(map(sentence, folder.set_aside)))
            st.button("Dismiss", on_click=folder.set_aside.clear)


def _link_to_job(name: str, choices: dict[str, str], key: str) -> None:
    if st.button("Show", key, type="tertiary"):
        address.put(**dict.fromkeys(address.choices()) | choices)
        go_to(name)
        st.rerun()
