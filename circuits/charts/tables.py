"""Tables as CSV that a spreadsheet opens as data."""

import csv

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Full precision. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = table.rename(columns=_as_text)
    for column in safe.select_dtypes(exclude=["number", "bool"]):
        safe[column] = safe[column].map(_as_text)
    text = safe.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # Python 3.11 leaves such a cell unquoted, and readers split its row there
        text = safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    return text.encode()


def _as_text(cell: object) -> object:
    runs = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if runs else cell
