"""Runs the model on a task as it stands, to see what it makes of the prompts and answers."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.engine.loop import forward
from circuits.engine.plan import Plan
from circuits.models.model import Model
from circuits.tasks.bad_rows import BadRow
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.readers.answers import AnswerEncoder
from circuits.tasks.readout import Readout
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Ids, as_answer, tokens_of
from circuits.tasks.token_views import (
    donor_columns,
    label_columns,
    layout_columns,
    show,
    show_answers,
)

MOST_PROMPTS = 64
MOST_TOKENS = 4096
REAL_PROBABILITY = 1e-3  # of the model's first choice, at the median prompt

_LOGIT_ROWS = 256


def check_ids_are_meant(model: Model, task: Task, column: str) -> None:
    """Another tokenizer's ids, or years, are valid ids too; only the model can tell."""
    prompts = run_sample(model, replace(task, corrupt=None))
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
    return _by_row(model, task, "right", "Finding the prompts it gets right")


def other_joins(model: Model, task: Task) -> pd.DataFrame:
    """By row: its first answer with the space before it changed, and its probability so."""
    encoder, found = AnswerEncoder(model, verbatim=True), dict[int, tuple[Ids, Ids]]()
    for row, (prompt, answers) in enumerate(zip(task.clean, task.answers or (), strict=False)):
        ours = prompt, tokens_of(answers[0])
        with suppress(BadRow):
            other = encoder.joined_otherwise(*ours)
            runs = len(other[0]) > 1 and other[1] and sum(map(len, other)) <= model.context
            found |= {row: other} if runs and other != ours and len(answers) == 1 else {}
    if not found:
        return pd.DataFrame({"written": [], "probability": []})
    prompts, others = zip(*found.values(), strict=True)
    joined = Task(task.name, prompts, answers=tuple((as_answer(ids),) for ids in others))
    probability = _by_row(model, joined, "answer_probability", "Trying the task")
    written = [show(model.vocabulary, a[-1:] + b) for a, b in zip(prompts, others, strict=True)]
    return pd.DataFrame({"written": written, "probability": probability}, index=list(found))


def _by_row(model: Model, task: Task, column: str, label: str) -> list[Any]:
    def work(batch: Batch, _: Plan) -> list[Any]:
        return _answered(model, batch, forward(model.network, batch.tokens).resid)[column]

    plain, values = _plainly_judged(replace(task, corrupt=None)), dict[int, Any]()
    for batch, found in map_batches(model, plain, work, patterns=False, label=label):
        values.update(zip(batch.rows, found, strict=True))
    return [values[row] for row in range(len(task))]


def run_sample(model: Model, task: Task) -> pd.DataFrame:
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
