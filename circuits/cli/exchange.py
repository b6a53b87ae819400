"""`circuits export` and `circuits compare`: they read graph files, and need no model."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from circuits.cli import flags
from circuits.cli.common import command, preview, write_table
from circuits.cli.flags import Flag
from circuits.core.errors import InputError

if TYPE_CHECKING:
    from circuits.graph.build import Graph


@command(
    "the file to write (required)",
    flags.GRAPH,
    Flag(
        "--format",
        choices=("eap", "graphml", "dot", "html", "head-circuits"),
        help="default: from the suffix of -o, where .json is eap",
    ),
    Flag("--model", help="for eap, if the graph does not record its model's shape"),
)
def export(args: argparse.Namespace) -> None:
    """Convert a graph to EAP-IG/MIB JSON, GraphML, DOT or an interactive HTML file."""
    if args.output is None:
        raise InputError("export needs a file to write. Add one, as in: -o circuit.graphml")
    from circuits.reporting.exchange import export_graph

    export_graph(_open(args.graph), args.output, format=args.format, model=args.model)


@command(
    "a CSV of both graphs' edges",
    flags.graph_file("first"),
    flags.graph_file("second"),
    flags.HEADS_ONLY,
    flags.switch("--boxes", "of two reports, write their matched boxes to -o, not their edges"),
    Flag("--figure", metavar="FILE", help="draw both, as .svg, .png, .pdf or .html"),
)
def compare(args: argparse.Namespace) -> None:
    """List the edges that two graphs share and where they differ, or match two reports' boxes."""
    from circuits.charts.export import chart_bytes
    from circuits.core.files import write_file
    from circuits.reporting.exchange import compare_graphs

    first, second, names = (
        _open(args.first),
        _open(args.second),
        (args.first.name, args.second.name),
    )
    result = compare_graphs(first, second, heads_only=args.heads_only, names=names)
    if args.figure is not None:
        write_file(args.figure, chart_bytes(result.chart(), args.figure.suffix.lower()[1:]))
    table = result.boxes() if args.boxes else result.frame()
    if result.of_reports:
        shown = result.boxes().filter(regex="^(match|at|alike_in|name_|box_)")
        summary = [str(result), *result.notes, "", preview(shown, len(shown))]
    else:
        shown = table.drop(columns=["rank_first", "rank_second"])
        summary = [str(result), *result.notes, "", preview(shown)]
    write_table(args, table, "\n".join(summary))
    for line in () if args.output is None else summary if result.of_reports else result.notes:
        print(line, file=sys.stderr)


def _open(path: Path) -> "Graph":
    """Says what was left out of another tool's file, or looks wrong in it."""
    from circuits.graph.eap_scores import import_notes
    from circuits.graph.verbs import load_graph

    graph = load_graph(path)
    for note in import_notes(graph):
        print(f"{path.name}: {note}", file=sys.stderr)
    return graph
