"""Excel workbooks and Parquet files, read by pandas once their size is known to be safe."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd

from circuits.core.errors import InputError, first_line
from circuits.tasks.readers.columns import Named, listing
from circuits.tasks.readers.delimited import HEADER_WITHIN, choose_header, read_grid
from circuits.tasks.readers.records import Table, check_extent, from_objects

MAX_CELLS = 10_000_000  # in a workbook or a Parquet file, empty ones and items of lists included

_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,7})"')


def read_workbook(source: str, data: bytes, named: Named, slots: Collection[str]) -> Table:
    """The first sheet whose header names a role, or failing that, the first with any cells."""
    with _reading(source, "an Excel workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles, which are not read
        _check_workbook(source, data)
        sheets = pd.read_excel(
            io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    found = []
    for name, sheet in sheets.items():
        grid = [[_as_typed(cell) for cell in row] for row in sheet.to_numpy().tolist()]
        early = ((n, "", [*map(str, row)]) for n, row in enumerate(grid[:HEADER_WITHIN], 1))
        if header := choose_header(early, named, slots):
            found.append((str(name), grid, header))
    if not found:
        raise InputError(f"{source} has no prompts. Add at least one.")
    name, grid, header = max(found, key=lambda each: len(each[2].roles))
    body = enumerate(grid[header.line :], header.line + 1)
    table = read_grid(source, grid[: header.line - header.written], header, body, "row")
    others = [other for other, _, _ in found if other != name]
    notes = (f"Read the sheet {name}, and not: {listing(others)}.",) if others else ()
    return replace(table, notes=notes + table.notes)


def read_parquet(source: str, data: bytes, named: Named) -> Table:
    from pyarrow import parquet

    with _reading(source, "Parquet"):
        metadata = parquet.read_metadata(io.BytesIO(data))
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        size = sum(group.total_byte_size for group in groups)
        check_extent(source, metadata.num_rows, metadata.num_columns, size)
        columns = range(metadata.num_columns)
        _check_cells(source, sum(group.column(i).num_values for group in groups for i in columns))
        # A text that is stored once for many rows stays one object, whatever their number.
        texts = [metadata.schema.column(index).path for index in columns]
        frame = pd.read_parquet(io.BytesIO(data), read_dictionary=texts)
    return from_objects(source, frame.reset_index() if any(frame.index.names) else frame, named)


@contextmanager
def _reading(source: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make these libraries raise anything
        raise InputError(
            f"{source} cannot be read as {kind} ({first_line(error)}). Save it again, without a "
            "password, or save it as CSV."
        ) from error


def _check_workbook(source: str, data: bytes) -> None:
    """A sheet is read as a full rectangle, so one stray cell far away can make it vast."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_extent(source, size=sum(part.file_size for part in archive.infolist()))
        area = 0
        for part in archive.namelist():
            cells = _CELL.findall(archive.read(part)) if "worksheets/" in part else []
            letters = max({column for column, _ in cells}, key=lambda c: (len(c), c), default=b"")
            width = sum((letter - 64) * 26**place for place, letter in enumerate(letters[::-1]))
            rows = {int(row) for _, row in cells}
            check_extent(source, len(rows) - HEADER_WITHIN)
            area += width * max(rows, default=0)
    _check_cells(source, area)


def _check_cells(source: str, count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(
            f"{source} spans over {MAX_CELLS:,} cells. Copy the prompts alone into a new file."
        )


def _as_typed(cell: Any) -> Any:
    """Numbers as the text of a CSV file. Dates and booleans no longer say what was typed."""
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        return cell
    return "" if cell != cell else str(cell)
