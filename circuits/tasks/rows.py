"""From a table's cells to checked prompts and answers. Needs no model.

Text is a `str` and a token id is an `int`, in prompts and in answers alike.
"""

import ast
import re
import reprlib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.tasks.columns import YEAR_COLUMN, Named, assign, listing
from circuits.tasks.records import Record, Table, is_blank, is_integer
from circuits.tasks.registry import YEARS
from circuits.tasks.spacing import OPEN_SPAN, SPACES

Prompt = str | tuple[int, ...]
Answers = tuple[str | int, ...]

_MEMBER = r"""(?:\d+|'(?:[^'\\]|\\[\\'"ntxu])*+'|"(?:[^"\\]|\\[\\'"ntxu])*+")"""
_WRITTEN_LIST = re.compile(rf"\s*\[\s*{_MEMBER}(?:\s*,\s*{_MEMBER}){{0,9999}}+\s*\]\s*", re.ASCII)
_AMBIGUOUS_THOUSANDS = re.compile(r"\d{1,3}\.\d{3}")
_INVISIBLE = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None})


class Row(NamedTuple):
    where: str
    clean: Prompt
    corrupt: Prompt | None
    answer: Answers | None
    wrong: Answers | None


@dataclass(frozen=True)
class Rows:
    source: str
    rows: tuple[Row, ...]
    roles: dict[str, str]  # each role's column
    listed: bool  # whether any answer came as a list
    years: bool  # whether each answer is the last two digits of a start year
    notes: tuple[str, ...]


def read_rows(
    table: Table, named: Named, metric: str | None = None, verbatim: bool = False
) -> Rows:
    """Every row of the table, or an error that names the first that cannot be used."""
    roles = _filled_roles(table, table.columns, named)
    years = _year_column(table, roles, metric)
    if years:
        roles = {role: roles[role] for role in ("clean", "corrupt") if role in roles}
        roles["answer_id"] = years
    unwanted = {"next-token": ("answer", "wrong"), "log-probability": ("wrong",)}.get(metric or "")
    roles = {role: name for role, name in roles.items() if not role.startswith(unwanted or ())}
    answered = [roles[role] for role in roles if role.startswith(("answer", "wrong"))]
    if answered and not roles.keys() & {"answer", "answer_id"}:
        raise InputError(
            f"{table.source} has wrong answers but no right ones; its columns are: "
            f"{listing(table.columns)}. Fill a column named answer, or say which it is "
            "(--column answer=NAME)."
        )
    rows = tuple(_row(table.source, record, roles, verbatim) for record in table.records)
    if not verbatim and not _all_start_with_a_space(rows):
        rows = tuple(
            row._replace(clean=_flush(row.clean), corrupt=_flush(row.corrupt)) for row in rows
        )
    listed = any(_is_list(record.cells[name]) for record in table.records for name in answered)
    return Rows(table.source, rows, roles, listed, bool(years), _notes(table, roles))


def _filled_roles(table: Table, columns: Sequence[str], named: Named) -> dict[str, str]:
    """The roles, once optional columns that are wholly empty have been set aside."""
    roles = assign(table.source, columns, named)
    empty = {
        name
        for role, name in roles.items()
        if role != "clean" and all(_is_empty(r.cells.get(name)) for r in table.records)
    }
    if not empty:
        return roles
    return _filled_roles(table, [name for name in columns if name not in empty], named)


def _year_column(table: Table, roles: dict[str, str], metric: str | None) -> str | None:
    """The column of start years: if the user says so, or if every prompt bears it out."""
    if metric == YEARS:
        name = roles.get("answer_id") or roles.get("answer") or YEAR_COLUMN
        if name not in table.columns:
            raise InputError(
                f"The {YEARS} metric needs a column of start years, and {table.source} has: "
                f"{listing(table.columns)}. Say which it is (--column answer=NAME)."
            )
        return name
    name = roles.get("answer_id") or roles.get("answer") or YEAR_COLUMN
    numeric = "answer_id" in roles or name == YEAR_COLUMN
    if metric == "next-token" or not numeric or roles.keys() & {"wrong", "wrong_id"}:
        return None
    for record in table.records:
        span = OPEN_SPAN.search(str(record.cells.get(roles["clean"])))
        if span is None or _whole_number(record.cells.get(name)) != int(span[2]):
            return None
    return name


def _row(source: str, record: Record, roles: dict[str, str], verbatim: bool) -> Row:
    def read(role: str, parse: Callable[[Any], Any]) -> Any:
        if role not in roles:
            return None
        cell, place = record.cells.get(roles[role]), f"{source}, {record.where}: {roles[role]}"
        if _is_empty(cell):
            others = "" if role == "clean" else ", or leave the whole column empty"
            raise InputError(f"{place} is empty. Fill it in or delete the row{others}.")
        try:
            return parse(cell)
        except InputError as error:
            raise InputError(f"{place} is {reprlib.repr(cell)}, {error}") from None

    clean = read("clean", partial(_prompt, verbatim=verbatim))
    words = partial(_answers, verbatim=verbatim, numbers_are_ids=not isinstance(clean, str))
    return Row(
        record.where,
        clean,
        read("corrupt", partial(_prompt, verbatim=verbatim)),
        read("answer", words) or read("answer_id", _token_ids),
        read("wrong", words) or read("wrong_id", _token_ids),
    )


def _all_start_with_a_space(rows: tuple[Row, ...]) -> bool:
    """On every prompt, one leading space is deliberate: it keeps the first word one token."""
    texts = [text for row in rows for text in (row.clean, row.corrupt) if isinstance(text, str)]
    return all(text == f" {text.strip(SPACES)}" for text in texts)


def _flush(prompt: Any) -> Any:
    return prompt.lstrip(SPACES) if isinstance(prompt, str) else prompt


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and bool(_WRITTEN_LIST.fullmatch(cell)))


def _members(cell: Any) -> list[Any]:
    """A cell's answers. In CSV, pandas writes a list as Python does."""
    if not _is_list(cell):
        return [cell]
    try:
        return cell if isinstance(cell, list) else list(ast.literal_eval(cell.strip()))
    except (ValueError, SyntaxError):
        raise InputError("which is not a list. Write it as in ['is', 'was'].") from None


def _is_empty(cell: Any) -> bool:
    """A line break is blank, but it may be an answer."""
    return is_blank(cell) and not (isinstance(cell, str) and "\n" in cell)


def _prompt(cell: Any, verbatim: bool) -> Prompt:
    if isinstance(cell, str):
        return _text(cell, verbatim)
    if isinstance(cell, list) and all(map(is_integer, cell)):
        return tuple(map(int, cell))
    raise InputError("which is not a prompt. Give text in quotes, or a list of token ids.")


def _answers(cell: Any, verbatim: bool, numbers_are_ids: bool) -> Answers:
    answers: list[str | int] = []
    for answer in _members(cell):
        if isinstance(answer, str) and answer:
            answers.append(_text(answer, verbatim))
        elif not isinstance(answer, str) and (number := _whole_number(answer)) is not None:
            answers.append(number if numbers_are_ids else str(number))
        else:
            raise InputError("which is not an answer. Give text in quotes, or a list of texts.")
    return tuple(answers)


def _token_ids(cell: Any) -> Answers:
    numbers = [_whole_number(value) for value in _members(cell)]
    if None in numbers:
        raise InputError(
            "which is not a whole number. Write plain digits, with no thousands separator, or "
            "put the answer as text in a column named answer."
        )
    return tuple(number for number in numbers if number is not None)


def _whole_number(value: Any) -> int | None:
    """Spreadsheets and pandas also write 5335 as `5335.0` or `5.335E+03`."""
    if is_integer(value):
        return int(value) if abs(value) < 1e15 else None
    if isinstance(value, str) and not _AMBIGUOUS_THOUSANDS.fullmatch(value.strip()):
        try:
            value = float(value)
        except ValueError:
            return None
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return int(value) if whole else None


def _text(text: str, verbatim: bool) -> str:
    """Undoes what copying and saving do unseen: split accents and look-alike spaces."""
    return text if verbatim else unicodedata.normalize("NFC", text).translate(_INVISIBLE)


def _notes(table: Table, roles: dict[str, str]) -> tuple[str, ...]:
    notes = list(table.notes)
    if renamed := [f"{name} as {role}" for role, name in roles.items() if name != role]:
        notes.append(f"Read {', '.join(renamed)}.")
    filled = {name for r in table.records for name, cell in r.cells.items() if not is_blank(cell)}
    if unused := [name for name in table.columns if name in filled and name not in roles.values()]:
        notes.append(f"Columns not used: {listing(unused)}.")
    return tuple(notes)
