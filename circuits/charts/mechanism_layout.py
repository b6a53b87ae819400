"""Where a figure's boxes, arrows and tokens go, in pixels: positions across, and depth upward.

The boxes are first set far apart on a grid, so that every arrow finds a clear way. The rows and
columns of the grid that nothing uses are then cut out, which brings nothing into contact.
"""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import chain, groupby

import numpy as np

from circuits.charts.mechanism_routes import Point, Rect, Route, find_routes, in_use
from circuits.core.parts import EMBED, INTO
from circuits.graph.build import Record
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, carried_by, nodes_of, weight_of

STEP = 8  # of the grid
NAME_SIZE, TEXT_SIZE, LINE, PADDING, SPACE = 13, 11.5, 14, 6, 5
NARROW, WIDE = 108, 160  # a box's text, among many columns and among few
MOST_LINES = 3  # of a name, and of members
FEW_COLUMNS = 3  # past these, boxes are narrow and columns are staggered
FEW_BOXES = 6  # past these, each has a line of members fewer
MOST_ABREAST = 3  # boxes of one position, in a row
PAST_THE_MIDDLE = 3  # steps, from a column's middle to where the next may begin above it
MARGIN, BOTTOM = 12, 44  # the example prompt is at the bottom

Area = tuple[float, float, float, float]  # left, bottom, right, top


@dataclass(eq=False)
class Shape:
    """A box, or the logits. Each line of its members is a list of (text, first member)."""

    group: Record
    heading: list[str]
    members: list[list[tuple[str, str]]] = field(default_factory=list)
    carries: list[str] = field(default_factory=list)
    area: Area = (0, 0, 0, 0)

    @property
    def width(self) -> float:
        widths = [text_width(line, NAME_SIZE, bold=True) for line in self.heading]
        widths += [line_width(text for text, _ in line) for line in self.members]
        return 2 * PADDING + max(48, *widths, *(line_width([x]) for x in self.carries))

    @property
    def height(self) -> float:
        return PADDING + LINE * (len(self.heading) + len(self.members) + len(self.carries))


@dataclass(frozen=True)
class Line:
    arrow: Record
    corners: list[tuple[float, float]]
    labels: dict[int, tuple[str, Area]]  # 0 is its inputs, and 1 what it carries


@dataclass(frozen=True)
class Placed:
    shapes: list[Shape]
    lines: list[Line]
    columns: dict[str, Area]  # by position: the band between its token and its boxes
    width: float
    height: float


def place(outline: Outline, example: Record, opened: Collection[str] = ()) -> Placed:
    """The boxes in `opened` list all their members."""
    return _placed(json.dumps([asdict(outline), example, sorted(opened)]))


@lru_cache(8)  # a page draws its figure again at every click
def _placed(given: str) -> Placed:
    fields, example, opened = json.loads(given)
    outline = Outline(**fields)
    positions = _positions(outline, example)
    room = NARROW if len(positions) > FEW_COLUMNS else WIDE
    most = MOST_LINES - (len(outline.groups) > FEW_BOXES)
    shapes = [
        _shape(group, room, None if group["id"] in opened else most) for group in outline.in_order()
    ]
    last = [outline.by_id[arrow["source"]]["at"] for arrow in outline.into(OUTPUT)]
    logits = {"id": OUTPUT, "at": [*last, positions[-1]][0], "members": [OUTPUT]}
    shapes.append(Shape(logits, [OUTPUT]))
    rows = min((_rows(outline, shapes, n + 1) for n in range(MOST_ABREAST)), key=_extent)
    rects, size = _on_the_grid(outline, rows, positions, len(positions) > FEW_COLUMNS)
    arrows = sorted(outline.arrows, key=lambda arrow: arrow not in outline.main_path)
    texts = [_labels(arrow, arrow in outline.main_path) for arrow in arrows]
    routes = [_route(arrow, own, rects) for arrow, own in zip(arrows, texts, strict=True)]
    for route in routes[: len(outline.main_path)]:
        route.leads = True
    find_routes(routes, [*rects.values()], size)
    across, up = in_use(routes, [*rects.values()], size)
    xs, ys = MARGIN + STEP * (across.cumsum() - 1.0), BOTTOM + STEP * (up.cumsum() - 1.0)

    def area(rect: Rect) -> Area:
        return xs[rect.left], ys[rect.bottom], xs[rect.right], ys[rect.top]

    for shape in shapes:
        shape.area = area(rects[shape.group["id"]])
    lines = [
        Line(
            arrow,
            [(xs[x], ys[y]) for x, y in route.corners],
            {n: (own[n], area(rect)) for n, rect in route.labels.items()},
        )
        for arrow, own, route in zip(arrows, texts, routes, strict=True)
    ]
    return Placed(shapes, lines, _columns(shapes, positions), xs[-1] + MARGIN, ys[-1] + STEP)


def _columns(shapes: list[Shape], positions: list[str]) -> dict[str, Area]:
    """Bands from the prompt up to each position's boxes. They stay apart where boxes overhang."""
    own = [np.array([x.area for x in shapes if x.group["at"] == at]) for at in positions]
    middles = [(areas[:, 0].min() + areas[:, 2].max()) / 2 for areas in own]
    bands: dict[str, Area] = {}
    for at, areas, middle in zip(positions, own, middles, strict=True):
        reach = (abs(middle - other) / 2 - 4 for other in middles if other != middle)
        half = min([areas[:, 2].max() - middle + 6, *reach])
        bands[at] = middle - half, BOTTOM, middle + half, areas[:, 3].max() - STEP
    return bands


def text_width(text: str, size: float, bold: bool = False) -> float:
    """Near enough, in Helvetica and its twins."""

    def ems(letter: str) -> float:
        if unicodedata.east_asian_width(letter) in "WF" or letter in "mwMW@%…—→":
            return 0.95 if letter.isascii() else 1.0
        if letter in "ijltfrI.,:;!|'()[]/- ·":
            return 0.31
        return 0.7 if letter.isupper() and letter != "L" else 0.57

    return sum(map(ems, text)) * size * (1.07 if bold else 1)


def line_width(texts: Iterable[str]) -> float:
    return sum(text_width(text, TEXT_SIZE) + SPACE for text in texts) - SPACE


def shortened(text: str, room: float, size: float, bold: bool = False) -> str:
    """The text, or its two ends. If it has several words, they stay whole where they can."""
    if text_width(text[:400], size, bold) <= room:
        return text
    words = text.split(" ")
    by_word = (
        " ".join([*words[: n // 2], "…", *words[-((n + 1) // 2) :]])
        for n in range(min(40, len(words) - 1), 0, -1)
    )
    by_letter = (f"{text[:n]}…" for n in range(min(200, len(text)), -1, -1))
    return next((x for x in chain(by_word, by_letter) if text_width(x, size, bold) <= room), "")


def wrapped(text: str, room: float, size: float, most: int, bold: bool = False) -> list[str]:
    lines: list[str] = []
    for word in text[:2000].split():
        if lines and (len(lines) == most or text_width(f"{lines[-1]} {word}", size, bold) <= room):
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [shortened(line, room, size, bold) for line in lines]


def _positions(outline: Outline, example: Record) -> list[str]:
    """In the order of their longest runs of tokens. Any that the example lacks go second last."""
    order = [run["name"] for run in token_runs(example) if run["home"]]
    used = dict.fromkeys(group["at"] for group in outline.groups)
    order[-1:-1] = [at for at in used if at not in order]
    return [at for at in order if at in used] or order[-1:]


def token_runs(example: Record) -> list[Record]:
    """The prompt as runs of one `name`, with their `text`. A name's longest run is its `home`."""
    pairs = zip(example["tokens"], example["names"], strict=True)
    runs = [
        {"name": name, "text": "".join(token for token, _ in run)}
        for name, run in groupby(pairs, lambda pair: pair[1])
    ]
    homes = {run["name"]: run for run in sorted(runs, key=lambda run: len(run["text"]))}
    return [run | {"home": homes[run["name"]] is run} for run in runs]


def _shape(group: Record, room: float, most: int | None) -> Shape:
    """With at `most` so many lines of members."""
    items = _members(group) if most else [(name, name) for name in group["members"]]
    lines: list[list[tuple[str, str]]] = []
    for item in items:
        if not lines or line_width(text for text, _ in [*lines[-1], item]) > room:
            lines.append([])
        lines[-1].append(item)
    if most and len(lines) > most:
        lines = lines[:most]
        while line_width([*(text for text, _ in lines[-1]), f"+{len(items)}"]) > room:
            lines[-1].pop()
        listed = {first for line in lines for _, first in line}
        runs = _mlp_runs(group)
        shown = sum(len(runs.get(first, [first])) for first in listed)
        lines[-1].append((f"+{len(group['members']) - shown}", ""))
    carries = ", ".join(carried_by(group))
    heading = wrapped(group["name"], room, NAME_SIZE, MOST_LINES, bold=True)
    return Shape(group, heading, lines, wrapped(carries, room, TEXT_SIZE, 2))


def _members(group: Record) -> list[tuple[str, str]]:
    """A run of MLPs is one item, where its most important would stand."""
    runs = _mlp_runs(group)
    return [
        (f"MLP{min(runs[name])}–{max(runs[name])}" if len(runs.get(name, ())) > 1 else name, name)
        for name, node in zip(group["members"], nodes_of(group), strict=True)
        if name in runs or not node.is_mlp
    ]


def _mlp_runs(group: Record) -> dict[str, list[int]]:
    """The layers of each unbroken run, by its most important member."""
    ranked = [node.layer for node in nodes_of(group) if node.is_mlp]
    runs = groupby(enumerate(sorted(ranked)), lambda each: each[1] - each[0])
    layers = [[layer for _, layer in run] for _, run in runs]
    return {f"MLP{min(run, key=ranked.index)}": run for run in layers}


def _rows(outline: Outline, shapes: list[Shape], abreast: int) -> list[list[Shape]]:
    """A box stands above those that feed it, and above those whose layers all come before its."""
    row_of: dict[Shape, int] = {}
    filled: Counter[tuple[str, int]] = Counter()
    spans = {shape: sorted(node.depth for node in nodes_of(shape.group)) for shape in shapes}
    for shape in shapes:
        feeds, at = outline.upward.pred[shape.group["id"]], shape.group["at"]
        below = [
            row
            for other, row in row_of.items()
            if other.group["id"] in feeds or _comes_before(spans[other], spans[shape])
        ]
        row = 1 + max(below, default=-1)
        while filled[at, row] == abreast:
            row += 1
        row_of[shape] = row
        filled[at, row] += 1
    return [[x for x in shapes if row_of[x] == row] for row in sorted({*row_of.values()})]


def _extent(rows: list[list[Shape]]) -> float:
    """Roughly its longer side, which decides how large it can be printed."""
    widths: Counter[str] = Counter()
    for row in rows:
        for at in {shape.group["at"] for shape in row}:
            own = sum(round(shape.width) + 5 * STEP for shape in row if shape.group["at"] == at)
            widths[at] = max(widths[at], own)
    return max(widths.total(), sum(max(shape.height for shape in row) + 5 * STEP for row in rows))


def _comes_before(one: list[float], other: list[float]) -> bool:
    """By their members' depths, in order. A box with the embedding is an input, however deep."""
    is_input = [depths[0] == EMBED.depth for depths in (one, other)]
    return is_input[0] > is_input[1] or one[-1] < other[0]


def _on_the_grid(
    outline: Outline, rows: list[list[Shape]], positions: list[str], staggered: bool
) -> tuple[dict[str, Rect], Point]:
    """All boxes of a position are as wide, and its strongest stand one above another.

    If `staggered`, they may overhang those of the position before, in rows that it leaves empty.
    """

    def flow(shape: Shape) -> float:
        return sum(map(weight_of, outline.out_of(shape.group["id"])))

    gap = 14 + 2 * min(2, len(outline.arrows) // 12)
    heads = Counter(arrow["target"] for arrow in outline.arrows)
    spans, left = {}, gap
    free = [gap] * len(rows)  # in each row, where a box may begin
    for at in positions:
        own = [[shape for shape in row if shape.group["at"] == at] for row in rows]
        widths = [max(x.width / STEP, heads[x.group["id"]] + 2) for row in own for x in row]
        width = 2 * math.ceil(max(widths) / 2)
        slots = [1, 0, 2] if max(map(len, own)) == MOST_ABREAST else range(max(map(len, own)))
        held = [n for n, row in enumerate(own) if row]
        left = max([left, *free[: held[-1] + 1][held[0] :]])
        for row in own:
            for slot, shape in zip(slots, sorted(row, key=flow, reverse=True), strict=False):
                start = left + slot * (width + gap)
                spans[shape] = start, start + width
        end = left + len(slots) * (width + gap)
        free[held[0] : held[-1] + 1] = [end] * (held[-1] + 1 - held[0])
        left = end - gap - width // 2 + PAST_THE_MIDDLE if staggered else end
    rects, floor = {}, gap - 2
    for row in rows:
        heights = [math.ceil(max(shape.height, 2 * LINE) / STEP) for shape in row]
        for shape, height in zip(row, heights, strict=True):
            bottom = floor + (max(heights) - height) // 2 * (row is not rows[0])
            rects[shape.group["id"]] = Rect(
                spans[shape][0], bottom, spans[shape][1], bottom + height
            )
        floor += max(heights) + gap - 2
    return rects, (max(free), floor)


def _labels(arrow: Record, is_main: bool) -> tuple[str, str]:
    """The inputs of heads that it enters, and what it carries: off the main path, only most."""
    carried = carried_by(arrow)[: None if is_main else 1]
    while len(carried) > 1 and text_width(", ".join(carried), TEXT_SIZE) > NARROW:
        carried = carried[:-1]
    kinds = "".join(x for x in arrow["kinds"] if x != INTO)
    return kinds, shortened(", ".join(carried), NARROW, TEXT_SIZE)


def _route(arrow: Record, labels: tuple[str, str], rects: dict[str, Rect]) -> Route:
    def half(text: str) -> Point | None:
        return (math.ceil(text_width(text, TEXT_SIZE) / 2 / STEP), 1) if text else None

    ends = rects[arrow["source"]], rects[arrow["target"]]
    return Route(*ends, (half(labels[0]), half(labels[1])), labels[1])
