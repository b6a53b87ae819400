"""`circuits task`: look at a task before spending time on it."""

import argparse

from circuits.cli.common import Commands, add_command, load_model, progress_bar, write_table
from circuits.cli.task_flags import add_task_flags, read_task_flags


def register(commands: Commands) -> None:
    add_task_flags(add_command(commands, "task", task, "a CSV of each prompt's tokens and metric"))


def task(args: argparse.Namespace) -> None:
    """Show how a task's prompts and answers tokenise, and whether the model can do it."""
    from circuits.tasks.making import check_task

    with progress_bar():
        model = load_model(args)
        check = check_task(model, read_task_flags(args, model))
    write_table(args, check.frame(), str(check))
