"""Rows of a user's table that cannot be used: counted by cause, then refused or skipped."""

from collections.abc import Sequence
from typing import NamedTuple

from circuits.core.errors import InputError

_EXPLAINED = 4  # causes that get a line of their own
_PLACES = 3  # rows that are named for each cause


class OptionError(InputError):
    """A fault in a table, and the one of `make_task`'s options that gets round it, if any.

    A page shows `problem` beside its own widget for `option`, in place of the flag's name.
    """

    def __init__(self, problem: str, remedy: str = "", option: str = "") -> None:
        super().__init__(problem + remedy)
        self.problem, self.option = problem, option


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


def skip_or_refuse(
    source: str, problems: Sequence[Problem], usable: int, skip: bool
) -> tuple[str, ...]:
    """A note of the rows that are skipped. Unless they may be, an error that counts them all."""
    if not problems:
        return ()
    total, causes = len(problems) + usable, _by_cause(problems)
    if skip and usable:
        return (f"Skipped {len(problems):,} of {total:,} rows: {count_by_cause(problems)}.",)
    lines = [f"{source}: {len(problems):,} of {total:,} row{'s' * (total > 1)} cannot be used."]
    for group in causes[:_EXPLAINED]:
        first = group[0]
        counted = f"{_count(group)}, first" if len(group) > 1 else f"1 with {first.cause},"
        lines.append(f"- {counted} at {first.where}: {first.message}")
    if others := causes[_EXPLAINED:]:
        lines.append(f"- {'; '.join(map(_count, others))}.")
    if not usable:
        raise OptionError("\n".join(lines))
    remedy = f"\nTo go on with the other {usable:,}, use --skip-bad-rows (skip_bad_rows=True)."
    raise OptionError("\n".join(lines), remedy, "skip_bad_rows")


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
    return f"{len(group):,} with {group[0].cause} ({places}{more})"
