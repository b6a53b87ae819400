"""The commands that explain heads on a text or a task."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import circuits
from circuits.cli import common, flags
from circuits.cli.common import command
from circuits.cli.flags import Flag, Flags, count, position
from circuits.cli.task_flags import (
    TASK,
    ablation_options,
    refuse_task_flags,
    task_flags,
    task_from_args,
)
from circuits.core.errors import InputError
from circuits.core.parts import parse_head
from circuits.explain.sites import DIRECTIONS, SITES

if TYPE_CHECKING:
    import pandas as pd


_NEURONS = count("--neurons", "set so many of the leading neurons apart from their MLPs", 0)
_TEXT_OR_TASK = Flags(
    flags.MODEL,
    Flag("--text", metavar="T", help="one text, in place of a task"),
    task_flags(None, "default: random tokens, given twice"),
)


@command("CSV: every head's scores and label", flags.MODEL)
def heads(args: argparse.Namespace) -> None:
    """Find previous-token, duplicate-token and induction heads from their behaviour."""
    with common.progress_bar():
        model = common.load_model(args)
        roles = circuits.head_roles(model, seed=args.seed, bos=args.bos)
    table, labels = roles.frame(), roles.labels()
    lines = [f"{len(labels)} of {len(table)} heads have a label. {roles.rule}"]
    for label, group in table[table["label"] != ""].groupby("label"):
        score = group.set_index("head")[str(label).replace("-", "_")].sort_values(ascending=False)
        listed = ", ".join(f"{head} {value:.2f}" for head, value in score.head(8).items())
        lines.append(
            f"{label}: {listed}" + (f" and {len(score) - 8} more" if len(score) > 8 else "")
        )
    common.write_table(args, table, "\n".join(lines))


@command(
    "CSV by run, head and key",
    _TEXT_OR_TASK,
    flags.HEAD.but(required=False, help="such as L9H9 (default: every head)"),
    position("--query", "a position's name or index (default: END)"),
)
def attention(args: argparse.Namespace) -> None:
    """Measure attention from one position to each other, on clean and corrupt prompts."""
    head = None if args.head is None else parse_head(args.head)
    result = _explain(args, circuits.attention, query=args.query)
    shown = table = result.frame(head)
    if head is None and result.on_text:
        shown = table[table["key"] > 0].nlargest(20, "attention")
    elif head is None:
        named = table.query("run == 'clean' and key not in ['first token', 'other']")
        shown = named.sort_values("attention", ascending=False).groupby("key").head(3)
    _write(args, result, table, common.preview(_quoted(shown), 40))


@command(
    "CSV by query part and key part",
    _TEXT_OR_TASK,
    flags.HEAD,
    position("--query", "a position's name or index (default: all)"),
    position("--key", "the same (default: where the head attends)"),
    Flag(
        "--first-token",
        action=argparse.BooleanOptionalAction,
        help="count position 0, the attention sink (default: on a text, but not on a task)",
    ),
    _NEURONS,
)
def decompose(args: argparse.Namespace) -> None:
    """Split one head's attention scores by the parts of its query and key."""
    options = {name: getattr(args, name) for name in ("query", "key", "first_token", "neurons")}
    result = _explain(args, circuits.decompose, parse_head(args.head), **options)
    lifts, lines = result.part_lifts(), []
    if result.on_text:
        table = result.frame()[["query_part", "key_part", "std", "lift"]]
        if result.first_token:
            lines.append("Position 0 counts, and can swamp the lifts: try --no-first-token.")
    else:
        table = result.frame(10 if args.output is None else None)
    for side in ("query", "key"):
        top = lifts[f"{side}_lift"].nlargest(4)
        listed = ", ".join(f"{part} {lift:.2f}" for part, lift in top.items())
        lines.append(f"Greatest lift as the {side} part: {listed}")
    _write(args, result, table, *lines, common.preview(table))


@command(
    "CSV: each part's share",
    _TEXT_OR_TASK,
    Flag("--target", choices=("metric", "prediction"), help="default: a task's metric"),
    Flag("--token", metavar="TEXT", help="explain this token's logit, with any leading space"),
    flags.HEADS_ONLY,
    _NEURONS,
)
def attribute(args: argparse.Namespace) -> None:
    """Split a task's metric, or the model's next prediction, by head and MLP."""
    target = args.target or ("prediction" if args.text is not None else None)
    if args.text is None and args.task is None:
        args.task = "induction"
    options = {"target": target, "token": args.token, "neurons": args.neurons}
    result = _explain(args, circuits.attribute_logits, **options)
    table, lines = result.frame(args.heads_only), [common.preview(result.summary())]
    if len(result.task) == 1:
        lines.append(common.preview(_quoted(result.predictions()[["token", "probability"]])))
    largest = table[table["share"].abs().rank(ascending=False, method="first") <= 16]
    _write(args, result, table, "\n\n".join([*lines, common.preview(largest, 16)]))


@command(
    "CSV with a row for each prompt",
    _TEXT_OR_TASK,
    flags.HEAD,
    position("--position", "a position's name or index (default: END)").but(default="END"),
)
def writes(args: argparse.Namespace) -> None:
    """List the tokens that a head's output raises and lowers, beside what it attends to."""
    result = _explain(args, circuits.head_writes, parse_head(args.head), position=args.position)
    tables = result.by_position(), _quoted(result.tokens(5))
    _write(args, result, result.frame(), "\n\n".join(common.preview(x, 20) for x in tables))


@command(
    "CSV with a row for each head or set",
    _TEXT_OR_TASK,
    Flag(
        "--heads",
        action="append",
        nargs="+",
        metavar="H",
        help="heads to ablate together; repeat for more sets (default: each head in turn)",
    ),
    position("--position", "on a task, ablate only here"),
    flags.ABLATION,
)
def ablate_heads(args: argparse.Namespace) -> None:
    """Ablate heads, one at a time or in sets, on a task's metric or a text's loss."""
    sets = args.heads and [[parse_head(head) for head in each] for each in args.heads]
    with common.leaks_as_notes():
        result = _explain(args, circuits.ablate_heads, sets, position=args.position)
    table = result.frame()
    largest = table.sort_values("effect" if "effect" in table else "loss_change", key=abs)[::-1]
    lines = [common.preview(largest, 16)]
    if result.on_text and len(result.runs) == 1:
        lines += ["\nThe tokens hurt most:", common.preview(_quoted(result.most_hurt()))]
    _write(args, result, table, *lines)


@command(
    "CSV by layer or head, and position",
    flags.MODEL,
    Flag("--by", choices=SITES, help="what is patched (default: residual)"),
    flags.EDGE.but(required=False, help="one edge, a position at a time"),
    Flag("--into", nargs="+", metavar="INPUT", help="each head into these only: L9H9:Q, logits"),
    Flag(
        "--direction", choices=DIRECTIONS, help="default: restore, but corrupt for edges and paths"
    ),
    Flag("--positions", nargs="*", metavar="NAME", help="these named positions; given none, all"),
    count("--prompt", "go token by token, lined up with this row, from 0"),
    flags.MAX_PROMPTS,
    flags.ABLATION,
    TASK,
)
def patch(args: argparse.Namespace) -> None:
    """Move activations between the clean and the corrupt run, by layer, head or edge."""
    names = "by", "edge", "into", "direction", "prompt", "max_prompts"
    options = {name: getattr(args, name) for name in names}
    options["positions"] = args.positions or args.positions is not None or None
    with common.progress_bar(), common.leaks_as_notes():
        model = common.load_model(args)
        task, options = task_from_args(args, model), options | ablation_options(args, model)
        result = circuits.patch_activations(model, task, **options)
    table = result.frame()
    largest = table.sort_values("effect", key=abs, ascending=False)
    ends = f"The metric is {result.metric_clean:.3f} clean and {result.metric_ablated:.3f} ablated."
    _write(args, result, table, ends, common.preview(_quoted(largest), 16))


@command(
    "CSV with a row for each part and prompt",
    flags.MODEL,
    flags.PARTS.but(
        required=False,
        help="MLP10@END, L10N7, resid9; resid or MLP alone is every layer's (default: resid)",
    ),
    Flag("--variable", metavar="NAME", help="whose donors' answers are read (default: the first)"),
    Flag("--label", metavar="NAME", help="set this label against the output"),
    flags.FIGURE,
    TASK,
)
def lens(args: argparse.Namespace) -> None:
    """Read what heads, MLPs, neurons or the stream say about the output. A neuron gets a card."""
    import pandas as pd

    with common.progress_bar():
        model = common.load_model(args)
        task = task_from_args(args, model)
        result = circuits.lens(model, args.part or "resid", task, variable=args.variable)
    table, summary = result.frame(), result.summary()
    first = table[table["row"] == table["row"].min()]
    ends = (f"{row.part} raises {row.raises}, lowers {row.lowers}" for row in first.itertuples())
    lines = [common.preview(summary, 60), f"\nOn {first['prompt'].iloc[0]!r}:", *ends]
    for card in result.cards.values():
        tables = [card.frame(), card.top_texts(5).drop(columns="prompt"), card.writes]
        tables += [card.scores.frame(3)] + ([card.by_label(args.label)] if args.label else [])
        lines += [f"\n{repr(card)[1:-1]}", *(f"{common.preview(_quoted(x), 20)}\n" for x in tables)]
    if args.figure is not None:
        common.write_figure(args, result.chart(args.label))
    elif args.label is not None and (result.outputs or not result.cards):
        tops = {
            part: result.by_label(args.label, part).idxmax(axis=1).map(repr)
            for part in result.parts
        }
        lines += ["\nThe answer raised most:", common.preview(pd.DataFrame(tops).reset_index(), 40)]
    _write(args, result, table, *lines)


def _explain(
    args: argparse.Namespace, verb: Callable[..., Any], *given: Any, **options: Any
) -> Any:
    """Runs a verb on the task, or else on the text, or else on random tokens given twice."""
    if args.task is not None and args.text is not None:
        raise InputError("Both --text and --task were given. Give one of them.")
    if args.task is None:
        refuse_task_flags(args)
    with common.progress_bar():
        model = common.load_model(args)
        if "ablation" in args:
            options |= ablation_options(args, model)
        task = None if args.task is None else task_from_args(args, model)
        options |= {"text": args.text, "task": task, "seed": args.seed, "bos": args.bos}
        return verb(model, *given, **options)


def _write(args: argparse.Namespace, result: Any, table: "pd.DataFrame", *lines: str) -> None:
    common.print_notes(result)
    common.write_table(args, table, "\n".join([repr(result)[1:-1], *lines]))


def _quoted(table: "pd.DataFrame") -> "pd.DataFrame":
    """Tokens as Python writes them, so that spaces show and a terminal obeys none."""
    texts = table.filter(regex="token$|^context$")
    return table.assign(**{name: column.map(repr) for name, column in texts.items()})
