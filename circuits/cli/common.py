"""What the commands share: their flags, progress bar and output."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from circuits.cli.outputs import protected
from circuits.core.files import warn_if_misnamed, write_file
from circuits.core.progress import report_progress, reporting_to
from circuits.core.verdicts import ABLATIONS, Cutoffs

if TYPE_CHECKING:
    import pandas as pd

    from circuits.models.model import Model

Commands = argparse._SubParsersAction
Run = Callable[[argparse.Namespace], None]


def add_command(
    commands: Commands, name: str, run: Run, output: str, model: bool = True, folder: bool = False
) -> argparse.ArgumentParser:
    """A command with the flags that all take. `run`'s docstring is its help.

    Its outputs come under the rule in `outputs`, unless `-o` is a `folder` that `run` looks after.
    """

    def checked(args: argparse.Namespace) -> None:
        with protected(args, parser._actions):
            run(args)

    parser = commands.add_parser(
        name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
    )
    parser.set_defaults(run=run if folder else checked)
    if model:
        parser.add_argument("model", metavar="MODEL", help="a hub name, a folder, or toy")
        add_model_flags(parser)
    parser.add_argument(
        "--device", help="cpu, cuda, cuda:N, cuda:0,cuda:1 or mps (default: CUDA if present)"
    )
    parser.add_argument(
        "--memory",
        type=float,
        metavar="GB",
        help="to work in, beyond the model (default: 2, or half of what a GPU has free)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for random prompts (default: 0)")
    parser.add_argument("-o", "--output", metavar="FOLDER" if folder else "FILE", help=output)
    return parser


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 holds the weights in half the memory",
    )
    parser.add_argument(
        "--stream",
        action=argparse.BooleanOptionalAction,
        help="read each layer from the files when it is run (default: if it would not fit)",
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "fast"),
        default="float32",
        help="fast allows bfloat16 products in scores, estimates and searches",
    )
    parser.add_argument("--no-bos", dest="bos", action="store_false", help="add no start token")


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-cache", dest="cache", action="store_false", help="compute afresh")


def add_ablation_flags(parser: argparse.ArgumentParser, verdicts: bool = True) -> None:
    group = parser.add_argument_group("ablation")
    group.add_argument(
        "--ablation", choices=ABLATIONS, help="default: resample if the task has pairs, else mean"
    )
    group.add_argument(
        "--reference", metavar="T", help="a task or file whose prompts give the mean, for mean"
    )
    meanings = {
        "effect": "the least size of a confirmed effect",
        "stderrs": "the least standard errors of a confirmed effect",
        "output_change": "the least change in the reader's output that is local",
    }
    for name, meaning in meanings.items() if verdicts else ():
        group.add_argument(
            f"--min-{name.replace('_', '-')}",
            type=float,
            default=getattr(Cutoffs, name),
            metavar="X",
            help=f"{meaning} (default: %(default)s)",
        )


def ablation_options(args: argparse.Namespace, model: "Model") -> dict[str, Any]:
    """The reference prompts are put into the same form as the task's."""
    options: dict[str, Any] = {"ablation": args.ablation, "reference": None}
    if args.reference is not None:
        from circuits.cli.task_flags import reference_from_args

        options["reference"] = reference_from_args(args, model)
    if "min_effect" in args:
        options["cutoffs"] = Cutoffs(args.min_effect, args.min_stderrs, args.min_output_change)
    return options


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


def preview(table: "pd.DataFrame", rows: int = 10) -> str:
    """A table's first rows, for a summary."""
    if table.empty:
        return "(none)"
    return table.head(rows).to_string(index=False, float_format="{:.4f}".format, na_rep="")


def leaks_as_notes() -> warnings.catch_warnings:
    """The result's notes say it, without Python's file and line."""
    from circuits.ablation.leaks import LeakWarning

    return warnings.catch_warnings(action="ignore", category=LeakWarning)


def print_notes(result: object) -> None:
    for note in getattr(result, "notes", ()):
        print(f"Note: {note}", file=sys.stderr)
