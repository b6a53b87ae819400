"""A tab's place in its study: the choices, which the page's address mirrors.

The address is read when the tab arrives, and on Back and Forward. Every change is written to the
address, which makes it a step in the browser's history, and to the study, which resumes from it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import streamlit as st

from circuits.dashboard import tabs
from circuits.study import catalogue, task_source
from circuits.study.study import Choices, Study
from circuits.study.task_source import is_task_choice, kind_of

T = TypeVar("T")
N = TypeVar("N", int, float)

_MAX_LENGTH = 20_000
PLACEMENT = ("device", "dtype", "stream", "precision")
_KEPT_ON_SWITCH = {
    *PLACEMENT,
    *("study", "measure", "calibration", "run"),
    *(
        "text",
        "text_id",
        "text_source",
        "text_seed",
        "text_bos",
        "target",
        "search_steps",
        "max_prompts",
    ),
    *(f"{side}_{what}" for side in ("first", "second") for what in ("graph", "from")),
}
OF_ONE_TEXT = ("query", "key", "predicted", "next_token")
"""Choices of a token, which are forgotten when the text or the task changes."""
_SETTINGS = (
    *("ablation", "positions", "unit", "target", "search_steps", "max_prompts"),
    *("report_target", "report_steps", "pairs", "boxes", "arrows", "stability"),
)
_STEADY = ("ablation", "position", "test", "look")  # often changed while a job runs
_KEPT_PREFIXES = ("min_", "train_", "timeline_")


def read_address(page: str) -> None:
    """Called once, at the top of every page. An address stays as it came until a change."""
    state = st.session_state
    moved, state["_page"] = page != state.get("_page"), page
    if "_choices" not in state or tabs.came_back():
        given = {name: value[:_MAX_LENGTH] for name, value in st.query_params.items()}
        if page == "timeline":  # in release 0.1.0 this page had a task of its own
            older = {name: given.pop(f"timeline_{name}", None) for name in ("task", "ablation")}
            given |= {name: value for name, value in older.items() if value}
        if "@" in given.get("edge", ""):
            given["edge"], _, given["position"] = given["edge"].partition("@")
        _arrive(given)
    elif catalogue.find(get("study")) is None:  # deleted in another tab
        open_study(catalogue.latest())
    elif moved or choices() != state.get("_arrived_at"):
        _write_address()


def _arrive(given: Choices) -> None:
    """An address that names neither a model nor a study carries on where the study was left."""
    state = st.session_state
    found = catalogue.find(given.get("study")) or _holder_of(given) or catalogue.latest()
    left_at = state.setdefault("_left_at", {}).setdefault(found.id, dict(found.index["choices"]))
    resumed = {} if given.keys() & {"model", "study"} else left_at
    state["_choices"] = resumed | given | {"study": found.id}
    state["_arrived_at"] = choices()
    state.pop("_asked", None)
    found.remember(choices())


def _holder_of(given: Choices) -> Study | None:
    """The study that has a link's prompts. Links from release 0.1.0 name no study."""
    wanted = [given[name] for name in ("task_typed", "task_table", "task_file") if given.get(name)]
    holders = (
        study
        for study in (catalogue.studies() if wanted else ())
        if {f"inputs/{name}" for name in wanted} <= set(study.folder.names("inputs"))
    )
    return next(holders, None)


def _write_address() -> None:
    st.session_state.pop("_arrived_at", None)
    if st.query_params.to_dict() != choices():
        st.query_params.from_dict(choices())


def study() -> Study:
    """The one that this tab works on. Pass it to a job, which cannot ask for it."""
    return catalogue.find(get("study")) or catalogue.latest()


def choices() -> Choices:
    return dict(st.session_state["_choices"])


def get(name: str, default: str | None = None) -> str | None:
    return st.session_state["_choices"].get(name, default)


def put(**values: object) -> None:
    """None forgets a choice. So does a change to one that it depended on."""
    stale = ["threshold"] if values.keys() & {"measure", "source"} else []  # each has its own scale
    stale += ["scope"] * ("edge" in values)
    if any(name in ("ablation", "position") or is_task_choice(name) for name in values):
        stale.append("experiment")
    if any(name in _SETTINGS or is_task_choice(name) for name in values):
        stale += ["report", "group", "opened"]
    if any(map(is_task_choice, values)):
        stale += [*OF_ONE_TEXT, "shown_prompt", "position"]
    if values.get("task", kind := kind_of(choices())) != kind:
        task_source.put_aside(study(), choices())
    merged = choices() | dict.fromkeys(stale) | values
    st.session_state["_choices"] = {n: str(v) for n, v in merged.items() if v is not None}
    study().remember(choices())
    _write_address()


def drop(name: str) -> None:
    """Forgets a choice that this page has refused, so that it does not follow to the next."""
    st.session_state["_choices"].pop(name, None)
    st.session_state["_arrived_at"] = choices()
    study().remember(choices())


def put_input(name: str, data: bytes | None, **others: object) -> None:
    """Makes a text or a file the choice `name`. The study keeps it, and the address its hash."""
    if name == "task_file":  # before another becomes the latest
        task_source.put_aside(study(), choices())
    if data is None:
        with study().editing() as index:
            index["latest"].pop(name, None)
    put(**{name: "" if data is None else study().keep_input(data, name)}, **others)


def get_input(name: str) -> bytes | None:
    return study().input(choices(), name)


def put_task(task: Mapping[str, str], **others: object) -> None:
    """Replaces the task, with all of its options, by the one that these choices stand for."""
    options = (name for name in choices() if is_task_choice(name))
    kept = ("task_typed", "task_table", "task_template", "task_file")
    put(**{name: None for name in options if name not in kept} | dict(task) | others)


def switch_task(kind: str) -> None:
    """The user's own task comes back as it was left, with its options."""
    if left := task_source.as_left(study(), choices(), kind):
        put_task(left)
    else:
        put(task=kind, task_options=None)


def reopen(origin: Mapping[str, str], **others: object) -> None:
    """Goes back to the model, task and settings that something came from, and to no others."""
    task_source.put_aside(study(), choices())
    given = {name: value for name, value in origin.items() if name != "model"}
    if origin.get("model"):
        switch_model(origin["model"])
    put_task(given, **{name: None for name in _SETTINGS if name not in given} | others)


def switch_model(name: str, **others: object) -> None:
    """The task and the user's texts stay. Choices among the last model's parts are forgotten."""

    def stays(choice: str) -> bool:
        listed = choice in (*_KEPT_ON_SWITCH, *_SETTINGS) or choice.startswith(_KEPT_PREFIXES)
        return listed or is_task_choice(choice) or name == get("model")

    put(**{choice: None for choice in choices() if not stays(choice)} | {"model": name} | others)


def open_study(other: Study) -> None:
    st.session_state["_choices"] = dict(other.index["choices"]) | {"study": other.id}
    _write_address()


def ask_for(work: Hashable) -> None:
    """From a callback, after its `put`: this click asks for work that a page starts later."""
    st.session_state["_asked"] = work, choices()


def was_asked_for(work: Hashable) -> bool:
    """True once, and only if nothing has been chosen since. A link never asks for anything."""
    asked = st.session_state.get("_asked") == (work, choices())
    if asked:
        del st.session_state["_asked"]
    return asked


def bind(name: str, value: object, write: Callable[[Any], object] = lambda x: x) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and stores a change as the choice `name`."""
    return show_value(
        f"choice_{name}", value, lambda new: put(**{name: write(new)}), name in _STEADY
    )


def show_value(
    key: str, value: object, changed: Callable[[Any], object], steady: bool = False
) -> dict[str, Any]:
    """Arguments for a widget that holds no state of its own: it always shows `value`."""
    tabs.set_widget(key, value, steady)
    return {"key": key, "on_change": lambda: changed(st.session_state[key])}


def option(name: str, options: Sequence[T], default: T | None = None) -> T:
    """The choice if it is one of `options`, else `default`, else the first."""
    fallback = options[0] if default is None else default
    return next((known for known in options if str(known) == get(name)), fallback)


def placement() -> dict[str, Any]:
    """Where and how the model is run, as `load` takes it. Defaults are left out."""
    chosen = {
        "device": get("device"),
        "dtype": option("dtype", [None, "bfloat16"]),
        "stream": option("stream", [None, True]),
        "precision": option("precision", [None, "fast"]),
    }
    return {name: value for name, value in chosen.items() if value}


def number(name: str, default: N, least: N, most: N) -> N:
    """The choice as a number within bounds. An address can hold anything."""
    try:
        value = type(default)(get(name, ""))  # type: ignore[arg-type]
    except ValueError:
        value = default
    return min(most, max(least, value))


def choose(
    widget: Callable[..., Any],
    label: str,
    name: str,
    options: Sequence[T],
    default: T | None = None,
    **settings: Any,
) -> T:
    """Draws `st.selectbox` or `st.radio` for a choice."""
    return widget(label, options, **bind(name, option(name, options, default)), **settings)


def choose_number(
    widget: Callable[..., Any],
    label: str,
    name: str,
    default: N,
    least: N,
    most: N,
    **settings: Any,
) -> N:
    """Draws `st.slider` or `st.number_input` for a choice."""
    return widget(label, least, most, **bind(name, number(name, default, least, most)), **settings)


def switch(
    widget: Callable[..., Any], label: str, name: str, default: bool = False, **settings: Any
) -> bool:
    """Draws `st.checkbox` or `st.toggle` for a choice."""
    return widget(label, **bind(name, option(name, [True, False], default)), **settings)
