"""The one place that reads a task file: CSV, JSON Lines or plain text. Needs no model."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from circuits.core.errors import InputError
from circuits.core.files import PathLike, check_size, read_file
from circuits.tasks.columns import Named
from circuits.tasks.delimited import Header, find_header, read_delimited
from circuits.tasks.records import MAX_BYTES, MAX_DEPTH, Record, Table, as_record, collect

MAX_LINES = 2_000_000  # blank ones included: a spreadsheet may save its million empty rows

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_ROW = re.compile(r'[\s\[]*\{[^\n]{0,2000}?"(clean|prompt)"\s*:', re.I)
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|//[^\n]*)*+")
_FENCE = re.compile(r"\s*```[^\n]*")
_SAVE_AS_UTF8 = 'Save it with the UTF-8 encoding; in a spreadsheet, choose "CSV UTF-8".'


def read_table(path: PathLike, named: Named) -> Table:
    return parse_table(Path(path).name, read_file(path, MAX_BYTES), named)


def parse_table(source: str, data: bytes, named: Named) -> Table:
    """`source` is the file's name. Without a telling suffix, the content decides the format."""
    check_size(source, data, MAX_BYTES)
    text, suffix = _unfenced(_decode(source, data)), Path(source).suffix.lower()
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{source} has over {MAX_LINES:,} lines. Use a sample of its prompts.")
    if suffix in _JSON_SUFFIXES or _JSON_ROW.match(text):
        return collect(source, _json_records(source, text))
    header = find_header(text, named)
    if header and (suffix in _TABLE_SUFFIXES or any(named.values()) or _is_plainly(header, text)):
        return read_delimited(source, text, header)
    lines = enumerate(io.StringIO(text), 1)
    prompts = (Record(f"line {n}", {"clean": line.rstrip("\n")}) for n, line in lines)
    return collect(source, prompts)


def _decode(source: str, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text. {_SAVE_AS_UTF8}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{source}, line {line}: there is a NUL character, as in a UTF-16 or binary file. "
            + _SAVE_AS_UTF8
        )
    return text


def _unfenced(text: str) -> str:
    """Without the code fence of a file copied from a README. Lines keep their numbers."""
    opening = _FENCE.match(text)
    if opening is None or not text[opening.end() :].rstrip().endswith("\n```"):
        return text
    return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")


def _is_plainly(header: Header, text: str) -> bool:
    """Whether a line of a text file is a header beyond doubt, and not a prompt."""
    on_top = not any(line.strip() for line in text.split("\n", header.line)[: header.line - 1])
    single_words = all(re.fullmatch(r"\w* *", cell) for cell in header.cells)
    return len(header.roles) > 1 or ("clean" in header.roles and on_top and single_words)


def _json_records(source: str, text: str) -> Iterator[Record]:
    """One value a line, values spread over lines, or one array of them."""
    for line, value in _json_values(source, text):
        if isinstance(value, list) and any(isinstance(v, str | list | dict) for v in value):
            for number, item in enumerate(value, 1):
                yield as_record(source, f"line {line}, item {number}", item)
        else:
            yield as_record(source, f"line {line}", value)


def _json_values(source: str, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source}, line {error.lineno}, column {error.colno}: not valid JSON "
                f'({error.msg}). Write one object a line, as in {{"clean": "The sky is"}}.'
            ) from None
        except RecursionError:
            raise InputError(
                f"{source}, line {line}: values are nested over {MAX_DEPTH} deep. Flatten them."
            ) from None
        except ValueError:
            raise InputError(f"{source}, line {line}: a number is too long. Quote it.") from None
        yield line, value
