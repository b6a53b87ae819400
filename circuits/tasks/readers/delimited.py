"""Rows of cells under a header, as people and spreadsheets write them.

Any usual separator is read, and the header may stand below a title.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from circuits.core.errors import InputError
from circuits.tasks.bad_rows import Problem
from circuits.tasks.readers.cells import is_blank
from circuits.tasks.readers.columns import (
    Named,
    are_numbered,
    canonical,
    is_of_a_kind,
    numbered,
    recognise,
)
from circuits.tasks.readers.records import NESTED, Record, Table, as_record, collect

HEADER_WITHIN = 50  # lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a single column, whose prompts may hold any of the others
_RULE = re.compile(r"\s*(:?-{3,}:?\s*)?")  # a cell of the line under a Markdown table's header


@dataclass(frozen=True)
class Header:
    line: int  # from 1
    separator: str
    cells: tuple[str, ...]
    roles: dict[str, str]  # the column for each role and each slot that it names
    written: bool = True  # if not, the columns are numbered, and the rows start after `line`

    @property
    def width(self) -> int:
        return _filled(self.cells)


def choose_header(
    lines: Iterable[tuple[int, str, Sequence[str]]], named: Named, slots: Collection[str]
) -> Header | None:
    """Of some lines, each split by a separator, the one that names the most roles.

    If none names any, it is the first that has the table's usual number of cells. Columns that
    are given by number have no header.
    """
    candidates = []
    for number, separator, cells in lines:
        names = {canonical(cell) for cell in cells}
        roles = recognise(names, named) | {f"{{{slot}}}": slot for slot in slots if slot in names}
        candidates.append(Header(number, separator, tuple(cells), roles))
    usual = Counter((header.separator, header.width) for header in candidates if header.width > 1)
    commonest = max(candidates, key=lambda h: usual[h.separator, h.width], default=None)
    if commonest and are_numbered(named) and not _names_columns(commonest, named):
        columns = numbered(len(commonest.cells))
        return Header(
            commonest.line - 1, commonest.separator, (*columns,), recognise(columns, named), False
        )
    if recognised := [header for header in candidates if header.roles]:
        return max(recognised, key=lambda h: ("clean" in h.roles and not slots, len(h.roles)))
    return commonest


def _names_columns(first: Header, named: Named) -> bool:
    """Whether a first line is a header after all: of names that we know, or of those numbers."""
    names = {canonical(cell) for cell in first.cells}
    words = all(re.fullmatch(r"\s*\w*\s*", cell) for cell in first.cells)
    given = {canonical(name) for name in named.values() if name}
    return words and ("clean" in recognise(names, {}) or given <= names)


def find_header(text: str, named: Named, slots: Collection[str] = ()) -> Header | None:
    splits = (
        (number, separator, _split(line, separator))
        for number, line in _early_lines(text)
        for separator in _SEPARATORS
    )
    return choose_header(splits, named, slots)


def is_table(header: Header, text: str) -> bool:
    """Whether a line of a text file is a header beyond doubt, and not a prompt."""
    lines = list(_early_lines(text))
    words = all(re.fullmatch(r"\w* *", cell) for cell in header.cells)
    if len(header.roles) > 1 or ("clean" in header.roles and words and lines[0][0] == header.line):
        return True
    rows = [_filled(_split(line, header.separator)) > 1 for n, line in lines if n > header.line]
    tight = "clean" in header.roles and not any(cell.startswith(" ") for cell in header.cells)
    return (tight or header.separator == "\t") and header.width > 1 and 2 * sum(rows) > len(rows)


def read_delimited(source: str, text: str, header: Header) -> Table:
    *above, body = [*text.split("\n", header.line), ""][: header.line + 1]
    title = [line.split(header.separator) for line in above[: header.line - header.written]]
    return read_grid(source, title, header, _rows(source, body, header), "line")


def read_grid(
    source: str,
    above: Sequence[Sequence[Any]],
    header: Header,
    body: Iterable[tuple[int, Sequence[Any]]],
    unit: str,
) -> Table:
    """`above` is the rows over the header, and `body` those under it, each after its number."""
    names = [canonical(cell) for cell in header.cells]
    repeated = {name for name, count in Counter(names).items() if count > 1}
    used = {name for name in repeated if name in header.roles.values() or is_of_a_kind(name)}
    if used:
        raise InputError(f"{source} has two columns called {min(used)}. Remove or rename one.")
    columns = tuple(dict.fromkeys(filter(None, names)))
    if not header.roles:  # the body may not be a table at all; the header is what to complain of
        return Table(source, columns, ())
    filled, width = [_filled(cells) for cells in above], len(columns)
    if width > 2 and sum(count >= width for count in filled) > 1:
        raise InputError(
            f"{source} has full rows above its header, which is on {unit} {header.line}. "
            "Move the header to the top, or delete those rows."
        )
    table = collect(source, _records(body, header, names, unit))
    notes: tuple[str, ...] = (f"Skipped the text above the header on {unit} {header.line}.",) * any(
        filled
    )
    if not header.written:
        notes = (f"Columns were given by number, so the rows start at {unit} {header.line + 1}.",)
    return replace(table, columns=tuple(dict.fromkeys(columns + table.columns)), notes=notes)


def _records(
    body: Iterable[tuple[int, Sequence[Any]]], header: Header, names: list[str], unit: str
) -> Iterator[Record | Problem]:
    width = max(index for index, name in enumerate(names, 1) if name)
    again = [cell.strip() for cell in header.cells]  # where two files were joined end to end
    for number, cells in body:
        where, texts = f"{unit} {number}", [str(cell).strip() for cell in cells]
        if (header.written and texts == again) or all(map(_RULE.fullmatch, texts)):
            continue
        if len(cells) > len(names) and any(texts[width:]):
            yield Problem(
                where,
                "too many cells",
                f"the row has more cells than the header's {width}. Put double quotes round any "
                f"prompt that holds {header.separator!r}.",
            )
            continue
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        # A first column with no name is an index. A later one is reported, if it holds anything.
        unnamed = [
            at for at, text in enumerate(texts[: len(names)]) if at and text and not names[at]
        ]
        if unnamed and not all(map(is_blank, fields.values())):
            fields |= {f"column_{at + 1}": cells[at] for at in unnamed}
        yield as_record(where, fields) if fields.keys() & NESTED else Record(where, fields)


def _rows(source: str, body: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    separator = header.separator if len(header.cells) > 1 else _NO_SEPARATOR
    # A space after a separator may be an answer's own. It is layout if the header has it too, or
    # if an opening quote follows.
    padded = any(cell.startswith(" ") for cell in header.cells[1:]) or bool(
        re.search(re.escape(separator) + ' +"[^"]', body)
    )
    reader = csv.reader(
        io.StringIO(body), delimiter=separator, skipinitialspace=padded, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is over {csv.field_size_limit():,} characters. Shorten it"
        else:
            problem = (
                "its double quotes do not pair up. Put quotes round the whole cell, and write "
                'a quote inside it twice, as in "She said ""no"""'
            )
        raise InputError(f"{source}, line {line}: {problem}.") from None


def _early_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(itertools.islice(io.StringIO(text), HEADER_WITHIN), 1)
    return ((n, line) for n, line in lines if line.strip() and len(line) <= csv.field_size_limit())


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def _filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)
