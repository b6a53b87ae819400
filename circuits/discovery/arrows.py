"""A figure as a circuit: its edges, one gate for each of its arrows, and what it can do without."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import EMBED, LOGITS, Part
from circuits.core.progress import track
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.gates import GOLDEN, Priorities, fixed_route, loss_slope, step_losses
from circuits.discovery.ranking import Ranking
from circuits.graph.figure import INPUTS, MOVING, OUTPUT, Arrow, Box, Figure

T = TypeVar("T")

KEPT = (0.55, 0.95)  # of the members, in the figures that are learnt and tried
RAMPS = (1.2, 0.6)


def figure_circuit(full_graph: ComputationGraph, figure: Figure) -> Circuit:
    """`Figure.pairs`, as a matrix."""
    circuit = full_graph.nothing()
    for arrow in (*_insides(figure), *figure.arrows):
        circuit.view(-1)[arrow_edges(full_graph, figure, arrow)] = True
    return circuit


def arrow_edges(full_graph: ComputationGraph, figure: Figure, arrow: Arrow) -> Ranking:
    """`Figure.under`, as indices into a flattened circuit."""
    source = figure.box(arrow.source)
    target = (
        Box(OUTPUT, source.at, (LOGITS,)) if arrow.target == OUTPUT else figure.box(arrow.target)
    )
    kinds = [kind for kind in arrow.kinds if kind in MOVING or source.at == target.at]
    inputs = (full_graph.reader_index.get((x, kind)) for x in target.members for kind in kinds)
    readers = torch.tensor([index for index in inputs if index is not None], dtype=torch.long)
    writers = torch.tensor([full_graph.writer_index[node] for node in source.members])
    at, (_, height, width) = (full_graph.positions or ()).index(source.at), full_graph.edges.shape
    cells = ((at * height + readers[:, None]) * width + writers).flatten()
    return cells[full_graph.edges.view(-1)[cells]]


def without_members(figure: Figure, parts: Collection[Part]) -> Figure:
    boxes = (
        replace(box, members=tuple(part.writer for part in box.parts if part not in parts))
        for box in figure.boxes
    )
    left = {box.id: box for box in boxes if box.members}
    arrows = (x for x in figure.arrows if x.source in left and x.target in (*left, OUTPUT))
    return Figure(tuple(left.values()), tuple(arrows))


def without_inputs(figure: Figure, inputs: Collection[tuple[str, str, str]]) -> Figure:
    """Each is a source, a target and a kind. An arrow that has no kind left is dropped."""
    arrows = (
        replace(x, kinds=tuple(k for k in x.kinds if (x.source, x.target, k) not in inputs))
        for x in figure.arrows
    )
    return replace(figure, arrows=tuple(arrow for arrow in arrows if arrow.kinds))


def connected(full_graph: ComputationGraph, figure: Figure) -> Figure:
    """Without the members and arrows that are on no path from the embedding to the logits."""
    while True:
        live = full_graph.connected(figure_circuit(full_graph, figure))
        written, names = live.any(1).tolist(), full_graph.positions or ()
        fed, read = ({getattr(x, end) for x in figure.arrows} for end in ("target", "source"))
        dead = {
            part
            for box in figure.boxes
            for part in box.parts
            if not written[names.index(box.at)][full_graph.writer_index[part.writer]]
            or box.id not in read
            or not (box.id in fed or EMBED in box.members)
        }
        empty = {
            (x.source, x.target, kind)
            for x in figure.arrows
            for kind in x.kinds
            if not live.view(-1)[arrow_edges(full_graph, figure, replace(x, kinds=(kind,)))].any()
        }
        if not dead and not empty:
            return figure
        figure = without_members(without_inputs(figure, empty), dead)


def learn_arrows(
    evaluator: Evaluator, figure: Figure, nodes: Ranking, credit: Tensor, most: int, steps: int
) -> dict[str, Ranking]:
    """Orders of the `nodes` and of the figure's `arrows`, which are learnt together.

    An edge's gate is its writer's times its arrow's, or its writer's alone inside a box. `nodes`
    index the (position, writer) matrix, and the embedding's gate is always open.
    """
    full_graph, device = evaluator.full_graph, evaluator.experiment.model.device
    under = [arrow_edges(full_graph, figure, x) for x in (*figure.arrows, *_insides(figure))]
    count, (n_positions, height, width) = len(figure.arrows), full_graph.edges.shape
    arrow_of = torch.cat([torch.full_like(x, min(n, count)) for n, x in enumerate(under)])
    edges, edge_of = torch.cat(under).unique(return_inverse=True)
    places = torch.full((n_positions * width,), len(nodes))
    places[nodes] = torch.arange(len(nodes))
    node_of, route = (
        places[edges // (height * width) * width + edges % width],
        fixed_route(evaluator, edges),
    )
    edges, edge_of, arrow_of, node_of, credit = (
        x.to(device) for x in (edges, edge_of, arrow_of, node_of, credit)
    )

    def edge_gates(members: Tensor, arrows: Tensor) -> Tensor:
        members, arrows = (torch.cat([x, x.new_ones(1)]) for x in (members, arrows))
        widest = arrows.new_zeros(len(edges)).scatter_reduce(
            0, edge_of, arrows[arrow_of], "amax", include_self=False
        )
        return widest * members[node_of]

    def learn() -> dict[str, Ranking]:
        losses = step_losses(evaluator, steps, with_metric=True)
        both = Priorities(len(nodes), 0.6, device), Priorities(count, 1.0, device)
        for step in track(range(steps), "Learning arrows"):
            done = step / steps
            ramp = RAMPS[0] * (RAMPS[1] / RAMPS[0]) ** done
            shares = (
                KEPT[1] - (KEPT[1] - KEPT[0]) * (step * GOLDEN % 1),
                1.05 - 0.3 * (step * 2**0.5 % 1),
            )
            budgets = shares[0] * len(nodes), min(shares[1] * most, 0.9 * count)
            gates = [x.gates(n, ramp).requires_grad_() for x, n in zip(both, budgets, strict=True)]
            with torch.enable_grad():
                opened = edge_gates(*gates)
                loss = losses[-1 - step % len(losses)]
                slope = loss_slope(evaluator, loss, route, edges, opened.detach())
                slopes = torch.autograd.grad(opened @ slope, gates)
            both[0].step(gates[0], slopes[0], credit, done)
            both[1].step(gates[1], slopes[1], 0.0, done)
        return {"nodes": nodes[both[0].order()], "arrows": both[1].order()}

    if not (len(nodes) and count):
        return {"nodes": nodes, "arrows": torch.arange(count)}
    return evaluator.retrying(learn)


def thinned(
    figure: Figure,
    pieces: Sequence[T],
    without: Callable[[Figure, Collection[T]], Figure],
    quality: Callable[[Figure], float],
    price: float,
    runs: int,
) -> Figure:
    """Without those of the `pieces` that add less than `price`, as far as so many runs can tell.

    They come slightest first, and are tried in bunches. A bunch that matters is halved.
    """
    waiting = _halves(pieces)
    for _ in track(range(runs), "Thinning the figure"):
        if waiting:
            bunch = waiting.pop(0)
            smaller = without(figure, bunch)
            if quality(smaller) >= quality(figure) - price * math.sqrt(len(bunch)):
                figure = smaller
            elif len(bunch) > 1:
                waiting[:0] = _halves(bunch)
    return figure


def _halves(pieces: Sequence[T]) -> list[Sequence[T]]:
    return [half for half in (pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]) if half]


def _insides(figure: Figure) -> Iterable[Arrow]:
    return (Arrow(box.id, box.id, INPUTS) for box in figure.boxes)
