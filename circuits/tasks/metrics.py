"""Choosing a task's metric: one of ours by name, or the user's own function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from circuits.core.errors import InputError, check_choice
from circuits.tasks.registry import METRICS, YEARS
from circuits.tasks.task import UNNAMED, Task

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
