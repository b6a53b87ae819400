"""The command line. Commands import torch when they run, so `--help` is instant."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from circuits.cli import (
    ablation,
    discovery,
    exchange,
    explain,
    reports,
    scores,
    tasks,
    tools,
    training,
    weights,
)
from circuits.core.errors import InputError
from circuits.core.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="circuits",
        description="Find which attention heads talk to each other, and verify it by ablation.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    groups = scores, ablation, explain, weights, tasks, discovery, reports, exchange, training
    for group in (*groups, tools):
        group.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, unknown = parser.parse_known_args(arguments)
    if unknown and "passed_on" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.passed_on, args.typed = unknown, sys.argv[1:] if arguments is None else list(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
    except InputError as error:
        print(f"circuits: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        return 141
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """One line, without the place in our source that Python would add."""
    from tqdm import tqdm

    tqdm.write(f"circuits: warning: {message}", file=sys.stderr)
