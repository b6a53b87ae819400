"""A user's table before anything is known about its columns, and the limits on it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.tasks.columns import canonical

MAX_BYTES = 100_000_000
MAX_ROWS = 100_000
MAX_COLUMNS = 1_000
MAX_DEPTH = 20
MAX_NAME = 500


class Record(NamedTuple):
    where: str  # such as "line 7", for messages
    cells: dict[str, Any]  # by canonical column name


@dataclass(frozen=True)
class Table:
    source: str
    columns: tuple[str, ...]
    records: tuple[Record, ...]
    notes: tuple[str, ...] = ()  # what the reader passed over


def collect(source: str, records: Iterable[Record]) -> Table:
    """Leaves out rows with nothing in them, and stops at the limits."""
    kept: list[Record] = []
    columns: dict[str, None] = {}
    for record in records:
        columns |= dict.fromkeys(record.cells)
        if not all(map(is_blank, record.cells.values())):
            kept.append(record)
        if len(kept) > MAX_ROWS:
            raise InputError(f"{source} has over {MAX_ROWS:,} rows. Use a sample of them.")
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"{source} has over {MAX_COLUMNS:,} columns. Remove unused ones.")
    if not kept:
        raise InputError(f"{source} has no prompts. Add at least one.")
    return Table(source, tuple(columns), tuple(kept))


def from_objects(source: str, items: Any) -> Table:
    """From a DataFrame, or from prompts, lists of token ids or dicts."""
    if hasattr(items, "isna") and hasattr(items, "columns"):
        cells = items.iloc[: MAX_ROWS + 1].astype(object)
        items = cells.where(cells.notna(), None).to_dict("records")
    elif isinstance(items, Mapping):
        items = [items]
    elif not isinstance(items, Iterable) or isinstance(items, bytes):
        raise InputError(
            f"A task cannot be made from a {type(items).__name__}. Give a built-in task's name, "
            "a file, a list of prompts or of dicts, or a DataFrame."
        )
    rows = (as_record(source, f"row {n}", item) for n, item in enumerate(items, 1))
    return collect(source, rows)


def as_record(source: str, where: str, item: Any) -> Record:
    """A dict gives its fields, with nested ones under joined names. Anything else is a prompt."""
    if not isinstance(item, Mapping):
        item = {"clean": item}
    cells: dict[str, Any] = {}
    try:
        for name, value in _fields(item, "", 1):
            if name in cells and cells[name] != value:
                raise InputError(f"two fields are called {name}. Remove or rename one.")
            cells[name] = value
    except InputError as error:
        raise InputError(f"{source}, {where}: {error}") from None
    return Record(where, cells)


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and cell != cell)


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _fields(item: Mapping, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    _check_depth(depth)
    for key, value in item.items():
        name = f"{prefix}{key}"
        if len(name) > MAX_NAME:
            raise InputError(f"a field's name is over {MAX_NAME} characters. Shorten it.")
        if isinstance(value, Mapping):
            yield from _fields(value, f"{name}.", depth + 1)
        elif column := _column(name):
            yield column, _plain(value, depth + 1)


def _plain(value: Any, depth: int) -> Any:
    """Arrays, tensors and tuples as lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | Mapping):
        return value
    _check_depth(depth)
    if isinstance(value, Mapping):
        return {key: _plain(member, depth + 1) for key, member in value.items()}
    return [_plain(member, depth + 1) for member in value]


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"values are nested over {MAX_DEPTH} deep. Flatten them.")


_column = lru_cache(maxsize=MAX_COLUMNS)(canonical)
