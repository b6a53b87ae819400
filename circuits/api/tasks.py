"""From whatever names a task to a `Task` for one model."""

from typing import Any

from circuits.api.models import ModelLike, load
from circuits.core.errors import check_choice
from circuits.tasks.induction import induction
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
    check_choice("task", task, ["induction"])
    return induction(load(model), seed, bos, n_prompts)
