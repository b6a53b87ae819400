"""The one place that reads a task file. Its suffix names its format. Needs no model."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from circuits.core.errors import InputError, first_line
from circuits.core.files import check_size
from circuits.tasks.bad_rows import OptionError, Problem
from circuits.tasks.readers.columns import Named, are_numbered
from circuits.tasks.readers.delimited import find_header, is_table, read_delimited
from circuits.tasks.readers.records import (
    MAX_BYTES,
    MAX_DEPTH,
    Item,
    Record,
    Table,
    check_extent,
    collect,
    from_items,
    is_conversation,
)

MAX_LINES = 2_000_000  # blank ones included: a spreadsheet may save its million empty rows
FORMATS = "CSV, JSON, JSON Lines or plain text, which may be gzipped; .xlsx; or .parquet"
BINARY_SUFFIXES = (".xlsx", ".xlsm", ".parquet")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".zst", ".arrow")
_JSON_ROW = re.compile(r'[\s\[]*\{[^\n]{0,2000}?"(clean|prompt)"\s*:', re.I)
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|//[^\n]*)*+")
_NOT_AN_OBJECTS_LINE = re.compile(r'^(?!\{ *"|//|\s*$)', re.M)
_FENCE = re.compile(r"\s*```[^\n]*")


class TaskFile(NamedTuple):
    """A file that is already in memory, as an upload is."""

    name: str
    data: bytes


def parse_table(
    source: str, data: bytes, named: Named, encoding: str | None = None, slots: Collection[str] = ()
) -> Table:
    """`source` is the file's name. Without a telling suffix, the content decides the format.

    `named` and `slots` are the columns that the user expects, by which the header is found.
    """
    check_size(source, data, MAX_BYTES)
    path = Path(source.lower())
    if path.suffix == ".gz":
        path, data = Path(path.stem), _unzipped(source, data)
    if path.suffix in _UNREAD_SUFFIXES:
        raise InputError(f"{source} is in a format that is not read. Save it as {FORMATS}.")
    if path.suffix in BINARY_SUFFIXES:
        from circuits.tasks.readers.binary_tables import read_parquet, read_workbook

        if encoding is not None:
            problem = f"{source} is not a text file, so it has no encoding to choose."
            raise OptionError(problem, " Leave the encoding out.", "encoding")
        if path.suffix == ".parquet":
            return read_parquet(source, data, named)
        return read_workbook(source, data, named, slots)
    text = _unfenced(_decode(source, data, encoding))
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{source} has over {MAX_LINES:,} lines. Use a sample of its prompts.")
    if path.suffix in _JSON_SUFFIXES or _JSON_ROW.match(text):
        return _read_json(source, text, named)
    header = find_header(text, named, slots)
    expected = path.suffix in _TABLE_SUFFIXES or any(named.values()) or slots
    if header and (expected or is_table(header, text)):
        return read_delimited(source, text, header)
    lines = enumerate(io.StringIO(text), 1)
    return collect(source, (Record(f"line {n}", {"clean": line.rstrip("\n")}) for n, line in lines))


def _unzipped(source: str, data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{source} cannot be unpacked ({first_line(error)}). Save or download it again."
        ) from None
    check_extent(source, size=len(data))
    return data


def _decode(source: str, data: bytes, encoding: str | None) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding=encoding or "utf-8").read()
    except UnicodeError:
        fault = "holds bytes that are"
    except (LookupError, TypeError, ValueError):
        problem = f"Unknown encoding {encoding!r}."
        raise OptionError(problem, " Name one such as cp1252 or utf-16.", "encoding") from None
    else:
        if "\0" not in text:
            return text.removeprefix("\ufeff")
        fault = "holds NUL characters, as a UTF-16 or binary file does, so it is"
    raise OptionError(
        f"{source} {fault} not {encoding or 'UTF-8'} text. Save it with the UTF-8 encoding, which "
        'a spreadsheet calls "CSV UTF-8", or name its own: cp1252 for Excel\'s plain CSV in '
        'Western languages, and utf-16 for its "Unicode Text".',
        " Use encoding='NAME'.",
        "encoding",
        " Use --encoding NAME.",
    )


def _unfenced(text: str) -> str:
    """Without the code fence of a file copied from a README. Lines keep their numbers."""
    opening = _FENCE.match(text)
    if opening is None or not text[opening.end() :].rstrip().endswith("\n```"):
        return text
    return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")


class _BadJson(InputError):
    def __init__(self, source: str, where: str, message: str) -> None:
        super().__init__(f"{source}, {where}: {message}")
        self.problem = Problem(where, "invalid JSON", message)


def _read_json(source: str, text: str, named: Named) -> Table:
    """Where each line starts an object, a line that is not valid JSON is only a bad row."""
    try:
        return from_items(source, _json_items(source, text, named), named)
    except _BadJson:
        if _NOT_AN_OBJECTS_LINE.search(text):
            raise
    return from_items(source, _json_lines(source, text, named), named)


def _json_lines(source: str, text: str, named: Named) -> Iterator[Item | Problem]:
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            yield from list(_json_items(source, line.rstrip("\n"), named, number))
        except _BadJson as error:
            yield error.problem


def _json_items(source: str, text: str, named: Named, first: int = 1) -> Iterator[Item]:
    """One value a line, values spread over lines, or one array of them."""
    decoder = json.JSONDecoder()
    line, start, end = first, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        where = f"line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _BadJson(
                source,
                f"line {first + error.lineno - 1}, column {error.colno}",
                f"not valid JSON ({error.msg}). Write one object a line, as in "
                '{"clean": "The sky is"}.',
            ) from None
        except RecursionError:
            message = f"values are nested over {MAX_DEPTH} deep. Flatten them."
            raise _BadJson(source, where, message) from None
        except ValueError:
            raise _BadJson(source, where, "a number is too long. Quote it.") from None
        kinds = (list, dict) if are_numbered(named) else (list, dict, str)  # of a row
        rows = isinstance(value, list) and any(isinstance(v, kinds) for v in value)
        if rows and not is_conversation(value, named):
            yield from ((f"{where}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield where, value
