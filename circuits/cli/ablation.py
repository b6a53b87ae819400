"""`circuits verify`, `circuits sweep` and `circuits trust`."""

import argparse

from circuits.cli import common
from circuits.cli.task_flags import add_task_flags, task_from_args
from circuits.core.parts import Edge
from circuits.scores.measures import MEASURES


def register(commands: common.Commands) -> None:
    one = common.add_command(commands, "verify", verify, "JSON of the result")
    one.add_argument("--edge", required=True, metavar="E", help="such as L4H11:L5H1:K")
    one.add_argument(
        "--scope", choices=("edge", "head"), default="edge", help="head ablates the whole writer"
    )
    one.add_argument("--controls", action="store_true", help="also ablate the other writers")
    every = common.add_command(commands, "sweep", sweep, "CSV of every edge")
    every.add_argument(
        "--exact", type=int, default=20, metavar="N", help="run the N largest in full (default: 20)"
    )
    common.add_cache_flag(every)
    judge = common.add_command(commands, "trust", trust, "CSV by measure and kind")
    judge.add_argument("--measure", choices=MEASURES, action="append", help="default: all")
    judge.add_argument("--calibration", metavar="FILE", help="your own text, for calibrated")
    judge.add_argument("--threshold", type=float, metavar="X", help="show what survives at this")
    for parser in (one, every, judge):
        common.add_ablation_flags(parser)
        add_task_flags(parser)


def verify(args: argparse.Namespace) -> None:
    """Ablate one edge, and say whether it is real."""
    edge, options = Edge.parse(args.edge), common.ablation_options(args)
    from circuits.ablation.verification import verify

    with common.progress_bar() as progress:
        model = common.load_model(args, progress)
        options |= {"scope": args.scope, "controls": args.controls, "progress": progress}
        result = verify(model, model.arch.edge(edge), task_from_args(args, model), **options)
    source = {"edge": result.edge, "model": result.model, "fingerprint": result.fingerprint}
    record = source | result.record() | {"reason": result.reason}
    summary = [
        f"{result.edge}: {result.verdict}",
        result.reason,
        common.preview(result.frame(), 20),
    ]
    if result.controls is not None:
        controls = result.controls.sort_values("output_change", ascending=False)
        record["controls"] = controls.dropna(axis="columns").to_dict("records")
        summary += ["", common.preview(controls.filter(regex="^(?!.*(stderr|token))"))]
    common.write_json(args, record, "\n".join(summary))


def sweep(args: argparse.Namespace) -> None:
    """Ablate every edge: exact local effects, and estimated effects on the task."""
    from circuits.ablation.verification import sweep

    options = common.ablation_options(args) | {"exact": args.exact, "cache": args.cache}
    with common.progress_bar() as progress:
        model = common.load_model(args, progress)
        result = sweep(model, task_from_args(args, model), progress=progress, **options)
    table = result.frame()
    largest = table.sort_values("effect", key=abs, ascending=False)
    heading = "{model}: {task}, {ablation} ablation.".format_map(result.record())
    heading += f" The largest of {len(table):,} effects; those not exact are estimates."
    common.write_table(args, table, f"{heading}\n{common.preview(largest, 20)}")


def trust(args: argparse.Namespace) -> None:
    """Compare each measure's scores with what ablation finds."""
    from circuits.ablation.verification import trust

    options = common.ablation_options(args) | {"measures": args.measure, "text": args.calibration}
    with common.progress_bar() as progress:
        model = common.load_model(args, progress)
        result = trust(
            model, task_from_args(args, model), bos=args.bos, progress=progress, **options
        )
    table = result.frame()
    summary = [
        common.preview(table, len(table)),
        f"\nAn edge survives if it changes its reader's output by {result.cutoff:.0%} or more.",
        common.preview(result.thresholds(args.threshold)),
    ]
    common.write_table(args, table, "\n".join(summary))
