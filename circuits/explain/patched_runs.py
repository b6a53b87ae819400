"""Many runs of a task, each with a few sites replaced at one position, and their prompts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch, check_can_run_circuits
from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.errors import InputError
from circuits.core.parts import Edge, Node
from circuits.core.progress import track
from circuits.engine.edits import Site
from circuits.engine.layouts import Window
from circuits.engine.plan import Plan
from circuits.explain.pooling import Position
from circuits.explain.sites import HEAD_SITES
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.positions import find_position, position_names, token_names
from circuits.tasks.readout import Final, Readout
from circuits.tasks.task import Task

Groups = Sequence[Sequence[Site]]
"""What is replaced together, for each run."""
Positions = Sequence[Position | None]
"""None stands for all positions at once."""

Measure = Callable[[Readout, Final], Tensor]
"""What is read of each run. It keeps the runs' axes in front, and puts the prompts' last."""

_FEW_GROUPS = 4  # with more, a window for each named position repays its memory
_LEAST_TOKENS = 48  # token by token, at least as many prompts are used as have this many to run
_LEAST_PROMPTS, _MOST_PROMPTS = 32, 1024  # the least is by named position
_QUICK_OPERATIONS = 1e11  # a second or two, within which more prompts are used


@dataclass(frozen=True)
class Sample:
    """Which prompts are patched, for so many groups of sites. It starts with any `prompt`."""

    experiment: Experiment
    groups: int
    prompt: int | None
    most: int | None
    seed: int

    def choose(
        self, by: str | Edge, positions: bool | str | Sequence[str] | None
    ) -> tuple[list[int], Positions]:
        """The prompts to average, and the positions to patch one at a time."""
        task, at_once = self.experiment.task, by in HEAD_SITES and not positions
        if by == "pattern" and positions:
            raise InputError("A pattern is patched whole. By position, patch Q or K.")
        rows = range(len(task))
        windows = self.experiment.window(Batch(task, rows, torch.device("cpu")))[: len(task)]
        shapes = list(zip(map(len, task.clean), windows.long().argmax(1).tolist(), strict=True))
        tokens, ragged = windows.sum(1), task.corrupt is not None and len(set(shapes)) > 1
        if positions or (self.prompt is None and (ragged or task.positions is not None)):
            return self._by_name(at_once, positions, int(tokens.max()))
        counts = Counter(shapes)
        usual = max(sorted(counts), key=counts.__getitem__)
        shape = usual if self.prompt is None else shapes[self.prompt]
        alike = [row for row in rows if at_once or shapes[row] == shape]
        size = max(int(tokens[row]) for row in rows if shapes[row] == shape)
        drawn = self._draw(alike, max(1, _LEAST_TOKENS // size), size * (1 if at_once else size))
        return drawn, [None] if at_once else list(range(shape[0]))

    def _by_name(
        self, at_once: bool, positions: bool | str | Sequence[str] | None, tokens: int
    ) -> tuple[list[int], Positions]:
        task = self.experiment.task
        if at_once:
            return self._draw(range(len(task)), _LEAST_PROMPTS, tokens), [None]
        names = position_names(task)
        if positions and positions is not True:
            given = [positions] if isinstance(positions, str) else positions
            names = list(dict.fromkeys(find_position(task, name) for name in given))
        having = [row for row in range(len(task)) if set(names) & set(token_names(task, row))]
        return self._draw(having, _LEAST_PROMPTS, tokens * len(names)), names

    def _draw(self, rows: Sequence[int], least: int, tokens: int) -> list[int]:
        """`tokens` are those that one prompt runs for one group, over all its positions."""
        task, arch = self.experiment.task, self.experiment.model.arch
        operations = 24 * arch.n_layers * arch.d_model**2 * tokens * self.groups
        most = self.most or max(least, min(_MOST_PROMPTS, int(_QUICK_OPERATIONS / operations)))
        first = [] if self.prompt is None else [self.prompt]
        others = set(rows) - set(first)
        drawn = [row for row in task.shuffled_rows(self.seed) if row in others]
        return first + sorted(drawn[: most - len(first)])


def sample_notes(task: Task, rows: Sequence[int], positions: Positions) -> tuple[str, ...]:
    found = position_names(task.take(rows))
    return tuple(
        f"No prompt in the sample has the position {name}. Ask for it alone, or for more prompts."
        for name in positions
        if isinstance(name, str) and name not in found
    )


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
        for run, masks in track(_runs(experiment, plan, patched, nodes, spans)):
            readout = readout or run.readout
            columns["start"] = start = measure(readout, run.readout.clean)
            effects.append(_effects(run, partial(measure, readout), start, groups, masks))
        return columns | {"effects": torch.cat(effects, 1)}

    def tokens(plan: Plan) -> int:
        """Each span keeps its own part of the clean run."""
        return replace(plan, budget=plan.budget // len(spans)).batch_tokens

    found = by_prompt(map_batches(model, task, patch, rows=rows, tokens=tokens))
    return {name: values[..., list(rows)] for name, values in found.items()}


def _runs(
    experiment: Experiment,
    plan: Plan,
    batch: Batch,
    writers: Sequence[Node],
    spans: Sequence[Positions],
) -> list[tuple[BatchRun, list[Tensor]]]:
    """Each span of positions has a window that starts at it, since nothing earlier can change."""
    inside = experiment.window(batch)
    masks, windows = [[batch.at(position) for position in span] for span in spans], []
    for each in masks:
        begun = torch.stack(each).any(0)
        begun[batch.read] = True
        windows.append(Window(inside & (begun.cumsum(1) > 0)))
    return list(zip(experiment.prepare_each(plan, batch, writers, windows), masks, strict=True))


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
