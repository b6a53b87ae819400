"""`circuits scores` and `circuits graph`."""

import argparse
from typing import TYPE_CHECKING

from circuits.cli import common
from circuits.cli.task_flags import add_task_flags, task_from_args
from circuits.core.progress import report_progress
from circuits.scores.measures import DEFAULT_MEASURE, MEASURES

if TYPE_CHECKING:
    from circuits.models.model import Weights
    from circuits.scores.result import Scores


def register(commands: common.Commands) -> None:
    _add_measure_flags(common.add_command(commands, "scores", scores, "CSV of every edge"))
    parser = common.add_command(commands, "graph", graph, "graph JSON")
    _add_measure_flags(parser)
    rules = parser.add_argument_group(
        "selection", "Each narrows the graph, in this order. Given none, it is --standout 60."
    )
    rules.add_argument("--threshold", type=float, metavar="X", help="the least excess")
    rules.add_argument("--top-k", type=int, metavar="N", help="the highest, by reader and kind")
    rules.add_argument("--edges", type=int, metavar="N", help="the highest in all")
    rules.add_argument("--standout", type=int, metavar="N", help="those that stand out most")
    parser.add_argument("--kinds", type=str.upper, help="some of Q, K and V, such as QK")
    parser.add_argument("--layers", type=int, nargs=2, metavar=("FIRST", "LAST"))
    parser.add_argument("--roles", action="store_true", help="label heads by their behaviour")
    parser.add_argument("--effects", action="store_true", help="select by effect on the task")
    parser.add_argument("--verify", action="store_true", help="ablate its edges on the task")
    common.add_ablation_flags(parser)
    add_task_flags(parser)


def _add_measure_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--measure", choices=MEASURES, default=DEFAULT_MEASURE)
    parser.add_argument(
        "--distance", type=int, default=0, metavar="N", help="from key to query, if rotary"
    )
    parser.add_argument("--calibration", metavar="FILE", help="your own text, for calibrated")
    common.add_cache_flag(parser)


def scores(args: argparse.Namespace) -> None:
    """Score how every pair of heads composes, through Q, K and V."""
    with common.progress_bar():
        result = _score(args, load_weights(args, MEASURES[args.measure].needs_text))
    table = result.frame()
    summary = [
        f"{result.model}: {len(table):,} edges, {result.measure}, baseline {result.baseline:.4f}",
        *result.notes,
        common.preview(table.nlargest(10, "score").drop(columns="baseline")),
    ]
    common.write_table(args, table, "\n".join(summary))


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
            options = common.ablation_options(args, model)  # type: ignore[arg-type]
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


def _score(args: argparse.Namespace, weights: "Weights") -> "Scores":
    from circuits.scores.scoring import score

    options = {"distance": args.distance, "text": args.calibration, "bos": args.bos}
    return score(weights, args.measure, cache=args.cache, **options)
