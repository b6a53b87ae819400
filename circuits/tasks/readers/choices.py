"""Multiple-choice rows, as MIB and ARC have them: a list of choices, and the right one's key."""

from dataclasses import replace
from typing import Any

from circuits.tasks.readers import cells
from circuits.tasks.readers.columns import Named, recognise
from circuits.tasks.readers.records import Record, Table

_KEY = "answer_key"


def with_chosen_answers(table: Table, named: Named) -> Table:
    """Puts the choice in each key's place, for the prompt and for each counterfactual.

    The wrong answer is the right one of the counterfactual that is read as the corrupt prompt.
    """
    if _KEY not in table.columns:
        return table
    roles = recognise(table.columns, named)
    lists = {
        prefix: column
        for prefix in (name.removesuffix(_KEY) for name in table.columns if name.endswith(_KEY))
        for column in (f"{prefix}choices", f"{prefix}choices_label")
        if column in table.columns and f"{prefix}answer" not in table.columns
    }
    # A key counts from 0, unless the keys are the labels themselves, such as "A".
    pairs = ((row.cells.get(lists.get("", "")), row.cells.get(_KEY)) for row in table.records)
    counted = not any(
        cells.whole_number(key) is None and _choice(choices, key, False) for choices, key in pairs
    )
    taken = {role.removesuffix("_id") for role in (*roles, *named)}
    sources = {f"{prefix}answer": prefix for prefix in lists if prefix or "answer" not in taken}
    pair = roles.get("corrupt", "").removesuffix("prompt")
    if "answer" in sources and pair and pair in lists and "wrong" not in taken:
        sources["wrong"] = pair
    if not sources:
        return table

    def answered(record: Record) -> Record:
        chosen = {
            name: _choice(record.cells.get(lists[at]), record.cells.get(at + _KEY), counted)
            for name, at in sources.items()
        }
        return record._replace(cells=record.cells | chosen)

    used = {name for at in sources.values() for name in (lists[at], at + _KEY)}
    used -= {*roles.values()}
    note = f"Each answer is the one of {lists.get('')} that {_KEY} points to."
    return replace(
        table,
        columns=(*(name for name in table.columns if name not in used), *sources),
        records=tuple(map(answered, table.records)),
        notes=table.notes + (note,) * ("answer" in sources),
    )


def _choice(choices: Any, key: Any, counted: bool) -> Any:
    """None, which is an empty cell, if the key points to no choice."""
    listed = cells.unwritten(choices) if isinstance(choices, str) else choices
    if not isinstance(listed, list):
        return None
    if not counted:
        return next((choice for choice in listed if str(choice) == str(key).strip()), None)
    index = cells.whole_number(key)
    return listed[index] if index is not None and 0 <= index < len(listed) else None
