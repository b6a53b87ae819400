"""A table's variables and labels: their columns, each row's cells, and what the task keeps.

A variable that the user wrote is *asked for*, and a row without a usable donor is a bad row. One
that follows from a template or from MIB's columns is not: it is left out, and the rows stay.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.tasks.bad_rows import BadRow, Problem, count_by_cause
from circuits.tasks.readers import cells
from circuits.tasks.readers.cells import Alternatives, Prompt
from circuits.tasks.readers.columns import MAX_POSITION_NAME, Named
from circuits.tasks.readers.records import Record, Table, read_cell
from circuits.tasks.token_ids import Answers, Ids, Label, Variable

TEMPLATE = "template"  # the label that tells a task's wordings apart
RESERVED = ("zero", "mean", "resample")  # an edit takes these where it takes a variable's name

_ASKED = re.compile(r"variable:(.+?)(?: ?[.:] ?(?:prompt|clean|(answer)))?", re.I)
_COUNTERFACTUAL = re.compile(r"(\w+)_counterfactual(?:_prompt|_(answer))?")
_NUMBER = re.compile(r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_WRITTEN_NUMBER = re.compile(r"[-+]?\d[\d., ]*")  # as with a decimal comma


class Donor(NamedTuple):
    prompt: Prompt
    answer: Alternatives | None


Donors = Mapping[str, Donor | BadRow]
"""By variable: a row's donor, or why it has none."""
TokenisedDonors = Mapping[str, tuple[Ids, Answers | None] | BadRow]


class VariableColumns(NamedTuple):
    prompts: list[str]  # more than one where rows differ in the name's case
    answers: list[str]
    asked: bool


def variable_columns(
    table: Table, roles: Mapping[str, str], named: Named
) -> dict[str, VariableColumns]:
    """By variable, with its name as that is first spelled."""
    found: dict[str, VariableColumns] = {}
    spellings: dict[str, str] = {}
    for pattern in () if "variables" in named else (_ASKED, _COUNTERFACTUAL):
        for match in filter(None, map(pattern.fullmatch, table.columns)):
            name, asked = spellings.setdefault(match[1].casefold(), match[1]), pattern is _ASKED
            columns = found.setdefault(name, VariableColumns([], [], asked))
            if columns.asked == asked and table.is_filled(match[0]):
                (columns.answers if match[2] else columns.prompts).append(match[0])
    for name, columns in found.items():
        if not roles.keys() & {"answer", "answer_id"}:
            columns.answers.clear()
        if columns.asked:
            _check_name(table.source, "variable", name, RESERVED)
    return {name: columns for name, columns in found.items() if columns.prompts}


def label_columns(table: Table, named: Named) -> dict[str, list[str]]:
    """Each label's columns. One called `template` is a label if it has text in every row."""
    found: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    for column in () if "labels" in named else table.columns:
        if column.startswith("label:") and table.is_filled(column):
            _check_name(table.source, "label", name := column.removeprefix("label:"))
            found.setdefault(spellings.setdefault(name.casefold(), name), []).append(column)
    wordings = (record.cells.get(TEMPLATE) for record in table.records)
    if "labels" not in named and all(isinstance(cell, str) and cell.strip() for cell in wordings):
        found.setdefault(TEMPLATE, [TEMPLATE])
    return found


def read_donors(
    record: Record, variables: Mapping[str, VariableColumns], verbatim: bool
) -> Iterator[tuple[str, Donor | BadRow]]:
    for name, columns in variables.items():
        try:
            yield name, _donor(record, name, columns, verbatim)
        except BadRow as error:
            if columns.asked:
                raise
            yield name, error.with_traceback(None)


def read_labels(record: Record, labels: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {
        name: read_cell(record, _in_row(record, columns), _as_label)
        for name, columns in labels.items()
    }


def gather_variables(
    places: Sequence[str], rows: Sequence[TokenisedDonors]
) -> tuple[dict[str, Variable], tuple[str, ...]]:
    """The variables that have a donor in every row, and a note on each of the others."""
    variables, notes = {}, []
    for name in rows[0]:
        donors = [row[name] for row in rows]
        pairs = zip(places, donors, strict=True)
        problems: list[Problem] = [each.at(at) for at, each in pairs if isinstance(each, BadRow)]
        if problems:
            notes.append(f"{name} is not a variable. Of the rows, {count_by_cause(problems)}.")
        elif name.casefold() in RESERVED:
            notes.append(f"{name} is not a variable, since an ablation has that name.")
        else:
            variables[name] = Variable.of(each for each in donors if not isinstance(each, BadRow))
    return variables, tuple(notes)


def gather_labels(
    rows: Sequence[Mapping[str, str]],
) -> tuple[dict[str, tuple[Label, ...]], tuple[str, ...]]:
    """A label is of numbers if every value is one, and no two spellings are the same number.

    One that is mostly numbers, but not all, gets a note.
    """
    labels: dict[str, tuple[Label, ...]] = {}
    notes = []
    for name in rows[0]:
        labels[name] = texts = tuple(row[name] for row in rows)
        words = [text for text in texts if not _NUMBER.fullmatch(text)]
        if not words:
            numbers = tuple(map(float, texts))
            whole = all(number.is_integer() for number in numbers)
            if len(set(numbers)) == len(set(texts)):
                labels[name] = tuple(map(int, numbers)) if whole else numbers
        elif 2 * len(words) < len(texts) or all(map(_WRITTEN_NUMBER.fullmatch, words)):
            notes.append(f"The label {name} is text, since {words[0][:40]!r} is no plain number.")
    return labels, tuple(notes)


def _donor(record: Record, name: str, columns: VariableColumns, verbatim: bool) -> Donor:
    column = _in_row(record, columns.prompts)
    if cells.is_blank(record.cells.get(column)):
        raise BadRow(
            "a missing donor",
            f"the variable {name} has no donor. Write the prompt again, with only that changed.",
        )
    prompt = read_cell(record, column, partial(cells.as_prompt, verbatim=verbatim))
    answers = _in_row(record, columns.answers) if columns.answers else None
    if not columns.asked and cells.is_empty(record.cells.get(answers or "")):
        return Donor(prompt, None)
    parse = partial(cells.as_answers, verbatim=verbatim, numbers_are_ids=isinstance(prompt, tuple))
    return Donor(prompt, read_cell(record, answers, parse))


def _in_row(record: Record, columns: Sequence[str]) -> str:
    """Of the spellings of a column, the one that this row fills."""
    filled = [column for column in columns if not cells.is_blank(record.cells.get(column))]
    if len(filled) > 1:
        raise BadRow("a repeated field", f"{filled[0]} and {filled[1]} are one name. Rename one.")
    return (filled or columns)[0]


def _as_label(cell: Any) -> str:
    return str(cell).lower() if isinstance(cell, bool) else cells.as_words(cell, verbatim=False)


def _check_name(source: str, kind: str, name: str, reserved: Collection[str] = ()) -> None:
    if name.casefold() in reserved:
        fault = "is that of an ablation"
    elif len(name) > MAX_POSITION_NAME or not name.isprintable():
        fault = f"must be at most {MAX_POSITION_NAME} visible characters"
    else:
        return
    raise InputError(f"{source}: the {kind}'s name {name[:80]!r} {fault}. Rename it.")
