"""Narrowing a task: to a sample, to its answers' first tokens, or to what the model gets right."""

import random
from dataclasses import replace

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.bad_rows import BadRow, OptionError, skip_or_refuse
from circuits.tasks.check import gets_right
from circuits.tasks.readers.tokenising import distinct_answers
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Variable, tokens_of


def sample(task: Task, n_prompts: int, seed: int) -> Task:
    """At most `n_prompts` of the prompts, drawn at random and kept in their order."""
    if n_prompts > len(task):
        return _noted(task, f"There are only {len(task):,} prompts, so all are used.")
    if n_prompts == len(task):
        return task
    rows = sorted(random.Random(seed).sample(range(len(task)), n_prompts))
    note = f"Drew {n_prompts:,} of the {len(task):,} prompts at random, with seed {seed}."
    return _noted(replace(task.take(rows), seed=seed if task.seed is None else task.seed), note)


def first_tokens(model: Model, task: Task, skip: bool) -> Task:
    """The same task, with each answer cut to its first token."""
    _need_answers(task, "so there are no first tokens to take", "answer")
    kept, answers, wrong, problems = [], [], [], []
    for row in range(len(task)):
        sides = (task.answers, task.wrong)
        right, other = ([*map(tokens_of, side[row])] if side else [] for side in sides)
        try:
            cut = distinct_answers(model, right, other, first=True)
        except BadRow as error:
            problems.append(error.at(task.origin(row)))
        else:
            kept.append(row)
            answers.append(cut[0] or ())
            wrong.append(cut[1] or ())
    notes = skip_or_refuse(task.name, problems, len(kept), skip)
    part = task.take(kept)
    return replace(
        _noted(part, *notes, "Each answer is its first token alone."),
        answers=tuple(answers),
        wrong=task.wrong and tuple(wrong),
        variables={name: _first_tokens(variable) for name, variable in part.variables.items()},
        skipped_rows=task.skipped_rows + len(problems),
    )


def _first_tokens(variable: Variable) -> Variable:
    groups = (dict.fromkeys(tokens_of(each)[0] for each in row) for row in variable.answers or ())
    return replace(variable, answers=tuple(map(tuple, groups)) or None)


def only_right(model: Model, task: Task) -> Task:
    _need_answers(task, "so no prompt is right or wrong", "only_correct")
    rows = [row for row, right in enumerate(gets_right(model, task)) if right]
    rule = "is the model's own first choice" if task.wrong is None else "beats the wrong one"
    if not rows:
        raise OptionError(
            f"{model.name} gets none of the {len(task):,} prompts of {task.name} right. A "
            f"prompt is right when its answer {rule}.",
            " Look at the task's check without --only-correct (only_correct).",
            "only_correct",
        )
    note = f"Kept the {len(rows):,} of {len(task):,} prompts on which the answer {rule}."
    dropped = task.incorrect_rows + len(task) - len(rows)
    return _noted(replace(task.take(rows), incorrect_rows=dropped), note)


def _need_answers(task: Task, consequence: str, option: str) -> None:
    if task.answers is None:
        unread = f" They may be in: {', '.join(task.unread[:12])}." if task.unread else ""
        raise InputError(
            f"The task {task.name} has no answers, {consequence}.{unread} Give it answers, or "
            f"leave out the option {option}."
        )


def _noted(task: Task, *notes: str) -> Task:
    return replace(task, notes=(*task.notes, *notes))
