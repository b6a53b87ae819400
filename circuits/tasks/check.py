"""Before any search: how a task's prompts tokenise, and whether the model can do the task."""

import math
from dataclasses import dataclass, replace

import pandas as pd

from circuits.core.errors import InputError
from circuits.core.progress import Progress, silent, track
from circuits.engine.loop import forward
from circuits.models.model import Model
from circuits.tasks.batching import Batch, make_batches
from circuits.tasks.encoding import show
from circuits.tasks.readout import Readout
from circuits.tasks.task import Task

MOST_PROMPTS = 64
MOST_TOKENS = 4096
REAL_PROBABILITY = 1e-3  # of the model's first choice, at the median prompt
SHARE_AHEAD = 0.75  # of prompts, with the right answer ahead of the wrong one
ANSWER_PROBABILITY = 0.05  # at the median prompt, where there is no wrong answer

_SHOWN_ANSWERS = 4


@dataclass(frozen=True, repr=False)
class TaskCheck:
    """`able` is a rule of thumb; `findings` gives the figures that it rests on."""

    description: str
    able: bool
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    prompts: pd.DataFrame

    def frame(self) -> pd.DataFrame:
        """One row for each prompt that was run: its tokens, answers and metric."""
        return self.prompts.copy()

    def first_prompt(self) -> list[str]:
        """Its tokens and its answers', a line each."""
        first = self.prompts.iloc[0]
        parts = [name for name in ("clean", "corrupt", "answer", "wrong") if name in first]
        return [f"{name:8}{_middle_cut(first[name])}" for name in parts]

    def __repr__(self) -> str:
        tokens = [f"  {line}" for line in self.first_prompt()]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([self.description, *tokens, *self.findings, *warnings])


def describe(task: Task) -> str:
    """The task's size and metric, and how a user's table was read."""
    size = f"{len(task):,} prompt{'s' * (len(task) > 1)}"
    notes = getattr(task, "notes", ())
    return " ".join([f"{task.name}: {size}, judged by {task.metric}.", *notes])


def check_task(model: Model, task: Task, progress: Progress = silent) -> TaskCheck:
    """Runs the model on the prompts, or on an evenly spaced sample of a large task."""
    prompts = _run_sample(model, task, progress)
    able, evidence = _judge(model, task, prompts)
    findings = [f"A sample of {len(prompts)} was run."] if len(prompts) < len(task) else []
    findings.append(evidence)
    warnings = []
    if not able:
        spaces = " Check the answers' tokens, spaces included." if task.answers else ""
        warnings.append(f"The model does this task poorly, so a circuit may mean little.{spaces}")
    if task.corrupt is not None:
        drop = prompts["metric"] - prompts["metric_corrupt"]
        clean, corrupt = prompts["metric"].mean(), prompts["metric_corrupt"].mean()
        findings.append(f"The metric is {clean:.3f} on clean prompts, {corrupt:.3f} on corrupt.")
        if drop.mean() <= (2 * drop.sem() if len(drop) > 1 else 0):
            warnings.append(
                "The corrupt prompts do not clearly lower the metric, and faithfulness divides "
                "by that gap. Corrupt what the answer depends on, or add prompts."
            )
    shown = prompts.drop(columns="relative")
    return TaskCheck(describe(task), able, tuple(findings), tuple(warnings), shown)


def check_ids_are_meant(model: Model, task: Task, column: str) -> None:
    """Another tokenizer's ids, or years, are valid ids too; only the model can tell."""
    prompts = _run_sample(model, replace(task, corrupt=None), silent)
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


def _run_sample(model: Model, task: Task, progress: Progress) -> pd.DataFrame:
    count = min(len(task), MOST_PROMPTS, max(1, MOST_TOKENS // task.longest))
    rows = [index * len(task) // count for index in range(count)]
    batches = track(make_batches(model, task.take(rows)), progress, "Trying the task")
    frame = pd.concat([_run(model, batch) for batch in batches]).sort_index()
    frame.insert(0, "prompt", [row + 1 for row in rows])
    return frame


def _run(model: Model, batch: Batch) -> pd.DataFrame:
    task, network, vocabulary = batch.task, model.network, model.vocabulary
    columns: dict[str, list] = {
        name: [show(vocabulary, ids, most) for ids in column]
        for name, column, most in (
            ("clean", task.clean, None),
            ("corrupt", task.corrupt, None),
            ("answer", task.answers, _SHOWN_ANSWERS),
            ("wrong", task.wrong, _SHOWN_ANSWERS),
        )
        if column is not None
    }
    resid = forward(network, batch.tokens).resid
    readout = Readout(batch, network.unembedding, resid[batch.read])
    columns["metric"] = readout.metric(readout.clean).tolist()
    if batch.corrupt is not None:
        corrupt = forward(network, batch.corrupt).resid[batch.swap().read]
        columns["metric_corrupt"] = readout.metric(corrupt).tolist()
    columns["relative"] = [math.nan] * len(task)
    if task.answers is not None:
        logits = network.unembedding(resid[batch.cells(batch.last_tokens)])
        best, choices = logits.softmax(-1).cpu().max(-1)
        right, wrong = readout.answer_log_probabilities(readout.clean).exp().tolist()
        columns["answer_probability"] = right
        columns["model_says"] = [show(vocabulary, (token,)) for token in choices.tolist()]
        columns["relative"] = [
            max(pair) / top for *pair, top in zip(right, wrong, best.tolist(), strict=True)
        ]
    return pd.DataFrame(columns, index=batch.rows)


def _judge(model: Model, task: Task, prompts: pd.DataFrame) -> tuple[bool, str]:
    if task.answers is None:
        mean, chance = prompts["metric"].mean(), -math.log(model.vocabulary.size)
        evidence = f"The mean log-probability is {mean:.2f}; a blind guess gets {chance:.2f}."
        return bool(mean > chance / 2), evidence
    median = prompts["answer_probability"].median()
    evidence = f"The right answer's median probability is {median:.2g}"
    if task.wrong is None:
        return bool(median >= ANSWER_PROBABILITY), f"{evidence}."
    ahead = int((prompts["metric"] > 0).sum())
    able = ahead >= SHARE_AHEAD * len(prompts) and prompts["relative"].median() >= REAL_PROBABILITY
    return bool(able), f"{evidence}, and it beats the wrong one on {ahead} of {len(prompts)}."


def _middle_cut(text: str, most: int = 240) -> str:
    return text if len(text) <= most else f"{text[: most // 3]} … {text[-2 * most // 3 :]}"
