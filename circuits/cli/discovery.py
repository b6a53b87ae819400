"""`circuits discover`."""

import argparse
import sys
from typing import TYPE_CHECKING

from circuits.cli import flags
from circuits.cli.common import (
    command,
    load_model,
    preview,
    progress_bar,
)
from circuits.cli.flags import Flags, OneOf, count, number, switch
from circuits.cli.task_flags import TASK, ablation_options, task_from_args
from circuits.discovery.options import (
    MAX_PROMPTS,
    STEPS,
    STEPS_BY_POSITION,
    TARGET,
    Options,
    default_steps,
    search_prompts,
)

if TYPE_CHECKING:
    import pandas as pd

    from circuits.discovery.results import Discovery


def search_flags(figures: str, target: float, steps: int | None) -> Flags:
    rounds = f"of gate learning; 0 is quick (default: {STEPS}, or {STEPS_BY_POSITION} by position)"
    most = "of a larger task, use a random N (default: %(default)s)"
    return Flags(
        OneOf(
            count("--edges", "return a circuit of at most N edges, or pairs by position"),
            number("--target", f"return the first circuit to reach this in {figures}", target),
        ),
        count("--steps", rounds).but(default=steps),
        flags.MAX_PROMPTS.but(default=MAX_PROMPTS, help=most),
        flags.CACHE,
        flags.ABLATION,
        TASK,
    )


@command(
    "graph JSON, with the circuit's figures",
    flags.MODEL,
    switch("--positions", "keep each edge only at the positions that need it"),
    search_flags("KL recovered", TARGET, None),
)
def discover(args: argparse.Namespace) -> None:
    """Find the circuit behind a task, and measure how much of the behaviour it explains."""
    # The baselines are shown only in the summary.
    steps, baselines = default_steps(args.steps, args.positions), args.output is None
    options = Options(
        args.edges,
        args.target,
        steps,
        args.max_prompts,
        baselines,
        args.seed,
        args.positions,
        args.cache,
    )
    from circuits.discovery import verbs as discovery
    from circuits.graph.verbs import save_graph

    with progress_bar():
        model = load_model(args)
        task = task_from_args(args, model, search_prompts(args.task, args.positions), check=True)
        result = discovery.discover(
            model,
            task,
            **vars(options),
            **ablation_options(args, model),
            on_shortlist=_show_shortlist,
        )
    if args.output is None:
        print(_summary(result))
    else:
        save_graph(result.graph, args.output)
        print(_headline(result), file=sys.stderr)


def _show_shortlist(ranking: "pd.DataFrame") -> None:
    from tqdm import tqdm

    tqdm.write(f"The shortlist's first edges:\n{preview(ranking, 5)}", file=sys.stderr)


def _headline(result: "Discovery") -> str:
    from circuits.graph.circuit_graphs import describe_size

    prompts = "searched" if result.held_out is None else "held-out"
    line = (
        f"A circuit of {describe_size(result.graph)} recovers {result.kl_recovered:.3f} of the KL, "
        f"with faithfulness {result.faithfulness:.3f}, on {len(result.judged_on)} {prompts} "
        "prompts."
    )
    return "\n".join([line, preview(result.summary().drop(columns="n")), *result.notes])


def _summary(result: "Discovery") -> str:
    from circuits.graph.queries import edge_table

    curve = result.frame()
    by_size = curve.pivot(index="size", columns="method", values="kl_recovered")
    by_size = by_size[curve["method"].unique()].rename_axis(index="edges", columns=None)
    edges = edge_table(result.graph)[["writer", "reader", "kind", "score"]]
    parts = [_headline(result), "KL recovered:", preview(by_size.reset_index(), len(by_size))]
    return "\n".join([*parts, "Its strongest edges:", preview(edges)])
