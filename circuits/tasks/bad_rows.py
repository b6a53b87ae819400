"""Rows of a user's table that cannot be used: counted by cause, then refused or skipped."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from circuits.core.errors import InputError

IN_TEMPLATE = ", template "  # in a place, between a row of values and its template's number

_EXPLAINED = 4  # causes that get a line of their own
_PLACES = 3  # rows that are named for each cause


class OptionError(InputError):
    """A fault in a table, and the one of `make_task`'s options that gets round it, if any.

    The remedy is worded for Python. `flags` words it for the command line, and a page shows
    `problem` beside its own widget for `option`.
    """

    def __init__(self, problem: str, remedy: str = "", option: str = "", flags: str = "") -> None:
        super().__init__(problem + remedy)
        self.problem, self.option, self.with_flags = problem, option, problem + (flags or remedy)


def column_error(problem: str, advice: str, role: str, column: str = "NAME") -> OptionError:
    """`advice` is a sentence that stops where the way to name that column follows."""
    python, flags = column_options(role, column)
    return OptionError(problem, f" {advice} {python}.", "columns", f" {advice} {flags}.")


def column_options(role: str, column: str) -> tuple[str, str]:
    """How to give a role its column: in Python, and on the command line."""
    return f"columns={{{role!r}: {column!r}}}", f"--column {role}={column}"


class BadRow(InputError):
    """`cause` follows a count, as in "3 with an empty cell". `message` follows the row's place."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    def at(self, where: str) -> "Problem":
        return Problem(where, self.cause, str(self))


class Problem(NamedTuple):
    where: str
    cause: str
    message: str


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def count_rows(places: Iterable[str]) -> int:
    """The rows that the user typed, where each may have gone into several templates."""
    split = [place.partition(IN_TEMPLATE) for place in places]
    shared = {row for row, template, _ in split if template}
    return len(shared) + sum(not template for _, template, _ in split)


def skip_or_refuse(
    source: str, problems: Sequence[Problem], usable: Sequence[str], skip: bool
) -> tuple[str, ...]:
    """A note of the rows that are skipped. Unless they may be, an error that counts them all.

    `usable` has the place of each prompt that is left.
    """
    if not problems:
        return ()
    places, causes = [problem.where for problem in problems], _by_cause(problems)
    rows = f"{count_rows(places):,} of {counted(count_rows([*places, *usable]), 'row')}"
    templated = any(IN_TEMPLATE in place for place in places)
    where = " in one template or more" * templated
    if skip and usable:
        return (f"Skipped {rows}{where}: {count_by_cause(problems)}.",)
    lines = [f"{source}: {rows} cannot be used{where}."]
    for group in causes[:_EXPLAINED]:
        first = group[0]
        count = f"{_count(group)}, first" if len(group) > 1 else f"1 with {first.cause},"
        lines.append(f"- {count} at {first.where}: {first.message}")
    if others := causes[_EXPLAINED:]:
        lines.append(f"- {'; '.join(map(_count, others))}.")
    if not usable:
        raise OptionError("\n".join(lines))
    remedy = f"\nTo go on with the other {counted(len(usable), 'prompt')}, use "
    python, flags = f"{remedy}skip_bad_rows=True.", f"{remedy}--skip-bad-rows."
    raise OptionError("\n".join(lines), python, "skip_bad_rows", flags)


def count_by_cause(problems: Sequence[Problem]) -> str:
    return "; ".join(map(_count, _by_cause(problems)))


def _by_cause(problems: Sequence[Problem]) -> list[list[Problem]]:
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(problem.cause, []).append(problem)
    return sorted(groups.values(), key=len, reverse=True)


def _count(group: list[Problem]) -> str:
    places = "; ".join(problem.where for problem in group[:_PLACES])
    more = "; …" if len(group) > _PLACES else ""
    return f"{count_rows(each.where for each in group):,} with {group[0].cause} ({places}{more})"
