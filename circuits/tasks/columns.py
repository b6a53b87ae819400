"""Which column of a user's table plays which role, under our names and other tools'."""

import re
from collections.abc import Collection, Mapping

from circuits.core.errors import InputError, check_choice

Named = Mapping[str, str | None]
"""The user's own choice of column for some roles. `None` leaves a role unused."""

# For each role, the names that are recognised; the first that a table has is taken.
_KNOWN = {
    "clean": ("clean", "clean_prompt", "clean_text", "prompt", "prompts", "text", "sentence"),
    "corrupt": (
        *("corrupt", "corrupted", "corrupt_prompt", "corrupted_prompt", "corrupt_text"),
        *("corrupted_text", "counterfactual", "s2_io_flip_counterfactual_prompt"),
    ),
    "answer_id": (
        *("answer_id", "answer_idx", "answers_idx", "correct_idx", "clean_answer_idx"),
        "country_idx",
    ),
    "wrong_id": (
        *("wrong_id", "wrong_idx", "incorrect_idx", "corrupted_answer_idx"),
        *("corrupted_country_idx", "corrupted_answers_idx"),
    ),
    "answer": (
        *("answer", "answers", "correct", "correct_answer", "clean_answer", "right_answer"),
        *("target", "metadata_indirect_object"),
    ),
    "wrong": (
        *("wrong", "wrong_answer", "wrong_answers", "incorrect", "incorrect_answer"),
        *("corrupt_answer", "corrupted_answer", "metadata_subject"),
    ),
}
ROLES = ("clean", "corrupt", "answer", "wrong", "answer_id", "wrong_id")
YEAR_COLUMN = "label"  # an answer only where it holds the start years of greater-than prompts

_HOLDS_IDS = re.compile(r"_(idx|id|ids)$")


def canonical(name: object) -> str:
    """`Correct Idx`, `correctIdx` and `correct_idx` are one name."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))
    return re.sub(r"[\W_]+", "_", words).strip("_").casefold()


def check_named(named: Named) -> None:
    if not isinstance(named, Mapping):
        raise InputError("columns must map roles to column names, as in {'clean': 'sentence'}.")
    for role in named:
        check_choice("column role", role, ROLES)
    for role in ("answer", "wrong"):
        if named.get(role) and named.get(f"{role}_id"):
            raise InputError(f"Both {role} and {role}_id are given a column. Keep one of them.")


def recognise(columns: Collection[str], named: Named) -> dict[str, str]:
    """Each role's column, among canonical names.

    A column called by the role's own name comes first. Other tools' ids come before their texts,
    which may be several tokens long.
    """
    chosen = {role: canonical(name) for role, name in named.items() if name}
    roles = {role: name for role, name in chosen.items() if name in columns}
    for role in ("answer", "wrong"):
        if _HOLDS_IDS.search(roles.get(role, "")):
            roles[f"{role}_id"] = roles.pop(role)
    for role, names in [("answer", ("answer",)), ("wrong", ("wrong",)), *_KNOWN.items()]:
        if any(_part(role) == _part(other) for other in (*named, *roles)):
            continue
        free = [name for name in names if name in columns and name not in roles.values()]
        if free:
            roles[role] = free[0]
    return roles


def assign(source: str, columns: Collection[str], named: Named) -> dict[str, str]:
    """As `recognise`, but a named column or the prompts' column that is missing is an error."""
    for role, name in named.items():
        if name and canonical(name) not in columns:
            raise InputError(
                f"{source} has no column {name!r} to use as {role}. "
                f"Choose one of: {listing(columns)}."
            )
    roles = recognise(columns, named)
    if "clean" not in roles:
        raise InputError(
            f"{source} has no column named clean; it has: {listing(columns)}. Call the prompts' "
            "column clean, or say which it is (--column clean=NAME)."
        )
    return roles


def listing(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(name[:60] for name in list(names)[:most])
    return shown + (", …" if len(names) > most else "") or "(none)"


def _part(role: str) -> str:
    return role.removesuffix("_id")
