"""Means over a task's prompts, each with its count and its interval."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from circuits.core.statistics import interval


def summarise(values: ArrayLike, name: str = "mean") -> pd.DataFrame:
    """A row for each row of `values`, whose columns are prompts and NaN where one has no value.

    It holds the mean as `name`, its `stderr`, its 95% interval from `low` to `high`, and `n`.
    """
    table = pd.DataFrame(np.asarray(values, dtype=float))
    low, high = interval(table.to_numpy())
    columns = {name: table.mean(axis=1), "stderr": table.sem(axis=1), "low": low, "high": high}
    return pd.DataFrame(columns | {"n": table.count(axis=1)})
