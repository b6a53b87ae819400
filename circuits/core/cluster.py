"""Runs jobs on an executor or a Dask cluster."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from circuits.core.errors import InputError, first_line
from circuits.core.progress import report_progress

CONNECT_TIMEOUT = 10
Key = TypeVar("Key")


class LostWorkerError(Exception):
    """The executor failed, and not the job."""


def cluster(
    executor: futures.Executor | None, scheduler: str | None
) -> AbstractContextManager[futures.Executor | None]:
    """The workers that a verb's two arguments name, if any."""
    if executor is not None and (
        scheduler is not None or not isinstance(executor, futures.Executor)
    ):
        raise InputError("Give a concurrent.futures.Executor, or a scheduler's address: not both.")
    return nullcontext(executor) if scheduler is None else _dask_executor(scheduler)


def as_finished(
    executor: futures.Executor, jobs: Mapping[Key, Callable[[], Any]]
) -> Generator[tuple[Key, Any], None, None]:
    """Each job's result, or a `LostWorkerError` in its place. A job's own error is raised here."""
    waiting = {executor.submit(_attempt, job): key for key, job in jobs.items()}
    try:
        while waiting:
            report_progress("Waiting for the workers", 1 - len(waiting) / len(jobs))
            for future in futures.wait(waiting, 1, futures.FIRST_COMPLETED).done:
                yield waiting.pop(future), _outcome(future)
    finally:
        for future in waiting:
            future.cancel()


def _attempt(job: Callable[[], Any]) -> Any:
    """Runs on a worker. The job's error is returned, so that it is not taken for a lost worker."""
    try:
        return job()
    except Exception as error:
        return error


def _outcome(future: futures.Future[Any]) -> Any:
    try:
        outcome = future.result()
    except Exception as error:  # each executor has its own errors for a lost worker
        return LostWorkerError(f"{type(error).__name__}: {first_line(error)}")
    if isinstance(outcome, RuntimeError) and "forked subprocess" in str(outcome):
        raise InputError(
            "The executor's workers were forked, which CUDA does not survive. Spawn them: "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        ) from outcome
    if isinstance(outcome, Exception):
        raise outcome
    # Tensors from another process each hold a file open, and their copies do not.
    return copy.deepcopy(outcome)


@contextmanager
def _dask_executor(address: str) -> Iterator[futures.Executor]:
    """Dask gives the jobs of a worker that stops to the others."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "A scheduler needs Dask. Install it with: pip install 'dask[distributed]'."
        ) from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({first_line(error)}). Start one with "
            "`dask scheduler`, and give the address that it prints."
        ) from None
    with client:
        yield client.get_executor(pure=False)
