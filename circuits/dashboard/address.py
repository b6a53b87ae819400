"""The user's choices. They follow from page to page, and the address holds them over a reload."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import streamlit as st

T = TypeVar("T")
N = TypeVar("N", int, float)

_KEPT_ON_SWITCH = {"device", "dtype", "measure", "graph", "task_typed", "task_table", "task_file"}
_MAX_LENGTH = 1000


def _choices() -> dict[str, str]:
    return st.session_state.setdefault("_choices", {})


def read_address() -> None:
    """Takes over what the browser changed: on a reload, a followed link, or the back button."""
    written = st.session_state.get("_written", {})
    for name, value in st.query_params.items():
        if written.get(name) != value:
            _choices()[name] = value[:_MAX_LENGTH]
    _write_address()


def _write_address() -> None:
    if st.query_params.to_dict() != _choices():
        st.query_params.from_dict(_choices())
    st.session_state["_written"] = dict(_choices())


def get(name: str, default: str | None = None) -> str | None:
    return _choices().get(name, default)


def put(**values: object) -> None:
    """None forgets a choice."""
    if values.keys() & {"measure", "source"}:  # each has a scale of its own
        _choices().pop("threshold", None)
    for name, value in values.items():
        if value is None:
            _choices().pop(name, None)
        else:
            _choices()[name] = str(value)
    _write_address()


def switch_model(name: str) -> None:
    """Makes this the current model, and forgets the choices that belonged to the last."""
    if name != get("model"):
        put(**dict.fromkeys(set(_choices()) - _KEPT_ON_SWITCH) | {"model": name})


def bind(name: str, value: object, write: Callable[[Any], object] = lambda x: x) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and stores a change as the choice `name`."""
    key = f"choice_{name}"
    st.session_state[key] = value
    return {"key": key, "on_change": lambda: put(**{name: write(st.session_state[key])})}


def option(name: str, options: Sequence[T], default: T | None = None) -> T:
    """The choice if it is one of `options`, else `default`, else the first."""
    fallback = options[0] if default is None else default
    return next((known for known in options if str(known) == get(name)), fallback)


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


def allow_download(name: str) -> None:
    """The user asked for this model in this session. A link alone never starts a download."""
    st.session_state.setdefault("_allowed", set()).add(name)


def may_download(name: str) -> bool:
    return name in st.session_state.get("_allowed", ())
