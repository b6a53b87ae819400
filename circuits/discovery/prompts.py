"""Which prompts are held out, how they are batched, and which of their positions are run."""

import random

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.core.errors import UnsupportedModelError
from circuits.engine.recording import Recording, Window, mean_outputs, record
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.task import Task

BATCH_TOKENS = 100  # the window tokens in one step of the search


def split(task: Task, most: int, seed: int) -> tuple[Task, Task | None]:
    """(search, held out): a seeded half each, the odd one going to the search.

    Copies of a prompt stay together, so a task with one distinct prompt has none to hold out.
    Of more than `most` prompts, a sample is used.
    """
    rng = random.Random(int(seed))
    copies: dict[tuple[int, ...], list[int]] = {}
    for row in rng.sample(range(len(task)), min(most, len(task))):
        copies.setdefault(task.clean[row], []).append(row)
    groups = list(copies.values())
    search, held_out = (sorted(row for rows in groups[i::2] for row in rows) for i in (0, 1))
    return task.take(search), task.take(held_out) if held_out else None


def window_span(task: Task, row: int) -> range:
    """The positions that an ablation can change and the metric can notice, and all it reads."""
    clean = task.clean[row]
    scored = range(len(clean) - 1, len(clean))
    if task.metric == "next-token":
        scored = range(task.first_scored, len(clean) - 1)
    differs = 1
    if task.corrupt is not None:
        pairs = enumerate(zip(clean, task.corrupt[row], strict=True))
        differs = next((position for position, (a, b) in pairs if a != b), len(clean))
    return range(min(differs, scored.start), scored.stop)


def window_batches(model: Model, task: Task, tokens: int = BATCH_TOKENS) -> list[Batch]:
    """The prompts dealt into even batches of about `tokens` window tokens, so each is a sample."""
    task.batches(model)  # checks the ids and the length
    total = sum(len(window_span(task, row)) for row in range(len(task)))
    count = min(len(task), max(1, round(total / tokens)))
    groups = [list(range(first, len(task), count)) for first in range(count)]
    return [Batch(task.take(rows), rows, model.device) for rows in groups]


def ablated_run(model: Model, batch: Batch, means: list[Tensor] | None) -> Recording:
    inside: Bool[Tensor, "prompt pos"] = torch.zeros_like(batch.real)
    for row in range(len(batch.task)):
        span = window_span(batch.task, row)
        inside[row, span.start : span.stop] = True
    tokens = batch.tokens if batch.corrupt is None else batch.corrupt
    return record(model.network, tokens, Window(inside), means)


def task_means(model: Model, task: Task) -> list[Tensor] | None:
    """Each node's mean output over real positions after position 0. None for a task with pairs."""
    if task.corrupt is not None:
        return None
    return mean_outputs(
        record(model.network, batch.tokens, Window(batch.after_first))
        for batch in task.batches(model, max_tokens=512)
    )


def check_fits(model: Model, task: Task, keep_all: bool) -> None:
    """Refuses, before any work, a model that has no full graph or a task too large for memory."""
    arch, attention = model.arch, model.attention(0)
    if attention.post_norm.kind != "none" and attention.o.bias is not None:
        raise UnsupportedModelError(
            f"{model.name} adds a bias between its heads and the norm that follows them, so its "
            "layers are not sums of heads. Use another model."
        )
    spans = [len(window_span(task, row)) for row in range(len(task))]
    scored = sum(spans) if task.metric == "next-token" else len(task)
    stream = arch.n_layers * max(arch.d_model, arch.n_heads * arch.d_head)
    kept = stream * (6 * sum(spans) + 2 * task.longest * len(task)) + 2 * scored * arch.d_vocab
    if not keep_all:
        kept = kept * min(sum(spans), 2 * max(BATCH_TOKENS, *spans)) // sum(spans)
    token = 10 * arch.n_heads * stream + 2 * arch.n_layers * arch.n_heads * task.longest
    needed = 4 * (kept + max(BATCH_TOKENS, *spans) * (token + 4 * arch.d_vocab))
    what = f"Running circuits on these {len(task):,} prompts of up to {task.longest:,} tokens"
    check_memory(needed, model.device, what, "Use fewer or shorter prompts.")
