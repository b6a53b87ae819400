"""`train` and `timeline`."""

import argparse
import dataclasses
import sys
from typing import TYPE_CHECKING

from circuits.cli import flags
from circuits.cli.common import (
    command,
    preview,
    progress_bar,
    write_table,
)
from circuits.cli.flags import Flag, count
from circuits.cli.task_flags import TASK, deferred_task
from circuits.core.errors import InputError
from circuits.training.recipe import DATA, POSITIONS, Recipe

if TYPE_CHECKING:
    from circuits.training.runs import Run
    from circuits.training.timeline import Timeline

_SETTINGS = {
    "layers": "attention layers",
    "heads": "heads in each layer",
    "width": "the residual stream's width, which the heads share",
    "positions": "shortformer adds them to queries and keys only",
    "data": "chains of words, or repeats at random places with the loss on the repeats alone",
    "learning_rate": "AdamW's",
    "init_scale": "the weights' standard deviation at the start",
    "steps": "batches to learn from",
}
_SUMMARY_ROWS = 12


def _setting(name: str, about: str) -> Flag:
    default = getattr(Recipe, name)
    return Flag(
        f"--{name.replace('_', '-')}",
        type=type(default),
        default=default,
        choices={"positions": POSITIONS, "data": DATA}.get(name),
        help=f"{about} (default: {default})",
    )


@command(
    "the run's folder (required)", *map(_setting, _SETTINGS, _SETTINGS.values()), metavar="FOLDER"
)
def train(args: argparse.Namespace) -> None:
    """Train a small attention-only model, or resume a stopped run."""
    if args.output is None:
        raise InputError("train needs a folder for its checkpoints. Give one with -o FOLDER.")
    recipe = Recipe(**{name: getattr(args, name) for name in (*_SETTINGS, "seed")})
    from circuits.training.verbs import train

    with progress_bar():
        options = {"device": args.device, "watch": _report}
        run = train(args.output, **dataclasses.asdict(recipe), **options)
    print(f"{_reading(run)}\n{len(run.checkpoints)} checkpoints are in {run.folder}.")


@command(
    "CSV, a row a step",
    Flag("source", metavar="RUN", help="toy, a run, a folder of checkpoints, or a hub name"),
    flags.MEASURE,
    flags.EDGE.but(required=False, help="also write this edge's score and ablation effect"),
    flags.REPLACEMENT,
    count("--at-most", "use N checkpoints, spread through the list"),
    flags.SCHEDULER,
    flags.LOADING,
    TASK,
)
def timeline(args: argparse.Namespace) -> None:
    """Follow loss, head behaviour and scores over a model's checkpoints."""
    from circuits.training.verbs import timeline

    names = "edge ablation at_most scheduler seed bos device dtype stream precision"
    options = {name: getattr(args, name) for name in names.split()}
    options["task"] = deferred_task(args)
    with progress_bar():
        result = timeline(args.source, args.measure, **options)
    table = result.frame()
    if args.edge is not None:
        table = table.join(result.edge_frame().set_index("step").add_prefix("edge_"), on="step")
    every = -(-len(table) // _SUMMARY_ROWS)
    rows = preview(table.iloc[::-every].iloc[::-1], _SUMMARY_ROWS)
    write_table(args, table, f"{_headline(result)}\n\n{rows}")


def _report(run: "Run") -> None:
    from tqdm import tqdm

    if run.step in run.recipe.checkpoint_steps:
        tqdm.write(_reading(run), file=sys.stderr)


def _reading(run: "Run") -> str:
    _, loss, previous, induction = run.history[-1]
    heads = f"previous token {previous:.2f}, induction {induction:.2f}"
    return f"Step {run.step}: loss {loss:.3f}, {heads}"


def _headline(result: "Timeline") -> str:
    return f"{result.run}: {len(result.points)} checkpoints, {result.measure}.\n{result.summary()}"
