"""The flags that choose a task, for every command that takes one."""

import argparse
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from circuits.cli.common import progress_bar
from circuits.cli.flags import Flag, Flags, count, switch
from circuits.core.errors import InputError
from circuits.core.verdicts import Cutoffs
from circuits.discovery.options import search_prompts
from circuits.tasks.readers.columns import ROLES, MissingColumnError
from circuits.tasks.registry import ANSWERS, DEFAULT_TASK, METRICS, TASKS, built_in_name

if TYPE_CHECKING:
    from circuits.models.model import Model
    from circuits.tasks.task import Task

_OPTIONS = (
    *("chat", "system", "reply", "templates", "metric", "answer", "verbatim", "encoding"),
    *("skip_bad_rows", "only_correct", "date", "donors"),
)
_OF_PROMPTS = ("clean", "corrupt", "positions")  # the roles that reference prompts have


def _role_and_column(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals or role not in ROLES:
        raise argparse.ArgumentTypeError(
            f"write ROLE=NAME, as in clean=sentence, where ROLE is one of: {', '.join(ROLES)}"
        )
    return role, name or None


def task_flags(default: str | None, without: str = "") -> Flags:
    """`without` says what a command does if it has no `default` task and is given none."""
    sources = f"{', '.join(TASKS)}; a CSV, JSON, text, .xlsx or .parquet file; or one prompt"
    task = Flags(
        Flag("--task", default=default, help=f"{sources} ({without or 'default: %(default)s'})"),
        count("--prompts", "the size of a built-in task, or of a sample"),
        Flag(
            "--metric",
            choices=METRICS,
            metavar="METRIC",
            help=f"{', '.join(METRICS)} (default: follows from the task's columns)",
        ),
        Flag(
            "--answer",
            choices=ANSWERS,
            default=ANSWERS[0],
            help="score every token of an answer, or its first alone (default: %(default)s)",
        ),
        switch("--only-correct", "keep the prompts that the model gets right"),
        Flag(
            "--donors",
            nargs="+",
            metavar="VARIABLE",
            help="pair each prompt with its donor for one of these, so a search covers them all",
        ),
        Flag("--held-out", type=Path, metavar="REPORT", help="keep those it was tested on"),
        title="task",
    )
    own = Flags(
        Flag(
            "--column",
            action="append",
            type=_role_and_column,
            default=[],
            metavar="ROLE=NAME",
            help=f"a role's column: {', '.join(ROLES)}; ROLE= leaves it unread; repeat",
        ),
        Flag(
            "--template",
            action="append",
            dest="templates",
            metavar="TEXT",
            help="a sentence with slots such as {country}, filled from the file's columns; repeat",
        ),
        switch("--skip-bad-rows", "go on without rows that cannot be used"),
        Flag("--encoding", metavar="NAME", help="the file's, such as cp1252 (default: UTF-8)"),
        switch("--chat", "wrap the prompts in the model's chat template"),
        Flag("--system", metavar="TEXT", help="a system prompt; turns --chat on"),
        Flag("--reply", metavar="TEXT", help="what each reply starts with; turns --chat on"),
        Flag("--date", metavar="YYYY-MM-DD", help="for a chat template that asks for today's"),
        switch("--verbatim", "keep the file's spaces exactly as typed"),
        title="prompts of your own",
    )
    return Flags(task, own)


TASK = task_flags(DEFAULT_TASK)


def refuse_task_flags(args: argparse.Namespace) -> None:
    """For a command that was given no task, and so has no use for a task's options."""
    parser = argparse.ArgumentParser()
    task_flags(None).add_to(parser)
    if any(getattr(args, name) != value for name, value in vars(parser.parse_args([])).items()):
        raise InputError("An option of a task was given without one. Add --task, or leave it out.")


def task_from_args(
    args: argparse.Namespace, model: "Model", n_prompts: int | None = None, *, check: bool = False
) -> "Task":
    """`n_prompts` is the command's own default size for a built-in task.

    How a file was read, and whether the model can do its task, is printed on standard error; with
    `check`, also for a built-in task.
    """
    from circuits.tasks.make_task import check_task

    task = read_task_flags(args, model, n_prompts)
    if check or task.notes or built_in_name(args.task) is None:
        print(check_task(model, task).summary(flags=True), file=sys.stderr)
    return task


def deferred_task(args: argparse.Namespace) -> "str | Callable[[Model], Task]":
    """For a command that has no model yet: a plain built-in task's name, or what makes the task."""
    given = [args.prompts is not None, args.column, args.held_out, args.answer != ANSWERS[0]]
    given += [getattr(args, name) for name in _OPTIONS if name != "answer"]
    return (
        partial(task_from_args, args) if any(given) or not built_in_name(args.task) else args.task
    )


def read_task_flags(
    args: argparse.Namespace, model: "Model", n_prompts: int | None = None
) -> "Task":
    from circuits.tasks.make_task import UnreadAnswersWarning, make_task

    if args.held_out is not None:
        n_prompts = search_prompts(args.task, True)
    bar = progress_bar() if args.only_correct else nullcontext()
    with warnings.catch_warnings(), bar:
        warnings.simplefilter("ignore", UnreadAnswersWarning)  # the check that follows says it
        task = make_task(
            model,
            args.task,
            seed=args.seed,
            bos=args.bos,
            n_prompts=n_prompts if args.prompts is None else args.prompts,
            columns=dict(args.column),
            **{name: getattr(args, name) for name in _OPTIONS},
        )
    args.left_out = task.left_out()  # `write_table` adds these counts to a CSV result
    return task if args.held_out is None else _held_out(args, task)


def _held_out(args: argparse.Namespace, task: "Task") -> "Task":
    """A saved report's test prompts. Unless another is named, the ablation is the report's too."""
    from circuits.graph.verbs import load_graph
    from circuits.reporting.mechanism import held_out

    rows = held_out(graph := load_graph(args.held_out), task)
    if "reference" in args:
        args.ablation = args.ablation or graph.graph["ablation"]
        args.averaged = task if args.ablation == "mean" else None
    return rows


def ablation_options(args: argparse.Namespace, model: "Model") -> dict[str, Any]:
    """The reference prompts are put into the same form as the task's."""
    options: dict[str, Any] = {"ablation": args.ablation}
    options["reference"] = getattr(args, "averaged", None)
    if args.reference is not None:
        options["reference"] = reference_from_args(args, model)
    if "min_effect" in args:
        options["cutoffs"] = Cutoffs(args.min_effect, args.min_stderrs, args.min_output_change)
    return options


def reference_from_args(args: argparse.Namespace, model: "Model") -> "Task":
    """A reference file is read as the task's is, under those of its column names that it has."""
    from circuits.tasks.make_task import make_task

    make = partial(make_task, model, args.reference, seed=args.seed, bos=args.bos)
    if built_in_name(args.reference):
        return make(metric="next-token")
    names = ("chat", "system", "reply", "date", "verbatim", "encoding", "skip_bad_rows")
    columns = {role: name for role, name in args.column if role in _OF_PROMPTS}
    columns |= {"variables": None, "labels": None}
    while True:
        try:
            task = make(
                metric="next-token", columns=columns, **{n: getattr(args, n) for n in names}
            )
        except MissingColumnError as error:
            del columns[error.role]
        else:
            break
    for note in task.notes:
        print(f"{task.name}: {note}", file=sys.stderr)
    return task
