"""`circuits report`."""

import argparse
import sys
import tempfile
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.discovery import search_flags
from circuits.cli.flags import Flag, count
from circuits.cli.task_flags import TASK, ablation_options, read_task_flags, task_from_args
from circuits.core.errors import InputError
from circuits.core.system import command_line
from circuits.discovery.options import (
    MOST_ARROWS,
    MOST_BOXES,
    REPORT_TARGET,
    STEPS_BY_POSITION,
    STEPS_OF_A_FIGURE,
    search_prompts,
)
from circuits.tasks.registry import built_in_name

if TYPE_CHECKING:
    from circuits.models.model import Model
    from circuits.reporting.reports import Report
    from circuits.tasks.task import Task

_OF_A_SEARCH = (
    "edges",
    "target",
    "stability",
    "steps",
    "max_prompts",
    "boxes",
    "arrows",
    "scheduler",
)


@command(
    ".html is the report, .json its graph, and .svg, .pdf or .png its figure",
    flags.MODEL,
    search_flags(REPORT_TARGET, f"{STEPS_OF_A_FIGURE}, or {STEPS_BY_POSITION} with --edges"),
    count("--boxes", "the most boxes in the figure (default: %(default)s)").but(default=MOST_BOXES),
    count("--arrows", "the most arrows (default: %(default)s)").but(default=MOST_ARROWS),
    Flag("--title", metavar="TEXT", help="the report's title"),
    Flag(
        "--also", action="append", default=[], metavar="TASK", help="run the figure on it; repeat"
    ),
    Flag(
        "--from",
        dest="saved",
        type=Path,
        metavar="REPORT",
        help="run this saved one again, with no search",
    ),
    Flag(
        "--edit",
        action="append",
        default=[],
        metavar="CHANGE",
        help="such as 'merge G1 G2', 'move L9H9 G2', 'drop G4' or 'add G4:G1:Q'; repeat",
    ),
    count(
        "--stability",
        "search N more times, on resampled prompts (default: 5 on a GPU or cluster, else 0)",
    ),
    flags.SCHEDULER,
)
def report(args: argparse.Namespace) -> None:
    """Find a small figure of boxes and arrows that does a task, test it, and draw it."""
    from circuits.reporting.reports import check_suffix, check_title

    is_graph = args.output is not None and check_suffix(args.output) == ".json"
    title = None if args.title is None else check_title(args.title)
    if args.held_out is not None:
        raise InputError(
            "A report needs its whole task. To run one again, use --from, not --held-out."
        )
    saved = _open_saved(args)
    with common.progress_bar():
        model = common.load_model(args)
        task = task_from_args(args, model, search_prompts(args.task, True), check=saved is None)
        others = [_other_task(args, model, name) for name in args.also]
        if saved is None:
            result = _search(args, model, task)
        else:
            reference = ablation_options(args, model)["reference"]
            result = saved.edit(*args.edit, model=model, task=task, reference=reference)
        result = result.also(*others) if others else result
    about = result.graph.graph
    for name, other in zip(args.also, others, strict=True):
        for row in about["also"]:
            row |= {"source": name} if row["task"] == other.name else {}
    earlier = about.get("repeat", []) if saved else []
    about["repeat"] = [*earlier, command_line(["circuits", *args.typed])]
    about.update({"title": title} if title else {}, arguments=_arguments(args))
    if args.output is not None:
        result.save(args.output)
    file = str(args.output if is_graph else not args.edit and args.saved or "report.json")
    print(_summary(result, file), file=sys.stdout if args.output is None else sys.stderr)


def _open_saved(args: argparse.Namespace) -> "Report | None":
    if args.saved is None:
        if args.edit:
            raise InputError("--edit changes a saved report. Name it, as in: --from report.json")
        return None
    typed = {word.partition("=")[0] for word in args.typed}
    if unused := typed & {f"--{name.replace('_', '-')}" for name in _OF_A_SEARCH}:
        raise InputError(
            f"--from makes no search, so it has no use for {min(unused)}. Leave it out."
        )
    saved = circuits.Report(circuits.load_graph(args.saved))
    if args.ablation not in (None, ablation := saved.graph.graph["ablation"]):
        raise InputError(f"{args.saved} was made with {ablation} ablation. Leave --ablation out.")
    return saved


def _search(args: argparse.Namespace, model: "Model", task: "Task") -> "Report":
    options = {name: getattr(args, name) for name in (*_OF_A_SEARCH, "seed", "cache", "bos")}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a viewer may lock it
        show = partial(_show_draft, path=Path(folder) / "draft.svg")
        return circuits.report(
            model, task, on_draft=show, **options, **ablation_options(args, model)
        )


def _other_task(args: argparse.Namespace, model: "Model", name: str) -> "Task":
    """A file is read with the flags of the report's own task."""
    if built_in_name(name):
        return circuits.make_task(model, name, seed=args.seed, bos=args.bos)
    changed = {"task": name, "prompts": None, "held_out": None}
    return read_task_flags(argparse.Namespace(**vars(args) | changed), model)


def _arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The words that name this model, task and reference in another command."""
    parser, words = argparse.ArgumentParser(add_help=False), []
    flags.Flags(TASK, flags.LOADING, count("--seed", "", 0)).add_to(parser)
    for action in parser._actions:
        value, flag = getattr(args, action.dest), action.option_strings[0]
        if action.dest == "task" or (value != action.default and action.dest != "stream"):
            for each in value if isinstance(value, list) else [value]:
                text = f"{each[0]}={each[1] or ''}" if isinstance(each, tuple) else str(each)
                words += (
                    [flag]
                    if action.nargs == 0
                    else [f"{flag}={text}"]
                    if text[:1] == "-"
                    else [flag, text]
                )
    averaging = [] if args.reference is None else ["--reference", args.reference]
    return {"model": args.model, "task": words, "ablation": averaging}


def _show_draft(chart: Any, path: Path) -> None:
    from tqdm import tqdm

    from circuits.charts.export import chart_bytes

    path.write_bytes(chart_bytes(chart, "svg"))
    tqdm.write(f"A first figure, while the search goes on: {path.as_uri()}", file=sys.stderr)


def _summary(result: "Report", file: str) -> str:
    """A command that several claims share stands once, under the last of them."""
    lines = [repr(result)[1:-1], *result.notes, "", *result.account(), ""]
    lines += ["Each box, with the change in KL recovered without it:"]
    lines += (
        f"{row.group:4}{row.kl_recovered_change:+.3f}  {row.name}, at {row.at}: {row.members}"
        + (f"; carries {row.carries}" if getattr(row, "carries", "") else "")
        for row in result.frame().itertuples()
    )
    if len(table := result.frame("also")):
        table = table.drop(columns=[] if table["problem"].any() else "problem")
        lines += ["", "The figure on other prompts:", common.preview(table, len(table))]
    for how, claims in groupby(result.claims(file), lambda claim: claim["command"]):
        lines += ["", *(f"{claim['name']}: {claim['text']}" for claim in claims)]
        lines += [f"    {how}"] if how else []
    return "\n".join(lines)
