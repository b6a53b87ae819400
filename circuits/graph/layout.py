"""Where nodes and edges are drawn, with layers as columns.

A small graph is routed: its nodes are ordered to cross little (Sugiyama's method). An edge that
spans several columns gets a lane of its own in each that it passes, so it never runs behind a head
that it does not touch. Edges from one writer share a lane until they part.

A large graph goes on a grid, where each head has a fixed place and edges are straight.
"""

import textwrap
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from circuits.core.parts import node_order
from circuits.graph.build import Graph, Key, Record
from circuits.graph.queries import members

MAX_ROUTED = 100  # edges
NODE_ROOM, LANE_ROOM, LINE_ROOM = 32.0, 7.0, 11.0  # heights in pixels; a line is a caption's
GRID_ROOM = NODE_ROOM + 2 * LINE_ROOM
_SWEEPS = 12

Slot = Hashable  # a node's name, or a lane as (writer, kind, column, direction)


@dataclass(frozen=True)
class Layout:
    depths: list[float]  # of each column
    nodes: dict[str, tuple[int, float]]  # column, and pixels from the top
    routes: dict[Key, list[tuple[int, float]]]  # from writer to reader, a point for each column
    height: float
    routed: bool = True


def caption(data: Record) -> list[str]:
    """The lines under a node: the user's name for it, or else its role."""
    return textwrap.wrap(str(data.get("name") or data.get("label") or "")[:500], 12, max_lines=8)


def lay_out(graph: Graph) -> Layout:
    """The same graph always gets the same layout, whatever order it was built in."""
    order = {name: node_order(members(name, data)[0]) for name, data in graph.nodes(data=True)}
    return (_routed if graph.number_of_edges() <= MAX_ROUTED else _on_grid)(graph, order)


def _on_grid(graph: Graph, order: dict[str, tuple[float, int]]) -> Layout:
    """Where the graph records its model's shape, a head stays put as edges come and go."""
    layers = range(min(graph.graph.get("n_layers", 0), 1000))
    depths = sorted({depth for depth, _ in order.values()} | set(layers))
    column = {depth: index for index, depth in enumerate(depths)}
    rows = max(min(graph.graph.get("n_heads", 1), 1000), *(1 + head for _, head in order.values()))
    nodes = {}
    for name, (depth, head) in order.items():
        row = head if depth >= 0 and depth % 1 == 0 else (rows - 1) / 2
        nodes[name] = column[depth], (row + 0.3) * GRID_ROOM
    routes = {key: [nodes[key[0]], nodes[key[1]]] for key in graph.edges(keys=True)}
    return Layout(depths, nodes, routes, rows * GRID_ROOM, routed=False)


def _routed(graph: Graph, order: dict[str, tuple[float, int]]) -> Layout:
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
    below = {name: LINE_ROOM * len(caption(data)) for name, data in graph.nodes(data=True)}
    room = {slot: NODE_ROOM + below[slot] if slot in below else LANE_ROOM for slot in column}
    y = _place(columns, column, neighbours, links, room)
    top = min((y[slot] - room[slot] / 2 for slot in y), default=0.0)
    point = {slot: (column[slot], y[slot] - top - below.get(slot, 0) / 2) for slot in column}
    return Layout(
        depths,
        {name: point[name] for name in graph},
        {key: [point[slot] for slot in path] for key, path in paths.items()},
        max((y[slot] + room[slot] / 2 for slot in y), default=0.0) - top,
    )


def _place(
    columns: list[list[Slot]],
    column: dict[Slot, int],
    neighbours: dict[Slot, list[Slot]],
    links: list[tuple[Slot, Slot]],
    room: dict[Slot, float],
) -> dict[Slot, float]:
    """Moves each slot towards its neighbours, to and fro, and keeps the best order seen."""
    y: dict[Slot, float] = {}
    for slots in columns:
        y |= _spread(slots, [0.0] * len(slots), room)

    def pull(slot: Slot, side: int) -> float:
        near = [y[other] for other in neighbours[slot] if side in (0, column[other] - column[slot])]
        return sum(near) / len(near) if near else y[slot]

    tried = []
    for sweep in range(_SWEEPS):
        side = 1 if sweep % 2 else -1
        for slots in columns[::-side]:
            slots.sort(key=lambda slot: pull(slot, side))
            y |= _spread(slots, [0.0] * len(slots), room)
        tried.append((_crossings(links, column, y), sweep, dict(y)))
    y = min(tried)[2]
    for slots in (columns + columns[::-1]) * 3:  # straighten, keeping that order
        slots.sort(key=y.__getitem__)
        y |= _spread(slots, [pull(slot, 0) for slot in slots], room)
    return y


def _spread(slots: list[Slot], wanted: list[float], rooms: dict[Slot, float]) -> dict[Slot, float]:
    """Heights near those wanted, in this order and without overlap."""
    room = np.array([rooms[slot] for slot in slots])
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
