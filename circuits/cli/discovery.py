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
from circuits.cli.flags import Flag, Flags, OneOf, count, number, switch
from circuits.cli.task_flags import TASK, ablation_options, task_from_args
from circuits.discovery.options import (
    MAX_PROMPTS,
    STEPS,
    STEPS_BY_NODE,
    STEPS_BY_POSITION,
    TARGET,
    UNITS,
    Options,
    default_steps,
    search_prompts,
)

if TYPE_CHECKING:
    import pandas as pd

    from circuits.discovery.results import Discovery


def search_flags(target: float, steps: str, *sizes: Flag) -> Flags:
    """`steps` says how many there are by default, and `sizes` are other ways to give a size."""
    most = "of a larger task, use a random N (default: %(default)s)"
    return Flags(
        OneOf(
            count("--edges", "return a circuit of at most N edges, or pairs by position"),
            *sizes,
            number(
                "--target", "return the smallest circuit to recover this share of the KL", target
            ),
        ),
        count("--steps", f"of gate learning; 0 is quick (default: {steps})"),
        flags.MAX_PROMPTS.but(default=MAX_PROMPTS, help=most),
        flags.CACHE,
        flags.ABLATION,
        TASK,
    )


@command(
    "graph JSON, with the circuit's figures",
    flags.MODEL,
    switch("--positions", "keep each edge only at the positions that need it"),
    Flag(
        "--unit", choices=UNITS, default="edge", help="what the circuit is made of (default: edge)"
    ),
    search_flags(
        TARGET,
        f"{STEPS}, {STEPS_BY_POSITION} by position, or {STEPS_BY_NODE} for nodes",
        count("--nodes", "with --unit node or neuron, keep at most N (node, position) pairs"),
    ),
)
def discover(args: argparse.Namespace) -> None:
    """Find the circuit behind a task, and measure how much of the behaviour it explains."""
    # The baselines are shown only in the summary.
    steps, baselines = default_steps(args.steps, args.positions, args.unit), args.output is None
    options = Options(
        args.edges,
        args.target,
        steps,
        args.max_prompts,
        baselines,
        args.seed,
        args.positions,
        args.cache,
        args.unit,
        args.nodes,
    )
    by_position = args.positions or args.unit != "edge"
    from circuits.discovery import verbs as discovery
    from circuits.graph.verbs import save_graph

    with progress_bar():
        model = load_model(args)
        task = task_from_args(args, model, search_prompts(args.task, by_position), check=True)
        result = discovery.discover(
            model,
            task,
            **{x: value for x, value in vars(options).items() if x not in ("boxes", "arrows")},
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

    units = "nodes" if "node" in ranking else "edges"
    tqdm.write(f"The shortlist's first {units}:\n{preview(ranking, 5)}", file=sys.stderr)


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
    from circuits.discovery.results import Evaluation
    from circuits.graph.build import unit_of

    curve, units = result.frame(), f"{unit_of(result.graph)}s"
    by_size = curve.pivot(index="size", columns="method", values="kl_recovered")
    by_size = by_size[curve["method"].unique()].rename_axis(index=units, columns=None)
    kept = Evaluation.frame(result).filter(["node", "writer", "reader", "kind", "at", "score"])
    parts = [_headline(result), "KL recovered:", preview(by_size.reset_index(), len(by_size))]
    return "\n".join([*parts, f"Its strongest {units}:", preview(kept)])
