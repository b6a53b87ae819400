"""The search for a figure, coarse to fine: from an order of nodes to boxes, and then to arrows."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from circuits.core.cache import cached
from circuits.core.computation_graph import Circuit, ComputationGraph, NodeGraph
from circuits.core.parts import EMBED, Part
from circuits.core.progress import portion
from circuits.discovery import arrows
from circuits.discovery.attribution import Attribution, attribute
from circuits.discovery.boxes import Boxes, Members, Purity
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.gates import node_budget
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import Options
from circuits.discovery.profiles import Profiles
from circuits.discovery.ranking import Ranking, as_circuit
from circuits.discovery.search import Found, Search, credit_of
from circuits.discovery.sizes import run_sizes
from circuits.graph.figure import Arrow, Figure

EDGE_POINTS = (0.0, 1 / 3, 2 / 3)
PURITIES = ((5.0, 0.3), (5.0, 0.02), (0.5, 0.01), (0.1, 0.01), (0.02, 0.002))  # ever coarser boxes
CYCLES_MAY_COST = 0.04  # of the quality: if leaving them out costs more, the boxes are too fine
ARROWS_MAY_COST = 0.1  # the same for the limit on arrows, once they have been learnt
NODES_PRICE = 0.1  # of the quality, for a whole budget of nodes
ARROW_PRICE, SLIGHT_PRICE = 0.002, 0.001  # for one arrow; and for one of its kinds, or a member
FAITHFUL = 0.1  # a circuit has not reached its target while its faithfulness is further from 1
BIAS_PRICE = 0.15  # of the quality, for a faithfulness that is off by 1 in the chosen figure
SLIGHT_KIND = 0.2  # of an arrow's attribution: a large figure is tried without smaller kinds
SMALL = 24  # members: a figure of no more can afford a run for each of its pieces


class Drawn(NamedTuple):
    figure: Figure
    scores: Attribution
    sizes: dict[int, Found]  # those that were tried, by their nodes


@dataclass(frozen=True)
class FigureSearch:
    """`learnt` is of nodes, and `choice` holds the prompts that decide what a figure can lose."""

    learnt: Search
    choice: Evaluator
    profiles: Profiles
    options: Options

    @property
    def node_graph(self) -> NodeGraph:
        assert isinstance(self.learnt.evaluator.full_graph, NodeGraph)
        return self.learnt.evaluator.full_graph

    def draft(self) -> Drawn:
        """From attributions alone, with no choice made by a run."""
        members, scores = self._members(self._first(node_budget(self.node_graph) // 2), (0.25,))
        boxes = members.merged(self.options.boxes)
        figure, _ = members.figure(members.rearranged(boxes, *self.options.limits, PURITIES[1]))
        figure = replace(figure, arrows=figure.arrows[: self.options.arrows])
        return Drawn(arrows.connected(self.node_graph.of_edges, figure), scores, {})

    def find(self) -> Drawn:
        judge, options = self.choice.of(self.node_graph.of_edges), self.options
        with portion(0, 0.15):
            by_node, nodes = self._enough_nodes()
        with portion(0.15, 0.25):
            members, scores = self._members(nodes)
        boxes, purities = members.merged(options.boxes), list(PURITIES)
        held = [part for part, box in zip(members.parts, boxes, strict=True) if box >= 0]
        whole = self.choice.judge(self.node_graph.circuit(held)).quality
        best: tuple[float, Figure, dict[Arrow, list[float]], dict[int, Found]] | None = None
        for stretch in ((0.25, 0.8), (0.8, 0.85)):
            boxes = self._coarse_enough(members, boxes, purities, judge, whole)
            figure, kinds = members.figure(boxes)
            with portion(*stretch):
                figure, sizes = self._learnt(figure, nodes, judge)
            quality = self._quality(judge, figure)
            if best is None or quality > best[0]:
                best = quality, figure, kinds, sizes
            if quality >= min(whole, by_node) - ARROWS_MAY_COST or not purities:
                break
            del purities[:-2]
        assert best is not None
        with portion(0.85, 1):
            return Drawn(self._thinned(best[1], best[2], members, judge), scores, best[3])

    def _first(self, count: int) -> Ranking:
        return next(iter(self.learnt.rankings.values()))[:count]

    def _enough_nodes(self) -> tuple[float, Ranking]:
        """The quality of the circuit of nodes that would be chosen, and half as many again."""
        most = min(4 * node_budget(self.node_graph) // 5, self.node_graph.n_edges)

        def circuit_of(size: int) -> tuple[str, Circuit]:
            return "", as_circuit(self.node_graph, self._first(size))

        def too_few(found: Mapping[int, Found]) -> bool:
            return self._chosen(found) != min(found)

        sizes = (math.ceil(most / 1.5**power) for power in range(8))
        found = run_sizes(circuit_of, self.choice, sizes, too_few)
        size = self._chosen(found)
        return found[size].metrics.quality, self._first(min(most, math.ceil(1.5 * size)))

    def _members(
        self, nodes: Ranking, points: Sequence[float] = EDGE_POINTS
    ) -> tuple[Members, Attribution]:
        graph = self.node_graph
        searched = self.learnt.evaluator.of(graph.of_edges)
        circuit = graph.edges_among(as_circuit(graph, nodes), searched.embedded)
        scores = attribute(searched, points, sampled=True, within=circuit)
        return Members.of(graph.of_edges, circuit, scores, self.profiles), scores

    def _coarse_enough(
        self, members: Members, boxes: Boxes, purities: list[Purity], judge: Evaluator, whole: float
    ) -> Boxes:
        """In a deep model, nodes of unlike traits feed each other in turn, and must share a box."""
        while purities:
            boxes = members.rearranged(boxes, *self.options.limits, purities.pop(0))
            if self._quality(judge, members.figure(boxes)[0]) >= whole - CYCLES_MAY_COST:
                break
        return boxes

    def _learnt(
        self, figure: Figure, nodes: Ranking, judge: Evaluator
    ) -> tuple[Figure, dict[int, Found]]:
        """With no more than the most arrows, and at the chosen one of some sizes."""
        graph, options = self.node_graph, self.options
        searched, steps = self.learnt.evaluator, options.steps - node_steps(options.steps)
        figure = replace(figure, arrows=figure.arrows[: 2 * options.arrows])
        held = {part for box in figure.boxes for part in box.parts}
        nodes = nodes[[graph.part(index) in held for index in nodes.tolist()]]

        def learn() -> dict:
            given = figure, nodes, credit_of(searched, self._effects(), nodes), options.arrows
            with portion(0, 0.8):
                return arrows.learn_arrows(searched.of(graph.of_edges), *given, steps)

        key = ["arrows", searched.experiment.cache_key(), len(searched.batches), repr(figure)]
        key += [nodes.tolist(), options.arrows, steps]
        orders = cached(key, learn, options.cache and searched.task.cacheable)
        first = orders["arrows"][: options.arrows].tolist()
        figure, figures = replace(figure, arrows=tuple(figure.arrows[x] for x in first)), {}
        for share in (0.6, 0.7, 0.8, 0.9, *[1.0] * (len(nodes) <= SMALL)):
            last = orders["nodes"][math.ceil(share * len(nodes)) :].tolist()
            smaller = arrows.without_members(figure, {*map(graph.part, last)})
            smaller = arrows.connected(graph.of_edges, smaller)
            figures[count_nodes(smaller)] = smaller

        def circuit_of(size: int) -> tuple[str, Circuit]:
            return "gates", arrows.figure_circuit(graph.of_edges, figures[size])

        with portion(0.8, 1):
            found = run_sizes(
                circuit_of, judge, [x for x in figures if x] or figures, self._reached
            )
        return figures[self._chosen(found, BIAS_PRICE)], found

    def _effects(self) -> Attribution:
        """For a head, its direct effect on the metric if that is larger than its attribution.

        Later heads make up for much of what one writes, and that hides it from the gradient.
        """
        scores, heads = self.learnt.scores, [node.is_head for node in self.node_graph.writers]
        sizes, direct = scores.metric.abs(), self.profiles.direct.nanmean(-1).nan_to_num().abs()
        sizes[:, 0, heads] = sizes[:, 0, heads].maximum(direct.T)
        return replace(scores, metric=sizes)

    def _thinned(
        self, figure: Figure, kinds: dict[Arrow, list[float]], members: Members, judge: Evaluator
    ) -> Figure:
        def quality(each: Figure) -> float:
            return self._quality(judge, arrows.connected(judge.full_graph, each))

        def without_arrows(each: Figure, gone: Collection[Arrow]) -> Figure:
            return replace(each, arrows=tuple(x for x in each.arrows if x not in gone))

        small = count_nodes(figure) <= SMALL
        runs, last = 2 * SMALL if small else 3, figure.arrows[::-1]
        with portion(0, 0.4):
            last = last if small else last[: len(last) // 2]
            figure = arrows.thinned(figure, last, without_arrows, quality, ARROW_PRICE, runs)
        left = {(x.source, x.target, kind) for x in figure.arrows for kind in x.kinds}
        shares = {
            (x.source, x.target, kind): size / sum(own)
            for x, own in kinds.items()
            for kind, size in zip(x.kinds, own, strict=True)
            if small or size < SLIGHT_KIND * sum(own)
        }
        with portion(0.4, 0.8):
            inputs = sorted((x for x in shares if x in left), key=shares.__getitem__)
            figure = arrows.thinned(
                figure, inputs, arrows.without_inputs, quality, SLIGHT_PRICE, runs
            )
        held = {part for box in figure.boxes for part in box.parts}
        parts: list[Part] = [part for part in reversed(members.parts) if small and part in held]
        with portion(0.8, 1):
            figure = arrows.thinned(
                figure, parts, arrows.without_members, quality, SLIGHT_PRICE, runs
            )
        return arrows.connected(judge.full_graph, figure)

    def _quality(self, judge: Evaluator, figure: Figure) -> float:
        circuit = arrows.figure_circuit(judge.full_graph, figure)
        return judge.judge(circuit).quality if figure.arrows else -math.inf

    def _reached(self, found: Mapping[int, Found]) -> bool:
        return _reaches(found[max(found)].metrics, self.options.target)

    def _chosen(self, found: Mapping[int, Found], bias_price: float = 0.0) -> int:
        """The least size to reach the target, or else the largest that is worth its nodes."""
        price = NODES_PRICE / node_budget(self.node_graph)

        def worth(size: int) -> float:
            metrics = found[size].metrics
            bias = 0.0 if math.isnan(metrics.faithfulness) else abs(metrics.faithfulness - 1)
            return metrics.quality - price * size - bias_price * bias

        reaching = (x for x in found if _reaches(found[x].metrics, self.options.target))
        return min(reaching, default=max(found, key=worth))


def _reaches(metrics: CircuitMetrics, target: float) -> bool:
    unfaithful = abs(metrics.faithfulness - 1) > max(FAITHFUL, 1 - target)
    return metrics.kl_recovered >= target and not unfaithful


def node_steps(steps: int) -> int:
    """Of a figure's steps, those that order its nodes. The rest order the arrows too."""
    return math.ceil(4 * steps / 7)


def count_nodes(figure: Figure) -> int:
    return sum(node != EMBED for box in figure.boxes for node in box.members)


def figure_of(
    full_graph: ComputationGraph,
    circuit: Circuit,
    scores: Attribution,
    profiles: Profiles,
    options: Options,
) -> Figure:
    """Boxes for the nodes of a circuit of edges, and the largest of the arrows between them."""
    if not circuit.any():
        return Figure((), ())
    members = Members.of(full_graph, circuit, scores, profiles)
    boxes = members.merged(options.boxes, leave_out=False)
    figure, _ = members.figure(members.rearranged(boxes, *options.limits, PURITIES[0]))
    return replace(figure, arrows=figure.arrows[: options.arrows])
