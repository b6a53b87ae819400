"""Before any search: how a task's prompts tokenise, and whether the model can do the task."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.results import Result
from circuits.engine.loop import forward
from circuits.engine.plan import Plan
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.positions import token_names
from circuits.tasks.readers.columns import listing
from circuits.tasks.readout import Readout
from circuits.tasks.task import Task
from circuits.tasks.token_ids import tokens_of
from circuits.tasks.token_views import (
    describe,
    donor_columns,
    label_columns,
    layout_columns,
    show,
    show_answers,
    show_line_up,
)

MOST_PROMPTS = 64
MOST_TOKENS = 4096
REAL_PROBABILITY = 1e-3  # of the model's first choice, at the median prompt
SHARE_AHEAD = 0.75  # of prompts, with the right answer ahead of the wrong one
ANSWER_PROBABILITY = 0.05  # at the median prompt, where there is no wrong answer

_SHOWN_PAIRS = 5
_LOGIT_ROWS = 256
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
        labels |= {"named_tokens": "positions", "lines_up": "lines up"}
        lines = [(labels[name], first[name]) for name in labels if name in first]
        for kind, _, name in (column.partition(":") for column in first.index if ":" in column):
            lines.append((kind, f"{name}: {first[f'{kind}:{name}']}".replace("\n", "\\n")))
        return [f"{label:11}{_middle_cut(text)}" for label, text in lines]

    def __repr__(self) -> str:
        tokens = [f"  {line}" for line in self.first_prompt()]
        pairs = [f"  {line}" for line in self.uneven_pairs]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        if self.unread:
            warnings[0] = f"Warning: {unread_warning(self.unread)}"
        return "\n".join([self.description, *tokens, *self.findings, *pairs, *warnings])


def check_task(model: Model, task: Task) -> TaskCheck:
    """Runs the model on the prompts, or on a sample of a large task."""
    prompts = _run_sample(model, task)
    able, evidence = _judge(model, task, prompts)
    findings = [f"A sample of {len(prompts)} was run."] if len(prompts) < len(task) else []
    findings.append(evidence)
    warnings = [unread_problem(task.unread)] if task.unread else []
    if not able:
        spaces = " Check the answers' tokens, spaces included." if task.answers else ""
        warnings.append(f"The model does this task poorly, so a circuit may mean little.{spaces}")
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


def unread_warning(columns: tuple[str, ...]) -> str:
    """With the remedy for the command line and for Python."""
    return (
        f"{unread_problem(columns)} If {columns[0]} holds them, give --column answer={columns[0]} "
        f"(columns={{'answer': {columns[0]!r}}}). If there are none, choose the metric next-token."
    )


def check_ids_are_meant(model: Model, task: Task, column: str) -> None:
    """Another tokenizer's ids, or years, are valid ids too; only the model can tell."""
    prompts = _run_sample(model, replace(task, corrupt=None))
    if prompts["relative"].median() >= REAL_PROBABILITY:
        return
    decoded = ", ".join(prompts["answer"].head(5))
    raise InputError(
        f"{task.name}: as token ids of {model.name}, the numbers in {column} are {decoded}, and "
        f"the model gives them no real probability (median "
        f"{prompts['answer_probability'].median():.1g}). They may be another tokenizer's ids: give "
        "the answers as text, in a column named answer. If they are start years, choose the "
        "greater-than metric."
    )


def gets_right(model: Model, task: Task) -> list[bool]:
    """Whether each prompt's answer beats the wrong one, or with none, is the model's choice."""
    right = [False] * len(task)
    plain = _plainly_judged(replace(task, corrupt=None))

    def work(batch: Batch, _: Plan) -> list[bool]:
        return _answered(model, batch, forward(model.network, batch.tokens).resid)["right"]

    label = "Finding the prompts it gets right"
    for batch, found in map_batches(model, plain, work, patterns=False, label=label):
        for row, value in zip(batch.rows, found, strict=True):
            right[row] = value
    return right


def _run_sample(model: Model, task: Task) -> pd.DataFrame:
    rows = task.sample_rows(min(MOST_PROMPTS, max(1, MOST_TOKENS // task.longest)))
    found = map_batches(
        model,
        task.take(rows),
        lambda batch, _: _run(model, batch),
        patterns=False,
        label="Trying the task",
    )
    frame = pd.concat([part for _, part in found]).sort_index()
    frame.insert(0, "prompt", [row + 1 for row in rows])
    return frame


def _run(model: Model, batch: Batch) -> pd.DataFrame:
    task, network, vocabulary = batch.task, model.network, model.vocabulary
    columns: dict[str, list] = {"clean": [show(vocabulary, ids) for ids in task.clean]}
    if task.corrupt is not None:
        columns["corrupt"] = [show(vocabulary, ids) for ids in task.corrupt]
    for name, answers in (("answer", task.answers), ("wrong", task.wrong)):
        columns |= {name: [show_answers(vocabulary, each) for each in answers]} if answers else {}
    resid = forward(network, batch.tokens).resid
    readout = Readout(batch, network.unembedding, resid[batch.read])
    columns["metric"] = readout.metric(readout.clean).tolist()
    if batch.corrupt is not None:
        corrupt = forward(network, batch.corrupt).resid[batch.swap().read]
        columns["metric_corrupt"] = readout.metric(corrupt).tolist()
    plain = Batch(_plainly_judged(batch.whole), batch.rows, batch.device)
    if task.answers is not None:
        columns |= _answered(model, plain, resid)
    elif task.metric == "next-token":
        columns["log_probability"] = columns["metric"]
    else:
        readout = Readout(plain, network.unembedding, resid[plain.read])
        columns["log_probability"] = readout.metric(readout.clean).tolist()
    columns |= layout_columns(vocabulary, task)
    return pd.DataFrame(
        columns | donor_columns(vocabulary, task) | label_columns(task), index=batch.rows
    )


def _plainly_judged(task: Task) -> Task:
    """Whether the model can do a task does not depend on the metric that ablations will use."""
    return replace(task, metric="log-probability" if task.answers else "next-token", function=None)


def _answered(
    model: Model, batch: Batch, resid: Float[Tensor, "sequence pos d_model"]
) -> dict[str, list[Any]]:
    task, unembedding, final = batch.task, model.network.unembedding, resid[batch.read]
    right, wrong = Readout(batch, unembedding, final).answer_log_probabilities(final)
    best: list[float] = []
    tops: list[int] = []
    for rows in final.split(_LOGIT_ROWS):
        values, tokens = unembedding(rows).log_softmax(-1).max(-1)
        best, tops = best + values.tolist(), tops + tokens.tolist()
    # An answer is the model's own choice if each of its tokens is, after the ones before.
    own = [side == 0 for _, side in batch.reading.slots]
    for row, token, slot in batch.reading.picks:
        own[slot] &= tops[row] == token
    chosen = {prompt for (prompt, _), hit in zip(batch.reading.slots, own, strict=True) if hit}
    last = batch.reading.rows(batch.last_tokens)
    lengths = right.new_tensor([len(tokens_of(answers[0])) for answers in task.answers or ()])
    per_token = right.maximum(wrong) / lengths
    return {
        "answer_probability": right.exp().tolist(),
        "model_says": [show(model.vocabulary, (tops[row],)) for row in last],
        "relative": (per_token - right.new_tensor([best[row] for row in last])).exp().tolist(),
        "right": (right > wrong).tolist()
        if task.wrong
        else [p in chosen for p in range(len(task))],
    }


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
        f"In {len(nested):,} of {len(task):,} prompts, first at {task.origin(nested[0])}, one "
        "answer is the start of the other, so the shorter always wins. Add the next word or mark "
        "to both."
    ]


def _missing_positions(task: Task) -> Iterator[str]:
    """An ablation at a position changes nothing in a prompt that has no token of that name."""
    given = dict.fromkeys(name for spans in task.positions or () for name, _ in spans)
    counts = Counter(
        name for row in range(len(task)) if given for name in {*token_names(task, row)}
    )
    if short := [f"{name} in {counts[name]:,}" for name in given if counts[name] < len(task)]:
        yield (
            f"Of the {len(task):,} prompts, some positions are only in a part: {listing(short)}. "
            "A token has one name, and the last token's is END."
        )


def _uneven_pairs(model: Model, task: Task) -> tuple[list[str], tuple[str, ...]]:
    pairs = list(zip(task.clean, task.corrupt or (), strict=False))
    rows = [row for row, (clean, corrupt) in enumerate(pairs) if len(clean) != len(corrupt)]
    lines = tuple(
        f"{task.origin(row)}: {_middle_cut(show_line_up(model.vocabulary, *pairs[row]))}"
        for row in rows[:_SHOWN_PAIRS]
    )
    count = f"In {len(rows):,} of {len(task):,} pairs the lengths differ, and tokens are lined up."
    return [count] if rows else [], lines


def _figure(value: float) -> str:
    """Small values keep two digits, so that none shows as 0.000."""
    return f"{value + 0.0:.3f}" if abs(value) >= 0.01 or value == 0 else f"{value:.2g}"


def _middle_cut(text: str, most: int = 240) -> str:
    return text if len(text) <= most else f"{text[: most // 3]} … {text[-2 * most // 3 :]}"
