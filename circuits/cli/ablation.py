"""The commands that ablate: `ablate`, `intervene`, `generate`, `verify`, `sweep` and `trust`."""

import argparse
import sys
from contextlib import suppress
from typing import Any

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.flags import Flag, Flags, count, number, switch
from circuits.cli.task_flags import TASK, ablation_options, reference_from_args, task_from_args
from circuits.core.errors import InputError
from circuits.core.parts import Part, parse_parts

_CUT = Flags(
    Flag(
        "--remove",
        action="extend",
        nargs="+",
        default=[],
        metavar="PART",
        help="a node or an edge, such as L9H9, MLP0 or L8H6:L9H9:Q@END; repeat for several",
    ),
    Flag("--keep", metavar="GRAPH", help="ablate all but this circuit's edges"),
)
_EDIT = Flag(
    "--edit",
    action="append",
    nargs="+",
    default=[],
    metavar=("PART", "KEY=VALUE"),
    help="a part, then to=zero|mean|resample|VARIABLE|FILE or add=FILE, and any along=FILE and "
    "scale=X, as in resid6 add=v.npy scale=4; repeat for several",
)
_EXPERIMENT = Flags(flags.MODEL, flags.ABLATION, TASK)


@command("CSV with a row for each prompt", _CUT, _EXPERIMENT, flags.SCHEDULER)
def ablate(args: argparse.Namespace) -> None:
    """Remove nodes and edges together, or keep only a circuit, and measure each prompt."""
    removed = parse_parts(args.remove)
    with common.progress_bar(), common.leaks_as_notes():
        model = common.load_model(args)
        task, options = task_from_args(args, model), ablation_options(args, model)
        result = circuits.ablate(
            model, removed, task, keep=args.keep, scheduler=args.scheduler, **options
        )
    _write_ablated(args, result)


@command(
    "CSV with a row for each prompt",
    flags.MODEL,
    _EDIT.but(required=True),
    flags.REFERENCE,
    TASK,
    flags.SCHEDULER,
)
def intervene(args: argparse.Namespace) -> None:
    """Set, scale, project or add to parts' outputs together, and measure each prompt."""
    edits = [_edit(words) for words in args.edit]
    with common.progress_bar(), common.leaks_as_notes():
        model = common.load_model(args)
        task = task_from_args(args, model)
        reference = args.reference and reference_from_args(args, model)
        result = circuits.intervene(
            model, edits, task, reference=reference, scheduler=args.scheduler
        )
    _write_ablated(args, result)


def _edit(words: list[str]) -> "circuits.Edit":
    parts = parse_parts([word for word in words if "=" not in word])
    pairs = [word.split("=", 1) for word in words if "=" in word]
    settings: dict[str, Any] = dict(pairs)
    known = settings.keys() <= {"to", "add", "along", "scale"} and len(settings) == len(pairs)
    if len(parts) != 1 or not known:
        raise InputError(
            f"{' '.join(words)!r} is not an edit. After --edit, give one part, then to= or add=, "
            "and any along= and scale=, as in --edit L9H9@END to=zero scale=-1."
        )
    with suppress(KeyError, ValueError):  # `Edit` says what is wrong with any other scale
        settings["scale"] = float(settings["scale"])
    return circuits.Edit(parts[0], **settings)


def _write_ablated(args: argparse.Namespace, result: "circuits.Ablated") -> None:
    common.print_notes(result)
    summary = f"{repr(result)[1:-1]}\n{common.preview(result.summary())}"
    common.write_table(args, result.frame(), summary)
    if args.output is not None:
        print(summary, file=sys.stderr)


@command(
    "CSV of each prompt and its new text",
    count("--tokens", "the most", 20),
    number("--temperature", "above 0, tokens are sampled, by --seed", 0.0),
    _CUT,
    _EDIT,
    _EXPERIMENT,
)
def generate(args: argparse.Namespace) -> None:
    """Continue each prompt with some parts removed or edited, or with only a circuit."""
    import pandas as pd

    from circuits.ablation.removal import prompt_texts

    options = {"remove": parse_parts(args.remove), "keep": args.keep, "tokens": args.tokens}
    options |= {"edits": [*map(_edit, args.edit)], "temperature": args.temperature}
    with common.progress_bar():
        model = common.load_model(args)
        task = task_from_args(args, model)
        options |= ablation_options(args, model)
        texts = circuits.generate(model, task, seed=args.seed, **options)
    table = pd.DataFrame({"prompt": prompt_texts(model, task), "text": texts})
    lines = (f"{prompt!r} -> {text!r}" for prompt, text in table.itertuples(index=False))
    common.write_table(args, table, "\n".join(lines))


@command(
    "JSON of the result",
    flags.EDGE.but(help="such as L4H11:L5H1:K or MLP0:L9H8:V@END"),
    Flag("--scope", choices=("edge", "head"), default="edge", help="head ablates the whole writer"),
    switch("--controls", "also ablate the other writers"),
    _EXPERIMENT,
    flags.CUTOFFS,
)
def verify(args: argparse.Namespace) -> None:
    """Ablate one edge, and say whether it is real."""
    edge = Part.parse(args.edge)
    with common.progress_bar():
        model = common.load_model(args)
        model.check_part(edge.what)
        options = ablation_options(args, model)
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


@command(
    "CSV of every edge",
    count("--exact", "run the N largest in full", 20),
    Flag("--position", metavar="NAME", help="ablate only at this named position"),
    flags.SCHEDULER,
    flags.CACHE,
    _EXPERIMENT,
    flags.CUTOFFS,
)
def sweep(args: argparse.Namespace) -> None:
    """Ablate every edge: exact local effects, and estimated effects on the task."""
    options = {name: getattr(args, name) for name in ("exact", "position", "cache", "scheduler")}
    with common.progress_bar():
        model = common.load_model(args)
        options |= ablation_options(args, model)
        result = circuits.sweep(model, task_from_args(args, model), **options)
    table = result.frame()
    largest = table.sort_values("effect", key=abs, ascending=False)
    heading = "{model}: {task}, {ablation} ablation.".format_map(result.record())
    heading += "" if args.position is None else f" At {result.settings['position']} only."
    heading += f" The largest of {len(table):,} effects; those not exact are estimates."
    common.write_table(args, table, f"{heading}\n{common.preview(largest, 20)}")


@command(
    "CSV by measure and kind",
    flags.MEASURE.but(action="append", default=None, help="default: all"),
    flags.CALIBRATION,
    number("--threshold", "show what survives at this"),
    _EXPERIMENT,
    flags.CUTOFFS,
)
def trust(args: argparse.Namespace) -> None:
    """Compare each measure's scores with what ablation finds."""
    options = {"measures": args.measure, "text": args.calibration}
    with common.progress_bar():
        model = common.load_model(args)
        options |= ablation_options(args, model)
        result = circuits.trust(model, task_from_args(args, model), bos=args.bos, **options)
    table = result.frame()
    summary = [
        common.preview(table, len(table)),
        f"\nAn edge survives if it changes its reader's output by {result.cutoff:.0%} or more.",
        common.preview(result.thresholds(args.threshold)),
    ]
    common.write_table(args, table, "\n".join(summary))
