"""`circuits heads` and `circuits decompose`."""

import argparse

from circuits.cli.common import (
    Commands,
    add_command,
    load_model,
    preview,
    progress_bar,
    write_table,
)
from circuits.core.parts import parse_head


def register(commands: Commands) -> None:
    add_command(commands, "heads", heads, "CSV: every head's scores and label")
    parser = add_command(commands, "decompose", decompose, "CSV: query_part,key_part,std,lift")
    parser.add_argument("--head", required=True, metavar="H", help="such as L5H1")
    parser.add_argument("--text", metavar="T", help="default: random tokens, given twice")


def heads(args: argparse.Namespace) -> None:
    """Find previous-token, duplicate-token and induction heads from their behaviour."""
    from circuits.explain.verbs import head_roles

    with progress_bar() as progress:
        model = load_model(args, progress)
        roles = head_roles(model, seed=args.seed, bos=args.bos, progress=progress)
    table, labels = roles.frame(), roles.labels()
    lines = [f"{len(labels)} of {len(table)} heads have a label. {roles.rule}"]
    for label, group in table[table["label"] != ""].groupby("label"):
        score = group.set_index("head")[str(label).replace("-", "_")].sort_values(ascending=False)
        listed = ", ".join(f"{head} {value:.2f}" for head, value in score.head(8).items())
        lines.append(
            f"{label}: {listed}" + (f" and {len(score) - 8} more" if len(score) > 8 else "")
        )
    write_table(args, table, "\n".join(lines))


def decompose(args: argparse.Namespace) -> None:
    """Split one head's attention scores by the parts of its query and key."""
    from circuits.explain import verbs as explain

    head = parse_head(args.head)
    with progress_bar() as progress:
        model = load_model(args, progress)
        result = explain.decompose(
            model, head, args.text, seed=args.seed, bos=args.bos, progress=progress
        )
    table = result.frame()[["query_part", "key_part", "std", "lift"]]
    lifts = result.part_lifts()
    lines = [
        f"{head} on {len(result.text)} tokens: {len(result.parts)} parts, which add up to its "
        f"scores with a relative remainder of {result.remainder:.1e}."
    ]
    for side in ("query", "key"):
        top = lifts[f"{side}_lift"].nlargest(4)
        listed = ", ".join(f"{part} {lift:.2f}" for part, lift in top.items())
        lines.append(f"Greatest lift as the {side} part: {listed}")
    write_table(args, table, "\n".join([*lines, preview(table)]))
