"""A user's own rows as a `Task` for one model."""

from dataclasses import replace

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.check import check_ids_are_meant
from circuits.tasks.encoding import Encoded, Encoder
from circuits.tasks.greater_than import later_and_earlier, two_digit_tokens
from circuits.tasks.rows import Row, Rows
from circuits.tasks.task import Task

_MOST_PROBLEMS = 6


def own_task(model: Model, rows: Rows, bos: bool, chat: bool, verbatim: bool) -> Task:
    """Tokenises every row. The metric follows from the columns that there are."""
    encoder = Encoder(model, bos, chat, verbatim)
    notes = rows.notes
    if rows.years:
        rows = replace(rows, rows=_with_year_answers(model, rows))
        notes += (f"{rows.roles['answer_id']} holds start years: any later year is right.",)
    clean, corrupt, answers, wrong = (
        column if column[0] is not None else None
        for column in zip(*_encode_all(encoder, rows), strict=True)
    )
    typed = any(isinstance(row.clean, str) for row in rows.rows)
    task = Task(
        rows.source,
        clean or (),
        corrupt,
        answers,
        wrong,
        _default_metric(rows),
        first_scored=max(0, encoder.preamble() - 1) if chat else 0,
        start_token=typed and bool(model.vocabulary.start(bos)),
        notes=notes,
    )
    if typed and not rows.years and (named := rows.roles.get("answer_id")):
        check_ids_are_meant(model, task, named)
    return task


def _default_metric(rows: Rows) -> str:
    first = rows.rows[0]
    if first.answer is None:
        return "next-token"
    if first.wrong is None:
        return "log-probability"
    return "probability-difference" if rows.listed or rows.years else "logit-difference"


def _with_year_answers(model: Model, rows: Rows) -> tuple[Row, ...]:
    digits = two_digit_tokens(model)
    expanded = []
    for row in rows.rows:
        year, *others = map(int, row.answer or ())
        if others or not (0 <= year <= 9999 and year % 100 < 99):
            raise InputError(
                f"{rows.source}, {row.where}: {year} is not a start year that a later one can "
                "follow in its century. Give its last two digits, from 0 to 98."
            )
        later, earlier = later_and_earlier(digits, year % 100)
        expanded.append(row._replace(answer=later, wrong=earlier))
    return tuple(expanded)


def _encode_all(encoder: Encoder, rows: Rows) -> list[Encoded]:
    """An error explains the first bad row and names the next few, to be mended in one go."""
    encoded, problems = [], []
    for row in rows.rows:
        try:
            encoded.append(encoder.encode(row))
        except InputError as error:
            problems.append((row.where, error))
            if len(problems) > _MOST_PROBLEMS:
                break
    if not problems:
        return encoded
    (where, first), others = problems[0], [where for where, _ in problems[1:_MOST_PROBLEMS]]
    more = " and more" if len(problems) > _MOST_PROBLEMS else ""
    also = f" Also look at {', '.join(others)}{more}." if others else ""
    raise InputError(f"{rows.source}, {where}: {first}{also}")
