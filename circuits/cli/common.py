"""What the commands share: how one is declared, and its model, progress bar and output."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from circuits.cli.flags import EVERY_ANALYSIS, OUTPUT, Flag, Flags
from circuits.cli.outputs import protected
from circuits.core.files import warn_if_misnamed, write_file
from circuits.core.progress import report_progress, reporting_to

if TYPE_CHECKING:
    import pandas as pd

    from circuits.models.model import Model

Run = Callable[[argparse.Namespace], None]


@dataclass(frozen=True)
class Command:
    """It is named after its function, whose docstring is its help."""

    run: Run
    flags: Flags
    passes_on: str | None = None  # if it takes flags that it does not know: where they go

    def add_to(self, commands: argparse._SubParsersAction) -> None:
        name, about = self.run.__name__.replace("_", "-"), self.run.__doc__
        parser = commands.add_parser(
            name, help=about, description=about, epilog=self.passes_on, allow_abbrev=False
        )
        self.flags.add_to(parser)

        def checked(args: argparse.Namespace) -> None:
            with protected(args, parser._actions):
                self.run(args)

        parser.set_defaults(run=checked, passes_on=self.passes_on)


def command(output: str, *own: Flag | Flags, metavar: str = "FILE") -> Callable[[Run], Command]:
    """Makes a function an analysis, with its `own` flags and those that all take.

    `output` says what `-o` holds. A `FILE` comes under the rule in `outputs`.
    """
    every = Flags(*own, EVERY_ANALYSIS, OUTPUT.but(help=output, metavar=metavar))
    return lambda run: Command(run, every)


@contextmanager
def progress_bar() -> Iterator[None]:
    """Draws on standard error: a bar in a terminal, else one line for each step."""
    from tqdm import tqdm

    shape = "{desc}{percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=1.0, bar_format=shape, leave=False, disable=None) as bar:
        seen: set[str] = set()

        def report(label: str, done: float) -> None:
            if not bar.disable:
                bar.set_description(label, refresh=False)
                bar.update(min(done, 1.0) - bar.n)
            elif label not in seen:
                seen.add(label)
                print(f"{label}…", file=sys.stderr)

        with reporting_to(report):
            yield


def load_model(args: argparse.Namespace) -> "Model":
    from circuits.models.loading import load

    options = {name: getattr(args, name) for name in ("device", "dtype", "stream", "precision")}
    model = load(args.model, **options)
    report_progress(f"Running on {model.placement}", 0.0)
    return model


def write_table(args: argparse.Namespace, table: "pd.DataFrame", summary: str) -> None:
    """The whole table as CSV to `-o`; without `-o`, the summary to standard output."""
    from circuits.charts.tables import csv_bytes

    if args.output is None:
        print(summary)
    else:
        write_file(args.output, csv_bytes(table.assign(**getattr(args, "left_out", {}))))
        warn_if_misnamed(args.output, "CSV")


def write_json(args: argparse.Namespace, record: dict[str, Any], summary: str) -> None:
    if args.output is None:
        print(summary)
    else:
        write_file(args.output, json.dumps(record, indent=1, allow_nan=False).encode() + b"\n")
        warn_if_misnamed(args.output, "JSON")


def write_figure(args: argparse.Namespace, chart: Any) -> None:
    from circuits.charts.export import chart_bytes

    write_file(args.figure, chart_bytes(chart, args.figure.suffix.lower()[1:]))


def preview(table: "pd.DataFrame", rows: int = 10) -> str:
    """A table's first rows, for a summary."""
    if table.empty:
        return "(none)"
    return table.head(rows).to_string(index=False, float_format="{:.4f}".format, na_rep="")


def leaks_as_notes() -> warnings.catch_warnings:
    """The result's notes say it, without Python's file and line."""
    from circuits.ablation.experiment import LeakWarning

    return warnings.catch_warnings(action="ignore", category=LeakWarning)


def print_notes(result: object) -> None:
    for note in getattr(result, "notes", ()):
        print(f"Note: {note}", file=sys.stderr)
