"""Runs one download so that it can be stopped at any moment, over HTTP or over Xet.

Xet reports from threads of its own and ignores what a callback raises, and a stalled connection
reports nothing. So the download gets a thread, and the caller's thread reports its progress.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_POLL = 0.1  # seconds between two reports
_GRACE = 0.5  # seconds that a stopped download gets to delete its unfinished file
_stops = 0


class _StoppedError(Exception):
    """Ends a download over HTTP, from within its progress bar."""


def in_background(work: Callable[[], T]) -> Future[T]:
    """Work that stalls can be left behind, and never delays exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # Xet ends an aborted download with KeyboardInterrupt
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def watched(download: Callable[..., str], report: Callable[[float], None]) -> Future[str]:
    """Runs `download(tqdm_class=…)` to its end. Whatever `report` raises stops it."""
    stopped, caller, done = threading.Event(), None, 0.0

    class Bar(tqdm):
        """Xet makes two, for bytes received and bytes written, and a retry starts another."""

        def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)
            self.size = total
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            if stopped.is_set() and threading.current_thread() is caller:
                raise _StoppedError
            self.n += n or 0
            if self.size:
                done = max(done, min(1.0, self.n / self.size))

    def attempts() -> str:
        nonlocal caller
        caller = threading.current_thread()
        while True:
            stops = _stops
            try:
                return download(tqdm_class=Bar)
            except BaseException:
                if stopped.is_set() or stops == _stops:
                    raise  # or else another download was stopped, which aborted this one too

    result = in_background(attempts)
    try:
        while wait([result], _POLL).not_done:
            report(done)
    except BaseException:
        stopped.set()
        _abort_xet()
        wait([result], _GRACE)
        raise
    return result


def _abort_xet() -> None:
    """As the hub's client does on Ctrl-C. It has no public way, nor one for a single download.

    If a later client moves this, a stopped download over Xet goes on in the background.
    """
    global _stops
    with suppress(ImportError):
        from huggingface_hub.utils._xet import abort_xet_session

        _stops += 1
        abort_xet_session()
