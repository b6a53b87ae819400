"""`circuits interchange`: what some parts carry, in which directions, and steering with them."""

import argparse
import sys

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.flags import Flag, OneOf, count
from circuits.cli.task_flags import TASK, task_from_args
from circuits.core.errors import InputError
from circuits.core.parts import parse_parts


@command(
    "CSV with a row for each variable",
    flags.MODEL,
    flags.PARTS.but(help="a node or an edge, such as L8H6@END; several change together"),
    Flag("--variable", action="extend", nargs="+", metavar="NAME", help="default: all"),
    OneOf(
        Flag("--directions", metavar="VARIABLE", help="also find how many directions carry it"),
        Flag(
            "--steer",
            nargs=3,
            metavar=("LABEL", "FROM", "TO"),
            help="also make and test a vector that turns one value into another",
        ),
    ),
    count("--rank", "of directions to save (default: as few as keep 0.9 of the effect)"),
    Flag(
        "--vectors", metavar="FILE", help="save those directions or vectors: .safetensors or .npy"
    ),
    flags.MAX_PROMPTS,
    TASK,
)
def interchange(args: argparse.Namespace) -> None:
    """Find which of a task's variables some nodes or edges carry."""
    from circuits.ablation.edits import check_vector_file, write_vectors

    parts, more = parse_parts(args.part), []
    if args.vectors is not None:
        check_vector_file(args.vectors)
        if args.directions is None and args.steer is None:
            raise InputError(
                "--vectors saves what --directions or --steer finds. Give one of them."
            )
    options = {"variables": args.variable, "max_prompts": args.max_prompts, "seed": args.seed}
    with common.progress_bar():
        model = common.load_model(args)
        found = circuits.interchange(model, parts, task_from_args(args, model), **options)
        if args.directions is not None:
            more = [f"Directions that carry {args.directions}:", found.ranks(args.directions)]
            vectors = args.vectors and found.directions(args.directions, args.rank)
        elif args.steer is not None:
            steered = found.steer(*args.steer)
            more = [repr(steered)[1:-1], steered.frame(), steered.continuations(), *steered.notes]
            vectors = steered.vectors.squeeze(0)
    common.print_notes(found)
    table = found.frame()
    shown = [
        repr(found)[1:-1],
        table.filter(regex="^(?!(effect|kl_donor|donor_answer)_|n_)"),
        *more,
    ]
    summary = "\n".join(x if isinstance(x, str) else common.preview(x, len(x)) for x in shown)
    common.write_table(args, table, summary)
    if args.output is not None:
        print(summary, file=sys.stderr)
    if args.vectors is not None:
        write_vectors(args.vectors, vectors)
