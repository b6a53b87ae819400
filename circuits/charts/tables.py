"""Tables as CSV that a spreadsheet opens as data."""

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Full precision. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = table.rename(columns=_as_text)
    for column in safe.select_dtypes(exclude=["number", "bool"]):
        safe[column] = safe[column].map(_as_text)
    return safe.to_csv(index=False, lineterminator="\n").encode()


def _as_text(cell: object) -> object:
    runs = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if runs else cell
