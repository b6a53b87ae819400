"""The commands that explain from weights: `weights`, `channels`, `paths` and `erasers`."""

import argparse

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.flags import Flag, OneOf, count, switch
from circuits.cli.scores import load_weights
from circuits.cli.task_flags import TASK, ablation_options, task_from_args
from circuits.core.errors import InputError
from circuits.core.parts import Edge, parse_head

_EXTENDED = switch("--extended", "count the first MLP as part of the embedding")


@command(
    "CSV of the figures, or of a row",
    flags.MODEL,
    OneOf(
        flags.HEAD.but(required=False, nargs="+", help="a head, or several to sum their OV"),
        flags.EDGE.but(required=False, help="an edge, for its full circuit"),
        required=True,
    ),
    Flag("--circuit", choices=("OV", "QK", "position"), help="default: OV"),
    Flag(
        "--query",
        choices=("embedding", "unembedding"),
        default="embedding",
        help="for QK: the token at the query, or the one predicted there (default: %(default)s)",
    ),
    Flag("--token", metavar="TEXT", help="list both ends of this token's row"),
    _EXTENDED,
    flags.DISTANCE,
    TASK,
)
def weights(args: argparse.Namespace) -> None:
    """Say what a head's or an edge's weights do to tokens: copy, suppress or match them."""
    import pandas as pd

    if args.token is not None and args.circuit == "position":
        raise InputError("The positional circuit has no row for a token. Leave --token out.")
    of = Edge.parse(args.edge) if args.head is None else list(map(parse_head, args.head))
    options = {"query": args.query, "extended": args.extended, "distance": args.distance}
    with common.progress_bar():
        model = common.load_model(args)
        if isinstance(of, Edge) and of.writer.is_mlp:
            options["task"] = task_from_args(args, model)
        result = circuits.weight_circuit(model, of, args.circuit, **options)
    table = result.frame()
    shown = table.drop(columns=["circuit", "reading"], errors="ignore").dropna(axis="columns")
    if args.token is not None:
        ends = {"top": result.top_tokens(args.token), "bottom": result.bottom_tokens(args.token)}
        table = pd.concat(ends, names=["end"]).reset_index("end")
        shown = table.assign(token=table["token"].map(repr))
    common.write_table(args, table, f"{repr(result)[1:-1]}\n{common.preview(shown, 20)}")


@command(
    "CSV with a row for each channel",
    flags.MODEL,
    flags.EDGE,
    count("--ablate", "channels to ablate, from 0").but(nargs="+", default=[]),
    _EXTENDED,
    flags.DISTANCE,
    flags.ABLATION,
    TASK,
)
def channels(args: argparse.Namespace) -> None:
    """Split an edge into its channels, and optionally ablate some of them."""
    edge = Edge.parse(args.edge)
    options = {"ablate": args.ablate, "extended": args.extended, "distance": args.distance}
    with common.progress_bar():
        model = common.load_model(args)
        if args.ablate or edge.writer.is_mlp:
            options |= {"task": task_from_args(args, model), **ablation_options(args, model)}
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


@command(
    "CSV of every path",
    flags.MODEL,
    Flag("--reader", required=True, metavar="H", help="the head at which paths end"),
    Flag("--writer", metavar="H", help="the head at which they start (default: any)"),
    flags.DISTANCE,
)
def paths(args: argparse.Namespace) -> None:
    """Rank the paths into a head that pass through one other head."""
    reader, writer = parse_head(args.reader), args.writer and parse_head(args.writer)
    with common.progress_bar():
        model = load_weights(args, False)
        result = circuits.rank_paths(model, reader, writer, distance=args.distance)
    table = result.frame()
    common.write_table(args, table, f"{repr(result)[1:-1]}\n{common.preview(table)}")


@command("CSV of every neuron", flags.MODEL)
def erasers(args: argparse.Namespace) -> None:
    """List the neurons that write against the direction that they read."""
    with common.progress_bar():
        result = circuits.find_erasers(common.load_model(args))
    table = result.frame()
    common.write_table(args, table, f"{repr(result)[1:-1]}\n{common.preview(table)}")
