"""How far long work has come, drawn by tqdm or by Streamlit.

Whoever starts the work installs a callback, in a context variable, so threads do not share it. A
step reports from 0 to 1, and `portion` and `track` map that onto its share of the whole.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

Progress = Callable[[str, float], None]
"""Called with what is being done and the share of it that is finished, from 0 to 1."""

T = TypeVar("T")
P = ParamSpec("P")


def silent(label: str, done: float) -> None:
    """A verb's default: it has no callback of its own."""


@dataclass
class _Bar:
    callback: Progress
    start: float = 0.0
    width: float = 1.0


_BAR: ContextVar[_Bar | None] = ContextVar("progress", default=None)


def report_progress(label: str, done: float) -> None:
    """Whatever the callback raises stops the work."""
    if bar := _BAR.get():
        bar.callback(label, bar.start + done * bar.width)


def current_progress() -> Progress:
    """The present step's own callback, for another callback to pass reports on to."""
    bar = _BAR.get() or _Bar(silent)
    start, width = bar.start, bar.width
    return lambda label, done: bar.callback(label, start + done * width)


@contextmanager
def reporting_to(callback: Progress) -> Iterator[None]:
    token = _BAR.set(_Bar(callback))
    try:
        yield
    finally:
        _BAR.reset(token)


def takes_progress(function: Callable[P, T]) -> Callable[P, T]:
    """Installs a public function's `progress` argument while it runs."""

    @functools.wraps(function)
    def reporting(*arguments: P.args, **options: P.kwargs) -> T:
        callback: Any = options.get("progress", silent)
        if callback is silent:
            return function(*arguments, **options)
        with reporting_to(callback):
            return function(*arguments, **options)

    return reporting


@contextmanager
def portion(start: float, stop: float) -> Iterator[None]:
    """The work inside takes this stretch of the present step."""
    bar = _BAR.get() or _Bar(silent)
    outer = bar.start, bar.width
    bar.start, bar.width = bar.start + start * bar.width, (stop - start) * bar.width
    try:
        yield
    finally:
        bar.start, bar.width = outer


def track(items: Collection[T], label: str | None = None) -> Iterator[T]:
    """Each item takes an equal portion. Without a label, only the work on them reports."""
    for index, item in enumerate(items):
        with portion(index / len(items), (index + 1) / len(items)):
            if label:
                report_progress(label, 0.0)
            yield item
    if label:
        report_progress(label, 1.0)
