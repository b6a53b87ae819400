"""The command line. Commands import torch when they run, so `--help` is instant."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from circuits.core.errors import InputError
from circuits.core.version import __version__

_GROUPS = ("scores", "ablation", "explain", "tasks", "discovery", "exchange", "training", "tools")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="circuits",
        description="Find which attention heads talk to each other, and verify it by ablation.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in _GROUPS:
        if importlib.util.find_spec(f"circuits.cli.{group}"):
            importlib.import_module(f"circuits.cli.{group}").register(commands)
    args, unknown = parser.parse_known_args(arguments)
    if unknown and "passed_on" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.passed_on = unknown
    try:
        args.run(args)
    except InputError as error:
        print(f"circuits: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
