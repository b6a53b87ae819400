"""A figure of boxes and arrows, and the circuit that it stands for.

A **box** is some nodes at one position, with every edge among them. An **arrow** is every edge from
one box into some inputs of another, or into the logits. A head has one set of keys and values, so a
head that is in two boxes reads in both whatever K or V arrows enter either.

A report's graph stores its figure in these records:

- `groups` has one for each box: `id`, `name`, `at`, `members` (the most important first), `role`,
  `weight` and `removed`. A box that is named for its heads also has `attends`, `attention` and
  `writes`. `embed` is a member like any other.
- `arrows` has one for each arrow: `source`, `target` (a group's id, or `logits`), `kinds`,
  `carries` (a list of variables), `weight` and `removed`.
- `weight` is a share of the attribution. `removed` holds the changes in `kl_recovered` and in the
  `metric` when the figure is run without that box or arrow, each as `mean` and `interval`. A box's
  also holds `metric_in_model`, for its removal from the whole model.
- `drawn` holds the metrics of exactly what is drawn, under the keys of the graph's own
  (`kl_recovered`, `agreement`, `faithfulness`, `intervals` and the rest). They are the graph's own,
  unless the report was asked for a number of edges.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from circuits.core.errors import InputError
from circuits.core.parts import INTO, KINDS, LOGITS, Edge, Node, Part
from circuits.graph.build import Record

OUTPUT = str(LOGITS)  # the target of an arrow into the logits
INPUTS = (*KINDS, INTO)
MOVING = ("K", "V")  # the inputs that can read another position


@dataclass(frozen=True)
class Box:
    id: str
    at: str
    members: tuple[Node, ...]

    @property
    def parts(self) -> list[Part]:
        return [Part(node, self.at) for node in self.members]

    def record(self) -> Record:
        return {"id": self.id, "at": self.at, "members": [str(node) for node in self.members]}


@dataclass(frozen=True)
class Arrow:
    source: str
    target: str
    kinds: tuple[str, ...]

    def record(self) -> Record:
        ends = {"source": self.source, "target": self.target}
        return ends | {"kinds": list(self.kinds), "carries": []}


@dataclass(frozen=True)
class Figure:
    boxes: tuple[Box, ...]
    arrows: tuple[Arrow, ...]

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "Figure":
        """From the `groups` and `arrows` of a graph's own record."""
        boxes = (
            Box(group["id"], group["at"], tuple(map(Node.parse, group["members"])))
            for group in about["groups"]
        )
        arrows = (Arrow(x["source"], x["target"], tuple(x["kinds"])) for x in about["arrows"])
        return cls(tuple(boxes), tuple(arrows))

    def record(self) -> Record:
        """`groups` and `arrows`, with nothing that is measured."""
        groups, arrows = ([each.record() for each in own] for own in (self.boxes, self.arrows))
        return {"groups": groups, "arrows": arrows}

    def box(self, key: str) -> Box:
        for box in self.boxes:
            if box.id == key:
                return box
        known = ", ".join(box.id for box in self.boxes)
        raise InputError(f"The figure has no box {key!r}. Its boxes are: {known}.")

    def pairs(self, parallel: bool = False) -> list[Part]:
        """Every (edge, position) pair that lies inside a box or under an arrow.

        `parallel` says that a layer's MLP runs beside its heads, and so cannot read them.
        """
        inside = (Arrow(box.id, box.id, INPUTS) for box in self.boxes)
        under = (self.under(arrow, parallel) for arrow in (*inside, *self.arrows))
        return list(dict.fromkeys(part for parts in under for part in parts))

    def under(self, arrow: Arrow, parallel: bool = False) -> Iterator[Part]:
        """The pairs that an arrow stands for. Each is at the position of the arrow's source."""
        source = self.box(arrow.source)
        target = Box(OUTPUT, source.at, (LOGITS,))
        target = target if arrow.target == OUTPUT else self.box(arrow.target)
        kinds = [kind for kind in arrow.kinds if kind in MOVING or source.at == target.at]
        for writer, reader, kind in product(source.members, target.members, kinds):
            beside = parallel and writer.layer == reader.layer
            if writer.depth < reader.depth and not beside and (kind in KINDS) == reader.is_head:
                yield Part(Edge(writer, reader, kind), source.at)
