"""The figures that a circuit is judged by, each with its interval over prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from circuits.core.statistics import NO_DIFFERENCE, resampled_means

MEASURED = ("metric", "kl", "agreement", "accuracy")
ENDS = ("metric_full", "accuracy_full", "metric_empty", "kl_empty")
FIGURES = ("kl_recovered", "faithfulness", "kl", "agreement", "accuracy", "accuracy_full")


@dataclass(frozen=True, eq=False)
class CircuitMetrics:
    """From each prompt's measurements of the circuit, and of the whole and the empty model."""

    per_prompt: dict[str, np.ndarray]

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

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """Each figure on bootstrap samples of the prompts, which are the same for all circuits."""
        means = resampled_means(np.stack(list(self.per_prompt.values())))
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
        """95% of the samples. There is none for one prompt, or for a figure that has no value."""
        if len(self.per_prompt["kl"]) < 2 or np.isnan(samples).all():
            return None
        return np.nanquantile(samples, [0.025, 0.975]).tolist()


def figure_table(record: Mapping[str, Any]) -> pd.DataFrame:
    """From `CircuitMetrics.record`. Those that an older graph lacks are left out."""
    spans = record.get("intervals", {})
    rows = [(x, record[x], *(spans.get(x) or [None] * 2)) for x in FIGURES if x in record]
    table = pd.DataFrame(rows, columns=["figure", "value", "low", "high"])
    return table.astype(dict.fromkeys(table.columns[1:], float))


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _with_ratios(means: dict[str, Any]) -> dict[str, Any]:
    def ratio(top: Any, bottom: Any) -> Any:
        return top / np.where(np.abs(bottom) > NO_DIFFERENCE, bottom, np.nan)

    gained, gap = (means[name] - means["metric_empty"] for name in ("metric", "metric_full"))
    recovered = 1 - ratio(means["kl"], means["kl_empty"])
    return means | {"faithfulness": ratio(gained, gap), "kl_recovered": recovered}
