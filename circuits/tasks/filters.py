"""Narrowing a task: to a sample, to its answers' first tokens, or to what the model gets right."""

import random
from dataclasses import replace

from circuits.models.model import Model
from circuits.tasks.bad_rows import BadRow, OptionError, count_rows, counted, skip_or_refuse
from circuits.tasks.readers.answers import distinct_answers
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Variable, tokens_of
from circuits.tasks.trial_run import gets_right


def sample(task: Task, n_prompts: int, seed: int) -> Task:
    """At most `n_prompts` of the prompts, drawn at random and kept in their order."""
    if n_prompts > len(task):
        few = "There is only 1 prompt." if len(task) == 1 else None
        return _noted(task, few or f"There are only {len(task):,} prompts, so all are used.")
    if n_prompts == len(task):
        return task
    return as_drawn(task.take(draw_rows(len(task), n_prompts, seed)), len(task), seed)


def draw_rows(n_rows: int, n_prompts: int, seed: int) -> list[int]:
    """The rows that make a task, as against `Task.sample_rows`, which a job draws from one.

    They go by number, so that the others need not be tokenised. Saved results know a task by its
    digest, so this draw must never change.
    """
    return sorted(random.Random(seed).sample(range(n_rows), n_prompts))


def as_drawn(part: Task, n_rows: int, seed: int) -> Task:
    note = f"Drew {len(part):,} of the {n_rows:,} prompts at random, with seed {seed}."
    return _noted(replace(part, seed=seed if part.seed is None else part.seed), note)


def first_tokens(model: Model, task: Task, skip: bool) -> Task:
    """The same task, with each answer cut to its first token."""
    _need_answers(task, "so there are no first tokens to take", "answer", "--answer")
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
    notes = skip_or_refuse(task.name, problems, [*map(task.origin, kept)], skip)
    part = task.take(kept)
    return replace(
        _noted(part, *notes, "Each answer is its first token alone."),
        answers=tuple(answers),
        wrong=task.wrong and tuple(wrong),
        variables={name: _first_tokens(variable) for name, variable in part.variables.items()},
        skipped_rows=task.skipped_rows + count_rows(problem.where for problem in problems),
    )


def _first_tokens(variable: Variable) -> Variable:
    groups = (dict.fromkeys(tokens_of(each)[0] for each in row) for row in variable.answers or ())
    return replace(variable, answers=tuple(map(tuple, groups)) or None)


def only_right(model: Model, task: Task) -> Task:
    _need_answers(task, "so no prompt is right or wrong", "only_correct", "--only-correct")
    rows = [row for row, right in enumerate(gets_right(model, task)) if right]
    rule = "is the model's own first choice" if task.wrong is None else "beats the wrong one"
    if not rows:
        raise OptionError(
            f"{model.name} gets none of the prompts of {task.name} right. A "
            f"prompt is right when its answer {rule}.",
            " Look at the task's check without only_correct.",
            "only_correct",
            " Look at the task's check without --only-correct.",
        )
    note = f"Kept the {len(rows):,} of {counted(len(task), 'prompt')} on which the answer {rule}."
    dropped = task.incorrect_rows + len(task) - len(rows)
    return _noted(replace(task.take(rows), incorrect_rows=dropped), note)


def _need_answers(task: Task, consequence: str, option: str, flag: str) -> None:
    if task.answers is None:
        unread = f" They may be in: {', '.join(task.unread[:12])}." if task.unread else ""
        problem = f"The task {task.name} has no answers, {consequence}.{unread}"
        remedy = " Give it answers, or leave out"
        raise OptionError(problem, f"{remedy} the option {option}.", option, f"{remedy} {flag}.")


def _noted(task: Task, *notes: str) -> Task:
    return replace(task, notes=(*task.notes, *notes))
