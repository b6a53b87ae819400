"""Choosing a task's metric, by name or as the user's own function, and its mean over prompts."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from circuits.core.errors import InputError, check_choice
from circuits.core.statistics import interval
from circuits.tasks.registry import METRICS, YEARS
from circuits.tasks.task import UNNAMED, Task

if TYPE_CHECKING:
    import pandas as pd

Metric = str | Callable[..., Any]
"""A name in `METRICS`, or a function of logits and the batch that gives a value for each prompt."""


def check_metric(metric: Metric | None, name: str | None = None) -> None:
    if metric is not None and not callable(metric):
        check_choice("metric", metric, METRICS)
    if name is None:
        return
    if not callable(metric):
        raise InputError("metric_name names a function of your own. Give that as the metric.")
    if not isinstance(name, str) or not name.strip() or name in (*METRICS, UNNAMED):
        raise InputError(f"{name!r} cannot name a metric. Give text that is not one of our names.")


def with_metric(task: Task, metric: Metric | None, name: str | None = None) -> Task:
    """The same prompts, judged in another way. `name` is that of a function."""
    check_metric(metric, name)
    if callable(metric):
        return replace(task, metric=name or UNNAMED, function=metric)
    if metric is None or metric == task.metric:
        return task
    if metric == YEARS:
        if task.metric == "probability-difference":
            return task
        raise InputError(f"The task {task.name} has no start years. Choose another metric.")
    task = replace(task, metric=metric, function=None)
    if metric == "kl":
        return task
    if metric == "next-token":
        return replace(task, answers=None, wrong=None)
    if task.answers is None or (task.wrong is None and metric != "log-probability"):
        needed = "a right" if metric == "log-probability" else "a right and a wrong"
        raise InputError(
            f"The metric {metric} needs {needed} answer for each prompt, which {task.name} lacks. "
            "Add the columns answer and wrong, or choose another metric."
        )
    return replace(task, wrong=None) if metric == "log-probability" else task


def summarise(values: ArrayLike, name: str = "mean") -> "pd.DataFrame":
    """A row for each row of `values`, whose columns are prompts and NaN where one has no value.

    It holds the mean as `name`, its `stderr`, its 95% interval from `low` to `high`, and `n`.
    """
    import pandas as pd  # scores choose a metric too, and start sooner without it

    table = pd.DataFrame(np.asarray(values, dtype=float))
    low, high = interval(table.to_numpy())
    columns = {name: table.mean(axis=1), "stderr": table.sem(axis=1), "low": low, "high": high}
    return pd.DataFrame(columns | {"n": table.count(axis=1)})
