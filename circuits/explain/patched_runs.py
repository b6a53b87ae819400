"""Many runs of a task, each with a few sites replaced at one position."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch, check_can_run_circuits
from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.parts import Edge, Node
from circuits.core.progress import track
from circuits.engine.edits import Site
from circuits.engine.layouts import Window
from circuits.engine.plan import Plan
from circuits.explain.pooling import Position
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.readout import Final, Readout

Groups = Sequence[Sequence[Site]]
"""What is replaced together, for each run."""
Positions = Sequence[Position | None]
"""None stands for all positions at once."""

Measure = Callable[[Readout, Final], Tensor]
"""What is read of each run. It keeps the runs' axes in front, and puts the prompts' last."""

_FEW_GROUPS = 4  # with more, a window for each named position repays its two forward passes


def patch_sites(
    experiment: Experiment,
    rows: Sequence[int],
    groups: Groups,
    positions: Positions,
    direction: str,
    ends: bool = False,
    measure: Measure = Readout.metric,
) -> Columns:
    """For the prompts in `rows`, in that order: the `effects` by group and position, and the metric
    at the `start`. With `ends`, also the metric of the clean and of the wholly ablated run.
    """
    model, task = experiment.model, experiment.task
    sites = [site for group in groups for site in group]
    writers = {site.writer if isinstance(site, Edge) else site for site in sites}
    nodes = [writer for writer in writers if isinstance(writer, Node)]
    apart = isinstance(positions[0], str) and len(groups) > _FEW_GROUPS
    spans = [[name] for name in positions] if apart else [positions]

    def patch(batch: Batch, plan: Plan) -> Columns:
        columns, readout = Columns(), None
        if ends:
            check_can_run_circuits(experiment, plan.token_bytes * plan.length)
            both = CircuitBatch(experiment, plan, batch)
            readout = both.readout
            columns["ends"] = readout.metric(both.read(torch.stack([both.clean, both.empty.resid])))
            del both  # and with it, two recorded runs
        patched, effects = batch.swap() if direction == "restore" else batch, []
        for run, masks in _runs(experiment, plan, patched, nodes, spans):
            readout = readout or run.readout
            columns["start"] = start = measure(readout, run.readout.clean)
            effects.append(_effects(run, partial(measure, readout), start, groups, masks))
        return columns | {"effects": torch.cat(effects, 1)}

    found = by_prompt(map_batches(model, task, patch, rows=rows))
    return {name: values[..., list(rows)] for name, values in found.items()}


def _runs(
    experiment: Experiment,
    plan: Plan,
    batch: Batch,
    writers: Sequence[Node],
    spans: Sequence[Positions],
) -> Iterator[tuple[BatchRun, list[Tensor]]]:
    """Each span of positions has a window that starts at it, since nothing earlier can change."""
    inside = experiment.window(batch)
    for span in track(spans):
        masks = [batch.at(position) for position in span]
        begun = torch.stack(masks).any(0)
        begun[batch.read] = True
        window = Window(inside & (begun.cumsum(1) > 0))
        yield experiment.prepare(plan, batch, writers, window), masks


def _effects(
    run: BatchRun,
    measure: Callable[[Final], Tensor],
    start: Float[Tensor, "*value prompt"],
    groups: Groups,
    masks: list[Tensor],
) -> Float[Tensor, "group position *value prompt"]:
    """It is 0 where nothing can differ, and NaN without the position."""
    inside = [run.layout.select(mask) & run.where for mask in masks]
    live = [index for index, mask in enumerate(inside) if mask.any()]
    effects = start.new_zeros(len(groups), len(masks), *start.shape)
    if live:
        runs = [dict.fromkeys(group, inside[index]) for group in groups for index in live]
        found = run.ablate_each(runs, lambda final: measure(run.read(final)))
        effects[:, live] = found.unflatten(0, (-1, len(live))) - start
    for index, mask in enumerate(masks):
        effects[:, index].masked_fill_(~mask[: len(run.batch)].any(1), torch.nan)
    return effects
