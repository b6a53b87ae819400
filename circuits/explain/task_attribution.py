"""Each part's direct share of a task's metric, or of what the model predicts after each prompt.

A part writes to the logits, and its share is that, weighted by the metric's gradient at the logits.
A logit difference is linear in the logits, so there this is direct logit attribution, and exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.errors import InputError, check_choice
from circuits.core.parts import is_head
from circuits.core.progress import track
from circuits.core.results import Chart
from circuits.engine.layouts import Cells
from circuits.engine.loop import forward
from circuits.engine.weights import Linear, Norm, Unembedding
from circuits.explain import pooling, stream
from circuits.explain.pooling import TaskResult
from circuits.explain.tokens import find_token, token_readers
from circuits.models.model import Model
from circuits.tasks.batching import Batch, make_batches
from circuits.tasks.readout import Readout
from circuits.tasks.task import Task

TARGETS = ("metric", "prediction")
TOP_TOKENS = 10
_NEGLIGIBLE = 1e-3  # of the metric's size


@dataclass(frozen=True, eq=False, repr=False)
class TaskAttribution(TaskResult):
    """`explained` is each prompt's metric, or the logit of its token less the vocabulary's mean."""

    target: str
    parts: tuple[str, ...]
    shares: Float[Tensor, "part prompt"]
    explained: Float[Tensor, "prompt"]
    tokens: Int[Tensor, "prompt"] | None  # whose logits are explained, for a prediction
    top_ids: Int[Tensor, "prompt top"]  # predicted after each prompt's last token
    top_probabilities: Float[Tensor, "prompt top"]

    def __repr__(self) -> str:
        return f"<Attribution in {self.model} to {self._caption()}>"

    @property
    def quantity(self) -> str:
        """What the shares are of, in words."""
        if self.tokens is None:
            return f"the metric {self.task.metric}"
        if len(ids := self.tokens.unique()) > 1:
            return "the logit of each prompt's top token"
        return f"the logit of {self.vocabulary.piece(int(ids))!r}"

    @property
    def notes(self) -> tuple[str, ...]:
        missed = (self.explained - self.shares.sum(0)).abs().max()
        if missed <= _NEGLIGIBLE * self.explained.abs().max().clamp(min=1):
            return ()
        return (
            "This metric is not linear in the logits, so the shares are to first order: each says "
            "how fast the metric falls as that part's direct output is scaled down. They do not "
            "add up to the metric.",
        )

    def frame(self, heads_only: bool = False) -> pd.DataFrame:
        """Each part's mean `share` over `n` prompts with its interval, greatest first."""
        table = pooling.ranked(pooling.means(self.shares, "share", part=self.parts), "share")
        return table[table["part"].map(is_head)].reset_index(drop=True) if heads_only else table

    def summary(self) -> pd.DataFrame:
        """What is explained, beside the sum of the shares: of all parts, and of the heads."""
        heads = self.shares[[is_head(part) for part in self.parts]]
        values = torch.stack([self.explained, self.shares.sum(0), heads.sum(0)])
        return pooling.means(values, "mean", quantity=[self.quantity, "all parts", "all heads"])

    def by_prompt(self, part: str) -> pd.DataFrame:
        """The prompts behind one part's mean, greatest share first."""
        share = self.shares[stream.part_index(self.parts, part)].numpy()
        return pooling.ranked(
            self._by_prompt(share=share, explained=self.explained.numpy()), "share"
        )

    def predictions(self) -> pd.DataFrame:
        """The model's ten top tokens after each prompt."""
        count = self.top_ids.shape[1]
        table = self._by_prompt().loc[lambda t: t.index.repeat(count)].reset_index(drop=True)
        ids = self.top_ids.flatten().tolist()
        columns = {"rank": table.index % count + 1, "id": ids, "token": self.vocabulary.pieces(ids)}
        return table.assign(**columns, probability=self.top_probabilities.flatten().numpy())

    def chart(self, heads_only: bool = False) -> Chart:
        """The parts whose shares are largest in size."""
        from circuits.charts.intervals import mean_bars

        return mean_bars(self.frame(heads_only), "part", "share", f"Shares of {self._caption()}")

    def head_chart(self) -> Chart:
        """Every head, by layer."""
        from circuits.charts.heatmaps import head_heatmap

        table = self.frame(heads_only=True).rename(columns={"part": "head"})
        return head_heatmap(table, "share", caption=f"Heads' shares of {self._caption()}")

    def _caption(self) -> str:
        return f"{self.quantity}, on {self.source}"


class _Reading(NamedTuple):
    """The linear map, of the final norm's output at some tokens, whose value is split."""

    weight: Float[Tensor, "cell d_model"]
    bias: Float[Tensor, "cell"]
    explained: Float[Tensor, "prompt"]


def pool_shares(
    model: Model, task: Task, target: str | None, token: str | int | None
) -> TaskAttribution:
    target = _choose_target(task, target, token)
    chosen = None if token is None else find_token(model.vocabulary, token)
    unembedding, found, rows = model.network.unembedding, [], []
    by_metric = _metric_reader(unembedding) if target == "metric" else None
    batches = make_batches(model, task if by_metric else pooling.without_answers(task))
    for batch in track(batches, "Reading the prompts"):
        last = batch.cells(batch.last_tokens)
        cells = batch.read if by_metric else last
        done = forward(model.network, batch.tokens, partial(stream.LayerOutputs.of, at=cells))
        probabilities = unembedding(done.resid[last]).softmax(-1)[:, : model.vocabulary.size]
        top = probabilities.topk(min(TOP_TOKENS, model.vocabulary.size))
        tokens = top.indices[:, 0] if chosen is None else torch.full_like(last[0], chosen)
        normed = unembedding.norm(done.resid[cells])
        reading = by_metric(batch, normed) if by_metric else _read_logits(model, tokens, normed)
        parts = _split(model, batch, cells, done.captured, done.resid[cells], reading)
        columns = torch.stack(list(parts.values()), 1), reading.explained, tokens, *top
        found.append([column.cpu() for column in columns])
        rows += batch.rows
    order = torch.tensor(rows).argsort()
    shares, explained, tokens, values, ids = (torch.cat(x)[order] for x in zip(*found, strict=True))
    named = model.name, task, model.vocabulary, target, tuple(parts)
    return TaskAttribution(*named, shares.T, explained, None if by_metric else tokens, ids, values)


def _choose_target(task: Task, target: str | None, token: str | int | None) -> str:
    if target is None:
        bare = len(task) == 1 and task.metric == "next-token" and task.period is None
        return "prediction" if token is not None or bare or task.metric == "kl" else "metric"
    check_choice("target", target, TARGETS)
    if target == "metric" and token is not None:
        raise InputError("A token's logit is explained in place of the metric. Give one of them.")
    if target == "metric" and task.metric == "kl":
        raise InputError(
            "The metric kl is 0 on the model's own run, so no part has a share of it. Use the "
            "target prediction, or another metric."
        )
    return target


def _metric_reader(unembedding: Unembedding) -> Callable[[Batch, Tensor], _Reading]:
    """A bias is taken as one more column, read by a constant 1, so that it too gets a gradient."""
    weight, bias = unembedding.linear.weight, unembedding.linear.bias
    width = weight.shape[1]
    whole = weight if bias is None else torch.cat([weight, bias[:, None].to(weight)], 1)
    unnormed = Unembedding(Norm(), Linear(whole), unembedding.cap)

    def read(batch: Batch, normed: Float[Tensor, "cell d_model"]) -> _Reading:
        inputs = torch.nn.functional.pad(normed, (0, whole.shape[1] - width), value=1.0)
        metric, gradient = Readout(batch, unnormed, inputs).gradient()
        return _Reading(gradient[:, :width], gradient[:, width:].sum(-1), metric)

    return read


def _read_logits(
    model: Model, tokens: Int[Tensor, "prompt"], normed: Float[Tensor, "prompt d_model"]
) -> _Reading:
    readers = token_readers(model.network.unembedding.linear, tokens, model.vocabulary.size)
    weight, bias = (both[:, 1] for both in readers)
    return _Reading(weight, bias, (weight * normed).sum(-1) + bias)


def _split(
    model: Model,
    batch: Batch,
    cells: Cells,
    layers: list[stream.LayerOutputs],
    final: Float[Tensor, "cell d_model"],
    reading: _Reading,
) -> dict[str, Float[Tensor, "prompt"]]:
    """Each part's share, summed over each prompt's cells."""
    network, norm = model.network, model.network.unembedding.norm
    directions = norm.fold(reading.weight) / norm.scale(final)

    def read(x: Tensor) -> Tensor:
        return torch.einsum("cd,cd->c", x, directions)

    parts = stream.embedding_parts(network, batch.tokens, read, cells)
    for outputs in layers:
        outputs.add_to(parts, network.block(outputs.layer).attention, read)
    if norm.bias is not None:
        stream.add_part(parts, stream.BIAS, reading.weight @ norm.bias)
    if network.unembedding.linear.bias is not None:
        stream.add_part(parts, stream.BIAS, reading.bias)
    names, owners = stream.in_order(parts), batch.owners[cells[0]]
    shares = torch.stack([parts[name] for name in names])
    sums = shares.new_zeros(len(names), len(batch)).index_add(1, owners, shares)
    return dict(zip(names, sums, strict=True))
