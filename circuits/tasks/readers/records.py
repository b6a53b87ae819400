"""A user's table before anything is known about its columns, and the limits on it.

Python objects and JSON become one here, in any of their layouts: a row for each item, a list for
each column, rows under one key, as auto-circuit's are under `prompts`, or templates with values.
"""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.tasks.bad_rows import BadRow, Problem, skip_or_refuse
from circuits.tasks.readers.cells import (
    TokenNumber,
    is_blank,
    is_empty,
    is_messages,
    unwritten,
    whole_number,
)
from circuits.tasks.readers.columns import (
    Named,
    canonical,
    is_reserved,
    listing,
    numbered,
    recognise,
)

MAX_BYTES = 100_000_000
MAX_ROWS = 100_000
MAX_COLUMNS = 1_000
MAX_DEPTH = 20
MAX_NAME = 500
NESTED = ("positions", "variables", "labels")  # a cell of these may hold a dict, written out

_SCALARS = {str, int, float, bool, type(None)}

Item = tuple[str, Any]
"""A value, after its place."""


class Record(NamedTuple):
    where: str  # such as "line 7", for messages
    cells: dict[str, Any]  # by canonical column name; a position's is `@name`
    wrapped: bool = False  # whether it came in auto-circuit's layout


@dataclass(frozen=True)
class Table:
    source: str
    columns: tuple[str, ...]
    records: tuple[Record, ...]
    problems: tuple[Problem, ...] = ()  # rows that could not be split into cells
    notes: tuple[str, ...] = ()  # what the reader passed over
    templates: Any = None  # those that came with the table
    named: Named = field(default_factory=dict)  # and the columns that came named with them

    def is_filled(self, column: str) -> bool:
        return not all(is_blank(record.cells.get(column)) for record in self.records)


def collect(source: str, records: Iterable[Record | Problem]) -> Table:
    """Leaves out rows with nothing in them, and stops at the limits."""
    kept: list[Record] = []
    problems: list[Problem] = []
    columns: dict[str, Any] = {}
    characters = 0
    for record in records:
        if isinstance(record, Problem):
            problems.append(record)
        else:
            columns |= record.cells
            kept += [] if all(map(is_blank, record.cells.values())) else [record]
            characters += sum(map(_characters, record.cells.values()))
        check_extent(source, len(kept) + len(problems), len(columns), characters)
    if not kept:
        skip_or_refuse(source, problems, [], False)
        raise InputError(f"{source} has no prompts. Add at least one.")
    return Table(source, tuple(columns), tuple(kept), tuple(problems))


def check_extent(source: str, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source} has over {MAX_ROWS:,} rows. Use a sample of them.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has over {MAX_COLUMNS:,} columns. Remove unused ones.")
    if size > MAX_BYTES:
        raise InputError(
            f"{source} unpacks to over the limit of {MAX_BYTES / 1e6:g} MB. Use a sample of it."
        )


def from_objects(source: str, given: Any, named: Named) -> Table:
    """From a DataFrame, a dict, or a list of prompts or of dicts."""
    if hasattr(given, "isna") and hasattr(given, "columns"):
        check_extent(source, columns=len(given.columns))
        cells = given.iloc[: MAX_ROWS + 1].astype(object)
        given = cells.where(cells.notna(), None).to_dict("records")
    elif isinstance(given, Mapping) or is_conversation(given, named):
        return from_items(source, [("", given)], named)
    elif not isinstance(given, Iterable) or isinstance(given, bytes | str):
        raise InputError(
            f"A task cannot be made from a {type(given).__name__}. Give a built-in task's name, "
            "a file, a list of prompts or of dicts, or a DataFrame."
        )
    return from_items(source, ((f"row {n}", item) for n, item in enumerate(given, 1)), named)


def from_items(source: str, items: Iterable[Item | Problem], named: Named) -> Table:
    items = iter(items)
    first, passed_over = list(islice(items, 2)), dict[str, None]()
    document: Any = first[0][1] if first and not isinstance(first[0], Problem) else None
    if _holds_templates(document, named):
        if first[1:]:
            raise InputError(f"{source} has more after its templates and values. Remove it.")
        return _with_templates(source, document)
    if not first[1:] and (key := _key_of_rows(document, named)) is not None:
        passed_over |= {str(name): None for name in document if name != key}
        first, items = [], ((f"{key}, item {n}", row) for n, row in enumerate(document[key], 1))
    rows = (_rows(source, item, named, passed_over) for item in chain(first, items))
    table = collect(source, chain.from_iterable(rows))
    return replace(table, notes=(f"Not used: {listing(passed_over)}.",) if passed_over else ())


def is_conversation(value: Any, named: Named) -> bool:
    """Whether a list is one prompt's messages, and not rows."""
    return is_messages(value) and not named.get("clean") and not _clean_key(value[0], named)


def read_cell(record: Record, column: str | None, parse: Callable[[Any], Any]) -> Any:
    if column is None:
        return None
    cell = record.cells.get(column)
    if is_empty(cell):
        raise BadRow("an empty cell", f"{column} is empty. Fill it in, or delete the row.")
    try:
        return parse(cell)
    except ValueError as error:
        message = f"{column} is {reprlib.repr(cell)}, {error}"
        raise BadRow("a cell that cannot be read", message) from None


def as_record(where: str, item: Any) -> Record | Problem:
    """A dict gives its fields, with nested ones under joined names, and a list that holds text its
    cells, by number. Anything else is a prompt.
    """
    if _is_flat(item) and (names := _flat_columns(tuple(item))):
        return Record(where, dict(zip(names, item.values(), strict=True)))
    cells: dict[str, Any] = {}
    if isinstance(item, list | tuple) and any(isinstance(cell, str) for cell in item):
        item = dict(zip(numbered(len(item)), item, strict=True))
    try:
        for name, value in _fields(item if isinstance(item, Mapping) else {"clean": item}, "", 1):
            if name in cells and cells[name] != value:
                message = f"two fields are called {name}. Remove or rename one."
                raise BadRow("a repeated field", message)
            cells[name] = value
    except BadRow as error:
        return error.at(where)
    return Record(where, cells)


def _rows(
    source: str, item: Any, named: Named, passed_over: dict[str, None]
) -> Iterator[Record | Problem]:
    """The rows that one value holds: usually itself alone."""
    if isinstance(item, Problem):
        yield item
        return
    where, value = item
    if _is_flat(value):
        yield as_record(where or "row 1", value)
        return
    key = _clean_key(value, named) if isinstance(value, Mapping) else None
    inner = value[key] if key is not None else None
    first = inner[0] if isinstance(inner, list | tuple) and inner else None
    places = (f"{where}{', ' * bool(where)}prompt {n}" for n in range(1, 2 * MAX_ROWS))
    if isinstance(first, Mapping) and not is_messages(inner):
        numbers = _token_numbers(source, value.get("word_idxs") or {})
        passed_over |= {str(name): None for name in value if name not in (key, "word_idxs")}
        for row in map(as_record, places, inner):  # type: ignore[arg-type]
            yield row if isinstance(row, Problem) else Record(row.where, row.cells | numbers, True)
    elif isinstance(first, str) or (key is None and not where and _all_lists(value)):
        yield from map(as_record, places, _by_column(source, value))
    else:
        yield as_record(where or "row 1", value)


def _is_flat(item: Any) -> bool:
    """Most rows of a large file are so, and need none of the care that nested ones do."""
    return type(item) is dict and _SCALARS.issuperset(map(type, item.values()))


@lru_cache(maxsize=64)
def _flat_columns(keys: tuple[Any, ...]) -> tuple[str, ...]:
    """Each key's column, or none if any of them needs a closer look."""
    plain = all(isinstance(key, str) and len(key) <= MAX_NAME for key in keys)
    names = tuple(map(canonical, keys)) if plain else ()
    return names if len({*names} - {"", *NESTED}) == len(keys) else ()


def _key_of_rows(document: Any, named: Named) -> Any:
    """Of an object that is no row itself: its one key that holds a list of objects."""
    if not isinstance(document, Mapping) or _clean_key(document, named) is not None:
        return None
    lists = {key: value for key, value in document.items() if isinstance(value, list | tuple)}
    if len(document) == len(lists) > 1 and len(set(map(len, lists.values()))) == 1:
        return None  # a list for each column
    keys = [key for key, value in lists.items() if value and isinstance(value[0], Mapping)]
    return keys[0] if len(keys) == 1 and not is_conversation(lists[keys[0]], named) else None


def _clean_key(item: Mapping, named: Named) -> Any:
    keys = tuple(map(str, item))
    name = _clean_column(keys, tuple(named.items()))
    return next((key for key in item if _column(str(key)) == name), None)


@lru_cache(maxsize=64)
def _clean_column(keys: tuple[str, ...], named: tuple[tuple[str, str | None], ...]) -> str | None:
    return recognise({canonical(key) for key in keys}, dict(named)).get("clean")


def _all_lists(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(v, list | tuple) for v in value.values())


def _by_column(source: str, columns: Mapping) -> Iterator[dict[Any, Any]]:
    """Rows from a list for each column. A value that is no list goes in every row."""
    lists = {name: cells for name, cells in columns.items() if isinstance(cells, list | tuple)}
    if len(set(map(len, lists.values()))) > 1:
        lengths = listing([f"{name} has {len(cells)}" for name, cells in lists.items()])
        raise InputError(f"{source}: the lists differ in length ({lengths}). Give one item a row.")
    for cells in zip(*lists.values(), strict=True):
        yield {**columns, **dict(zip(lists, cells, strict=True))}


def _token_numbers(source: str, word_idxs: Any) -> dict[str, TokenNumber]:
    """auto-circuit's positions, but for its `end`, whose name is ours for the last token."""
    if not isinstance(word_idxs, Mapping) or None in map(whole_number, word_idxs.values()):
        raise InputError(f'{source}: word_idxs must give a number for each name, as in {{"S": 4}}.')
    check_extent(source, columns=len(word_idxs))
    return {
        _column(f"@{name}"): TokenNumber(whole_number(number) or 0)
        for name, number in word_idxs.items()
        if not is_reserved(str(name))
    }


def _holds_templates(value: Any, named: Named) -> bool:
    keys = {canonical(key) for key in value} if isinstance(value, Mapping) else set()
    return bool(keys & {"template", "templates"}) and _clean_key(value, named) is None


def _with_templates(source: str, document: Mapping) -> Table:
    fields = {canonical(key): value for key, value in document.items()}
    templates = fields.pop("templates" if "templates" in fields else "template")
    values = fields.pop("values", None)
    names = all(name is None or isinstance(name, str) for name in fields.values())
    if (
        values is None
        or isinstance(values, str)
        or fields.keys() - {"answer", "wrong"}
        or not names
    ):
        raise InputError(
            f"{source} has templates, and the fields {listing([*map(str, document)])}. Write it as "
            '{"templates": ["The capital of {country} is"], "values": [{"country": "Peru", '
            '"capital": "Lima"}, …], "answer": "capital"}.'
        )
    table = from_objects(source, values, {"clean": None})
    return replace(table, templates=[] if templates is None else templates, named=fields)


def _fields(item: Mapping, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    _check_depth(depth)
    for key, value in item.items():
        name = f"{prefix}{key}"
        if len(name) > MAX_NAME:
            message = f"a field's name is over {MAX_NAME} characters. Shorten it."
            raise BadRow("too long a name", message)
        if _column(name) in NESTED and isinstance(value, str):
            value = nested if isinstance(nested := unwritten(value), Mapping) else value
        if isinstance(value, Mapping) and _column(name) == "positions":
            yield from _fields(dict(map(_position_field, value.items())), "", depth + 1)
        elif isinstance(value, Mapping):
            yield from _fields(value, f"{name}.", depth + 1)
        elif column := _column(name):
            yield column, _plain(value, depth + 1)


def _position_field(entry: tuple[Any, Any]) -> tuple[str, Any]:
    name, value = entry
    if not isinstance(value, str) and (number := whole_number(value)) is not None:
        return f"@{name}", TokenNumber(number)
    return f"{'@' if value is None or isinstance(value, str) else 'positions.'}{name}", value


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


def _characters(cell: Any) -> int:
    if isinstance(cell, str):
        return len(cell)
    members = cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list) else ()
    return sum(map(_characters, members))


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        message = f"values are nested over {MAX_DEPTH} deep. Flatten them."
        raise BadRow("too deep a value", message)


_column = lru_cache(maxsize=MAX_COLUMNS)(canonical)
