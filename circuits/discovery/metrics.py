"""The figures that a circuit is judged by, each with its interval over prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from circuits.core.statistics import NO_DIFFERENCE, resampled_means
from circuits.tasks.task import Task

MEASURED = ("metric", "kl", "agreement", "accuracy")
ENDS = ("metric_full", "accuracy_full", "metric_empty", "kl_empty")
FIGURES = ("kl_recovered", "faithfulness", "kl", "agreement", "accuracy", "accuracy_full")
METRIC_WEIGHT = 0.3  # the KL recovered that a circuit's getting none of the metric right costs


@dataclass(frozen=True, eq=False)
class CircuitMetrics:
    """From each prompt's measurements of the circuit, and of the whole and the empty model."""

    per_prompt: dict[str, np.ndarray]
    copies: np.ndarray  # which of the distinct prompts each one is

    @cached_property
    def means(self) -> dict[str, float]:
        """Faithfulness is NaN where ablating everything leaves the metric as it was."""
        found = _with_ratios({name: values.mean() for name, values in self.per_prompt.items()})
        return {name: float(value) + 0.0 for name, value in found.items()}  # −0.0 would show a sign

    @property
    def kl_recovered(self) -> float:
        return self.means["kl_recovered"]

    @property
    def faithfulness(self) -> float:
        return self.means["faithfulness"]

    @property
    def metric(self) -> float:
        return self.means["metric"]

    @property
    def quality(self) -> float:
        """What a figure is chosen by: the KL recovered, less a price for error in the metric.

        Both move smoothly with a circuit, as its agreement on a few prompts does not.
        """
        full = self.per_prompt["metric_full"]
        own, empty = (
            np.square(self.per_prompt[x] - full).mean() for x in ("metric", "metric_empty")
        )
        error = own / empty if empty > NO_DIFFERENCE**2 else 0
        return self.kl_recovered - METRIC_WEIGHT * float(min(error, 1))

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """Each figure on bootstrap samples of the prompts, which are the same for all circuits."""
        means = resampled_over_distinct(np.stack(list(self.per_prompt.values())), self.copies)
        return _with_ratios(dict(zip(self.per_prompt, means, strict=True)))

    def failing(self) -> list[int]:
        """The prompts on which the circuit's top token is mostly not the model's, worst first."""
        rows = np.flatnonzero(self.per_prompt["agreement"] <= 0.5)
        return rows[np.argsort(-self.per_prompt["kl"][rows], kind="stable")].tolist()

    def record(self) -> dict[str, Any]:
        """As a graph stores them, with null for NaN."""
        names = {name: name for name in (*FIGURES, *ENDS)} | {"metric_circuit": "metric"}
        record: dict[str, Any] = {key: finite(self.means[name]) for key, name in names.items()}
        spans = {key: self.interval(self.samples[name]) for key, name in names.items()}
        return record | {"intervals": spans}

    def interval(self, samples: np.ndarray) -> list[float] | None:
        """95% of the samples. There is none for one distinct prompt, or a figure with no value."""
        if not self.copies.any() or np.isnan(samples).all():
            return None
        return np.nanquantile(samples, [0.025, 0.975]).tolist()


def figure_table(record: Mapping[str, Any]) -> pd.DataFrame:
    """From `CircuitMetrics.record`. Those that an older graph lacks are left out."""
    spans = record.get("intervals", {})
    rows = [(x, record[x], *(spans.get(x) or [None] * 2)) for x in FIGURES if x in record]
    table = pd.DataFrame(rows, columns=["figure", "value", "low", "high"])
    return table.astype(dict.fromkeys(table.columns[1:], float))


def estimate(values: ArrayLike, task: Task | None = None) -> dict[str, Any]:
    """A mean over prompts, with its 95% interval. Without their task, they count as distinct.

    NaN stands for a prompt that has no value, and if none has one the mean is None.
    """
    array = np.asarray(values, dtype=float)
    present = ~np.isnan(array)
    copies = np.arange(len(array)) if task is None else copies_in(task)
    if len(set(copies[present])) < 2:
        return {"mean": float(array[present].mean()) if present.any() else None, "interval": None}
    ends = np.nanquantile(resampled_over_distinct(array[None], copies), [0.025, 0.975])
    return {"mean": float(array[present].mean()), "interval": ends.tolist()}


def copies_in(task: Task) -> np.ndarray:
    """For each prompt, its number among the distinct ones."""
    numbers: dict[tuple[int, ...], int] = {}
    return np.array([numbers.setdefault(prompt, len(numbers)) for prompt in task.clean])


def resampled_over_distinct(values: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Bootstrap means of each row. The copies of a prompt are drawn together, and so count once."""
    present = ~np.isnan(values)
    sums = np.zeros((copies.max() + 1, 2, len(values)))
    np.add.at(sums, copies, np.stack([np.where(present, values, 0), present]).transpose(2, 0, 1))
    totals, counts = resampled_means(sums.transpose(1, 2, 0))
    return totals / np.where(counts > 0, counts, np.nan)


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _with_ratios(means: dict[str, Any]) -> dict[str, Any]:
    def ratio(top: Any, bottom: Any) -> Any:
        return top / np.where(np.abs(bottom) > NO_DIFFERENCE, bottom, np.nan)

    gained, gap = (means[name] - means["metric_empty"] for name in ("metric", "metric_full"))
    recovered = 1 - ratio(means["kl"], means["kl_empty"])
    return means | {"faithfulness": ratio(gained, gap), "kl_recovered": recovered}
