"""Learns one order of the shortlisted edges, or nodes, whose every prefix is a good circuit.

Each edge has a priority. A step draws a budget of edges, opens the gates of the highest
priorities until they add up to it, and lowers the KL from the model by moving the priorities near
the cut. Budgets cover all sizes, so nothing is tuned to one of them, and most steps run a small
circuit and are cheap. Everything stays on the model's device, and no step waits for a GPU.
"""

import math
from dataclasses import dataclass
from itertools import cycle

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.circuit import AnyRoute
from circuits.core.computation_graph import ComputationGraph, NodeGraph
from circuits.core.progress import portion, track
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import METRIC_WEIGHT
from circuits.discovery.ranking import Ranking, as_circuit
from circuits.discovery.sampled_kl import SampledKL, SampledLoss

PerCandidate = Float[Tensor, "candidate"]

LEARNING_RATE = 0.15
FULL_CREDIT = 300  # above this budget, an edge's credit shrinks as the KL's slopes do
LEAST_BUDGET = 64  # of nodes, for a model that has fewer
NEURONS_A_NODE = 3  # how many times larger a circuit of neurons may be
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over 0 to 1, from the first few on


@dataclass(frozen=True)
class Schedule:
    trust: float  # in the shortlist's order: a priority starts at this times minus its rank's log
    ramps: tuple[float, float]  # first and last: a gate opens over this much priority
    budgets: tuple[int, int]  # the least and, from a third of the way on, the greatest
    span: int = 150  # the least is at most the shortlist over this
    rate: float = LEARNING_RATE

    def budget(self, step: int, steps: int, count: int, wanted: int) -> float:
        """The first ones reach half of the shortlist, and all can pass the `wanted` size."""
        first = count / 2
        last = min(first, max(self.budgets[1], 1.5 * wanted))
        largest = first * (last / first) ** min(1, 3 * step / steps)
        smallest = min(largest, max(2.0, min(self.budgets[0], count / self.span)))
        return largest * (smallest / largest) ** (step * GOLDEN % 1)

    def ramp(self, done: float) -> float:
        return self.ramps[0] * (self.ramps[1] / self.ramps[0]) ** done


PLAIN = Schedule(trust=1.0, ramps=(2.0, 0.7), budgets=(10, 1500))
# Slopes by position are mostly noise from the prompts. A wide ramp lets more steps move each edge.
BY_POSITION = Schedule(trust=0.6, ramps=(2.5, 1.6), budgets=(40, 900))


def node_budget(full_graph: ComputationGraph) -> int:
    """As many (node, position) pairs as the model has nodes: more would be no explanation."""
    nodes = max(LEAST_BUDGET, len(getattr(full_graph, "of_edges", full_graph).writers) - 1)
    return nodes * (NEURONS_A_NODE if full_graph.unit == "neuron" else 1)


def schedule_of(full_graph: ComputationGraph) -> Schedule:
    if isinstance(full_graph, NodeGraph):
        most = node_budget(full_graph)
        return Schedule(trust=0.6, ramps=(2.5, 1.2), budgets=(most // 8, most), span=24)
    return PLAIN if full_graph.positions is None else BY_POSITION


class Priorities:
    """Of some candidates, which start in their given order."""

    def __init__(
        self, count: int, trust: float, device: torch.device, rate: float = LEARNING_RATE
    ) -> None:
        self._rate = rate
        self._values = -trust * torch.arange(1.0, count + 1, device=device).log()
        self._optimiser = torch.optim.Adam([self._values], betas=(0.7, 0.99), eps=1e-10, fused=True)

    def gates(self, budget: float, ramp: float) -> PerCandidate:
        return open_gates(self._values, budget, ramp)

    def step(self, gates: PerCandidate, slope: Tensor, credit: Tensor | float, done: float) -> None:
        self._values.grad = _within_budget(slope, credit, gates)
        self._optimiser.param_groups[0]["lr"] = self._rate * min(1, 2 * (1 - done))
        self._optimiser.step()

    def order(self) -> Ranking:
        return self._values.argsort(descending=True, stable=True).cpu()


def learn_order(
    evaluator: Evaluator,
    shortlist: Ranking,
    steps: int,
    wanted: int = 0,
    credit: PerCandidate | None = None,
    given: Schedule | None = None,
) -> Ranking:
    """The shortlist, reordered.

    `wanted` is a size that was asked for, and `credit` the KL recovered that each edge is worth in
    itself.
    """
    device, count = evaluator.experiment.model.device, len(shortlist)
    schedule, candidates = given or schedule_of(evaluator.full_graph), shortlist.to(device)
    worth = (torch.zeros(count) if credit is None else credit).to(device)
    route = fixed_route(evaluator, shortlist)

    def learn() -> Ranking:
        losses = step_losses(evaluator, steps, evaluator.full_graph.unit == "node")
        priorities = Priorities(count, schedule.trust, device, schedule.rate)
        for step in track(range(steps), "Learning gates"):
            budget = schedule.budget(step, steps, count, wanted)
            gates = priorities.gates(budget, schedule.ramp(step / steps))
            slope = loss_slope(evaluator, losses[step % len(losses)], route, candidates, gates)
            priorities.step(gates, slope, worth * min(1, FULL_CREDIT / budget), step / steps)
        return shortlist[priorities.order()]

    return evaluator.retrying(learn)


def learn_neurons(evaluator: Evaluator, pool: Ranking, steps: int, wanted: int) -> Ranking:
    """The pool, reordered in three rounds. It is too long for every gate to get a turn.

    Many neurons do like jobs, so what a small circuit lacks is often far down the first order. Each
    shut gate's slope in such circuits picks those to try again. The last round orders the leaders,
    whose gates the larger budgets always leave open.
    """
    most = max(wanted, node_budget(evaluator.full_graph))
    early_steps, last_steps = 3 * steps // 10, steps // 5

    def reorder(order: Ranking, count: int, steps: int, schedule: Schedule) -> Ranking:
        leading = learn_order(evaluator, order[:count], steps, given=schedule)
        return torch.cat([leading, order[count:]])

    early = Schedule(0.5, (2.0, 1.0), (most // 12, most), span=24, rate=0.25)
    with portion(0, 0.45):
        order, kept = reorder(pool, 6 * most, early_steps, early), most // 4

    def slopes() -> Tensor:
        on_device, route = order.to(evaluator.experiment.model.device), whole_route(evaluator, pool)
        sizes, total = (most // 6, most // 5, most // 3, most // 2), torch.zeros(len(order))
        for size, loss in zip(sizes, cycle(step_losses(evaluator, len(sizes), False))):
            gates = (torch.arange(len(order)) < size).to(on_device.device, torch.float32)
            slope = loss_slope(evaluator, loss, route, on_device, gates).cpu()
            total += slope / slope.abs().max().clamp(min=1e-30)
        return total

    wanting = order[kept:][evaluator.retrying(slopes)[kept:].argsort(stable=True)]
    in_turn = torch.stack([order[kept:], wanting], 1).flatten()
    order = order.new_tensor([*dict.fromkeys([*order[:kept].tolist(), *in_turn.tolist()])])
    late = Schedule(0.5, (1.2, 0.4), (most // 7, 3 * most // 5), span=4, rate=0.1)
    with portion(0.5, 0.9):
        order = reorder(order, 4 * most // 3, steps - early_steps - last_steps, late)
    last = Schedule(0.5, (1.2, 0.5), (most // 60, most // 10), span=12)
    with portion(0.9, 1):
        return reorder(order, most // 5, last_steps, last)


def step_losses(evaluator: Evaluator, steps: int, with_metric: bool) -> list[SampledKL]:
    """One for each batch that so many steps can use."""
    generator = torch.Generator(evaluator.experiment.model.device).manual_seed(0)
    batches, weight = evaluator.batches[:steps], METRIC_WEIGHT * evaluator.empty_kl
    if with_metric and evaluator.task.metric != "kl":
        return [SampledLoss(batch, generator, weight) for batch in batches]
    return [SampledKL(batch, generator) for batch in batches]


def fixed_route(evaluator: Evaluator, shortlist: Ranking) -> AnyRoute | None:
    """A CPU computes only what each step's open gates need. Asking a GPU which those are would
    stall it, so it computes all that the shortlist needs. The slopes are the same, except that
    where a pair's lengths differ, a node with no open input is run in place of being recorded.
    """
    on_cpu = evaluator.experiment.model.device.type == "cpu"
    return None if on_cpu else whole_route(evaluator, shortlist)


def whole_route(evaluator: Evaluator, shortlist: Ranking) -> AnyRoute:
    return evaluator.route(as_circuit(evaluator.full_graph, shortlist))


def open_gates(priority: PerCandidate, budget: float, ramp: float) -> PerCandidate:
    """Gates from 0 to 1 that rise with priority and add up to the budget."""
    low, width = priority.min() - ramp, priority.max() - priority.min() + ramp
    marks = torch.arange(1.0, 17, device=priority.device)[:, None]
    for _ in range(6):  # each round finds which sixteenth of the span holds the cut
        width = width / len(marks)
        totals = ((priority - low - marks * width) / ramp).clamp(0, 1).sum(1)
        low = low + width * (totals > budget).sum()
    return ((priority - low - width) / ramp).clamp(0, 1)


def loss_slope(
    evaluator: Evaluator,
    loss: SampledKL,
    route: AnyRoute | None,
    edges: Tensor,
    gates: PerCandidate,
) -> PerCandidate:
    """As a share of the empty circuit's KL."""
    matrix = gates.new_zeros(evaluator.full_graph.edges.shape)
    matrix.view(-1)[edges] = gates
    route = route or evaluator.route(matrix > 0)
    with torch.enable_grad():
        run = loss.batch.run(route, matrix)
        return run.gradient(loss(run.final()) / evaluator.empty_kl).view(-1)[edges].to(gates)


def _within_budget(
    slope: PerCandidate, credit: Tensor | float, gates: PerCandidate
) -> PerCandidate:
    """The priorities' gradient, at unit size so that all budgets count alike.

    Only half-open gates move, and opening one shuts the others a little.
    """
    moving = (gates > 0) & (gates < 1)
    count = moving.sum().clamp(min=1)
    relative = (slope - (slope * moving).sum() / count) * moving
    size = relative.abs().sum() / count
    return torch.where(size > 0, (relative - credit * moving) / size, 0.0)
