"""Before any search: how a task's prompts tokenise, and whether the model can do the task."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import pandas as pd

from circuits.core.results import Result
from circuits.models.model import Model
from circuits.tasks.bad_rows import column_options, counted
from circuits.tasks.positions import token_names
from circuits.tasks.readers.columns import listing
from circuits.tasks.task import Task
from circuits.tasks.token_ids import tokens_of
from circuits.tasks.token_views import (
    describe,
    show,
    show_line_up,
)
from circuits.tasks.trial_run import REAL_PROBABILITY, other_joins, run_sample

SHARE_AHEAD = 0.75  # of prompts, with the right answer ahead of the wrong one
ANSWER_PROBABILITY = 0.05  # at the median prompt, where there is no wrong answer
UNLIKELY = 0.01  # at the median prompt, for a short answer that beats the wrong one
FAR_LIKELIER = 10  # times, for an answer with the space before it changed

_SHOWN_PAIRS = 5
_SHORT = 3  # tokens
_HIDDEN = ["relative", "right", "log_probability"]  # what `able` rests on, beside the table


@dataclass(frozen=True, repr=False)
class TaskCheck(Result):
    """`able` is a rule of thumb; `findings` gives the figures that it rests on.

    It is false where `unread` names columns that may hold answers, since those were not tried.
    """

    description: str
    able: bool
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    prompts: pd.DataFrame
    uneven_pairs: tuple[str, ...] = ()  # how the first few of unequal length line up
    unread: tuple[str, ...] = ()

    def frame(self) -> pd.DataFrame:
        """One row for each prompt that was run: its tokens, answers, metric and line-up."""
        return self.prompts.copy()

    def first_prompt(self) -> list[str]:
        """Its tokens, its answers', its positions, its pair's line-up, its donors and labels."""
        first = self.prompts.iloc[0]
        labels = {name: name for name in ("clean", "corrupt", "answer", "wrong")}
        labels |= {"model_says": "model says", "named_tokens": "positions", "lines_up": "lines up"}
        lines = [(labels[name], first[name]) for name in labels if name in first]
        for kind, _, name in (column.partition(":") for column in first.index if ":" in column):
            lines.append((kind, f"{name}: {first[f'{kind}:{name}']}".replace("\n", "\\n")))
        return [f"{label:11}{_middle_cut(text)}" for label, text in lines]

    def __repr__(self) -> str:
        return self.summary()

    def summary(self, flags: bool = False) -> str:
        """With `flags`, its advice is worded for the command line."""
        tokens = [f"  {line}" for line in self.first_prompt()]
        pairs = [f"  {line}" for line in self.uneven_pairs]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        if self.unread:
            warnings[0] = f"Warning: {unread_warning(self.unread, flags)}"
        return "\n".join([self.description, *tokens, *self.findings, *pairs, *warnings])


def check_task(model: Model, task: Task) -> TaskCheck:
    """Runs the model on the prompts, or on a sample of a large task."""
    prompts = run_sample(model, task)
    able, evidence = _judge(model, task, prompts)
    findings = [f"A sample of {len(prompts)} was run."] if len(prompts) < len(task) else []
    findings.append(evidence)
    warnings = [unread_problem(task.unread)] if task.unread else []
    if not able:
        spaces = " Check the answers' tokens, spaces included." if task.answers else ""
        warnings.append(f"The model does this task poorly, so a circuit may mean little.{spaces}")
    elif task.answers is not None:
        warnings += _unlikely_answers(task, prompts)
    if task.guessed_spaces and task.answers is not None:
        tried = task.take([number - 1 for number in prompts["prompt"]])
        warnings += _likelier_joins(model, tried, prompts)
        findings += _joined_digits(model, task)
    if task.corrupt is not None:
        drop = prompts["metric"] - prompts["metric_corrupt"]
        clean, corrupt = (_figure(prompts[name].mean()) for name in ("metric", "metric_corrupt"))
        findings.append(f"The metric is {clean} on clean prompts, {corrupt} on corrupt.")
        if drop.mean() <= (2 * drop.sem() if len(drop) > 1 else 0):
            warnings.append(
                "The corrupt prompts do not clearly lower the metric, and faithfulness divides "
                "by that gap. Corrupt what the answer depends on, or add prompts."
            )
    warnings += _nested_answers(task)
    findings += _missing_positions(task)
    count, pairs = _uneven_pairs(model, task)
    return TaskCheck(
        describe(task),
        able and not task.unread,
        (*findings, *count),
        tuple(warnings),
        prompts.drop(columns=_HIDDEN, errors="ignore"),
        pairs,
        task.unread,
    )


def unread_warning(columns: tuple[str, ...], flags: bool = False) -> str:
    """With the remedy for Python, or for the command line."""
    return (
        f"{unread_problem(columns)} If {columns[0]} holds them, give "
        f"{column_options('answer', columns[0])[flags]}. If there are none, choose the metric "
        "next-token."
    )


def _judge(model: Model, task: Task, prompts: pd.DataFrame) -> tuple[bool, str]:
    if task.answers is None:
        mean, chance = prompts["log_probability"].mean(), -math.log(model.vocabulary.size)
        evidence = f"The mean log-probability is {mean:.2f}; a blind guess gets {chance:.2f}."
        return bool(mean > chance / 2), evidence
    median, right = prompts["answer_probability"].median(), int(prompts["right"].sum())
    evidence = f"The right answer's median probability is {median:.2g}, and it"
    count = f"on {right} of {len(prompts)}."
    if task.wrong is None:
        return bool(median >= ANSWER_PROBABILITY), f"{evidence} is the model's first choice {count}"
    able = right >= SHARE_AHEAD * len(prompts) and prompts["relative"].median() >= REAL_PROBABILITY
    return bool(able), f"{evidence} beats the wrong one {count}"


def unread_problem(columns: tuple[str, ...]) -> str:
    unused = "this column is" if len(columns) == 1 else "these columns are"
    return (
        f"No answers were read, so only the prompts themselves are scored, yet {unused} filled "
        f"and not used: {listing(columns)}."
    )


def _unlikely_answers(task: Task, prompts: pd.DataFrame) -> Iterator[str]:
    """A long answer, such as the rest of a sentence, is improbable however right it is."""
    lengths = sorted(len(tokens_of(answers[0])) for answers in task.answers or ())
    short, median = lengths[len(lengths) // 2] <= _SHORT, prompts["answer_probability"].median()
    if (task.chat or short) and median < UNLIKELY:
        advice = "Give the reply its first words" if task.chat else "End the prompts"
        yield (
            f"The right answer beats the wrong one, but its median probability is only "
            f"{median:.2g}: the model would rather say something else, most often "
            f"{prompts['model_says'].mode()[0]}. A circuit would explain a preference, and not "
            f"what the model says. {advice} so that the answer comes next."
        )


def _likelier_joins(model: Model, tried: Task, prompts: pd.DataFrame) -> Iterator[str]:
    """The space before an answer is a guess, which the model can judge."""
    others = other_joins(model, tried)
    others["ours"] = prompts["answer_probability"]
    least = FAR_LIKELIER * others["ours"].clip(1 / model.vocabulary.size)  # than a blind guess too
    likelier = others[others["probability"] > least]
    if len(likelier):
        row, (written, probability, ours) = likelier.index[0], likelier.iloc[0]
        read = show(model.vocabulary, tried.clean[row][-1:]) + prompts["answer"][row]
        yield (
            f"In {len(likelier):,} of {counted(len(tried), 'prompt')} tried, the answer is far "
            f"likelier with the space before it changed. At {tried.origin(row)} it is read as "
            f"{read} (probability {ours:.2g}), and {written} has {probability:.2g}. To have a "
            "space, type one before the answer; to have none, read the prompts verbatim."
        )


def _joined_digits(model: Model, task: Task) -> Iterator[str]:
    """`in 19` goes on with 45, but `the number after 7` does not go on with 8."""
    piece = cache(model.vocabulary.piece)
    pairs = zip(task.clean, task.answers or (), strict=False)
    ends = [(prompt[-1], tokens_of(answers[0])[0]) for prompt, answers in pairs]
    rows = [
        at for at, (a, b) in enumerate(ends) if piece(a)[-1:].isdigit() and piece(b)[:1].isdigit()
    ]
    if rows:
        yield (
            f"In {len(rows):,} of {counted(len(task), 'prompt')} the answer continues a number, as "
            f"in {show(model.vocabulary, ends[rows[0]])}. For a new one, type a space before it."
        )


def _nested_answers(task: Task) -> list[str]:
    """Where one answer is the start of the other, no model can make the longer one win."""
    nested = [
        row
        for row, (right, wrong) in enumerate(
            zip(task.answers or (), task.wrong or (), strict=False)
        )
        if len(right) == len(wrong) == 1
        and all(a == b for a, b in zip(tokens_of(right[0]), tokens_of(wrong[0]), strict=False))
    ]
    if not nested:
        return []
    return [
        f"In {len(nested):,} of {counted(len(task), 'prompt')}, first at "
        f"{task.origin(nested[0])}, one answer is the start of the other, so the shorter always "
        "wins. Add the next word or mark to both."
    ]


def _missing_positions(task: Task) -> Iterator[str]:
    """An ablation at a position changes nothing in a prompt that has no token of that name."""
    given = dict.fromkeys(name for spans in task.positions or () for name, _ in spans)
    counts = Counter(
        name for row in range(len(task)) if given for name in {*token_names(task, row)}
    )
    if short := [f"{name} in {counts[name]:,}" for name in given if counts[name] < len(task)]:
        yield (
            f"Of {counted(len(task), 'prompt')}, some positions are only in a part: "
            f"{listing(short)}. A token has one name, and the last token's is END."
        )


def _uneven_pairs(model: Model, task: Task) -> tuple[list[str], tuple[str, ...]]:
    pairs = list(zip(task.clean, task.corrupt or (), strict=False))
    rows = [row for row, (clean, corrupt) in enumerate(pairs) if len(clean) != len(corrupt)]
    lines = tuple(
        f"{task.origin(row)}: {_middle_cut(show_line_up(model.vocabulary, *pairs[row]))}"
        for row in rows[:_SHOWN_PAIRS]
    )
    share = f"{len(rows):,} of {counted(len(task), 'pair')}"
    count = f"In {share} the lengths differ, and tokens are lined up."
    return [count] if rows else [], lines


def _figure(value: float) -> str:
    """Small values keep two digits, so that none shows as 0.000."""
    return f"{value + 0.0:.3f}" if abs(value) >= 0.01 or value == 0 else f"{value:.2g}"


def _middle_cut(text: str, most: int = 240) -> str:
    return text if len(text) <= most else f"{text[: most // 3]} … {text[-2 * most // 3 :]}"
