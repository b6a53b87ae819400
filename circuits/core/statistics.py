"""Means over prompts, and how sure they are."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
_MOST_KEPT = 256  # prompts, whose draws take 4 MB
NO_DIFFERENCE = 1e-6  # a metric or a KL below this is float32's rounding


def mean_and_error(values: ArrayLike) -> tuple[float, float | None]:
    """The standard error is over prompts, and None for a single one."""
    array = np.asarray(values, dtype=float)
    error = float(array.std(ddof=1) / len(array) ** 0.5) if len(array) > 1 else None
    return float(array.mean()), error


def resampled_means(values: ArrayLike) -> np.ndarray:
    """Means over seeded bootstrap samples of the last axis, which is the prompts'.

    Every row is resampled in the same way, so ratios of rows are resampled rightly. NaNs are left
    out.
    """
    array = np.asarray(values, dtype=float)
    n, present, means = array.shape[-1], ~np.isnan(array), []
    for counts in _kept_draws(n) if n <= _MOST_KEPT else _draws(n):
        with np.errstate(invalid="ignore"):
            means.append(np.where(present, array, 0) @ counts / (present @ counts))
    return np.concatenate(means, -1)


def _draws(n: int) -> Iterator[np.ndarray]:
    """How often each prompt is in each sample, for a few samples at a time: those of 100,000
    prompts are never all held."""
    rng = np.random.default_rng(0)
    for samples in np.array_split(range(RESAMPLES), 1 + n // 1000):
        yield rng.multinomial(n, np.full(n, 1 / n), len(samples)).T.astype(float)


@lru_cache(4)  # a report takes a thousand intervals over the same few counts
def _kept_draws(n: int) -> Iterable[np.ndarray]:
    return [*_draws(n)]


def interval(values: ArrayLike) -> np.ndarray:
    """The 95% bootstrap interval of the mean over the last axis, as (low, high) in front.

    It is NaN where there are fewer than two prompts.
    """
    array = np.asarray(values, dtype=float)
    ends, enough = np.full((2, *array.shape[:-1]), np.nan), (~np.isnan(array)).sum(-1) > 1
    if enough.any():
        ends[:, enough] = np.nanquantile(resampled_means(array[enough]), [0.025, 0.975], axis=-1)
    return ends
