"""One callback for long work, drawn by tqdm or by Streamlit."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Progress = Callable[[str, float], None]
"""Called with what is being done and the share of it that is finished, from 0 to 1."""

T = TypeVar("T")


def silent(label: str, done: float) -> None:
    """The default: reports nothing."""


def track(items: Collection[T], progress: Progress, label: str) -> Iterator[T]:
    for index, item in enumerate(items):
        progress(label, index / len(items))
        yield item
    progress(label, 1.0)


def portion(progress: Progress, start: float, stop: float) -> Progress:
    """Maps a step's own 0 to 1 onto its share of the whole."""
    return lambda label, done: progress(label, start + done * (stop - start))


def shares(items: Collection[T], progress: Progress) -> Iterator[tuple[T, Progress]]:
    """Each item, with an equal share of the whole."""
    for index, item in enumerate(items):
        yield item, portion(progress, index / len(items), (index + 1) / len(items))
