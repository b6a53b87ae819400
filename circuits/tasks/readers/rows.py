"""From a table's cells to checked prompts, answers and positions. Needs no model."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from circuits.tasks.bad_rows import BadRow, OptionError, Problem, column_error
from circuits.tasks.readers import cells
from circuits.tasks.readers.cells import Alternatives, Prompt, TokenNumber
from circuits.tasks.readers.choices import with_chosen_answers
from circuits.tasks.readers.columns import (
    RIVAL,
    YEAR_COLUMN,
    Named,
    assign,
    check_position_name,
    is_of_a_kind,
    listing,
)
from circuits.tasks.readers.records import Record, Table, read_cell
from circuits.tasks.readers.spacing import OPEN_SPAN, SPACES
from circuits.tasks.readers.variables import (
    Donor,
    Donors,
    label_columns,
    read_donors,
    read_labels,
    variable_columns,
)
from circuits.tasks.registry import YEARS

Place = str | TokenNumber | range
"""Where a position is: text of the prompt, a token's number, or a range of its characters."""

_INDEX = "unnamed_0"  # what pandas calls an index that it wrote and read back
_ROW_ID = re.compile(r"(^|_)(id|uid|uuid|idx|index|number|no)$")
_JUDGED = 100  # rows by which a column is judged
_LONG_ANSWER = 60  # characters


class Row(NamedTuple):
    where: str
    clean: Prompt
    corrupt: Prompt | None
    answer: Alternatives | None
    wrong: Alternatives | None
    positions: tuple[tuple[str, Place], ...] = ()
    donors: Donors = {}
    labels: Mapping[str, str] = {}
    rival: Prompt | None = None  # a whole sentence that should be less likely than `clean`


@dataclass(frozen=True)
class PromptTable:
    source: str
    rows: tuple[Row, ...]
    problems: tuple[Problem, ...]  # the rows that are not among `rows`
    roles: dict[str, str]  # each role's column
    listed: bool  # whether the answers are lists, whose probabilities are to be summed
    years: bool  # whether each answer is the last two digits of a start year
    notes: tuple[str, ...]
    unread: tuple[str, ...]  # filled columns that may hold the answers, where none were found
    asked: Collection[str] = ()  # the variables without which a row cannot be used


def read_rows(
    table: Table, named: Named, metric: str | None = None, verbatim: bool = False
) -> PromptTable:
    """Every row of the table, as a `Row` or as the problem with it."""
    table = with_chosen_answers(table, named)
    roles = filled_roles(table, table.columns, named)
    years = _year_column(table, roles, metric)
    if years:
        roles = {role: roles[role] for role in ("clean", "corrupt") if role in roles}
        roles["answer_id"] = years
    roles = for_metric(table, roles, metric)
    positions = {} if "positions" in named else _position_columns(table)
    variables = variable_columns(table, {} if years else roles, named)
    labels = label_columns(table, named)
    if RIVAL in roles and (others := [*roles.keys() - {"clean", RIVAL}, *variables]):
        raise OptionError(
            f"{table.source} compares whole sentences, which take no answers, pairs or donors. It "
            f"also has: {listing(sorted(others))}. Remove those, or {roles[RIVAL]}."
        )
    rows, problems = [], list(table.problems)
    for record in table.records:
        try:
            row = _row(record, roles, positions, verbatim)
            if variables or labels:
                donors = dict(read_donors(record, variables, verbatim))
                row = row._replace(donors=donors, labels=read_labels(record, labels))
            rows.append(row)
        except BadRow as error:
            problems.append(error.at(record.where))
    prompts = [prompt for row in rows for prompt in (row.clean, row.corrupt)]
    if not verbatim and not all_start_with_a_space(prompts):
        rows = list(map(_flushed, rows))
    used = [name for each in variables.values() for name in (*each.prompts, *each.answers)]
    used += [*positions, *chain(*labels.values())]
    notes, unread = account(table, roles, used, named, metric)
    if any(isinstance(place, TokenNumber) for row in rows for _, place in row.positions):
        notes += ("Positions given as numbers count tokens from 0, after any start token.",)
    listed = are_lists(table, roles)
    asked = [name for name, columns in variables.items() if columns.asked]
    return PromptTable(
        table.source, tuple(rows), tuple(problems), roles, listed, bool(years), notes, unread, asked
    )


def filled_roles(
    table: Table, columns: Sequence[str], named: Named, prompts: bool = True
) -> dict[str, str]:
    """The roles, once optional columns that are wholly empty have been set aside."""
    roles = assign(table.source, columns, named, prompts)
    empty = {
        name
        for role, name in roles.items()
        if role != "clean" and all(cells.is_empty(r.cells.get(name)) for r in table.records)
    }
    if not empty:
        return roles
    return filled_roles(table, [name for name in columns if name not in empty], named, prompts)


def for_metric(table: Table, roles: dict[str, str], metric: str | None) -> dict[str, str]:
    """Without the answers that the metric does not read."""
    unwanted = {"next-token": ("answer", "wrong", RIVAL), "log-probability": ("wrong",)}.get(
        metric or ""
    )
    roles = {role: name for role, name in roles.items() if not role.startswith(unwanted or ())}
    if roles.keys() & {"wrong", "wrong_id"} and not roles.keys() & {"answer", "answer_id"}:
        raise column_error(
            f"{table.source} has wrong answers but no right ones; its columns are: "
            f"{listing(table.columns)}.",
            "Fill a column named answer, or say which it is, with",
            "answer",
        )
    return roles


def are_lists(table: Table, roles: dict[str, str]) -> bool:
    """auto-circuit's layout has a list even for one answer, so there it takes a longer one."""
    names = [name for role, name in roles.items() if role.startswith(("answer", "wrong"))]
    return any(
        cells.is_list(cell) and (len(cell) > 1 or not record.wrapped)
        for record in table.records
        for cell in map(record.cells.get, names)
        if cell is not None
    )


def account(
    table: Table, roles: dict[str, str], used: Collection[str], named: Named, metric: str | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Notes on how the table was read, and the columns whose answers may have been missed."""
    notes = list(table.notes)
    if renamed := [f"{name} as {role}" for role, name in roles.items() if name != role]:
        notes.append(f"Read {', '.join(renamed)}.")
    unused = [
        name
        for name in table.columns
        if name not in (*roles.values(), *used, _INDEX) and table.is_filled(name)
    ]
    if unused:
        notes.append(f"Columns not used: {listing(unused)}.")
    settled = metric == "next-token" or {"answer", "answer_id", RIVAL} & {*roles, *named}
    unread = [] if settled else [name for name in unused if not is_of_a_kind(name)]
    return tuple(notes), tuple(sorted(unread, key=partial(_unlike_answers, table)))


def _unlike_answers(table: Table, column: str) -> tuple[bool, ...]:
    """Answers are seldom a row's id, the same in every row, long, or numbers."""
    texts = [str(record.cells.get(column)) for record in table.records[:_JUDGED]]
    numbers = all(cells.whole_number(text) is not None for text in texts)
    constant = len(texts) > 1 and len(set(texts)) == 1
    return bool(_ROW_ID.search(column)), constant, max(map(len, texts)) > _LONG_ANSWER, numbers


def read_answers(
    record: Record, roles: dict[str, str], verbatim: bool, numbers_are_ids: bool = False
) -> tuple[Alternatives | None, ...]:
    """The right answers and the wrong ones."""
    words = partial(cells.as_answers, verbatim=verbatim, numbers_are_ids=numbers_are_ids)
    return tuple(
        read_cell(record, roles.get(role), words)
        or read_cell(record, roles.get(f"{role}_id"), cells.as_token_ids)
        for role in ("answer", "wrong")
    )


def all_start_with_a_space(prompts: Sequence[Any]) -> bool:
    """On every prompt, one leading space is deliberate: it keeps the first word one token."""
    return all(text == f" {text.strip(SPACES)}" for text in prompts if isinstance(text, str))


def flush(prompt: Any) -> Any:
    return prompt.lstrip(SPACES) if isinstance(prompt, str) else prompt


def _flushed(row: Row) -> Row:
    clean, corrupt, rival = flush(row.clean), flush(row.corrupt), flush(row.rival)
    if clean is row.clean and corrupt is row.corrupt and rival is row.rival and not row.donors:
        return row
    donors = {
        name: donor._replace(prompt=flush(donor.prompt)) if isinstance(donor, Donor) else donor
        for name, donor in row.donors.items()
    }
    return row._replace(clean=clean, corrupt=corrupt, donors=donors, rival=rival)


def _year_column(table: Table, roles: dict[str, str], metric: str | None) -> str | None:
    """The column of start years: if the user says so, or if every prompt bears it out."""
    name = roles.get("answer_id") or roles.get("answer") or YEAR_COLUMN
    if metric == YEARS:
        if name not in table.columns:
            raise column_error(
                f"The {YEARS} metric needs a column of start years, and {table.source} has: "
                f"{listing(table.columns)}.",
                "Say which it is, with",
                "answer",
            )
        return name
    numeric = "answer_id" in roles or name == YEAR_COLUMN
    if metric == "next-token" or not numeric or roles.keys() & {"wrong", "wrong_id", RIVAL}:
        return None
    pairs = [(r.cells.get(roles["clean"]), r.cells.get(name)) for r in table.records]
    if "answer_id" in roles:  # a row that will be refused or skipped has no say
        pairs = [pair for pair in pairs if not any(map(cells.is_empty, pair))]
    for prompt, year in pairs:
        span = OPEN_SPAN.search(str(prompt))
        if span is None or cells.whole_number(year) != int(span[2]):
            return None
    return name if pairs else None


def _position_columns(table: Table) -> dict[str, str]:
    """Each `@` column, with its name as that is first spelled."""
    spellings: dict[str, str] = {}
    columns = [column for column in table.columns if column.startswith("@")]
    for column in columns:
        check_position_name(table.source, column[1:])
    return {column: spellings.setdefault(column.casefold(), column[1:]) for column in columns}


def _row(record: Record, roles: dict[str, str], positions: dict[str, str], verbatim: bool) -> Row:
    prompt = partial(cells.as_prompt, verbatim=verbatim)
    clean = read_cell(record, roles["clean"], prompt)
    corrupt = read_cell(record, roles.get("corrupt"), prompt)
    rival = read_cell(record, roles.get(RIVAL), prompt)
    of_ids = isinstance(clean, tuple)
    answer, wrong = read_answers(record, roles, verbatim, of_ids)
    places = tuple(
        (positions[column], read_cell(record, column, partial(_place, of_ids, verbatim)))
        for column, cell in record.cells.items()
        if column in positions and not cells.is_blank(cell)
    )
    if len(dict(places)) < len(places):
        raise BadRow("a repeated field", "two positions differ only in case. Rename one.")
    return Row(record.where, clean, corrupt, answer, wrong, places, rival=rival)


def _place(of_ids: bool, verbatim: bool, cell: Any) -> Place:
    if isinstance(cell, TokenNumber):
        return cell
    if not of_ids:
        if words := cells.as_words(cell, verbatim).strip():
            return words
        raise ValueError("which has no visible text. Copy the position's text from the prompt.")
    if (number := cells.whole_number(cell)) is None:
        raise ValueError("but the prompt is token ids. Give the token's number, from 0.")
    return TokenNumber(number)
