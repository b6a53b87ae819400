"""The commands that explain from weights: `weights`, `channels`, `paths` and `erasers`."""

import argparse

import circuits
from circuits.cli import common
from circuits.cli.scores import load_weights
from circuits.cli.task_flags import add_task_flags, task_from_args
from circuits.core.errors import InputError
from circuits.core.parts import Edge, parse_head


def register(commands: common.Commands) -> None:
    circuit = common.add_command(commands, "weights", weights, "CSV of the figures, or of a row")
    of = circuit.add_mutually_exclusive_group(required=True)
    of.add_argument("--head", nargs="+", metavar="H", help="a head, or several to sum their OV")
    of.add_argument("--edge", metavar="E", help="an edge, for its full circuit")
    circuit.add_argument("--circuit", choices=("OV", "QK", "position"), help="default: OV")
    circuit.add_argument(
        "--query",
        choices=("embedding", "unembedding"),
        default="embedding",
        help="for QK: the token at the query, or the one predicted there (default: %(default)s)",
    )
    circuit.add_argument("--token", metavar="TEXT", help="list both ends of this token's row")
    edge = common.add_command(commands, "channels", channels, "CSV with a row for each channel")
    edge.add_argument("--edge", required=True, metavar="E", help="such as L4H11:L5H1:K")
    edge.add_argument(
        "--ablate", type=int, nargs="+", default=[], metavar="N", help="channels to ablate, from 0"
    )
    common.add_ablation_flags(edge, verdicts=False)
    add_task_flags(edge)
    path = common.add_command(commands, "paths", paths, "CSV of every path")
    path.add_argument("--reader", required=True, metavar="H", help="the head at which paths end")
    path.add_argument("--writer", metavar="H", help="the head at which they start (default: any)")
    for parser in (circuit, edge):
        parser.add_argument(
            "--extended", action="store_true", help="count the first MLP as part of the embedding"
        )
    for parser in (circuit, edge, path):
        parser.add_argument(
            "--distance", type=int, default=0, metavar="N", help="from key to query, if rotary"
        )
    common.add_command(commands, "erasers", erasers, "CSV of every neuron")


def weights(args: argparse.Namespace) -> None:
    """Say what a head's or an edge's weights do to tokens: copy, suppress or match them."""
    import pandas as pd

    if args.token is not None and args.circuit == "position":
        raise InputError("The positional circuit has no row for a token. Leave --token out.")
    of = Edge.parse(args.edge) if args.head is None else list(map(parse_head, args.head))
    options = {"query": args.query, "extended": args.extended, "distance": args.distance}
    with common.progress_bar():
        model = common.load_model(args)
        result = circuits.weight_circuit(model, of, args.circuit, **options)
    table = result.frame()
    shown = table.drop(columns=["circuit", "reading"], errors="ignore").dropna(axis="columns")
    if args.token is not None:
        ends = {"top": result.top_tokens(args.token), "bottom": result.bottom_tokens(args.token)}
        table = pd.concat(ends, names=["end"]).reset_index("end")
        shown = table.assign(token=table["token"].map(repr))
    common.write_table(args, table, f"{repr(result)[1:-1]}\n{common.preview(shown, 20)}")


def channels(args: argparse.Namespace) -> None:
    """Split an edge into its channels, and optionally ablate some of them."""
    edge = Edge.parse(args.edge)
    options = {"ablate": args.ablate, "extended": args.extended, "distance": args.distance}
    with common.progress_bar():
        model = common.load_model(args)
        if args.ablate:
            options |= {"task": task_from_args(args, model), **common.ablation_options(args, model)}
        result = circuits.edge_channels(model, edge, **options)
    table = result.frame()
    lines = [repr(result)[1:-1], common.preview(table, 5)]
    for row in result.tokens(2).itertuples():
        lines.append(f"channel {row.channel}, {row.end}: {row.responds_to} -> {row.promotes}")
    if result.ablations is not None:
        lines.append(common.preview(result.ablations, len(result.ablations)))
        ablated = result.ablations[1:].drop(columns="ablated")
        table = table.join(
            ablated.set_axis(list(dict.fromkeys(args.ablate))).astype({"n": "Int64"})
        )
    common.write_table(args, table, "\n".join(lines))


def paths(args: argparse.Namespace) -> None:
    """Rank the paths into a head that pass through one other head."""
    reader, writer = parse_head(args.reader), args.writer and parse_head(args.writer)
    with common.progress_bar():
        model = load_weights(args, False)
        result = circuits.rank_paths(model, reader, writer, distance=args.distance)
    table = result.frame()
    common.write_table(args, table, f"{repr(result)[1:-1]}\n{common.preview(table)}")


def erasers(args: argparse.Namespace) -> None:
    """List the neurons that write against the direction that they read."""
    with common.progress_bar():
        result = circuits.find_erasers(common.load_model(args))
    table = result.frame()
    common.write_table(args, table, f"{repr(result)[1:-1]}\n{common.preview(table)}")
