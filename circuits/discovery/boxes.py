"""Sorts the nodes of a circuit into boxes that each do one thing.

A node's *traits* say where it takes information from, what it does to the logits and how deep it
lies. Ward's method merges the nodes of one position whose traits are alike. Arrows may form no
cycle and are few, so members are then moved to where less of their attribution is left undrawn.
A box whose early and late heads do different things is then split. At the limit, two others merge
to make room for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import INTO, KINDS, Node, Part
from circuits.discovery.attribution import Attribution
from circuits.discovery.profiles import RELATIONS, Profiles
from circuits.graph.figure import INPUTS, OUTPUT, Arrow, Box, Figure

Boxes = Int[Tensor, "member"]
"""Each member's box, as a number. It is -1 for one that is left out."""

Purity = tuple[float, float]
"""How much the traits count of a head that moves information, and of any other member."""

ALIKE = 0.012  # boxes are merged, even below the limit, if that adds less to the traits' variance
WORTH_A_BOX = 0.06  # the cost that a split must save: as much as ALIKE, at the finest purity
LEAVING_OUT = 3.0  # a box, to meet the limit, costs as much as moving it this squared distance
_SLIGHT = 1e-7  # the attribution of an edge that has none, as where attention is saturated


@dataclass(frozen=True)
class Members:
    """The (node, position) pairs that write to some edge of a circuit, the most important first."""

    parts: list[Part]
    at: Int[Tensor, "member"]
    weights: Float[Tensor, "member"]  # roots of the attributions, so that slight nodes count too
    traits: Float[Tensor, "member trait"]
    flows: Float[
        Tensor, "kind reader member"
    ]  # shares of attribution; the last reader is the logits

    @classmethod
    def of(
        cls, full_graph: ComputationGraph, circuit: Circuit, scores: Attribution, profiles: Profiles
    ) -> "Members":
        sizes = (scores.sizes() / 2 + _SLIGHT) * circuit
        own = Attribution(*((x * circuit).sum(1) for x in (scores.metric, scores.kl))).sizes()
        cells = circuit.any(1).nonzero()
        at, index = cells[own[cells.unbind(1)].argsort(descending=True, stable=True)].unbind(1)
        names = profiles.positions
        nodes = [full_graph.writers[i] for i in index.tolist()]
        parts = [Part(node, names[p]) for node, p in zip(nodes, at.tolist(), strict=True)]
        weights = (own[at, index] + _SLIGHT).sqrt()
        weights /= weights.sum()
        looks = torch.zeros(len(parts), len(names) + len(RELATIONS))
        for row, (node, position) in enumerate(zip(nodes, at.tolist(), strict=True)):
            if node.is_head:
                found = profiles.looks(node, names[position])
                looks[row] = torch.tensor([found[x] for x in (*names, *RELATIONS)])
        flows = _flows(full_graph, sizes, nodes, at, index, looks[:, : len(names)])
        direct = flows[-1, -1] / flows.sum((0, 1)) * scores.metric[at, -1, index].sign()
        traits = _traits(nodes, at, weights, looks, flows, direct, full_graph.writers[-1].layer + 1)
        return cls(parts, at, weights, traits, flows)

    def merged(self, most: int, leave_out: bool = True) -> Boxes:
        """At most `most` boxes. Unless `leave_out`, members go only if the positions are more."""
        boxes, weights, centres = (
            torch.arange(len(self.at)),
            self.weights.clone(),
            self.traits.clone(),
        )
        apart = (self.at[:, None] != self.at) | torch.eye(len(boxes), dtype=torch.bool)
        while len(alive := boxes[boxes >= 0].unique()):
            own, crowded = weights[alive], len(alive) > most
            costs = own[:, None] * own / (own[:, None] + own)
            costs *= torch.cdist(centres[alive], centres[alive]).square()
            costs.masked_fill_(apart[alive][:, alive], torch.inf)
            if crowded and (leave_out or costs.isinf().all()):
                costs.diagonal().copy_(LEAVING_OUT * own)
            if not crowded and costs.min() > ALIKE:
                break
            one, other = alive[[*divmod(int(costs.argmin()), len(alive))]].tolist()
            boxes[boxes == other] = -1 if one == other else one
            total = weights[one] + weights[other]
            centres[one] = centres[one].lerp(centres[other], weights[other] / total)
            weights[one] = total
        return boxes

    def rearranged(self, boxes: Boxes, most: int, arrows: int, purity: Purity) -> Boxes:
        """Moves members, and merges or splits boxes, while that lowers the attribution which so
        many arrows leave undrawn, plus `purity` times the variance of the traits within boxes."""
        cost = partial(self._cost, arrows=arrows, purity=purity)

        def moved(boxes: Boxes) -> Boxes:
            return self._moved(boxes, arrows, purity)

        boxes = moved(boxes)
        while (merged := min([boxes, *self._merges(boxes)], key=cost)) is not boxes:
            boxes = moved(merged)
        while True:
            worth_it = cost(boxes) - WORTH_A_BOX
            split = moved(min(self._splits(boxes), key=cost, default=boxes))
            if cost(split) < worth_it and len(split[split >= 0].unique()) > most:
                split = moved(min(self._merges(split), key=cost, default=boxes))
            if cost(split) >= worth_it:
                return boxes
            boxes = split

    def _merges(self, boxes: Boxes) -> Iterator[Boxes]:
        """Each two boxes of one position as one."""
        place = {int(box): int(at) for box, at in zip(boxes, self.at, strict=True) if box >= 0}
        for one, other in combinations(place, 2):
            if place[one] == place[other]:
                yield boxes.where(boxes != other, one)

    def _splits(self, boxes: Boxes) -> Iterator[Boxes]:
        """Each box cut in two under each of its layers of heads. Such halves form no cycle."""
        depths = torch.tensor([float(part.writer.depth) for part in self.parts])
        heads = torch.tensor([part.writer.is_head for part in self.parts])
        for inside in (boxes == box for box in boxes[boxes >= 0].unique()):
            for cut in depths[inside & heads].unique():
                if (inside & (depths < cut)).any():
                    yield boxes.where(~inside | (depths < cut), boxes.max() + 1)

    def figure(self, boxes: Boxes) -> tuple[Figure, dict[Arrow, list[float]]]:
        """With every arrow that makes no cycle, the largest first; and the size of each's kinds."""
        inside = _one_hot(boxes)
        ids = [*(f"G{number}" for number in range(1, inside.shape[1])), OUTPUT]
        drawn = []
        for key, own in zip(ids[:-1], inside[:-1].T, strict=False):
            parts = [self.parts[row] for row in own.nonzero()[:, 0].tolist()]
            drawn.append(Box(key, parts[0].at or "", tuple(part.writer for part in parts)))
        between, sizes = inside.T @ self.flows @ inside[:-1], {}
        for target, source in _acyclic(between.sum(0).numpy()):
            own = dict(zip(INPUTS, between[:, target, source].tolist(), strict=True))
            arrow = Arrow(ids[source], ids[target], tuple(kind for kind in INPUTS if own[kind]))
            sizes[arrow] = [own[kind] for kind in arrow.kinds]
        return Figure(tuple(drawn), tuple(sizes)), sizes

    def _moved(self, boxes: Boxes, arrows: int, purity: Purity) -> Boxes:
        flows = self.flows.sum(0)
        for _ in range(4):
            inside, numbers = _one_hot(boxes), boxes[boxes >= 0].unique()
            undrawn, spread = (
                _undrawn(inside.T @ flows @ inside[:-1], arrows),
                self._spread(inside, purity),
            )
            elsewhere = (inside[:-1].T @ (self.at[:, None] == self.at).float() == 0).T
            for row in (boxes >= 0).nonzero()[:, 0].tolist():
                costs = undrawn @ (flows[row] @ inside[:-1]) + flows[:, row] @ inside @ undrawn
                costs = (costs + spread[row]).masked_fill(elsewhere[row], torch.inf)
                inside[row] = torch.arange(len(costs)) == costs.argmin()
            moved = numbers[inside[:-1].argmax(1)].where(boxes >= 0, -1)
            if torch.equal(moved, boxes):
                break
            boxes = moved
        return boxes

    def _cost(self, boxes: Boxes, arrows: int, purity: Purity) -> float:
        inside = _one_hot(boxes)
        between = inside.T @ self.flows.sum(0) @ inside[:-1]
        spread = (self._spread(inside, purity) * inside[:-1]).sum()
        return float((between * _undrawn(between, arrows)).sum() + spread)

    def _spread(
        self, inside: Float[Tensor, "reader box"], purity: Purity
    ) -> Float[Tensor, "member box"]:
        """What each member would add to the variance of each box."""
        weights = self.weights * torch.where(self.traits[:, 0] < 0.5, *purity)
        shares = inside[:-1].T * weights
        centres = shares @ self.traits / shares.sum(1, keepdim=True).clamp(min=1e-30)
        return weights[:, None] * torch.cdist(self.traits, centres).square()


def _one_hot(boxes: Boxes) -> Float[Tensor, "reader box"]:
    """The logits come last, in a box of their own."""
    inside = boxes[:, None] == boxes[boxes >= 0].unique()
    return torch.block_diag(inside.float(), torch.ones(1, 1))


def _acyclic(between: Float[np.ndarray, "box box"]) -> list[tuple[int, int]]:
    """(target, source), from the largest flow down, but for each that would close a cycle."""
    reaches, kept = np.eye(len(between), dtype=bool), []
    for cell in np.argsort(-between, axis=None, kind="stable")[: np.count_nonzero(between)]:
        target, source = divmod(int(cell), len(between))
        if not reaches[target, source]:
            reaches[reaches[:, source]] |= reaches[target]
            kept.append((target, source))
    return kept


def _undrawn(between: Float[Tensor, "box box"], arrows: int) -> Float[Tensor, "box box"]:
    """How much of each flow counts as lost. Learning partly makes up for those past the limit."""
    lost = 1 - np.eye(len(between), dtype=np.float32)
    for rank, cell in enumerate(_acyclic(between.numpy())):
        lost[cell] = 0.5 * (rank >= arrows)
    return torch.from_numpy(lost)


def _flows(
    full_graph: ComputationGraph,
    sizes: Float[Tensor, "position input writer"],
    nodes: list[Node],
    at: Int[Tensor, "member"],
    index: Int[Tensor, "member"],
    attention: Float[Tensor, "member position"],
) -> Float[Tensor, "kind reader member"]:
    """A head has one set of keys and values. They are shared out among the positions at which it
    is a member, by how much it writes there and attends to them."""
    written = sizes[at, :, index].T
    need = written.sum(0)[:, None] * (attention + _SLIGHT) * full_graph.precedes.T[at]
    need /= ((index[:, None] == index).float() @ need).clamp(min=1e-30)
    flows = torch.zeros(len(INPUTS), len(nodes) + 1, len(nodes))
    for (row, node), (number, kind) in product(enumerate(nodes), enumerate(INPUTS)):
        if (reader := full_graph.reader_index.get((node, kind))) is not None:
            share = at == at[row] if kind in (KINDS[0], INTO) else need[row, at]
            flows[number, row] = written[reader] * share
    flows[-1, -1] = written[-1]
    return flows


def _traits(
    nodes: list[Node],
    at: Int[Tensor, "member"],
    weights: Float[Tensor, "member"],
    looks: Float[Tensor, "member place"],
    flows: Float[Tensor, "kind reader member"],
    direct: Float[Tensor, "member"],
    n_layers: int,
) -> Float[Tensor, "member trait"]:
    """The first is how far a member works within its own token.

    `direct` is the share of its attribution that goes to the logits, signed by the metric's.
    """
    attention, relations = looks[:, : -len(RELATIONS)], looks[:, -len(RELATIONS) :]
    heads: Bool[Tensor, "member"] = torch.tensor([node.is_head for node in nodes])
    depth, rows = torch.tensor([float(node.depth) for node in nodes]), torch.arange(len(nodes))
    # A head takes information from where it attends, above all if the circuit feeds it there.
    fed = torch.zeros_like(attention).index_add_(1, at, flows[1:3, :-1].sum(0))
    sources = attention * (fed / flows[:, :-1].sum((0, 2))[:, None].clamp(min=1e-30) + 0.1)
    sources /= sources.sum(1, keepdim=True).clamp(min=1e-30)
    itself = sources[rows, at] * (relations[:, 0] / attention[rows, at].clamp(min=1e-30))
    sources[rows, at] -= itself
    local = itself.where(heads, 1.0)
    relations = relations[:, 1:] / attention.sum(1, keepdim=True).clamp(min=1e-30)
    # How much of what is moved into its position has been moved before it.
    beside, moving = at[:, None] == at, (1 - local) * weights
    after = ((beside & (depth[:, None] > depth)) * moving).sum(1)
    after /= (beside * (moving + 0.2 * weights)).sum(1)
    signs = 0.7 * direct.clamp(min=0), 1.5 * direct.clamp(max=0)
    others = *signs, 0.7 * depth / n_layers, 0.7 * after, 0.5 * heads
    return torch.cat([local[:, None], sources, 0.7 * relations, torch.stack(others, 1)], 1)
