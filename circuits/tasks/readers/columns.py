"""Which column of a user's table plays which role, under our names and other tools'."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Mapping

from circuits.core.errors import InputError, check_choice
from circuits.tasks.bad_rows import OptionError, column_error

Named = Mapping[str, str | None]
"""The user's own choice of column for some roles. `None` leaves a role unused."""

RIVAL = "bad_sentence"  # the role of a whole sentence that is compared with the clean one

# For each role, the names that are recognised; the first that a table has is taken.
_KNOWN = {
    "clean": (
        *("clean", "clean_prompt", "clean_text", "prompt", "prompts", "text", "sentence"),
        *("clean_messages", "messages"),
    ),
    "corrupt": (
        *("corrupt", "corrupted", "corrupt_prompt", "corrupted_prompt", "corrupt_text"),
        *("corrupted_text", "counterfactual", "s2_io_flip_counterfactual_prompt"),
        *("corrupt_messages", "corrupted_messages", "symbol_counterfactual_prompt"),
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
# Names that are recognised only together, and only where the first one's role is still free.
_LAYOUTS = (
    {"clean": "clean_prefix", "corrupt": "patch_prefix", "wrong": "patch_answer"},
    {"clean": "sentence_good", RIVAL: "sentence_bad"},
    {"clean": "good_sentence", RIVAL: "bad_sentence"},
    {"answer": "target_true", "wrong": "target_new"},
    {"answer": "correct_token", "wrong": "wrong_token"},
    {"answer": "correct_token", "wrong": "incorrect_token"},
)
# Roles that any number of columns may have, and how such a column is named.
_BY_NAME = {"positions": "@country", "variables": "variable:country", "labels": "label:country"}
ROLES = ("clean", "corrupt", "answer", "wrong", "answer_id", "wrong_id", RIVAL, *_BY_NAME)
YEAR_COLUMN = "label"  # an answer only where it holds the start years of greater-than prompts

MAX_POSITION_NAME = 60

_HOLDS_IDS = re.compile(r"_(idx|id|ids)$")
_POSITION = re.compile(r"\s*'?@(.*\w.*)", re.S)  # a spreadsheet may keep the apostrophe before it
_OF_KIND = re.compile(r"\s*(variable|label)(?:s? *:|s\.)(.*\w.*)", re.S | re.I)


class MissingColumnError(OptionError):
    """The table lacks the column that the user named for `role`."""

    def __init__(self, problem: str, role: str = "") -> None:
        super().__init__(problem, "", "columns")
        self.role = role


def canonical(name: object) -> str:
    """`Correct Idx`, `correctIdx` and `correct_idx` are one name.

    What follows `@`, `variable:` or `label:` stays as it is.
    """
    if position := _POSITION.fullmatch(str(name)[:1000]):
        return "@" + _tidied(position[1])
    if of_kind := _OF_KIND.fullmatch(str(name)[:1000]):
        return f"{of_kind[1].lower()}:{_tidied(of_kind[2])}"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))
    return re.sub(r"[\W_]+", "_", words).strip("_").casefold()


def is_of_a_kind(column: str) -> bool:
    """Whether it holds a position, a variable or a label."""
    return column.startswith(("@", "variable:", "label:"))


def check_named(named: Named) -> None:
    if not isinstance(named, Mapping):
        raise InputError("columns must map roles to column names, as in {'clean': 'sentence'}.")
    for role, name in named.items():
        check_choice("column role", role, ROLES)
        if not isinstance(name, Hashable):
            raise InputError(f"The column for {role} is {name!r}. Give one column's name.")
        if name and role in _BY_NAME:
            raise InputError(
                f"{role.capitalize()} come from columns such as {_BY_NAME[role]}, or from a field "
                f"called {role}. That role only turns them off: give it no column."
            )
    for role in ("answer", "wrong"):
        if named.get(role) and named.get(f"{role}_id"):
            raise InputError(f"Both {role} and {role}_id are given a column. Keep one of them.")


def is_reserved(position: str) -> bool:
    return position.strip().casefold() in ("end", "other")


def check_position_name(source: str, name: str) -> None:
    if is_reserved(name):
        fault = "is taken: END is the last token, and other is all that have no name"
    elif len(name) > MAX_POSITION_NAME or "@" in name or not name.isprintable():
        fault = f"must be at most {MAX_POSITION_NAME} visible characters, with no @"
    else:
        return
    raise InputError(f"{source}: the position's name {name[:80]!r} {fault}. Rename it.")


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
    for layout in _LAYOUTS:
        taken = {_part(role) for role in (*named, *roles)}
        if next(iter(layout)) not in taken and all(name in columns for name in layout.values()):
            free = [role for role in layout if role not in taken]
            roles |= {role: layout[role] for role in free if layout[role] not in roles.values()}
    return roles


def assign(source: str, columns: Collection[str], named: Named, prompts: bool) -> dict[str, str]:
    """As `recognise`, but it is an error to lack a named column, or one of `prompts` if wanted."""
    for role, name in named.items():
        if name and canonical(name) not in columns:
            problem = f"{source} has no column {name!r} to use as {role}."
            raise MissingColumnError(f"{problem} Choose one of: {listing(columns)}.", role)
    roles = recognise(columns, named)
    if "clean" in roles or not prompts:
        return roles
    if list(columns) == numbered(len(columns)):
        problem = f"{source} has columns with no names. They go by their numbers, from 1."
        raise column_error(problem, "Say which holds the prompts, as in", "clean", "1")
    raise column_error(
        f"{source} has no column named clean; it has: {listing(columns)}. If it has no header, "
        "its columns go by their numbers, from 1.",
        "Call the prompts' column clean, or say which it is, with",
        "clean",
    )


def numbered(width: int) -> list[str]:
    """The names of columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def are_numbered(named: Named) -> bool:
    """Whether the user gives columns by number."""
    names = [name.strip() for name in named.values() if name]
    return bool(names) and all(name.isdecimal() for name in names)


def listing(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(name[:60] for name in list(names)[:most])
    return shown + (", …" if len(names) > most else "") or "(none)"


def _tidied(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def _part(role: str) -> str:
    return role.removesuffix("_id")
