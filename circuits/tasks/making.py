"""From whatever names a task to a `Task` for one model."""

import os
from typing import Any

from circuits.core.devices import analysis_mode
from circuits.core.errors import InputError
from circuits.core.progress import Progress, silent
from circuits.models.loading import ModelLike, load
from circuits.tasks import check
from circuits.tasks.columns import Named, check_named
from circuits.tasks.files import read_table
from circuits.tasks.metrics import Metric, check_metric, with_metric
from circuits.tasks.own import own_task
from circuits.tasks.prose import calibration_texts, prose_task
from circuits.tasks.records import Table, from_objects
from circuits.tasks.registry import TASKS, built_in_name
from circuits.tasks.rows import read_rows
from circuits.tasks.task import Task

TaskLike = Any
"""A built-in task's name, a file, a list of prompts or of dicts, a DataFrame, or a `Task`."""


@analysis_mode()
def make_task(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    seed: int = 0,
    bos: bool = True,
    n_prompts: int | None = None,
    chat: bool = False,
    columns: Named | None = None,
    metric: Metric | None = None,
    metric_name: str | None = None,
    verbatim: bool = False,
) -> Task:
    """Tokenises a task for a model. A `Task` is returned as it is, unless `metric` changes it.

    `seed` and `n_prompts` are for built-in tasks; your own prompts are always used whole. For
    those, `chat` wraps each in the model's chat template, `columns` maps the roles `clean`,
    `corrupt`, `answer` and `wrong` to your column names, and `verbatim` keeps every space as typed.
    """
    check_metric(metric, metric_name)
    name = built_in_name(task)
    if name is None and not isinstance(task, Task):
        named = {} if columns is None else columns
        check_named(named)
        rows = read_rows(_table(task, named), named, None if callable(metric) else metric, verbatim)
        model = load(model)
        made = own_task(model, rows, bos, chat, verbatim).made_for(model)
        return with_metric(made, metric, metric_name)
    if chat or columns or verbatim:
        raise InputError(
            "The chat, column and verbatim options are for prompts of your own. Give a file or a "
            "list of prompts as the task, or leave them out."
        )
    if name is not None:
        model = load(model)
        task = TASKS[name].build(model, seed, bos, n_prompts).made_for(model)
    return with_metric(task, metric, metric_name)


@analysis_mode()
def check_task(
    model: ModelLike, task: TaskLike = "induction", *, progress: Progress = silent
) -> check.TaskCheck:
    """How the task's prompts and answers tokenise, and whether the model can do it."""
    loaded = load(model, progress=progress)
    return check.check_task(loaded, make_task(loaded, task), progress)


def calibration_task(model: ModelLike, text: TaskLike = None, *, bos: bool = True) -> Task:
    """The prompts that a measure is calibrated on: the built-in prose, or any task's."""
    loaded = load(model)
    if text is None:
        return prose_task(loaded, "calibration", calibration_texts(loaded), bos)
    if built_in_name(text) or isinstance(text, Task):
        return make_task(loaded, text, bos=bos)
    return make_task(loaded, text, bos=bos, metric="next-token")


def _table(task: TaskLike, named: Named) -> Table:
    if isinstance(task, Table):
        return task
    if not isinstance(task, str | os.PathLike):
        return from_objects("own task", task)
    if not os.path.exists(os.path.expanduser(task)):  # noqa: PTH110, PTH111 (these never raise)
        raise InputError(
            f"Unknown task {os.fspath(task)[:200]!r}: there is no such file. Give the path of a "
            f"task file, or one of: {', '.join(TASKS)}. In Python, prompts go in a list."
        )
    return read_table(task, named)
