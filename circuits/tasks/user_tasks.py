"""A user's own prompts, from wherever they are, as a `Task` for one model."""

import difflib
import os
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from circuits.core.errors import InputError
from circuits.core.files import name_as_text, read_file
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.bad_rows import BadRow, OptionError, count_rows, skip_or_refuse
from circuits.tasks.builtin.greater_than import later_and_earlier, two_digit_tokens
from circuits.tasks.filters import as_drawn, draw_rows
from circuits.tasks.readers.cells import Messages
from circuits.tasks.readers.chat import Chat
from circuits.tasks.readers.columns import RIVAL, Named
from circuits.tasks.readers.files import TaskFile, parse_table
from circuits.tasks.readers.records import MAX_BYTES, Table, from_objects
from circuits.tasks.readers.rows import PromptTable, Row, read_rows
from circuits.tasks.readers.spacing import is_unspaced_script
from circuits.tasks.readers.templates import read_templates, slot_columns, template_rows
from circuits.tasks.readers.tokenising import Tokeniser
from circuits.tasks.readers.variables import gather_labels, gather_variables
from circuits.tasks.registry import TASKS
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Ids, tokens_within_text
from circuits.tasks.trial_run import check_ids_are_meant

_ONE_NAME = re.compile(r"[\w./\\~-]*")
_PATH = re.compile(r"^(~|\.\.?)?[/\\]\w|^[A-Za-z]:[/\\]|\S\.[A-Za-z]\w{0,7}$")
_SENTENCES_NOTE = (
    "Whole sentences are compared: each prompt is what the two share, and their rests are its "
    "answers, so the difference is that of the sentences' log-probabilities."
)
_LISTS_NOTE = (
    "The answers are lists, so the metric is a difference of probabilities. Each list holds one "
    "answer: for the difference of their logits, choose the metric logit-difference."
)


@dataclass(frozen=True)
class ReadOptions:
    """`make_task`'s options for prompts of the user's own."""

    named: Named
    templates: Any
    encoding: str | None
    chat: bool
    system: str | None
    reply: str | None
    verbatim: bool
    metric: str | None
    first: bool
    skip: bool
    seed: int
    bos: bool
    date: date | None
    n_prompts: int | None


def load_table(given: Any, options: ReadOptions) -> Table:
    """Reads a file or Python objects. A string that names no file is a prompt."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not _is_prompt(given)):
        if not _exists(given):
            raise _unknown(os.fspath(given))
        given = TaskFile(name_as_text(Path(given).name), read_file(given, MAX_BYTES))
    if isinstance(given, TaskFile):
        templates = options.templates
        slots = {} if templates is None else slot_columns(read_templates(templates, False))
        return parse_table(*given, options.named, options.encoding, set(slots.values()))
    if options.encoding is not None:
        raise InputError("An encoding is for a task that is read from a file. Leave it out.")
    if isinstance(given, str):
        name = given.strip()
        return from_objects(repr(name if len(name) <= 60 else f"{name[:59]}…"), [given], {})
    return given if isinstance(given, Table) else from_objects("own task", given, options.named)


def user_task(model: Model, table: Table, options: ReadOptions) -> Task:
    """The metric follows from the columns that there are."""
    rows = _rows(model, table, options)
    prompts = (prompt for row in rows.rows for prompt in (row.clean, row.corrupt))
    asked = options.chat or options.system or options.reply
    chat = None
    if asked or any(isinstance(prompt, Messages) for prompt in prompts):
        chat = Chat(model, options.system, options.reply, options.verbatim, options.date)
    tokeniser = Tokeniser(model, options.bos, chat, options.verbatim, options.first)
    size, task = options.n_prompts or len(rows.rows), None
    # Rows that are skipped, or counted for an error, must all be tried. Otherwise a sample's do.
    if size < len(rows.rows) and not (options.skip or rows.problems):
        drawn = [rows.rows[at] for at in draw_rows(len(rows.rows), size, options.seed)]
        with suppress(OptionError, BadRow):
            task = _tokenised(tokeniser, rows, drawn, options, whole=rows.rows)
            task = as_drawn(task, len(rows.rows), options.seed)
    task = task or _tokenised(tokeniser, rows, rows.rows, options)
    if options.date and not task.date:
        raise InputError(
            f"The prompts of {task.name} are not in a chat template that asks for the date. "
            "Leave the date out."
        )
    typed = any(not isinstance(row.clean, tuple) for row in rows.rows)
    if typed and not rows.years and (named := rows.roles.get("answer_id")):
        check_ids_are_meant(model, task, named)
    templated = options.templates is not None or table.templates is not None
    return replace(task, seed=options.seed) if templated else task


def _tokenised(
    tokeniser: Tokeniser,
    rows: PromptTable,
    chosen: Sequence[Row],
    options: ReadOptions,
    whole: Sequence[Row] = (),
) -> Task:
    """If `chosen` is a sample, `whole` has all the rows, which settle what a task's rows share."""
    model, chat = tokeniser.model, tokeniser.chat
    digits = two_digit_tokens(model) if rows.years else ()
    kept, made, problems = [], [], list(rows.problems)
    for row in chosen:
        try:
            tokenised = tokeniser.tokenise(_with_year_answers(row, digits) if digits else row)
            for name in rows.asked:
                if isinstance(fault := tokenised.donors[name], BadRow):
                    raise fault
            if chat:
                tokeniser.preamble(row.clean)  # which the template may refuse
        except BadRow as error:
            problems.append(error.at(row.where))
        else:
            kept.append(row)
            made.append(tokenised)
    origins, whole = tuple(row.where for row in kept), whole or kept
    notes = skip_or_refuse(rows.source, problems, origins, options.skip) + rows.notes
    clean, corrupt, answers, wrong, positions, donors = zip(*made, strict=True)
    variables, left_out = gather_variables(origins, donors)
    labels, as_text = gather_labels([row.labels for row in kept])
    notes += (*left_out, *as_text, *_metric_notes(rows, options))
    start = model.vocabulary.start(options.bos)
    typed = (ids for ids, row in zip(clean, kept, strict=True) if not isinstance(row.clean, tuple))
    written = (each for row in kept for each in row.answer or () if isinstance(each, str))
    return Task(
        rows.source,
        clean,
        corrupt=corrupt if corrupt[0] else None,
        answers=answers if answers[0] else None,
        wrong=wrong if wrong[0] else None,
        metric=_default_metric(rows),
        first_scored=max(0, min(tokeniser.preamble(row.clean) for row in whole) - 1) if chat else 0,
        start_token=any([ids[0]] == start for ids in typed),
        positions=positions if any(row.positions for row in whole) else None,
        notes=(*notes, *(chat.notes() if chat else ())),
        origins=origins,
        skipped_rows=count_rows(problem.where for problem in problems),
        unread=rows.unread,
        variables=variables,
        labels=labels,
        chat=chat is not None,
        date=chat.date if chat else None,
        guessed_spaces=not options.verbatim and any(each[:1] != " " for each in written),
    )


def _rows(model: Model, table: Table, options: ReadOptions) -> PromptTable:
    if options.templates is None and table.templates is None:
        return read_rows(table, options.named, options.metric, options.verbatim)
    if options.templates is not None and table.templates is not None:
        raise InputError(f"{table.source} has templates of its own. Give no others with it.")
    given = table.templates if options.templates is None else options.templates
    return template_rows(
        table,
        read_templates(given, options.verbatim),
        {**table.named, **options.named},
        options.metric,
        options.verbatim,
        options.seed,
        partial(_identity, model.vocabulary, options.first),
    )


def _identity(vocabulary: Vocabulary, first: bool, answer: str | Ids) -> Hashable:
    """What the metric sees of an answer, near enough to tell two rows apart."""
    if isinstance(answer, tuple):
        return answer[:1] if first else answer
    ids = tokens_within_text(vocabulary, f" {answer.strip()}") if first else []
    return next((token for token in ids if vocabulary.piece(token) != " "), answer.strip())


def _default_metric(rows: PromptTable) -> str:
    first = rows.rows[0]
    if first.rival is not None:
        return "logit-difference"
    if first.answer is None:
        return "next-token"
    if first.wrong is None and not rows.years:
        return "log-probability"
    return "probability-difference" if rows.listed or rows.years else "logit-difference"


def _metric_notes(rows: PromptTable, options: ReadOptions) -> tuple[str, ...]:
    if RIVAL in rows.roles:
        return (_SENTENCES_NOTE,)
    if rows.years:
        return (f"{rows.roles['answer_id']} holds start years: any later year is right.",)
    single = all(len(row.answer or ()) == len(row.wrong or ()) == 1 for row in rows.rows)
    return (_LISTS_NOTE,) if rows.listed and single and options.metric is None else ()


def _with_year_answers(row: Row, digits: Ids) -> Row:
    year, *others = (int(number) for answer in row.answer or () for number in answer)
    if others or not (0 <= year <= 9999 and year % 100 < 99):
        raise BadRow(
            "an impossible start year",
            f"{year} is not a start year that a later one can follow in its century. Give its "
            "last two digits, from 0 to 98.",
        )
    later, earlier = (tuple(zip(ids)) for ids in later_and_earlier(digits, year % 100))
    return row._replace(answer=later, wrong=earlier)


def _is_prompt(text: str) -> bool:
    """Whether a string can be neither a file's path nor a built-in task's name, mistyped."""
    words = text.strip()
    if _exists(text) or _exists(words) or _nearest_task(words):
        return False
    if "\n" in words:
        return True
    folder, slash, _ = words.replace("\\", "/").partition("/")
    if _PATH.search(words.strip("\"'")) or (slash and folder and _exists(folder)):
        return False
    return not _ONE_NAME.fullmatch(words) or (not slash and any(map(is_unspaced_script, words)))


def _exists(path: Any) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (these never raise)


def _nearest_task(text: str) -> str | None:
    name = re.sub(r"[\W_]+", "-", text[:100].lower()).strip("-").removesuffix("-task")
    return next(iter(difflib.get_close_matches(name, TASKS, 1, 0.85)), None)


def _unknown(text: str) -> InputError:
    nearest = _nearest_task(text)
    return InputError(
        f"Unknown task {text[:200]!r}: there is no such file. "
        + (f"Did you mean {nearest}? " if nearest else "")
        + f"Give the path of a task file, or one of: {', '.join(TASKS)}. A prompt that looks like "
        "a name or a path goes in a file, or in Python, in a list."
    )
