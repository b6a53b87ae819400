"""Where nodes and edges are drawn: layers as columns, ordered to cross little (Sugiyama's method).

An edge that spans several columns gets a lane of its own in each that it passes, so it never runs
behind a head that it does not touch. Edges from one writer share a lane until they part.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from circuits.core.parts import node_order
from circuits.graph.build import Graph, Key
from circuits.graph.queries import members

NODE_ROOM, LANE_ROOM = 42.0, 8.0  # the height that each takes, in pixels
_SWEEPS = 12

Slot = Hashable  # a node's name, or a lane as (writer, kind, column, direction)


@dataclass(frozen=True)
class Layout:
    depths: list[float]  # of each column
    nodes: dict[str, tuple[int, float]]  # column, and pixels from the top
    routes: dict[Key, list[tuple[int, float]]]  # from writer to reader, a point for each column
    height: float


def lay_out(graph: Graph) -> Layout:
    """The same graph always gets the same layout, whatever order it was built in."""
    order = {name: node_order(members(name, data)[0]) for name, data in graph.nodes(data=True)}
    depths = sorted({depth for depth, _ in order.values()})
    column: dict[Slot, int] = {
        name: depths.index(order[name][0]) for name in sorted(graph, key=lambda n: (order[n], n))
    }
    paths: dict[Key, list[Slot]] = {}
    for key in sorted(graph.edges(keys=True)):
        writer, reader, kind = key
        step = 1 if column[reader] >= column[writer] else -1  # merged nodes can point back
        between = range(column[writer] + step, column[reader], step)
        lanes = {(writer, kind, index, step): index for index in between}
        column.update(lanes)  # type: ignore[arg-type]
        paths[key] = [writer, *lanes, reader]
    links = list(dict.fromkeys(link for path in paths.values() for link in pairwise(path)))
    neighbours = defaultdict(list)
    for a, b in links:
        neighbours[a].append(b)
        neighbours[b].append(a)
    columns = [[slot for slot in column if column[slot] == i] for i in range(len(depths))]
    y = _place(columns, column, neighbours, links)
    top = min(y.values(), default=0.0) - NODE_ROOM / 2
    point = {slot: (column[slot], y[slot] - top) for slot in column}
    return Layout(
        depths,
        {name: point[name] for name in graph},
        {key: [point[slot] for slot in path] for key, path in paths.items()},
        max(y.values(), default=0.0) - top + NODE_ROOM / 2,
    )


def _place(
    columns: list[list[Slot]],
    column: dict[Slot, int],
    neighbours: dict[Slot, list[Slot]],
    links: list[tuple[Slot, Slot]],
) -> dict[Slot, float]:
    """Moves each slot towards its neighbours, to and fro, and keeps the best order seen."""
    y: dict[Slot, float] = {}
    for slots in columns:
        y |= _spread(slots, [0.0] * len(slots))

    def pull(slot: Slot, side: int) -> float:
        near = [y[other] for other in neighbours[slot] if side in (0, column[other] - column[slot])]
        return sum(near) / len(near) if near else y[slot]

    tried = []
    for sweep in range(_SWEEPS):
        side = 1 if sweep % 2 else -1
        for slots in columns[::-side]:
            slots.sort(key=lambda slot: pull(slot, side))
            y |= _spread(slots, [0.0] * len(slots))
        tried.append((_crossings(links, column, y), sweep, dict(y)))
    y = min(tried)[2]
    for slots in (columns + columns[::-1]) * 3:  # straighten, keeping that order
        slots.sort(key=y.__getitem__)
        y |= _spread(slots, [pull(slot, 0) for slot in slots])
    return y


def _spread(slots: list[Slot], wanted: list[float]) -> dict[Slot, float]:
    """Heights near those wanted, in this order and without overlap."""
    room = np.array([NODE_ROOM if isinstance(slot, str) else LANE_ROOM for slot in slots])
    stacked = room.cumsum() - room / 2
    shift = np.array(wanted) - stacked  # slots stay apart exactly when this never falls
    rising = (np.maximum.accumulate(shift) + np.minimum.accumulate(shift[::-1])[::-1]) / 2
    return dict(zip(slots, (stacked + rising).tolist(), strict=True))


def _crossings(
    links: list[tuple[Slot, Slot]], column: dict[Slot, int], y: dict[Slot, float]
) -> int:
    gaps = defaultdict(list)
    for link in links:
        left, right = sorted(link, key=column.__getitem__)
        gaps[column[left]].append((y[left], y[right]))
    ends = [np.array(pairs).T for pairs in gaps.values()]
    return sum(int(((a[:, None] < a) & (b[:, None] > b)).sum()) for a, b in ends)
