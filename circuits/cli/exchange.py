"""`circuits export` and `circuits compare`: they read graph files, and need no model."""

import argparse
import sys
from pathlib import Path

from circuits.cli.common import Commands, add_command, preview, write_table
from circuits.core.errors import InputError

_GRAPH_HELP = "graph JSON, ours or EAP-IG's"


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", export, "the file to write (required)", model=False)
    parser.add_argument("graph", type=Path, metavar="GRAPH", help=_GRAPH_HELP)
    parser.add_argument(
        "--format",
        choices=("eap", "graphml", "dot", "html", "head-circuits"),
        help="default: from the suffix of -o, where .json is eap",
    )
    parser.add_argument("--model", help="for eap, if the graph does not record its model's shape")

    parser = add_command(commands, "compare", compare, "a CSV of both graphs' edges", model=False)
    parser.add_argument("first", type=Path, metavar="FIRST", help=_GRAPH_HELP)
    parser.add_argument("second", type=Path, metavar="SECOND", help=_GRAPH_HELP)
    parser.add_argument(
        "--heads-only", action="store_true", help="leave out the embedding, MLPs and logits"
    )
    parser.add_argument(
        "--figure", type=Path, metavar="FILE", help="draw both, as .svg, .png, .pdf or .html"
    )


def export(args: argparse.Namespace) -> None:
    """Convert a graph to EAP-IG/MIB JSON, GraphML, DOT or an interactive HTML file."""
    if args.output is None:
        raise InputError("export needs a file to write. Add one, as in: -o circuit.graphml")
    from circuits.reporting.exchange import export_graph

    export_graph(args.graph, args.output, format=args.format, model=args.model)


def compare(args: argparse.Namespace) -> None:
    """List the edges that two graphs share, and those where they differ."""
    from circuits.charts.export import chart_bytes
    from circuits.core.files import write_file
    from circuits.reporting.exchange import compare_graphs

    result = compare_graphs(args.first, args.second, heads_only=args.heads_only)
    if args.figure is not None:
        write_file(args.figure, chart_bytes(result.chart(), args.figure.suffix.lower()[1:]))
    table = result.frame()
    shown = table.drop(columns=["rank_first", "rank_second"])
    write_table(args, table, "\n".join([str(result), *result.notes, "", preview(shown)]))
    for note in result.notes if args.output is not None else ():
        print(note, file=sys.stderr)
