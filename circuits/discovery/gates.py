"""Learns one order of the shortlisted edges whose every prefix is a good circuit.

Each edge has a priority. A step draws a budget of edges, opens the gates of the highest
priorities until they add up to it, and lowers the KL from the model by moving the priorities near
the cut. Budgets cover all sizes, so nothing is tuned to one of them, and most steps run a small
circuit and are cheap.
"""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch
from circuits.core.progress import Progress, silent, track
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.ranking import Ranking

PerCandidate = Float[Tensor, "candidate"]

FIRST_RAMP, LAST_RAMP = 2.0, 0.7
"""A gate goes from shut to open over this much priority. It narrows towards a real, hard cut."""
LEARNING_RATE = 0.15
BUDGET_RANGE = 150  # the largest budget over the smallest
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over 0 to 1, from the first few on


def learn_order(
    evaluator: Evaluator,
    shortlist: Ranking,
    steps: int,
    progress: Progress = silent,
    on_rough: Callable[[Ranking], None] = lambda order: None,
) -> Ranking:
    """The shortlist, reordered. Budgets reach half its length. `on_rough` gets an early order."""
    priority = -torch.arange(1.0, len(shortlist) + 1).log()
    optimiser = torch.optim.Adam([priority], betas=(0.7, 0.99), eps=1e-10)
    largest = len(shortlist) / 2
    smallest = min(largest, max(2.0, largest / BUDGET_RANGE))
    for step in track(range(steps), progress, "Learning gates"):
        budget = largest * (smallest / largest) ** (step * _GOLDEN % 1)
        ramp = FIRST_RAMP * (LAST_RAMP / FIRST_RAMP) ** (step / steps)
        gates = open_gates(priority, budget, ramp)
        slope = _kl_slope(
            evaluator, evaluator.batches[step % len(evaluator.batches)], shortlist, gates
        )
        priority.grad = _within_budget(slope, gates)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / steps))
        optimiser.step()
        if step == steps // 4:
            on_rough(shortlist[priority.argsort(descending=True, stable=True)])
    return shortlist[priority.argsort(descending=True, stable=True)]


def open_gates(priority: PerCandidate, budget: float, ramp: float) -> PerCandidate:
    """Gates from 0 to 1 that rise with priority and add up to the budget."""

    def gates(cut: float) -> PerCandidate:
        return ((priority - cut) / ramp).clamp(0, 1)

    low, high = float(priority.min()) - ramp, float(priority.max())
    return gates(_bisect(lambda cut: bool(gates(cut).sum() > budget), low, high))


def _bisect(too_low: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if too_low(middle) else (low, middle)
    return high


def _kl_slope(
    evaluator: Evaluator, batch: CircuitBatch, shortlist: Ranking, gates: PerCandidate
) -> PerCandidate:
    matrix = torch.zeros(evaluator.wiring.edges.shape)
    matrix.view(-1)[shortlist] = gates
    route = evaluator.route(matrix > 0)
    with torch.enable_grad():
        run = batch.run(route, matrix)
        kl = batch.readout.measure(batch.read(run.final()), kl=True).kl
        return run.gradient(kl.sum()).view(-1)[shortlist]


def _within_budget(slope: PerCandidate, gates: PerCandidate) -> PerCandidate:
    """The priorities' gradient, at unit size so that all budgets count alike.

    Only half-open gates move, and opening one shuts the others a little.
    """
    moving = (gates > 0) & (gates < 1)
    relative = torch.where(moving, slope - slope[moving].mean(), 0.0)
    size = relative.abs().sum() / moving.sum().clamp(min=1)
    return relative / size if size > 0 else relative
