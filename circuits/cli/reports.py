"""`circuits report`."""

import argparse
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.discovery import search_flags
from circuits.cli.flags import Flag, count
from circuits.cli.task_flags import ablation_options, task_from_args
from circuits.core.system import command_line
from circuits.discovery.options import (
    MOST_ARROWS,
    MOST_BOXES,
    REPORT_TARGET,
    STEPS_BY_POSITION,
    STEPS_OF_A_FIGURE,
    search_prompts,
)

if TYPE_CHECKING:
    from circuits.reporting.reports import Report


@command(
    ".html is the report, .json its graph, and .svg, .pdf or .png its figure",
    flags.MODEL,
    search_flags(REPORT_TARGET, f"{STEPS_OF_A_FIGURE}, or {STEPS_BY_POSITION} with --edges"),
    count("--boxes", "the most boxes in the figure (default: %(default)s)").but(default=MOST_BOXES),
    count("--arrows", "the most arrows (default: %(default)s)").but(default=MOST_ARROWS),
    Flag("--title", metavar="TEXT", help="the report's title"),
    count(
        "--stability",
        "search N more times, on resampled prompts (default: 5 on a GPU or cluster, else 0)",
    ),
    flags.SCHEDULER,
)
def report(args: argparse.Namespace) -> None:
    """Find a task's circuit by position, measure its heads' roles, test it, and draw it."""
    from circuits.reporting.reports import check_suffix

    if args.output is not None:
        check_suffix(args.output)
    names: tuple[str, ...]
    names = "edges", "target", "stability", "steps", "max_prompts", "seed", "cache", "scheduler"
    names += "boxes", "arrows", "title"
    drafts = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # a viewer may lock the draft
    with common.progress_bar(), drafts as folder:
        model = common.load_model(args)
        task = task_from_args(args, model, search_prompts(args.task, True), check=True)
        options = {name: getattr(args, name) for name in names} | ablation_options(args, model)

        def show(chart: Any) -> None:
            _show_draft(chart, Path(folder) / "draft.svg")

        result = circuits.report(model, task, on_draft=show, **options)
    result.graph.graph["repeat"] = [command_line(["circuits", *args.typed])]
    if args.output is not None:
        result.save(args.output)
    print(_summary(result, "report.json"), file=sys.stdout if args.output is None else sys.stderr)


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
        for row in result.frame().itertuples()
    )
    for how, claims in groupby(result.claims(file), lambda claim: claim["command"]):
        lines += ["", *(f"{claim['name']}: {claim['text']}" for claim in claims)]
        lines += [f"    {how}"] if how else []
    return "\n".join(lines)
