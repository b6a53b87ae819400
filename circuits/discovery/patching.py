"""Where a behaviour happens: activation patching, and the positions that carry one edge's effect.

Patching is causal tracing (Meng et al. 2022) with a corrupt prompt in place of noise: the model
runs on the corrupt prompt with one activation restored to its clean value.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.charts import style
from circuits.charts.discovery import edge_position_chart, position_chart
from circuits.charts.heatmaps import head_heatmap
from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.core.progress import Progress, portion, track
from circuits.discovery.bench import NO_DIFFERENCE
from circuits.discovery.edges import locate
from circuits.discovery.prompts import (
    ablated_run,
    check_fits,
    task_means,
    window_batches,
    window_span,
)
from circuits.engine.gated import Step, stage_change, stage_input
from circuits.engine.patching import after_stage, before_layer
from circuits.engine.recording import Recording, Stream, record
from circuits.engine.wiring import EdgeKey, Stage, Wiring
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.task import Task

DEFAULT_TOKENS = 48  # unless told, as many prompts are used as have this many window tokens
_RUN_TOKENS = 512  # run at once

T = TypeVar("T")
Effects = Float[Tensor, "row column prompt"]


@dataclass(frozen=True, eq=False, repr=False)
class Patching:
    by: str  # a site, or an edge's name
    table: pd.DataFrame
    rows: tuple[int, ...]  # the task's prompts that were averaged
    pieces: tuple[str, ...]  # the tokens of the first of them
    metric_clean: float
    metric_ablated: float  # on the corrupt prompts, or with every node at its mean

    def frame(self) -> pd.DataFrame:
        """`effect` is the change in the metric, and `share` is that over clean minus ablated."""
        return self.table.copy()

    def chart(self) -> style.Chart:
        if "layer" not in self.table and "head" not in self.table:
            return edge_position_chart(self.table, self.pieces)
        value = "effect" if self.table["share"].isna().any() else "share"
        scale = style.diverging(self.table[value].abs().max())
        title = {"share": "Share restored", "effect": "Effect"}[value]
        if "head" in self.table:
            return head_heatmap(self.table, value, scale, title)
        return position_chart(self.table, self.pieces, value, scale, title)

    def __repr__(self) -> str:
        return f"<Patching by {self.by}, over {len(self.rows)} prompts>"


class Pair:
    """One batch's clean and ablated runs."""

    def __init__(self, model: Model, batch: Batch, means: list[Tensor] | None) -> None:
        self.network, self.batch, self.wiring = model.network, batch, Wiring(model.network)
        self.ablated = ablated_run(model, batch, means)
        self.window = self.ablated.window
        self.clean = record(model.network, batch.tokens, self.window)

    def metric(self, final: Stream) -> Float[Tensor, "*run prompt"]:
        resid = final.new_zeros(*final.shape[:-2], *self.window.inside.shape, final.shape[-1])
        resid[..., self.window.inside, :] = final
        return self.batch.metric(self.network.unembedding, resid)

    def _chunks(self, runs: Tensor, progress: Progress) -> Iterator[Tensor]:
        return track(runs.split(max(1, _RUN_TOKENS // len(self.window))), progress, "Patching")

    def by_position(
        self,
        change: Stream,
        finish: Callable[[Stream], Stream],
        base: Recording,
        progress: Progress,
    ) -> Float[Tensor, "pos prompt"]:
        """The effect of the change at each position alone. It is 0 outside the window."""
        positions = self.window.positions.unique()
        effects = change.new_zeros(self.window.inside.shape[::-1])
        for chunk in self._chunks(positions, progress):
            alone = change * (self.window.positions == chunk[:, None])[..., None]
            effects[chunk] = self.metric(finish(alone))
        effects[positions] -= self.metric(base.final)
        return effects

    def restore(
        self, stage: Stage, site: str, progress: Progress
    ) -> Float[Tensor, "column prompt"]:
        network, clean, corrupt = self.network, self.clean, self.ablated
        finish = partial(after_stage, network, corrupt, stage)
        if site == "head":
            changes = clean.output(network, stage) - corrupt.output(network, stage)
            chunks = self._chunks(changes, progress)
            restored = torch.cat([self.metric(finish(chunk)) for chunk in chunks])
            return restored - self.metric(corrupt.final)
        if site == "residual":
            change = clean.resid(stage.layer) - corrupt.resid(stage.layer)
            finish = partial(before_layer, network, corrupt, stage.layer)
        else:
            change = (clean.output(network, stage) - corrupt.output(network, stage)).sum(0)
        return self.by_position(change, finish, corrupt, progress)

    def ablate(self, edge: EdgeKey, progress: Progress) -> Float[Tensor, "pos prompt"]:
        network, clean, wiring = self.network, self.clean, self.wiring
        reader, writer = locate(wiring, edge)
        change = self.ablated.resid(0) - clean.resid(0)
        for source in wiring.stages:
            if source.writers.start <= writer < source.writers.stop:
                outputs = self.ablated.output(network, source) - clean.output(network, source)
                change = outputs[writer - source.writers.start]
        stage = next(stage for stage in wiring.stages if reader < stage.readers.stop)
        if stage.part == "logits":
            return self.by_position(change, lambda alone: clean.final + alone, clean, progress)
        step = Step.single(stage, reader, change.device)

        def finish(alone: Stream) -> Stream:
            inputs = (stage_input(clean, stage) + alone).split(1)
            written = [stage_change(network, clean, step, each).sum(0) for each in inputs]
            return after_stage(network, clean, stage, torch.stack(written))

        return self.by_position(change, finish, clean, progress)


def patch(
    model: Model, task: Task, rows: list[int], by: str | EdgeKey, progress: Progress
) -> Patching:
    """`by` is a site to restore in the corrupt run, or an edge to ablate in the clean run."""
    used, part = task.take(rows), "mlp" if by == "mlp" else "heads"
    stages = [stage for stage in Wiring(model.network).stages if stage.part == part]
    if not stages:
        raise InputError(f"{model.name} has no MLPs. Patch the residual, attention or each head.")
    check_fits(model, used, keep_all=False)
    effects, ends = [], []
    means = task_means(model, task)
    for batch, share in _shares(window_batches(model, used), progress):
        pair = Pair(model, batch, means)
        if isinstance(by, str):
            layers = _shares(stages, share)
            effects.append(torch.stack([pair.restore(stage, by, own) for stage, own in layers]))
        else:
            effects.append(pair.ablate(by, share)[None])
        ends.append(pair.metric(torch.stack([pair.clean.final, pair.ablated.final])))
    clean, ablated = torch.cat(ends, -1).cpu().double().mean(-1).tolist()
    pieces = tuple(model.vocabulary.pieces(list(used.clean[0])))
    table = _table(torch.cat(effects, -1).cpu().double(), by, pieces, clean - ablated)
    name = by if isinstance(by, str) else ":".join(by)
    return Patching(name, table, tuple(rows), pieces, clean, ablated)


def choose_rows(task: Task, aligned: bool, prompt: int | None, most: int | None) -> list[int]:
    """The prompts to average, starting with `prompt`.

    Positions can be `aligned` only across prompts of one length that first differ from their pairs
    at one position. Without `prompt`, the largest such group is used.
    """
    shapes = [
        (len(task.clean[row]), window_span(task, row).start) if aligned else None
        for row in range(len(task))
    ]
    first = shapes.index(Counter(shapes).most_common(1)[0][0]) if prompt is None else prompt
    others = [row for row, shape in enumerate(shapes) if shape == shapes[first] and row != first]
    return [first, *others][: most or max(1, DEFAULT_TOKENS // len(window_span(task, first)))]


def _shares(items: list[T], progress: Progress) -> Iterator[tuple[T, Progress]]:
    for index, item in enumerate(items):
        yield item, portion(progress, index / len(items), (index + 1) / len(items))


def _table(
    effects: Effects, by: str | EdgeKey, pieces: tuple[str, ...], gap: float
) -> pd.DataFrame:
    cells = [(row, column) for row in range(len(effects)) for column in range(effects.shape[1])]
    if by == "head":
        table = pd.DataFrame({"head": [str(Node(*cell)) for cell in cells]})
    else:
        table = pd.DataFrame(cells, columns=["layer", "position"])
        table["token"] = [pieces[position] for _, position in cells]
    by_prompt = pd.DataFrame(effects.flatten(0, 1).numpy())
    table["effect"], table["stderr"] = by_prompt.mean(axis=1), by_prompt.sem(axis=1)
    table["share"] = table["effect"] / (gap if abs(gap) > NO_DIFFERENCE else float("nan"))
    return table if isinstance(by, str) else table.drop(columns="layer")
