"""What a report's picture and account show of its graph: boxes, arrows and the main path.

A report's figure is shown whole. A report with no `arrows` stored only groups and edges, far too
many to draw. Its outline is a selection that was never run, and so has no number of its own.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from circuits.core.errors import InputError
from circuits.core.parts import EMBED, Edge, Node
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import uses
from circuits.graph.figure import INPUTS, MOVING, OUTPUT, Figure

MAIN = 0.4  # of the strongest arrow into a box, for another to be on the main path too
MAIN_INPUT = 0.15  # which is enough for the strongest into one of its other inputs
MAIN_AT_ALL = 0.05  # of the figure's strongest arrow, below which neither is enough
_LEAST_LOSS = 0.012  # of KL recovered when a group is removed, for it to be selected
_LARGE_SHARE = 0.05  # of the heads' attribution: enough alone, as for heads that oppose the answer
_ARROWS_A_BOX = 2


@dataclass(frozen=True)
class Outline:
    groups: list[Record]
    arrows: list[Record]  # the strongest first
    drawn: Record | None  # the metrics of exactly these, if they were run
    names: list[str]  # the position of each of the example's tokens
    hidden: int = 0  # groups that a selection leaves out

    @classmethod
    def of(cls, graph: Graph, whole: bool = False, named: list[str] | None = None) -> "Outline":
        """A selection has the groups that matter and those `named`, or with `whole` all."""
        about = graph.graph
        if "arrows" in about:
            _check(about["groups"], about["arrows"])
            arrows = _by_strength(about["arrows"])
            return cls(about["groups"], arrows, about.get("drawn"), about["example"]["names"])
        every = about["groups"]
        groups = [g for g in every if whole or g["id"] in (named or ()) or _matters(g, every)]
        inputs = [
            {"id": f"embed@{at}", "name": f"Token {at}", "at": at, "members": [str(EMBED)]}
            for at in about["positions"]
        ]
        arrows = _strongest(_arrows(graph, groups + inputs), _ARROWS_A_BOX * len(groups))
        inputs = [box for box in inputs if any(arrow["source"] == box["id"] for arrow in arrows)]
        return cls(
            groups + inputs, arrows, None, about["example"]["names"], len(every) - len(groups)
        )

    @cached_property
    def by_id(self) -> dict[str, Record]:
        return {group["id"]: group for group in self.groups}

    def into(self, box: str) -> list[Record]:
        return [arrow for arrow in self.arrows if arrow["target"] == box]

    def out_of(self, box: str) -> list[Record]:
        return [arrow for arrow in self.arrows if arrow["source"] == box]

    @cached_property
    def main_path(self) -> list[Record]:
        """Down from the logits, the strong arrows into each box that such an arrow leaves."""
        found, reached = [], [OUTPUT]
        for box in reached:
            arrows, served = self.into(box), set[str]()
            for arrow in arrows:
                least = MAIN if served.issuperset(arrow["kinds"]) else MAIN_INPUT
                least = max(least * weight_of(arrows[0]), MAIN_AT_ALL * weight_of(self.arrows[0]))
                if arrow is arrows[0] or weight_of(arrow) >= least:
                    found.append(arrow)
                    served.update(arrow["kinds"])
                    reached += [arrow["source"]] * (arrow["source"] not in reached)
        return found

    @cached_property
    def upward(self) -> nx.DiGraph:
        """The boxes and the logits, joined by all arrows but the weakest of any circle."""
        order = nx.DiGraph()
        order.add_nodes_from([*self.by_id, OUTPUT])
        for arrow in self.arrows:
            if not nx.has_path(order, arrow["target"], arrow["source"]):
                order.add_edge(arrow["source"], arrow["target"])
        order.add_edges_from((box, OUTPUT) for box in self.by_id)
        return order

    def in_order(self) -> list[Record]:
        """The groups from the input to the answer: each after those that feed it, else by depth."""
        depths = {
            name: (depth_of(group), [*self.names, group["at"]].index(group["at"]), name)
            for name, group in self.by_id.items()
        }
        names = nx.lexicographical_topological_sort(self.upward.subgraph(depths), depths.get)
        return [self.by_id[name] for name in names]


def arrow_id(arrow: Record) -> str:
    return f"{arrow['source']}:{arrow['target']}"


def weight_of(record: Record) -> float:
    return abs(record.get("weight") or 0.0)


def nodes_of(group: Record) -> list[Node]:
    return [Node.parse(name) for name in group["members"]]


def carried_by(record: Record) -> list[str]:
    """The variables of a box or arrow, with `some` before one that it carries far less of."""
    slight = record.get("carries_some", ())
    return [f"{'some ' * (name in slight)}{name}" for name in record.get("carries") or ()]


def is_input(group: Record) -> bool:
    """A box of the embedding and whatever works on it there, unless it is named for those."""
    return str(EMBED) in group["members"] and "attends" not in group and group.get("input", True)


def effect_on_answer(group: Record) -> int:
    """1 if it was found to write for the answer, −1 if against it, and else 0."""
    verb = str(group.get("writes")).split(" ")[0]
    return (verb in ("raises", "favours")) - (verb in ("lowers", "opposes"))


def depth_of(group: Record) -> float:
    """Members are listed by importance, and the first count most. The embedding is an input."""
    nodes = nodes_of(group)
    if EMBED in nodes:
        return EMBED.depth
    shares = [1 / rank for rank in range(1, len(nodes) + 1)]
    return sum(node.depth * share for node, share in zip(nodes, shares, strict=True)) / sum(shares)


def _check(groups: Any, arrows: Any) -> None:
    """A file's figure may have been changed by hand."""
    try:
        figure = Figure.of({"groups": groups, "arrows": arrows})
        ids = [box.id for box in figure.boxes if box.members and isinstance(box.at, str)]
        sound = len({*ids, OUTPUT}) == len(groups) + 1 and all(
            isinstance(x["name"], str) for x in groups
        )
        sound &= all(
            x.source in ids and x.target in {*ids, OUTPUT} - {x.source} and {*x.kinds} <= {*INPUTS}
            for x in figure.arrows
        )
    except (LookupError, TypeError):
        sound = False
    if not sound:
        raise InputError(
            "The report's figure is damaged: each group needs its own id, a name, a position and "
            "members, and each arrow must join two of them. Change a figure with edit, or --edit."
        )


def _by_strength(arrows: list[Record]) -> list[Record]:
    """Copies, the strongest first, whose `weight` is a share of the largest.

    The KL hardly sees an arrow that only chooses between two likely tokens. So an arrow is as
    strong as its own weight, or as the metric's fall without it, whichever share is greater.
    """
    falls = [max(0, -x["removed"]["metric"]["mean"]) if x.get("removed") else 0 for x in arrows]
    sizes = np.array([[*map(weight_of, arrows)], falls])
    shares = (sizes / sizes.max(1, initial=1e-9, keepdims=True)).max(0).tolist()
    weighed = (arrow | {"weight": share} for arrow, share in zip(arrows, shares, strict=True))
    return sorted(weighed, key=lambda arrow: -arrow["weight"])


def _matters(group: Record, groups: list[Record]) -> bool:
    """By its attribution, or by what the circuit was seen to lose without it."""
    share = group["weight"] / (sum(each["weight"] for each in groups if "attends" in each) or 1)
    loss = group["removed"]["kl_recovered"]["mean"] if "removed" in group else 0
    return abs(loss) >= _LEAST_LOSS or share >= _LARGE_SHARE


def _arrows(graph: Graph, groups: list[Record]) -> list[Record]:
    """The edges between these groups, gathered by their ends."""
    homes = {(name, group["at"]): group["id"] for group in groups for name in group["members"]}
    weights: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for edge, at, weight in uses(graph):
        writer, reader, kind = edge.key
        places = _read_for(graph, edge, at)
        for place in places:
            source = homes.get((writer, at))
            target = OUTPUT if reader == OUTPUT else homes.get((reader, place))
            if source and target and source != target:
                weights[source, target][kind] += weight / len(places)
    return [
        {"source": source, "target": target, "weight": sum(by_kind.values())}
        | {"kinds": [kind for kind in INPUTS if kind in by_kind], "carries": []}
        for (source, target), by_kind in weights.items()
    ]


def _read_for(graph: Graph, edge: Edge, at: str) -> list[str]:
    """The positions at which an edge's reader puts it to use.

    Keys and values serve the head's roles that attend there, or else all that come no earlier.
    """
    if edge.kind not in MOVING:
        return [at]
    roles, names = graph.nodes[str(edge.reader)]["roles"], graph.graph["example"]["names"]
    after = names[names.index(at) :] if at in names else names
    later = [role for role in roles if role["at"] in after] or roles
    itself = [role for role in later if role["attends"] == "itself"]
    there = [x for x in later if at == (x["at"] if x in itself else x["attends"])]
    return [role["at"] for role in there or [x for x in later if x not in itself] or later]


def _strongest(arrows: list[Record], count: int) -> list[Record]:
    """Each box's strongest arrow in and out, and then the strongest of the rest."""
    arrows = sorted(arrows, key=lambda arrow: -arrow["weight"])
    needed = {arrow_id(x) for x in {arrow["target"]: arrow for arrow in arrows[::-1]}.values()}
    leaving = {arrow["source"]: arrow for arrow in arrows[::-1]}
    needed |= {arrow_id(x) for box, x in leaving.items() if not box.startswith(str(EMBED))}
    spare = [arrow_id(x) for x in arrows if arrow_id(x) not in needed][
        : max(0, count - len(needed))
    ]
    return [arrow for arrow in arrows if arrow_id(arrow) in {*needed, *spare}]
