"""The command line. Commands import torch when they run, so `--help` is instant."""

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from circuits.cli import (
    ablation,
    discovery,
    evaluation,
    exchange,
    explain,
    interchange,
    reports,
    scores,
    tasks,
    tools,
    training,
    weight_commands,
)
from circuits.cli.common import Command
from circuits.core.errors import InputError
from circuits.core.files import name_as_text
from circuits.core.system import is_closed_pipe
from circuits.core.version import __version__
from circuits.tasks.bad_rows import OptionError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="circuits",
        description="Find which attention heads talk to each other, and verify it by ablation.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    analyses = scores, ablation, explain, weight_commands, tasks, discovery, evaluation, reports
    for group in (*analyses, interchange, exchange, training, tools):
        for each in vars(group).values():
            if isinstance(each, Command):
                each.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, unknown = parser.parse_known_args(arguments)
    if unknown and not args.passes_on:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    typed = sys.argv[1:] if arguments is None else arguments
    args.passed_on, args.typed = unknown, [*map(name_as_text, typed)]
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe takes few of a model's tokens
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _memory_setting(getattr(args, "memory", None)):
            warnings.showwarning = _show_warning
            args.run(args)
        print(end="", flush=True)  # sys.stdout is None under pythonw, or when it was closed
    except InputError as error:
        message = error.with_flags if isinstance(error, OptionError) else error
        print(f"circuits: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if is_closed_pipe(error):  # the reader, such as `head`, has all that it wants
            _abandon_output()
            return 141
        if error.errno not in _DISK_FULL:
            raise
        _abandon_output()
        print(f"circuits: Cannot write the output: {error.strerror}. Make room.", file=sys.stderr)
        return 2
    return 0


@contextmanager
def _memory_setting(gigabytes: float | None) -> Iterator[None]:
    """`--memory` stands for the variable while one command runs."""
    name, before = "CIRCUITS_MEMORY_GB", os.environ.get("CIRCUITS_MEMORY_GB")
    if gigabytes is not None:
        os.environ[name] = str(gigabytes)
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


def _abandon_output() -> None:
    """Or else Python would try to write it once more at exit, and print that error too."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """One line, without the place in our source that Python would add."""
    from tqdm import tqdm

    tqdm.write(f"circuits: warning: {message}", file=sys.stderr)
