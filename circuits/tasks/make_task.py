"""From whatever names a task to a `Task` for one model."""

import datetime
import warnings
from collections.abc import Sequence
from typing import Any

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.progress import Progress, silent
from circuits.models.loading import ModelLike, load
from circuits.tasks import check, filters
from circuits.tasks.builtin.prose import calibration_texts, prose_task
from circuits.tasks.metrics import Metric, check_metric, with_metric
from circuits.tasks.readers.columns import Named, check_named
from circuits.tasks.registry import ANSWERS, TASKS, built_in_name
from circuits.tasks.task import Task
from circuits.tasks.user_tasks import ReadOptions, load_table, user_task

TaskLike = Any
"""A built-in task's name, a file, one prompt, a list of prompts or of dicts, a dict, a DataFrame,
or a `Task`."""


class UnreadAnswersWarning(UserWarning):
    """A table gave no answers, and has a filled column that may hold them."""


@verb
def make_task(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    seed: int = 0,
    bos: bool = True,
    n_prompts: int | None = None,
    chat: bool = False,
    system: str | None = None,
    reply: str | None = None,
    columns: Named | None = None,
    templates: Any = None,
    metric: Metric | None = None,
    metric_name: str | None = None,
    answer: str = "whole",
    verbatim: bool = False,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    only_correct: bool = False,
    donors: str | Sequence[str] | None = None,
    date: str | datetime.date | None = None,
    progress: Progress = silent,
) -> Task:
    """Tokenises a task for a model. An option that cannot apply to the task is refused.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A built-in task's name; a file's path; one prompt, as a string; a list of prompts,
            or of dicts with `clean` and any of `corrupt`, `answer`, `wrong`, `positions`,
            `variables` and `labels`; a DataFrame;
            a dict of `templates` and `values`; or a `Task`, which options can narrow.
        seed: Fixes whatever is drawn: a built-in task, a template's pairs, or a sample.
        bos: Whether text gets the tokenizer's start token. Token ids are used as given, and a
            chat template writes its own.
        n_prompts: The size of a built-in task. Of any other, a random sample of at most so many.
        chat: Makes each prompt a user's message in the model's chat template, with thinking off.
            `system`, `reply` and prompts that are lists of messages turn this on.
        system: A system prompt for every prompt.
        reply: The words that every reply has started with. The answer follows them.
        columns: Your column for each of the roles `clean`, `corrupt`, `answer`, `wrong`,
            `answer_id`, `wrong_id` and `bad_sentence`: its name, or if it has none, its number from
            1. `None` leaves a role unread, or the `positions`, `variables` or `labels`.
        templates: Sentences with slots such as `{country}`, which makes `task` a table of values.
        metric: A metric's name, or a function of the logits and the batch that gives a number for
            each prompt. By default it follows from the task's columns.
        metric_name: Names such a function, so that results can be stored under that name.
        answer: `"whole"` scores every token of an answer, and `"first"` its first alone.
        verbatim: Keeps every space as typed, and adds none before an answer.
        encoding: That of a text file, such as `"cp1252"`, if it is not UTF-8.
        skip_bad_rows: Goes on without the rows that cannot be used, and counts them.
        only_correct: Keeps the prompts on which the answer beats the wrong one, or with no wrong
            one, is the model's own first choice at each of its tokens.
        donors: Some of the task's variables. Each prompt's corrupt pair becomes its donor for one
            of them, so that one search covers them all.
        date: Today's date, such as `"2025-01-31"`, for a chat template that asks for it. The
            default is fixed, so that a task is the same every day.
        progress: Called with a label and the share done, while a model is loaded or run.
    """
    check_metric(metric, metric_name)
    check_choice("answer option", answer, ANSWERS)
    check_count("The seed", seed, least=0)
    if n_prompts is not None:
        check_count("The number of prompts", n_prompts)
    for what, text in (("system", system), ("reply", reply), ("encoding", encoding)):
        if not isinstance(text, str | None):
            raise InputError(f"The option {what} is a {type(text).__name__}. Give it as text.")
    check_named(named := {} if columns is None else columns)
    options = ReadOptions(
        named={role: None if name is None else str(name) for role, name in named.items()},
        templates=templates,
        encoding=encoding,
        chat=chat,
        system=system,
        reply=reply,
        verbatim=verbatim,
        metric=None if callable(metric) else metric,
        first=answer == "first",
        skip=skip_bad_rows,
        seed=int(seed),
        bos=bos,
        date=_as_date(date),
        n_prompts=None if n_prompts is None else int(n_prompts),
    )
    name = built_in_name(task)
    if name is None and not isinstance(task, Task):
        table = load_table(task, options)
        model = load(model)
        made = user_task(model, table, options).made_for(model)
    elif name is None:
        _check_applicable(options, task)
        made = task
    else:
        _check_applicable(options)
        model = load(model)
        made = TASKS[name].build(model, seed, bos, n_prompts).made_for(model)
    made = with_metric(made, metric, metric_name)
    if n_prompts is not None:
        made = filters.sample(made, int(n_prompts), options.seed)
    if options.first or only_correct:
        made.check_fits(model := load(model))
        made = filters.first_tokens(model, made, skip_bad_rows) if options.first else made
        made = filters.only_right(model, made) if only_correct else made
    if donors:
        made = made.with_donors([donors] if isinstance(donors, str) else donors, options.seed)
    if made.unread and not isinstance(task, Task):
        warnings.warn(check.unread_warning(made.unread), UnreadAnswersWarning, stacklevel=4)
    return made


@verb
def check_task(
    model: ModelLike, task: TaskLike = "induction", *, progress: Progress = silent
) -> check.TaskCheck:
    """How the task's prompts and answers tokenise and line up, and whether the model can do it.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: Anything that `make_task` takes. To give options, make the task first.
        progress: Called with a label and the share done, while the model is loaded or run.
    """
    loaded = load(model)
    return check.check_task(loaded, make_task(loaded, task))


def calibration_task(model: ModelLike, text: TaskLike = None, *, bos: bool = True) -> Task:
    """The prompts that a measure is calibrated on: the built-in prose, or any task's."""
    loaded = load(model)
    if text is None:
        return prose_task(loaded, "calibration", calibration_texts(loaded), bos)
    if built_in_name(text) or isinstance(text, Task):
        return make_task(loaded, text, bos=bos)
    return make_task(loaded, text, bos=bos, metric="next-token")


def _as_date(given: str | datetime.date | None) -> datetime.date | None:
    if given is None or isinstance(given, datetime.date):
        return given
    try:
        return datetime.date.fromisoformat(str(given).strip())
    except ValueError:
        raise InputError(f"{given!r} is not a date. Write it as in 2025-01-31.") from None


def _check_applicable(options: ReadOptions, made: Task | None = None) -> None:
    """Refuses the options that a built-in task, or one that is already made, has no use for."""
    given = [
        name for name in ("chat", "system", "reply", "verbatim", "date") if getattr(options, name)
    ]
    given += [name for name in ("templates", "encoding") if getattr(options, name) is not None]
    given += ["columns"] if options.named else []
    if given:
        raise InputError(
            f"The option {' and '.join(given)} is for prompts of your own, as they are read. Give "
            "a file or a list of prompts as the task, or leave it out."
        )
    if made is not None and made.start_token and not options.bos:
        raise InputError(
            f"The task {made.name} was made with a start token, so bos=False cannot apply. Make "
            "it again with make_task(…, bos=False)."
        )
