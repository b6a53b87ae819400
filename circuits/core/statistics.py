"""Means over prompts, and how sure they are."""

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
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
    array, rng = np.asarray(values, dtype=float), np.random.default_rng(0)
    n, present, means = array.shape[-1], ~np.isnan(array), []
    # A few samples at a time, so that the draws for 100,000 prompts are never all held.
    for samples in np.array_split(range(RESAMPLES), 1 + n // 1000):
        counts = rng.multinomial(n, np.full(n, 1 / n), len(samples)).T.astype(float)
        with np.errstate(invalid="ignore"):
            means.append(np.where(present, array, 0) @ counts / (present @ counts))
    return np.concatenate(means, -1)


def interval(values: ArrayLike) -> np.ndarray:
    """The 95% bootstrap interval of the mean over the last axis, as (low, high) in front.

    It is NaN where there are fewer than two prompts.
    """
    array = np.asarray(values, dtype=float)
    ends, enough = np.full((2, *array.shape[:-1]), np.nan), (~np.isnan(array)).sum(-1) > 1
    if enough.any():
        ends[:, enough] = np.nanquantile(resampled_means(array[enough]), [0.025, 0.975], axis=-1)
    return ends
