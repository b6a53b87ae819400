"""One cell of a user's table as a prompt, a list of answers or a position. Needs no model.

Text is a `str` and a token id is an `int`. A cell that cannot be read raises a `ValueError` that
says why, in words that follow the cell's value.
"""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

BREAK = "\ufdd0"  # a noncharacter, which Unicode keeps out of texts for uses such as this

_MEMBER = r"""(?:\d+|'(?:[^'\\]|\\[\\'"ntxu])*+'|"(?:[^"\\]|\\[\\'"ntxu])*+")"""
_WRITTEN_LIST = re.compile(rf"\s*\[\s*{_MEMBER}(?:\s*,\s*{_MEMBER}){{0,9999}}+\s*\]\s*", re.ASCII)
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:.*\}\s*\]\s*""", re.S)
_AMBIGUOUS_THOUSANDS = re.compile(r"\d{1,3}\.\d{3}")
_INVISIBLE = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None})


@dataclass(frozen=True)
class Messages:
    """A conversation. Its contents are one text, which is searched and filled like any prompt."""

    roles: tuple[str, ...]
    text: str  # with `BREAK` between messages


class TokenNumber(int):
    """A position given as a count of tokens, from 0 at the first one after any start token."""


Prompt = str | Messages | tuple[int, ...]
Alternatives = tuple[str | tuple[int, ...], ...]
"""A row's right answers, or its wrong ones: each is text, or token ids that follow one another."""


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or cell == [] or (isinstance(cell, float) and cell != cell)


def is_empty(cell: Any) -> bool:
    """A line break is blank, but it may be an answer."""
    return is_blank(cell) and not (isinstance(cell, str) and "\n" in cell)


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and bool(_WRITTEN_LIST.fullmatch(cell)))


def is_messages(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list | tuple) and cell else None
    return isinstance(first, Mapping) and "role" in first and "content" in first


def unwritten(cell: str) -> Any:
    """The list or dict that a CSV cell holds as JSON, or as pandas writes one. Else the cell."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def as_prompt(cell: Any, verbatim: bool) -> Prompt:
    if isinstance(cell, str) and _WRITTEN_MESSAGES.fullmatch(cell):
        cell = unwritten(cell)
    if isinstance(cell, str):
        return as_text(cell, verbatim)
    if is_messages(cell):
        return _messages(cell, verbatim)
    if isinstance(cell, list) and all(map(is_integer, cell)):
        return tuple(map(int, cell))
    raise ValueError("which is not a prompt. Give text, or a list of messages or of token ids.")


def as_answers(cell: Any, verbatim: bool, numbers_are_ids: bool) -> Alternatives:
    if isinstance(cell, str) and cell and "[" not in cell:
        return (as_text(cell, verbatim),)
    answers: list[str | tuple[int, ...]] = []
    for answer in _members(cell):
        if isinstance(answer, str) and answer:
            answers.append(as_text(answer, verbatim))
        elif isinstance(answer, list) and answer and all(map(is_integer, answer)):
            answers.append(tuple(map(int, answer)))
        elif not isinstance(answer, str) and (number := whole_number(answer)) is not None:
            answers.append((number,) if numbers_are_ids else str(number))
        else:
            raise ValueError(
                "which is not an answer. Give text, or a list of texts: use quotes in JSON, and "
                "the Text format in a spreadsheet."
            )
    return tuple(answers)


def as_token_ids(cell: Any) -> Alternatives:
    groups = [member if isinstance(member, list) else [member] for member in _members(cell)]
    answers = [[whole_number(value) for value in group] for group in groups]
    if any(None in answer or not answer for answer in answers):
        raise ValueError(
            "which is not a whole number. Write plain digits, with no thousands separator, or "
            "put the answer as text in a column named answer."
        )
    return tuple(tuple(token for token in answer if token is not None) for answer in answers)


def as_words(cell: Any, verbatim: bool) -> str:
    """A value for a slot, or the text that a position covers."""
    if isinstance(cell, str):
        return as_text(cell, verbatim) if verbatim else as_text(cell, verbatim).strip()
    if (number := whole_number(cell)) is not None:
        return str(number)
    if isinstance(cell, float):
        return str(cell)
    raise ValueError("which is not text. Use quotes in JSON, and the Text format in a spreadsheet.")


def as_text(text: str, verbatim: bool) -> str:
    """Undoes what copying and saving do unseen: split accents and look-alike spaces."""
    if verbatim or text.isascii():
        return text
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE)


def whole_number(value: Any) -> int | None:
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


def _members(cell: Any) -> list[Any]:
    if not is_list(cell):
        return [cell]
    try:
        return cell if isinstance(cell, list) else list(ast.literal_eval(cell.strip()))
    except (ValueError, SyntaxError):
        raise ValueError("which is not a list. Write it as in ['is', 'was'].") from None


def _messages(cell: list[Any], verbatim: bool) -> Messages:
    for message in cell:
        fields = message if isinstance(message, Mapping) else {}
        filled = {name for name, value in fields.items() if not is_blank(value)}
        texts = all(isinstance(fields.get(name), str) for name in ("role", "content"))
        if not texts or filled - {"role", "content"} or BREAK in fields["content"]:
            raise ValueError(
                "which is not a list of messages. Give each a role and a content, both as text, "
                "and nothing else."
            )
    roles = tuple(message["role"].strip().lower() for message in cell)
    return Messages(roles, BREAK.join(as_text(message["content"], verbatim) for message in cell))
