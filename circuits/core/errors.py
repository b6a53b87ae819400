"""Errors that a user can mend. Each message says what was given, why it fails and what to do."""

from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """A mistake in the input. The command line prints it and exits 2; a page shows it."""


class UnsupportedModelError(InputError):
    """A model whose numbers could not be computed rightly, so none are given."""


class NotEnoughMemoryError(InputError):
    """A job that is sound, but would not fit in this machine's free memory."""


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {what} {value!r}. Choose one of: {', '.join(choices)}.")


def check_count(what: str, value: object, least: int = 1, most: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or int(str(value)) < least or (most is not None and int(str(value)) > most):
        span = f"of {least:,} or more" if most is None else f"from {least:,} to {most:,}"
        raise InputError(f"{what} must be a whole number {span}, not {value!r}.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
