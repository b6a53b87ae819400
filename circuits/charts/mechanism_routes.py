"""Arrows along the lines of a grid, round the boxes, and the places of their labels.

Each arrow takes the cheapest way, where a bend, a crossing and a crowded line all cost something.
Arrows from one box may leave it as one trunk, and branch later. No two others share a line, and
none ever joins another, so each arrowhead leads back to exactly one box.

Everything here is counted in grid steps, with `y` upward.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Point = tuple[int, int]
UP, RIGHT, DOWN, LEFT = _WAYS = range(4)
_STEPS = (0, 1), (1, 0), (0, -1), (-1, 0)
CLEAR = 2  # between a box and any line that passes it
_CORNER = 4  # of a box's top, kept free for its id

_MOST_BENDS, _MOST_ROUTED_TWICE = 6, 40
_BEND, _CROSSING, _BESIDE, _UNDER_A_LABEL, _ON_ANOTHER, _IN_A_BOX = 13, 12, 1.2, 25, 400, 1e6
_HIDES_A_LABEL = 60  # or a box, or an arrowhead
_TRUNK = 0.55  # the cost of a step that is shared, where a step of its own costs 1
_LEAVING = {UP: 0, RIGHT: 7, LEFT: 7, DOWN: 60}
_ENTERING = {UP: 0, RIGHT: 0, LEFT: 0, DOWN: 60}
_FROM_BELOW = 10  # for an arrow from an earlier column, which needs less height at the side


class Rect(NamedTuple):
    left: int
    bottom: int
    right: int
    top: int

    def cells(self, margin: int = 0) -> tuple[slice, slice]:
        """Its points in an array of (x, y)."""
        across = slice(max(0, self.left - margin), self.right + margin + 1)
        return across, slice(max(0, self.bottom - margin), self.top + margin + 1)


@dataclass(eq=False)
class Route:
    source: Rect
    target: Rect
    sizes: tuple[Point | None, Point | None]  # half of a label at its head, and of one anywhere
    says: str = ""  # in the second label. On a trunk, one serves all the arrows that say the same.
    leads: bool = False  # whether its label may stand on a trunk that slighter arrows share
    points: list[Point] = field(default_factory=list)  # every step, from border to border
    corners: list[Point] = field(default_factory=list)  # with its two ends
    labels: dict[int, Rect] = field(default_factory=dict)  # by their place in `sizes`
    anchor: Point = (0, 0)  # the point that its last label belongs to

    def last_run(self, way: int) -> int:
        """How far it must go straight at its end, to hold its head and its label."""
        return CLEAR + (1 + 2 * half[way in (UP, DOWN)] if (half := self.sizes[0]) else 0)

    def follow(self, points: list[Point]) -> None:
        ways = [None, *_ways(points), None]
        self.points, self.labels = points, {}
        self.corners = [point for n, point in enumerate(points) if ways[n] != ways[n + 1]]


def find_routes(routes: Sequence[Route], boxes: Sequence[Rect], size: Point) -> None:
    """Fills in each one's points and labels. The first get the straightest ways."""
    ground = np.ones(size)
    for box in boxes:
        ground[box.cells(CLEAR - 1)] = _IN_A_BOX
    trees = [
        [x for x in routes if x.source == box] for box in dict.fromkeys(x.source for x in routes)
    ]
    # The second time, each box's arrows see all the others.
    for batch in [routes, *trees * (len(routes) <= _MOST_ROUTED_TWICE)]:
        for route in batch:
            route.follow([])
        for route in batch:
            route.follow(_cheapest(route, routes, _costs(ground, routes)))
            _label(route, 0, routes, boxes, size)
    for which in (0, 1):
        for route in routes:
            _label(route, which, routes, boxes, size)


def in_use(
    routes: Sequence[Route], boxes: Sequence[Rect], size: Point
) -> tuple[np.ndarray, np.ndarray]:
    """The grid's columns and rows that a drawing needs. Any other can be cut out of it."""
    across, up = np.zeros(size[0], bool), np.zeros(size[1], bool)
    areas = [box.cells(1) for box in boxes]
    for route in routes:
        areas += [Rect(x, y, x, y).cells(0) for x, y in route.corners + route.points[-4:]]
        areas += [label.cells(0) for label in route.labels.values()]
    for xs, ys in areas:
        across[xs] = up[ys] = True
    return across, up


def _ways(points: list[Point]) -> list[int]:
    return [_STEPS.index((b[0] - a[0], b[1] - a[1])) for a, b in pairwise(points)]


def _costs(ground: np.ndarray, routes: Sequence[Route]) -> list[np.ndarray]:
    """For each way, the cost of a step onto each point."""
    upright, level, labels = (np.zeros(ground.shape) for _ in range(3))
    for route in routes:
        for (x0, y0), (x1, y1) in pairwise(route.corners):
            line = Rect(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))
            (upright if x0 == x1 else level)[line.cells()] = 1
        for label in route.labels.values():
            labels[label.cells()] = 1

    def cost(along: np.ndarray, across: np.ndarray, axis: int) -> np.ndarray:
        beside = np.roll(along, 1, axis) + np.roll(along, -1, axis)
        crowding = _ON_ANOTHER * along + _CROSSING * across + _BESIDE * beside
        return ground + crowding + _UNDER_A_LABEL * labels

    rising, sideways = cost(upright, level, 0), cost(level, upright, 1)
    return [rising, sideways, rising + 3, sideways]


def _ports(box: Rect, way: int, length: int = CLEAR) -> Iterator[tuple[list[Point], float]]:
    """Each straight line out of a side, from the border, with a cost for being off centre."""
    (dx, dy), upright = _STEPS[way], way in (UP, DOWN)
    low, high = (box.left, box.right) if upright else (box.bottom, box.top)
    border = (box.top, box.right, box.bottom, box.left)[way]
    for at in range(low + (_CORNER if way == UP else 1), high):
        x, y = (at, border) if upright else (border, at)
        line = [(x + n * dx, y + n * dy) for n in range(length + 1)]
        yield line, abs(at - (low + high) / 2) * 1.1


def _facing(array: np.ndarray, way: int) -> np.ndarray:
    """A view in which that way runs along the last axis."""
    return (array if way in (UP, DOWN) else array.T)[:, :: 1 if way in (UP, RIGHT) else -1]


def _cheapest(route: Route, routes: Sequence[Route], costs: list[np.ndarray]) -> list[Point]:
    """Each round allows one more bend. Along a line, the cheapest way is a running minimum."""
    starts = [np.full((4, *costs[0].shape), np.inf)]
    before: dict[tuple[int, int, int], list[Point]] = {}
    for way, points, cost in _beginnings(route, routes, costs):
        if cost < starts[0][way, *points[-1]]:
            starts[0][way, *points[-1]], before[way, *points[-1]] = cost, points
    sums = [_facing(costs[way], way).cumsum(1) for way in _WAYS]
    endings = [*_endings(route, costs)]
    ends = tuple(np.array([(way, *line[0]) for way, line, _ in endings]).T)
    tolls = np.array([cost for *_, cost in endings])
    moved, best = [], (np.inf, 0, 0)
    for bends in range(_MOST_BENDS + 1):
        moved.append(np.full_like(starts[0], np.inf))
        for way in _WAYS:
            least = np.minimum.accumulate(_facing(starts[-1][way], way) - sums[way], axis=1)
            _facing(moved[-1][way], way)[:, 1:] = sums[way][:, 1:] + least[:, :-1]
        totals = np.minimum(moved[-1][ends], starts[-1][ends]) + tolls
        best = min(best, (totals.min(), bends, int(totals.argmin())))
        # A bend follows a step, or else two would make a line turn back on itself.
        turning = moved[-1] if bends else np.minimum(moved[-1], starts[-1])
        turned = [np.minimum(turning[way], turning[way + 2]) + _BEND for way in (RIGHT, UP)]
        starts.append(np.stack(turned * 2))
        if bends >= 3 and best[0] < _ON_ANOTHER:
            break
    way, line, _ = endings[best[2]]
    path = line[::-1]
    for bends in range(best[1], -1, -1):
        (dx, dy), first = _STEPS[way], len(path) if 0 < bends < best[1] else -1
        while len(path) == first or starts[bends][way, *path[-1]] > moved[bends][way, *path[-1]]:
            path.append((path[-1][0] - dx, path[-1][1] - dy))
        if bends:
            came = np.minimum(
                moved[bends - 1][:, *path[-1]], starts[0][:, *path[-1]] if bends == 1 else np.inf
            )
            way = min((way + 1) % 4, (way + 3) % 4, key=came.__getitem__)
    return before[way, *path[-1]][:-1] + path[::-1]


def _beginnings(
    route: Route, routes: Sequence[Route], costs: list[np.ndarray]
) -> Iterator[tuple[int, list[Point], float]]:
    """Out of any side of its box, or off another arrow from that box, before its last run."""
    for way in _WAYS:
        for line, cost in _ports(route.source, way):
            yield way, line, cost + _LEAVING[way] + _taken(line, costs[way])
    for other in (other for other in routes if other.source == route.source):
        ways, cost = _ways(other.points), 0.0
        ways = ways[: -max(CLEAR + 1, other.last_run(ways[-1]))] if ways else []
        for n, way in enumerate(ways):
            cost += _TRUNK * (1 + _BEND * (way != ways[max(0, n - 1)]))
            if n + 1 >= CLEAR:
                yield way, other.points[: n + 2], cost


def _endings(route: Route, costs: list[np.ndarray]) -> Iterator[tuple[int, list[Point], float]]:
    """Into any side of its target."""
    half, tolls = route.sizes[0], dict(_ENTERING)
    if route.source.right < route.target.left:
        tolls[UP] = _FROM_BELOW
    for way in _WAYS:
        length = route.last_run(way)
        for line, cost in _ports(route.target, (way + 2) % 4, length):
            x, y = line[(length + CLEAR) // 2]
            label = Rect(x - half[0], y - half[1], x + half[0], y + half[1]) if half else None
            cost += (costs[way][label.cells()] - 1).clip(0, 3).sum() if label else 0
            yield way, line[::-1], cost + tolls[way] + _taken(line[:-1], costs[way])


def _taken(port: list[Point], cost: np.ndarray) -> float:
    """The cost of the steps at a port. Its first lies in the margin that is kept round the box."""
    return 4 * (cost[port[1]] - _IN_A_BOX) + sum(cost[point] for point in port[2:])


def _label(
    route: Route, which: int, routes: Sequence[Route], boxes: Sequence[Rect], size: Point
) -> None:
    """Where it hides least and takes least new room. The first stays on the arrow, by its head.

    The second is left out if it has no clear place.
    """
    route.labels.pop(which, None)
    if (half := route.sizes[which]) is None:
        return
    others = [other for other in routes if other is not route]
    alike = [o for o in others if which and (o.source, o.says) == (route.source, route.says)]
    if any(1 in other.labels and other.anchor in route.points for other in alike):
        return
    alike += [o for o in others if which and o.source == route.source and route.leads > o.leads]
    strange = {point for other in others if other not in alike for point in other.points}
    hidden = np.zeros(size)
    for each in (each for each in routes if each is route or each in alike):
        hidden[*zip(*each.corners, strict=True)] = 8
    for point in strange:
        hidden[point] = 20
    for point in (point for each in routes for point in each.points[-2:]):
        hidden[point] = _HIDES_A_LABEL
    for area in [*boxes, *(label for each in routes for label in each.labels.values())]:
        hidden[area.cells()] = _HIDES_A_LABEL
    across, up = in_use(routes, boxes, size)

    def cost(place: tuple[int, int]) -> float:
        n, aside = place
        xs, ys = around(*place).cells()
        outside = min(around(*place)) < 0 or xs.stop > size[0] or ys.stop > size[1]
        room = 3 * (~across[xs]).sum() + 3 * (~up[ys]).sum() + 2 * abs(aside)
        shared = route.points[-n - 1] in strange
        return hidden[xs, ys].sum() + room + n * (0.05 if which else 4) + 1e3 * (shared + outside)

    def around(n: int, aside: int) -> Rect:
        x, y = route.points[-n - 1]
        x += aside + np.sign(aside) * half[0]
        return Rect(x - half[0], y - half[1], x + half[0], y + half[1])

    upright = [way in (UP, DOWN) for way in _ways(route.points)[::-1]]
    may_be_beside = which and (route.leads or len(route.corners) == 2)
    steps = range(1, len(route.points) - 1)[: None if which else 16]
    places = [
        (n, aside)
        for n in steps
        for aside in ((0, 1, -1, 2, -2) if may_be_beside and upright[n] else (0,))
    ]
    place = min(places, key=cost)
    if which and cost(place) >= _HIDES_A_LABEL:
        return
    route.labels[which], route.anchor = around(*place), route.points[-place[0] - 1]
