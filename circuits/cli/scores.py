"""`circuits scores` and `circuits graph`."""

import argparse
from typing import TYPE_CHECKING

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.flags import Flag, Flags, count, number, switch
from circuits.cli.task_flags import TASK, ablation_options, task_from_args
from circuits.core.parts import Node
from circuits.core.progress import report_progress
from circuits.scores.measures import MEASURES

if TYPE_CHECKING:
    from circuits.models.model import Weights
    from circuits.scores.result import Scores


_SCORING = Flags(flags.MODEL, flags.MEASURE, flags.DISTANCE, flags.CALIBRATION, flags.CACHE)


@command(
    "CSV of every edge, or of a part's leading ones",
    _SCORING,
    flags.PARTS.but(
        action="store",
        nargs=None,
        required=False,
        help="score this head with every neuron, or this neuron with every head",
    ),
)
def scores(args: argparse.Namespace) -> None:
    """Score how every pair of heads composes, through Q, K and V, or one part with neurons."""
    if args.part is not None:
        _score_part(args)
        return
    with common.progress_bar():
        result = _score(args, load_weights(args, MEASURES[args.measure].needs_text))
    table = result.frame()
    summary = [
        f"{result.model}: {len(table):,} edges, {result.measure}, baseline {result.baseline:.4f}",
        *result.notes,
        common.preview(table.nlargest(10, "score").drop(columns="baseline")),
    ]
    common.write_table(args, table, "\n".join(summary))


@command(
    "graph JSON",
    _SCORING,
    Flags(
        number("--threshold", "the least excess"),
        count("--top-k", "the highest, by reader and kind"),
        count("--edges", "the highest in all"),
        count("--standout", "those that stand out most"),
        title="selection",
        about="Each narrows the graph, in this order. Given none, it is --standout 60.",
    ),
    Flag("--kinds", type=str.upper, help="some of Q, K and V, such as QK"),
    Flag("--layers", type=int, nargs=2, metavar=("FIRST", "LAST")),
    switch("--roles", "label heads by their behaviour"),
    switch("--effects", "select by effect on the task"),
    switch("--verify", "ablate its edges on the task"),
    flags.ABLATION,
    flags.CUTOFFS,
    TASK,
)
def graph(args: argparse.Namespace) -> None:
    """Select edges into a graph, and optionally verify them."""
    from circuits import head_roles, sweep, verify_graph
    from circuits.graph.queries import edge_table
    from circuits.graph.verbs import build_graph, save_graph

    names = ("threshold", "top_k", "edges", "standout", "kinds", "layers")
    rules = {name: getattr(args, name) for name in names}
    ablates = args.effects or args.verify
    with common.progress_bar():
        model = load_weights(args, ablates or args.roles or MEASURES[args.measure].needs_text)
        if ablates:
            task = task_from_args(args, model)  # type: ignore[arg-type]
            options = ablation_options(args, model)  # type: ignore[arg-type]
            options.update(cache=args.cache)
        if args.roles:
            rules["labels"] = head_roles(model, seed=args.seed, bos=args.bos).labels()
        values = sweep(model, task, **options) if args.effects else _score(args, model)
        result = build_graph(values, **rules)
        if args.verify:
            result = verify_graph(model, result, task, **options)
    if args.output is not None:
        save_graph(result, args.output)
        return
    size = f"{result.number_of_edges():,} edges between {len(result):,} heads"
    print(f"{model.name}: {size}, selected by {result.graph['selection']}")
    table = edge_table(result).drop(columns="strength")
    if args.verify and "effect" in table:
        print(f"Verified on {task.name}, {len(task):,} prompts. The largest effects:")
        table = table.sort_values("effect", key=abs, ascending=False, kind="stable")
        table = table.drop(columns=["excess", "z", "task"], errors="ignore")
    for end in ("reader", "writer") if args.roles else ():
        table.insert(3, f"{end}_role", table[end].map(rules["labels"]))
    print(common.preview(table, 20))


def load_weights(args: argparse.Namespace, must_run: bool) -> "Weights":
    from circuits.core.devices import describe_device
    from circuits.models.loading import open_weights

    if must_run:
        return common.load_model(args)
    options = {name: getattr(args, name) for name in ("device", "dtype", "precision")}
    weights = open_weights(args.model, **options)
    report_progress(f"Running on {describe_device(weights.device)}", 0.0)
    return weights


def _score_part(args: argparse.Namespace) -> None:
    options = {"part": Node.parse(args.part), "distance": args.distance, "text": args.calibration}
    with common.progress_bar():
        result = circuits.score(common.load_model(args), args.measure, **options)
    summary = f"{repr(result)[1:-1]}\n{common.preview(result.frame(5), 20)}"
    common.write_table(args, result.frame(100), summary)


def _score(args: argparse.Namespace, weights: "Weights") -> "Scores":
    from circuits.scores.scoring import score

    options = {"distance": args.distance, "text": args.calibration, "bos": args.bos}
    return score(weights, args.measure, cache=args.cache, **options)
