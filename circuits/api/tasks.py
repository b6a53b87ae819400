"""From whatever names a task to a `Task` for one model."""

from typing import Any

from circuits.api.models import ModelLike, load
from circuits.core.errors import check_choice
from circuits.tasks.prose import calibration_texts, prose_task
from circuits.tasks.registry import TASKS
from circuits.tasks.task import Task

TaskLike = Any
"""A built-in task's name, or a `Task`."""


def make_task(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    seed: int = 0,
    bos: bool = True,
    n_prompts: int | None = None,
) -> Task:
    """Tokenises a task for a model. A `Task` is returned as it is."""
    if isinstance(task, Task):
        return task
    check_choice("task", task, TASKS)
    return TASKS[task].build(load(model), seed, bos, n_prompts)


def calibration_task(model: ModelLike, text: TaskLike = None, *, bos: bool = True) -> Task:
    """The prompts that a measure is calibrated on: the built-in prose, or any task's."""
    loaded = load(model)
    if text is None:
        return prose_task(loaded, "calibration", calibration_texts(loaded), bos)
    return make_task(loaded, text, bos=bos)
