"""The flags that choose a task, for every command that takes one."""

import argparse
import sys
from typing import TYPE_CHECKING

from circuits.core.errors import InputError
from circuits.tasks.columns import ROLES
from circuits.tasks.registry import DEFAULT_TASK, METRICS, TASKS, built_in_name

if TYPE_CHECKING:
    from circuits.models.model import Model
    from circuits.tasks.task import Task


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("task")
    group.add_argument(
        "--task",
        default=DEFAULT_TASK,
        help=f"{', '.join(TASKS)}, or a CSV, JSON Lines or text file (default: %(default)s)",
    )
    group.add_argument("--prompts", type=int, metavar="N", help="the size of a built-in task")
    group.add_argument(
        "--metric",
        choices=METRICS,
        metavar="METRIC",
        help=f"{', '.join(METRICS)} (default: follows from the task's columns)",
    )
    group.add_argument(
        "--column",
        action="append",
        type=_role_and_column,
        default=[],
        metavar="ROLE=NAME",
        help=f"the file's column for a role: {', '.join(ROLES)}; repeat for each",
    )
    group.add_argument(
        "--chat", action="store_true", help="wrap the file's prompts in the model's chat template"
    )
    group.add_argument(
        "--verbatim", action="store_true", help="keep the file's spaces exactly as typed"
    )


def task_from_args(
    args: argparse.Namespace, model: "Model", n_prompts: int | None = None, *, check: bool = False
) -> "Task":
    """`n_prompts` is the command's own default size for a built-in task.

    How a file was read, and whether the model can do its task, is printed on standard error; with
    `check`, also for a built-in task.
    """
    from circuits.tasks.making import check_task

    task = read_task_flags(args, model, n_prompts)
    if check or built_in_name(args.task) is None:
        print(check_task(model, task), file=sys.stderr)
    return task


def read_task_flags(
    args: argparse.Namespace, model: "Model", n_prompts: int | None = None
) -> "Task":
    from circuits.tasks.making import make_task

    if args.prompts is not None and built_in_name(args.task) is None:
        raise InputError("--prompts sizes a built-in task; a file is used whole. Leave it out.")
    return make_task(
        model,
        args.task,
        seed=args.seed,
        bos=args.bos,
        n_prompts=n_prompts if args.prompts is None else args.prompts,
        chat=args.chat,
        columns=dict(args.column),
        metric=args.metric,
        verbatim=args.verbatim,
    )


def _role_and_column(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals or role not in ROLES:
        raise argparse.ArgumentTypeError(
            f"write ROLE=NAME, as in clean=sentence, where ROLE is one of: {', '.join(ROLES)}"
        )
    return role, name or None
