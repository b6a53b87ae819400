"""CSV as people and spreadsheets write it: any usual separator, and a header below a title."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from circuits.core.errors import InputError
from circuits.tasks.columns import Named, canonical, recognise
from circuits.tasks.records import Record, Table, collect

HEADER_WITHIN = 50  # lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a single column, whose prompts may hold any of the others
_RULE = re.compile(r"\s*(:?-{3,}:?\s*)?")  # a cell of the line under a Markdown table's header


@dataclass(frozen=True)
class Header:
    line: int  # from 1
    separator: str
    cells: tuple[str, ...]
    roles: dict[str, str]

    @property
    def names(self) -> list[str]:
        return [canonical(cell) for cell in self.cells]


def find_header(text: str, named: Named) -> Header | None:
    """The early line, and the separator, that name the most roles; else the most columns."""
    lines = itertools.islice(io.StringIO(text), HEADER_WITHIN)
    candidates = [
        Header(number, separator, cells, recognise({canonical(cell) for cell in cells}, named))
        for number, line in enumerate(lines, 1)
        if line.strip() and len(line) <= csv.field_size_limit()
        for separator in _SEPARATORS
        for cells in [tuple(next(csv.reader([line], delimiter=separator)))]
    ]
    if recognised := [header for header in candidates if header.roles]:
        return max(recognised, key=lambda header: ("clean" in header.roles, len(header.roles)))
    first = [header for header in candidates if header.line == candidates[0].line]
    return max(first, key=lambda header: len(header.cells), default=None)


def read_delimited(source: str, text: str, header: Header) -> Table:
    names = header.names
    repeated = [name for name, n in Counter(names).items() if n > 1]
    if ambiguous := set(repeated) & set(header.roles.values()):
        raise InputError(f"{source} has two columns called {min(ambiguous)}. Remove or rename one.")
    *above, _, body = [*text.split("\n", header.line), ""][: header.line + 1]
    notes = _skipped(source, above, header)
    columns = tuple(dict.fromkeys(filter(None, names)))
    if not header.roles:  # the body may not be a table at all; the header is what to complain of
        return Table(source, columns, ())
    return replace(collect(source, _records(source, body, header)), columns=columns, notes=notes)


def _skipped(source: str, above: list[str], header: Header) -> tuple[str, ...]:
    """A note of the lines above the header. If they look like data, an error."""
    filled = [sum(bool(cell.strip()) for cell in line.split(header.separator)) for line in above]
    width = len(set(header.names) - {""})
    if width > 2 and sum(count >= width for count in filled) > 1:
        raise InputError(
            f"{source} has full rows above its header, which is on line {header.line}. "
            "Move the header to the top, or delete those rows."
        )
    return (f"Skipped the text above the header on line {header.line}.",) if any(filled) else ()


def _records(source: str, body: str, header: Header) -> Iterator[Record]:
    names = header.names
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, cells in _rows(source, body, header):
        if tuple(cell.strip() for cell in cells) == tuple(cell.strip() for cell in header.cells):
            continue  # two files joined end to end
        if all(map(_RULE.fullmatch, cells)):
            continue
        if len(cells) > len(names) and any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{source}, line {line}: the row has more cells than the header's {width}. Put "
                f"double quotes round any prompt that holds {header.separator!r}."
            )
        yield Record(f"line {line}", {n: c for n, c in zip(names, cells, strict=False) if n})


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
