"""A report's figure: boxes over the tokens at which they act, and arrows into their inputs.

A click picks an `id`: a box's, as in `G3`; a member's, `L9H9@END`; or an arrow's, `G3:G5`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from circuits.charts import mechanism_layout as layout
from circuits.charts import style
from circuits.charts.mechanism_layout import LINE, MARGIN, TEXT_SIZE, Line, Placed, Shape
from circuits.charts.mechanism_words import FAINT, INK, heading, prompt, text
from circuits.graph.build import Graph, Record
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, arrow_id, effect_on_answer

LEAST_WIDTH = 560
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_FILLS = {"heads": "#FFFFFF", "own": "#E9ECEF", "opposes": "#FCE9E4", OUTPUT: "#FFF3C4"}
_MATCH_FILLS = (
    "#CFE6F7",
    "#FBE3B4",
    "#C9EBDD",
    "#F6D5E7",
    "#E2DBF5",
    "#F9D3C2",
    "#EEF2BE",
    "#D5DBE1",
)
_VARIABLE_COLOURS = style.BLUE, style.VERMILION, "#00805E", "#A8487F", "#9A6B00"
_MAIN_WIDTH, _SIDE_WIDTH, _CORNER, _HEAD = 2.6, 1.1, 7, 8
_IS_PICKED = f"isValid({style.PICK}.id) && {style.PICK}.id[0] == datum.id"
_PICKED = {"test": f"{_IS_PICKED} && datum.color != '#FFFFFF'", "value": "#C2418F"}
_CHANNELS = {"text": "N", "size": "Q", "color": "N", "fill": "N", "stroke": "N", "angle": "Q"}


def mechanism_chart(graph: Graph, opened: Collection[str] = (), whole: bool = False) -> style.Chart:
    """The boxes in `opened` list all their members. `whole` is as for an `Outline`."""
    return Picture(graph, opened, whole).chart()


class Picture:
    """It is drawn on white at its own size, with no padding, so its coordinates are the image's."""

    def __init__(
        self,
        graph: Graph,
        opened: Collection[str] = (),
        whole: bool = False,
        titled: bool = True,
        letters: Mapping[str, str] | None = None,
    ) -> None:
        """Without `titled`, the title and warnings are left to the page that it stands in.

        In a comparison, `letters` are those of its matched boxes, by id.
        """
        self.outline = Outline.of(graph, whole, [*opened])
        self.placed: Placed = layout.place(self.outline, graph.graph["example"], opened)
        self.width = max(LEAST_WIDTH, round(self.placed.width))
        lines = heading(graph, self.outline, self.width - 2 * MARGIN, titled, letters is not None)
        self.height = round(self.placed.height + sum(line["size"] + 4 for line in lines)) + MARGIN
        self._texts, top = prompt(graph.graph["example"], self.placed, self.width), self.height - 4
        for line in lines:
            top -= line["size"] + 4
            self._texts.append(line | {"x": MARGIN, "y": top + line["size"] / 2})
        self.letters = letters
        self._canvas = [0, self.width], [0, self.height]
        self._main = {*map(arrow_id, self.outline.main_path)}
        carried = {x for arrow in self.outline.arrows for x in arrow.get("carries", [])[:1]}
        variables = sorted(graph.graph.get("variables") or carried)
        if len(variables) > len(_VARIABLE_COLOURS):  # else all reports of a task colour them alike
            variables = [name for name in variables if name in carried]
        self._colours = dict(zip(variables, _VARIABLE_COLOURS, strict=False))

    def chart(self) -> style.Chart:
        return side_by_side([self])

    def layers(self, left: int, width: int, height: int) -> list[style.Chart]:
        """Its marks, this far from the left of an image of that size. The first has the `pick`."""
        self._canvas = [-left, width - left], [0, height]
        shapes, lines = self.placed.shapes, self.placed.lines[::-1]
        lines.sort(key=lambda line: arrow_id(line.arrow) in self._main)
        bands = [_rect(band, fill="#F1F4F8") for band in self.placed.columns.values()]
        hand = {"cursor": "pointer"}
        boxes = self._layer([*map(self._box, shapes)], "rect", cornerRadius=5, **hand)
        on_mark = "click[event.item && event.item.datum && event.item.datum.id]"
        pick = alt.selection_point(
            name=style.PICK, fields=["id"], toggle=False, on=on_mark, clear=False
        )
        labels = [label for line in lines for label in self._labels(line)]
        layers = [
            self._layer(bands, "rect", cornerRadius=8),
            self._layer(self._strokes(lines), "line", strokeJoin="round", **hand),
            self._layer([*map(self._head, lines)], "point", shape="triangle-up", opacity=1, **hand),
            boxes if left else boxes.add_params(pick),
            self._layer([back for back, _ in labels], "rect", cornerRadius=4, **hand),
        ]
        texts = [*self._texts, *(words for _, words in labels)]
        texts += [words for shape in shapes for words in self._contents(shape)]
        alike = defaultdict(list)
        for row in texts:
            alike[row["look"], "id" in row, "member" in row].append(row)
        for (look, clicks, _), rows in alike.items():
            how = dict(zip(("align", "fontWeight", "fontStyle"), look.split(), strict=True))
            layers.append(
                self._layer(rows, "text", baseline="middle", **how, **hand if clicks else {})
            )
        return [layer for layer in layers if layer is not None]

    def _layer(self, rows: list[Record], mark: str, **look: Any) -> style.Chart:
        """Each column is the channel of its name, unscaled. A mark with an `id` is clickable."""
        if not rows:
            return None
        table = pd.DataFrame(rows).drop(columns="look", errors="ignore").round(1)
        kinds = _CHANNELS | {"strokeWidth": "Q"}
        encoding: Record = {
            name: {"field": name, "type": "nominal" if kind == "N" else "quantitative"}
            | ({} if name == "text" else {"scale": None})
            for name, kind in kinds.items()
            if name in table
        }
        for axis, domain in zip("xy", self._canvas, strict=True):
            scale = {"domain": domain, "nice": False}
            encoding[axis] = {"field": axis, "type": "quantitative", "axis": None, "scale": scale}
        encoding |= {name: {"field": name} for name in ("x2", "y2") if name in table}
        if "id" in table:
            encoding["description"] = {"field": "id", "type": "nominal"}
            encoding["tooltip"] = {"field": "about", "type": "nominal"}
        if mark == "line":
            encoding["detail"] = {"field": "detail", "type": "nominal"}
            encoding["order"] = {"field": "order", "type": "quantitative"}
        if "id" in table and (mark != "text" or "member" in table):
            lit = {"rect": "stroke", "point": "fill"}.get(mark, "color")
            encoding[lit] |= {"condition": _PICKED}
        is_named = mark in ("rect", "point") or "member" in table  # one mark for each id
        look["aria"] = is_named if "id" in table else mark == "text"
        drawn: Any = {"type": mark} | look
        return alt.Chart(style.rows(table), alt.FacetedEncoding(**encoding), drawn)

    def _box(self, shape: Shape) -> Record:
        group = shape.group
        main = any(group["id"] in name.split(":") for name in self._main)
        sort = (
            "opposes" if effect_on_answer(group) < 0 else "heads" if "attends" in group else "own"
        )
        look = {"stroke": INK if main else "#8A9099", "strokeWidth": 1.5 if main else 1}
        fill = _FILLS[OUTPUT if group["id"] == OUTPUT else sort]
        if self.letters is not None and group["id"] != OUTPUT:
            letter = self.letters.get(group["id"])
            fill = (
                _MATCH_FILLS[(ord(letter[0]) - ord("A")) % len(_MATCH_FILLS)] if letter else "white"
            )
        return _rect(shape.area, fill=fill, **look, **_about_box(group))

    def _contents(self, shape: Shape) -> Iterator[Record]:
        (left, bottom, right, top), group = shape.area, shape.group
        x, y = (left + right) / 2, (bottom + top + shape.height - layout.PADDING - LINE) / 2
        for line in shape.heading:
            yield text(x, y, line, layout.NAME_SIZE, weight="bold") | _about_box(group)
            y -= LINE
        for items in shape.members:
            start = x - layout.line_width(words for words, _ in items) / 2
            for words, member in items:
                width, part = layout.text_width(words, TEXT_SIZE), f"{member}@{group['at']}"
                one = {"id": part, "about": part, "member": True}
                row = text(start + width / 2, y, words, TEXT_SIZE - 0.5, "#30353B")
                yield row | (one if words == member else _about_box(group))
                start += width + layout.SPACE
            y -= LINE
        for line in shape.carries:
            colour = self._colours.get(group["carries"][0], INK)
            yield text(x, y, line, TEXT_SIZE, colour, slant="italic") | _about_box(group)
            y -= LINE
        if group["id"] != OUTPUT and "@" not in group["id"]:
            yield text(left + 2, top + 6, group["id"], 9, FAINT, align="left")
        if self.letters and group["id"] in self.letters:
            yield text(
                right - 2, top + 7, self.letters[group["id"]], 13, align="right", weight="bold"
            )

    def _colour(self, arrow: Record) -> str:
        """That of the variable which it carries most. It is paler off the main path."""
        colour = self._colours.get(next(iter(arrow.get("carries") or [""])), INK)
        share = 1 if arrow_id(arrow) in self._main else 0.55
        mixed = (round(255 + share * (part - 255)) for part in bytes.fromhex(colour[1:]))
        return f"#{bytes(mixed).hex()}"

    def _strokes(self, lines: list[Line]) -> list[Record]:
        """A white edge round the arrows from each box parts them from others that they cross."""
        rows: list[Record] = []
        for source in [*dict.fromkeys(line.arrow["source"] for line in lines[::-1])][::-1]:
            for edge in (True, False):
                for line in (line for line in lines if line.arrow["source"] == source):
                    width = _MAIN_WIDTH if arrow_id(line.arrow) in self._main else _SIDE_WIDTH
                    look: Record = {"color": "#FFFFFF" if edge else self._colour(line.arrow)}
                    look |= {"strokeWidth": width + 4 * edge, "detail": len(rows)}
                    rows += [
                        {"x": x, "y": y, "order": n} | look | self._about(line.arrow)
                        for n, (x, y) in enumerate(_rounded(line.corners), len(rows))
                    ]
        return rows

    def _head(self, line: Line) -> Record:
        start, end = np.array(line.corners[-2:])
        way = np.sign(end - start)
        side = _HEAD + 2 * (arrow_id(line.arrow) in self._main)
        x, y = end - way * (side * 0.44 + 0.5)
        look = {"size": side**2, "fill": self._colour(line.arrow), "strokeWidth": 0}
        return (
            {"x": x, "y": y, "angle": math.degrees(math.atan2(*way))}
            | look
            | self._about(line.arrow)
        )

    def _labels(self, line: Line) -> Iterator[tuple[Record, Record]]:
        """Each one's background, and its text."""
        for which, (words, (left, bottom, right, top)) in line.labels.items():
            x, y, about = (left + right) / 2, (bottom + top) / 2, self._about(line.arrow)
            if which:
                colour = self._colours.get(line.arrow["carries"][0], INK)
                row = text(x, y, words, TEXT_SIZE, colour, slant="italic")
            else:
                row = text(x, y, words, 10, weight="bold")
            half = layout.text_width(words, row["size"], not which) / 2 + 2.5
            is_on = any(x == corner[0] or y == corner[1] for corner in line.corners)
            look = {"fill": "#FFFFFF" if is_on else "transparent"}
            look["stroke"] = "transparent" if which else self._colour(line.arrow)
            yield _rect((x - half, y - 6.5, x + half, y + 6.5), **look), row | about

    def _about(self, arrow: Record) -> Record:
        source, target = (
            self.outline.by_id.get(arrow[end], {"name": "the logits"})["name"]
            for end in ("source", "target")
        )
        about = f"{source} → {target} ({', '.join(arrow['kinds'])})"
        about += f", carrying {', '.join(arrow['carries'])}" if arrow.get("carries") else ""
        return {"id": arrow_id(arrow), "about": about[:300]}


def side_by_side(pictures: list[Picture]) -> style.Chart:
    lefts = [0, *accumulate(picture.width for picture in pictures)]
    size: Record = {"width": lefts[-1], "height": max(picture.height for picture in pictures)}
    return alt.LayerChart(
        layer=[
            x for own, left in zip(pictures, lefts, strict=False) for x in own.layers(left, **size)
        ],
        resolve={"scale": {"x": "independent"}},
        background="white",
        padding=0,
        autosize="none",
        config={"view": {"stroke": None}, "font": _FONT},
        **size,
    )


def _about_box(group: Record) -> Record:
    about = f"{group['name']}: {group['role']}. " if "role" in group else ""
    return {"id": group["id"], "about": (about + " ".join(group["members"]))[:600]}


def _rect(area: layout.Area, **look: Any) -> Record:
    return dict(zip(("x", "y", "x2", "y2"), area, strict=True)) | look


def _rounded(corners: list[tuple[float, float]]) -> list[list[float]]:
    """Points along an arrow, which stops under its head."""
    points = np.array(corners)
    steps = [end - start for start, end in pairwise(points)]
    path, t = [points[0]], np.linspace(0, 1, 5)[:, None]
    for corner, (before, after) in zip(points[1:], pairwise(steps), strict=False):
        reach = min(_CORNER, abs(before).max() / 2, abs(after).max() / 2)
        path += [*(corner + reach * (t**2 * np.sign(after) - (1 - t) ** 2 * np.sign(before)))]
    return np.array([*path, points[-1] - np.sign(steps[-1]) * (_HEAD - 2)]).tolist()
