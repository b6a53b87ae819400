"""`toy`: the default recipe, trained on first use and kept in the cache folder."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
import xxhash
from filelock import FileLock, Timeout

from circuits.core.errors import InputError
from circuits.core.files import cache_folder, write_file
from circuits.core.progress import current_progress, report_progress, reporting_to
from circuits.training import runs
from circuits.training.recipe import Recipe
from circuits.training.trainer import train_run

RECIPE = Recipe()

_SEAL = ".seal"  # a hash of the finished run's files


def find_toy() -> Path | None:
    """The toy's run, if it is finished and undamaged."""
    homes = [cache_folder()] + ([Path(_spare().name)] if _spare.cache_info().currsize else [])
    return next((run for home in homes if _is_sealed(run := _run_in(home))), None)


def ensure_toy() -> Path:
    """The toy's run. Where the cache cannot be written, it lasts as long as this process."""
    if found := find_toy():
        return found
    try:
        return _train_in(cache_folder(), "Training the toy model, once")
    except (OSError, InputError):
        label = "Training the toy model, to be lost at exit: CIRCUITS_CACHE cannot be written"
        return _train_in(Path(_spare().name), label)


@cache
def _spare() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="head-circuits-", ignore_cleanup_errors=True)


def _run_in(home: Path) -> Path:
    """Named after the recipe, so a release that changes it never takes an older toy for its own."""
    return home / "toy" / xxhash.xxh32_hexdigest(f"{runs.VERSION} {RECIPE}".encode())


def _train_in(home: Path, label: str) -> Path:
    folder = _run_in(home)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _turn(folder.with_suffix(".lock")):
        if not _is_sealed(folder):
            if not _is_resumable(folder):
                shutil.rmtree(folder, ignore_errors=True)
            # Always on the CPU, so that the toy does not depend on who asked first.
            outer = current_progress()
            with reporting_to(lambda _, done: outer(label, done)):
                train_run(folder, RECIPE, torch.device("cpu"))
            write_file(folder / _SEAL, _digest(folder))
    return folder


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Waits for any other thread or process. Reporting meanwhile lets a page give up."""
    lock = FileLock(path, timeout=0.5)
    while not lock.is_locked:
        try:
            lock.acquire()
        except Timeout:
            report_progress("Waiting for the toy model, which is being trained elsewhere", 0.0)
    try:
        yield
    finally:
        lock.release()


def _is_resumable(folder: Path) -> bool:
    """A run that was stopped. One that was sealed, and no longer matches, is damaged."""
    with suppress(InputError):
        run = runs.open_run(folder)
        return run.recipe == RECIPE and run.step < RECIPE.steps and not (folder / _SEAL).exists()
    return False


def _is_sealed(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _SEAL).read_bytes() == _digest(folder)
    return False


def _digest(folder: Path) -> bytes:
    digest = xxhash.xxh3_128()
    for path in [folder / runs.MANIFEST, *sorted(folder.glob("step-*/[!.]*"))]:
        digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
    return digest.hexdigest().encode()
