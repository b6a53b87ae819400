"""`circuits task`: look at a task before spending time on it."""

import argparse

from circuits.cli import flags
from circuits.cli.common import command, load_model, progress_bar, write_table
from circuits.cli.task_flags import TASK, read_task_flags


@command("a CSV of each prompt's tokens and metric", flags.MODEL, TASK)
def task(args: argparse.Namespace) -> None:
    """Show how a task's prompts and answers tokenise, and whether the model can do it."""
    from circuits.tasks.make_task import check_task

    with progress_bar():
        model = load_model(args)
        check = check_task(model, read_task_flags(args, model))
    write_table(args, check.frame(), check.summary(flags=True))
