"""The commands that ablate: `ablate`, `generate`, `verify`, `sweep` and `trust`."""

import argparse
import sys

import circuits
from circuits.cli import common
from circuits.cli.task_flags import add_task_flags, task_from_args
from circuits.core.parts import Part, parse_parts
from circuits.scores.measures import MEASURES


def register(commands: common.Commands) -> None:
    some = common.add_command(commands, "ablate", ablate, "CSV with a row for each prompt")
    text = common.add_command(commands, "generate", generate, "CSV of each prompt and its new text")
    text.add_argument("--tokens", type=int, default=20, metavar="N", help="the most (default: 20)")
    for parser in (some, text):
        parser.add_argument(
            "--remove",
            action="extend",
            nargs="+",
            default=[],
            metavar="PART",
            help="a node or an edge, such as L9H9, MLP0 or L8H6:L9H9:Q@END; repeat for several",
        )
        parser.add_argument("--keep", metavar="GRAPH", help="ablate all but this circuit's edges")
        common.add_ablation_flags(parser, verdicts=False)
        add_task_flags(parser)
    one = common.add_command(commands, "verify", verify, "JSON of the result")
    one.add_argument(
        "--edge", required=True, metavar="E", help="such as L4H11:L5H1:K or MLP0:L9H8:V@END"
    )
    one.add_argument(
        "--scope", choices=("edge", "head"), default="edge", help="head ablates the whole writer"
    )
    one.add_argument("--controls", action="store_true", help="also ablate the other writers")
    every = common.add_command(commands, "sweep", sweep, "CSV of every edge")
    every.add_argument(
        "--exact", type=int, default=20, metavar="N", help="run the N largest in full (default: 20)"
    )
    every.add_argument("--position", metavar="NAME", help="ablate only at this named position")
    every.add_argument(
        "--scheduler", metavar="ADDRESS", help="run the prompts on this Dask cluster"
    )
    common.add_cache_flag(every)
    judge = common.add_command(commands, "trust", trust, "CSV by measure and kind")
    judge.add_argument("--measure", choices=MEASURES, action="append", help="default: all")
    judge.add_argument("--calibration", metavar="FILE", help="your own text, for calibrated")
    judge.add_argument("--threshold", type=float, metavar="X", help="show what survives at this")
    for parser in (one, every, judge):
        common.add_ablation_flags(parser)
        add_task_flags(parser)


def ablate(args: argparse.Namespace) -> None:
    """Remove nodes and edges together, or keep only a circuit, and measure each prompt."""
    removed = parse_parts(args.remove)
    with common.progress_bar(), common.leaks_as_notes():
        model = common.load_model(args)
        task, options = task_from_args(args, model), common.ablation_options(args, model)
        result = circuits.ablate(model, removed, task, keep=args.keep, **options)
    common.print_notes(result)
    summary = f"{repr(result)[1:-1]}\n{common.preview(result.summary())}"
    common.write_table(args, result.frame(), summary)
    if args.output is not None:
        print(summary, file=sys.stderr)


def generate(args: argparse.Namespace) -> None:
    """Continue each prompt with some parts removed, or with only a circuit."""
    import pandas as pd

    from circuits.ablation.removal import prompt_texts

    options = {"remove": parse_parts(args.remove), "keep": args.keep, "tokens": args.tokens}
    with common.progress_bar():
        model = common.load_model(args)
        task = task_from_args(args, model)
        options |= common.ablation_options(args, model)
        texts = circuits.generate(model, task, **options)
    table = pd.DataFrame({"prompt": prompt_texts(model, task), "text": texts})
    lines = (f"{prompt!r} -> {text!r}" for prompt, text in table.itertuples(index=False))
    common.write_table(args, table, "\n".join(lines))


def verify(args: argparse.Namespace) -> None:
    """Ablate one edge, and say whether it is real."""
    edge = Part.parse(args.edge)
    with common.progress_bar():
        model = common.load_model(args)
        model.full_graph.check(edge.what)
        options = common.ablation_options(args, model)
        options |= {"scope": args.scope, "controls": args.controls}
        result = circuits.verify(model, edge, task_from_args(args, model), **options)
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
    options = {name: getattr(args, name) for name in ("exact", "position", "cache", "scheduler")}
    with common.progress_bar():
        model = common.load_model(args)
        options |= common.ablation_options(args, model)
        result = circuits.sweep(model, task_from_args(args, model), **options)
    table = result.frame()
    largest = table.sort_values("effect", key=abs, ascending=False)
    heading = "{model}: {task}, {ablation} ablation.".format_map(result.record())
    heading += "" if args.position is None else f" At {result.settings['position']} only."
    heading += f" The largest of {len(table):,} effects; those not exact are estimates."
    common.write_table(args, table, f"{heading}\n{common.preview(largest, 20)}")


def trust(args: argparse.Namespace) -> None:
    """Compare each measure's scores with what ablation finds."""
    options = {"measures": args.measure, "text": args.calibration}
    with common.progress_bar():
        model = common.load_model(args)
        options |= common.ablation_options(args, model)
        result = circuits.trust(model, task_from_args(args, model), bos=args.bos, **options)
    table = result.frame()
    summary = [
        common.preview(table, len(table)),
        f"\nAn edge survives if it changes its reader's output by {result.cutoff:.0%} or more.",
        common.preview(result.thresholds(args.threshold)),
    ]
    common.write_table(args, table, "\n".join(summary))
