"""The sweep's pass over every edge: its exact local effects, and an estimate of its task effect."""

from concurrent.futures import Executor
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.readers import final_gradient
from circuits.core.cache import Entry
from circuits.core.devices import wide
from circuits.core.parts import KINDS, all_heads
from circuits.core.progress import portion
from circuits.core.verdicts import Cutoffs
from circuits.engine.loop import backward
from circuits.engine.responses import Changes
from circuits.engine.sweep import layer_effects
from circuits.models.memory import check_memory
from circuits.scores.table import edge_mask

Sums = Float[Tensor, "4 writer reader kind"]
"""Over prompts: the two local effects, the estimate, and its square."""
Chosen = Bool[Tensor, "writer layer"]

NEAR = 0.02  # of the cut-off
_BYTES_A_CELL = 112  # two sets of sums, and the tables that are made from them


def estimate(
    experiment: Experiment,
    position: str | None,
    workers: Executor | None = None,
    only: Chosen | None = None,
) -> Entry:
    """The measured fields of a `Sweep` in which no edge has been run in full.

    With `only`, just those writers' edges into those layers are measured, and in float32.
    """
    arch, count = experiment.model.arch, len(experiment.task)
    heads = arch.n_layers * arch.n_heads
    what, needed = f"Sweeping the edges of {heads:,} heads", _BYTES_A_CELL * len(KINDS) * heads**2
    check_memory(needed, torch.device("cpu"), what, "Use verify on the edges that matter.")
    mask = edge_mask(arch.n_layers, arch.n_heads)
    sums, metrics = torch.zeros(4, *mask.shape, dtype=torch.float64), list[float]()
    writers = all_heads(arch.n_layers - 1, arch.n_heads)
    for _, (more, metric) in experiment.map(
        partial(_sums, position, only), writers, False, workers
    ):
        sums.add_(more)
        metrics.append(metric)
    pattern, output, effect, square = sums.div_(count).masked_fill_(~mask, torch.nan)
    variance = (square - effect**2).clamp(min=0) / (count - 1) if count > 1 else effect * torch.nan
    return {
        "metric_clean": sum(metrics) / count,
        "pattern_change": pattern.float(),
        "output_change": output.float(),
        "effect": effect.float(),
        "stderr": variance.sqrt().float(),
        "exact": torch.zeros_like(mask),
    }


def recompute_near_cutoff(
    experiment: Experiment,
    position: str | None,
    fast: Entry,
    cutoffs: Cutoffs,
    workers: Executor | None,
) -> Entry:
    """A fast estimate, with float32 values for the edges whose verdict rounding could change.

    An estimate confirms nothing, so the only cut-off that it can cross is the output change's.
    """
    near = (fast["output_change"] - cutoffs.output_change).abs() < NEAR * cutoffs.output_change
    if not near.any():
        return fast
    only = near.unflatten(1, (experiment.model.arch.n_layers, -1)).flatten(2).any(-1)
    again = estimate(experiment, position, workers, only)
    names = "pattern_change", "output_change", "effect", "stderr"
    return fast | {name: again[name].where(near, fast[name]) for name in names}


def _sums(position: str | None, only: Chosen | None, run: BatchRun) -> tuple[Sums, float]:
    """Of one batch, with the sum of its metric. They leave the device once, at the end."""
    model, batch, n, depth = run.model, run.batch, run.model.arch.n_heads, run.model.arch.n_layers
    fast = model.precision == "fast" and only is None
    changes = Changes.of(model.network, run.clean, run.replacement, run.mask(position))
    run.clean.heads.clear()  # the changes are all that is needed of either
    run.replacement.heads.clear()
    metric, gradient = final_gradient(run)
    sums = wide(gradient.new_zeros(())).new_zeros(4, depth * n, depth * n, len(KINDS))

    def done_above(layer: int) -> float:
        return 1 - layer * (layer + 1) / (depth * (depth - 1))

    network = model.network.in_fast_precision(heads=False) if fast else model.network
    for found in backward(network, run.clean.resids, gradient, stop=1):
        layer = found.state.layer
        writers = slice(layer * n) if only is None else only[:, layer].nonzero()[:, 0]
        if not len(some := changes[writers]):
            continue
        with portion(done_above(layer), done_above(layer - 1)):
            effects = layer_effects(found, some, batch.after_first, run.plan.scratch, fast)
        estimates = wide(run.readout.estimate(effects[2].movedim(0, -1)))
        local = wide(effects[:2, : len(batch)]).sum(1)
        task = torch.stack([estimates, estimates.square()]).sum(-1)
        sums[:, writers, layer * n : (layer + 1) * n] = torch.cat([local, task])
    return sums.cpu(), float(wide(metric).sum())
