"""Rows from a few sentences with slots and a table of values. Needs no model.

Every row of values goes into every template. Its corrupt pair is the same template with another
row's values, and that row's answer is the wrong one. Each slot names a position, and is a
variable and a label.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from circuits.core.errors import InputError
from circuits.tasks.bad_rows import IN_TEMPLATE, BadRow, OptionError, Problem, counted
from circuits.tasks.marks import fill, parse
from circuits.tasks.readers import cells
from circuits.tasks.readers.cells import BREAK, Messages
from circuits.tasks.readers.columns import RIVAL, Named, canonical, check_position_name, listing
from circuits.tasks.readers.pairing import Pairing, Values
from circuits.tasks.readers.records import MAX_BYTES, MAX_ROWS, Table, read_cell
from circuits.tasks.readers.rows import (
    PromptTable,
    Row,
    account,
    all_start_with_a_space,
    are_lists,
    filled_roles,
    flush,
    for_metric,
    read_answers,
)
from circuits.tasks.readers.variables import TEMPLATE, Donor, label_columns, read_labels
from circuits.tasks.registry import YEARS

Template = str | Messages


def read_templates(given: Any, verbatim: bool) -> list[Template]:
    """From one template or a list of them. A template is text, or a list of messages."""
    listed = [given] if not isinstance(given, list | tuple) or cells.is_messages(given) else given
    templates: list[Template] = []
    for item in listed:
        try:
            template = None if cells.is_blank(item) else cells.as_prompt(item, verbatim)
        except ValueError:
            template = ()
        if isinstance(template, tuple):
            raise InputError("A template must be text, or a list of messages with text in each.")
        if template is not None and not _slots(template):
            raise InputError(
                f"The template {_text(template)[:80]!r} has no slot. Put a column's name in "
                "braces, as in 'The capital of {country} is'."
            )
        templates += [] if template is None else [template]
    if not templates:
        raise InputError("There is no template. Give one, such as 'The capital of {country} is'.")
    if not verbatim and not all_start_with_a_space(templates):
        templates = list(map(flush, templates))
    return list(dict.fromkeys(templates))


def slot_columns(templates: Sequence[Template]) -> dict[str, str]:
    """Each slot, as it is written, with the column that fills it."""
    return {slot: canonical(slot) for template in templates for slot in _slots(template)}


def template_rows(
    table: Table,
    templates: Sequence[Template],
    named: Named,
    metric: str | None,
    verbatim: bool,
    seed: int,
    identity: Callable[[Any], Hashable],
) -> PromptTable:
    """`identity` is what tells one answer from another: a pair's rows must differ in it."""
    slots = slot_columns(templates)
    roles = _roles(table, slots, named, metric)
    labels = label_columns(table, named)
    values, problems = _read_values(table, slots, roles, labels, verbatim)
    _check_size(table.source, templates, values)
    names = (
        [[] for _ in templates]
        if "positions" in named
        else _position_names(table.source, templates)
    )
    variables = _spellings(slots)
    answering = next(
        (slot for slot, column in slots.items() if column == roles.get("answer")), None
    )
    pairing, rows = Pairing(values, identity, seed, slots, answering), []
    for row in values:
        for index, template in enumerate(templates):
            where = f"{row.where}{IN_TEMPLATE}{index + 1}" if len(templates) > 1 else row.where
            try:
                wanted = () if "variables" in named else variables
                made = _row(template, row, pairing, names[index], wanted)
                filled = {slot: row.words[slot] for slot in variables}
                filled |= {**row.labels, TEMPLATE: _text(template).replace(BREAK, " / ")}
                rows.append(made._replace(where=where, labels={} if "labels" in named else filled))
            except BadRow as error:
                problems.append(error.at(where))
    notes, unread = account(
        table, roles, [*slots.values(), *chain(*labels.values())], named, metric
    )
    if "wrong" in named or metric == "log-probability":
        rows = rows if "wrong" in roles else [row._replace(wrong=None) for row in rows]
    parts = f"{counted(len(templates), 'template')} and {counted(len(values), 'row')}"
    notes = (f"Made from {parts} of values.", *notes)
    listed = are_lists(table, roles)
    return PromptTable(
        table.source, tuple(rows), tuple(problems), roles, listed, False, notes, unread
    )


def _roles(table: Table, slots: dict[str, str], named: Named, metric: str | None) -> dict[str, str]:
    if missing := [f"{{{slot}}}" for slot, column in slots.items() if column not in table.columns]:
        raise InputError(
            f"{table.source} has no column for the slot {listing(missing)}; it has: "
            f"{listing(table.columns)}. Give the slot and its column the same name."
        )
    if any(map(named.get, ("clean", "corrupt", RIVAL))) or metric == YEARS:
        raise OptionError(
            "Templates make the clean and the corrupt prompts, and take answers as text or ids.",
            f" Name no column for either prompt, and leave out the {YEARS} metric.",
            "columns",
        )
    # A slot's column is an answer only if the user says so, or calls it that.
    chosen = {"answer", "wrong", *(canonical(name) for name in named.values() if name)}
    free = [name for name in table.columns if name in chosen or name not in slots.values()]
    roles = filled_roles(table, free, {**named, "clean": None, "corrupt": None}, prompts=False)
    return for_metric(table, roles, metric)


def _read_values(
    table: Table,
    slots: dict[str, str],
    roles: dict[str, str],
    labels: dict[str, list[str]],
    verbatim: bool,
) -> tuple[list[Values], list[Problem]]:
    values, problems = [], list(table.problems)
    words = partial(cells.as_words, verbatim=verbatim)
    for record in table.records:
        try:
            filled = {slot: read_cell(record, column, words) for slot, column in slots.items()}
            answer, wrong = read_answers(record, roles, verbatim)
            values.append(Values(record.where, filled, answer, wrong, read_labels(record, labels)))
        except BadRow as error:
            problems.append(error.at(record.where))
    return values, problems


def _check_size(source: str, templates: Sequence[Template], values: Sequence[Values]) -> None:
    uses = Counter(slot for template in templates for slot in _slots(template))
    size = len(values) * sum(len(_text(template)) for template in templates)
    size += sum(n * len(row.words[slot]) for row in values for slot, n in uses.items())
    if len(templates) * len(values) > MAX_ROWS or size > MAX_BYTES:
        raise InputError(
            f"{source}: {len(templates):,} templates with {len(values):,} rows make over "
            f"{MAX_ROWS:,} prompts or {MAX_BYTES / 1e6:g} MB. Use fewer of either."
        )


def _position_names(source: str, templates: Sequence[Template]) -> list[list[str]]:
    """For each template, its slots' names. A slot that any repeats is numbered: `S1`, `S2`."""
    spellings: dict[str, str] = {}
    used = [[spellings.setdefault(canonical(s), s) for s in _slots(each)] for each in templates]
    repeated = {slot for slots in used for slot, uses in Counter(slots).items() if uses > 1}
    names = []
    for slots in used:
        numbers = {slot: count(1) for slot in repeated}
        names.append(
            [f"{slot}{next(numbers[slot])}" if slot in repeated else slot for slot in slots]
        )
        for name in names[-1]:
            check_position_name(source, name)
        if len({name.casefold() for name in names[-1]}) < len(slots):
            raise InputError(
                f"{source}: a repeated slot is numbered, and the positions {listing(names[-1])} "
                "then clash. Rename a slot."
            )
    return names


def _spellings(slots: dict[str, str]) -> list[str]:
    """Each column's slot, as that is first written."""
    first: dict[str, str] = {}
    return [slot for slot, column in slots.items() if first.setdefault(column, slot) == slot]


def _row(
    template: Template,
    row: Values,
    pairing: Pairing,
    positions: Sequence[str],
    variables: Sequence[str],
) -> Row:
    def prompt(words: dict[str, str]) -> Template:
        text = fill(_text(template), words)[0]
        return replace(template, text=text) if isinstance(template, Messages) else text

    clean, marks = prompt(row.words), fill(_text(template), row.words)[1]
    other = next((each for each in pairing.partners(row) if prompt(each.words) != clean), None)
    if other is None:
        raise BadRow(
            "no other row to pair with",
            "a corrupt prompt needs another row, with other values and another answer. Add one.",
        )
    donors: dict[str, Donor | BadRow] = {}
    for slot in variables:
        try:
            words, answer = pairing.donor(row, other, slot, _slots(template))
            donors[slot] = Donor(prompt(words), answer)
        except BadRow as error:
            donors[slot] = error.with_traceback(None)
    places = tuple(
        (name, range(m.start, m.stop)) for name, m in zip(positions, marks, strict=False)
    )
    wrong = row.wrong or (other.answer if pairing.answers_differ else None)
    return Row(row.where, clean, prompt(other.words), row.answer, wrong, places, donors)


def _text(template: Template) -> str:
    return template if isinstance(template, str) else template.text


def _slots(template: Template) -> list[str]:
    return [slot for _, slot in parse(_text(template)) if slot is not None]
