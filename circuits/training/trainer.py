"""Trains a run to its end, from the start or from its latest checkpoint."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from circuits.core.errors import InputError
from circuits.core.progress import report_progress, reporting_to, silent
from circuits.engine.patterns import INDUCTION_CIRCUIT, watch_heads
from circuits.training import runs
from circuits.training.language import repeated_blocks
from circuits.training.learner import Learner
from circuits.training.recipe import Recipe
from circuits.training.runs import Run

Watcher = Callable[[Run], None]
"""Called with the run so far, each time its history grows."""

_READINGS = 60  # evenly spaced, besides one at each checkpoint
_PROBES = 16
_LOCK = ".lock"


def train_run(
    folder: Path, recipe: Recipe, device: torch.device, watch: Watcher | None = None
) -> Run:
    with _claimed(folder, recipe) as run:
        learner = Learner(recipe, device)
        if run.history:
            learner.restore(runs.read_state(folder), run.step)
            _repair(run, learner)
        saved = set(recipe.checkpoint_steps)
        read = saved | set(range(0, recipe.steps, max(1, recipe.steps // _READINGS)))
        for step in range(run.step + 1 if run.history else 0, recipe.steps + 1):
            if step:
                learner.advance()
            if step in read:
                run = dataclasses.replace(run, history=(*run.history, _reading(learner)))
                if step in saved:
                    _save(run, learner)
                if watch is not None:
                    watch(run)
            if step % 10 == 0:  # often enough for a page to stop a large model promptly
                report_progress("Training", step / recipe.steps)
    report_progress("Training", 1.0)
    return run


def _repair(run: Run, latest: Learner) -> None:
    """Writes damaged checkpoints again: the latest from the state, and others by retraining."""
    replay, damaged = Learner(run.recipe, latest.device), runs.damaged_steps(run)
    for step in damaged:
        learner = latest if step == run.step else replay
        while learner.step < step:
            learner.advance()
            report_progress(f"Training again to repair step {step}", learner.step / step)
        history = tuple(reading for reading in run.history if reading[0] <= step)
        if learner is replay and not math.isclose(
            _reading(replay)[1], history[-1][1], rel_tol=1e-4
        ):
            raise InputError(
                f"Step {step} of {run.folder} is damaged, and training again here does not give "
                "the same model. Use the device that trained it, or delete that checkpoint."
            )
        runs.write_checkpoint(dataclasses.replace(run, history=history), learner.weights)
        warnings.warn(f"Step {step} of {run.folder} was damaged, and is repaired.", stacklevel=2)


@torch.no_grad()
def _reading(learner: Learner) -> runs.Reading:
    tokens, period = repeated_blocks(_PROBES)
    tokens = tokens.to(learner.device)
    with reporting_to(silent):  # the bar counts steps of training
        scores, _ = watch_heads(learner.network, tokens, INDUCTION_CIRCUIT, period)
    best = scores.amax((1, 2))
    return (learner.step, learner.loss(), *best.tolist())


def _save(run: Run, learner: Learner) -> None:
    # The state goes second, so a run never resumes past a checkpoint that it did not write.
    runs.write_checkpoint(run, learner.weights)
    if run.step:
        runs.write_state(run, learner.state())


@contextmanager
def _claimed(folder: Path, recipe: Recipe) -> Iterator[Run]:
    """The folder's run, held against other trainers. It must be this recipe's, or new."""
    with ExitStack() as stack:
        try:
            _check_ours(folder, recipe)  # before a lock file is left in someone else's folder
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise InputError(
                f"{folder} is being trained elsewhere. Wait for that, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write {folder}: {error.strerror}. Choose another folder."
            ) from None
        _check_ours(folder, recipe)
        if not runs.is_run(folder):
            runs.write_manifest(folder, recipe)
        yield runs.open_run(folder)


def _check_ours(folder: Path, recipe: Recipe) -> None:
    if runs.is_run(folder):
        theirs = dataclasses.asdict(runs.open_run(folder).recipe)
        changed = [
            f"{name} {value}, not {getattr(recipe, name)}"
            for name, value in theirs.items()
            if value != getattr(recipe, name)
        ]
        if changed:
            raise InputError(
                f"{folder} holds another run, with {'; '.join(changed)}. Give its settings to "
                "resume it, or choose another folder."
            )
    elif folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} already holds other files. Choose a new or empty folder.")
