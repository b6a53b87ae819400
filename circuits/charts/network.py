"""The drawing of a graph: layers as columns, colour for an edge's kind and line for its verdict.

Its marks are written as plain Vega-Lite, since Altair's builders took longer than all the rest of
a redraw.
"""

import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.graph.layout import GRID_ROOM, LINE_ROOM

WIDTH, COLUMN_WIDTH, BOX_HEIGHT = 940, 64, 20  # a deep model's figure grows wider
_GRID_HEIGHT, _ROOMY_HEIGHT = 600, 460
_ROOMY_COLUMNS = 14  # more than these are cramped in a page, so the drawing zooms
_WIDE_TARGETS = 600  # up to this many edges, each can be clicked from a few pixels away
_BOX = 0.72  # a node's width, as a share of its column's
_KIND_OFFSETS = {"Q": -5, "K": 0, "V": 5, "in": 0}
_LOOKS: dict[str, tuple[str, list[float], float]] = {  # the legend's words, dashes and opacity
    "helps": ("confirmed: helps the task", [1, 0], 0.95),
    "harms": ("confirmed: harms the task", [10, 4], 0.95),
    "local": ("local: only the reader changes", [2, 3], 0.6),
    "weak": ("weak: nothing changes", [1.2, 5], 0.9),
    "untested": ("untested", [1, 0], 0.3),
}
_ROLE_FILLS = {
    "previous-token": "#FCE3A8",
    "induction": "#F5BFD9",
    "duplicate-token": "#BFE5D0",
    "current-token": "#C5DFF5",
}
_PLAIN_FILL, _INK, _MUTED = "#F3F4F6", "#111827", "#808792"
_HALO = {"stroke": style.PURPLE, "strokeWidth": 8, "cursor": "pointer", "aria": False}
_PICKED = f"(isValid({style.PICK}.id) ? {style.PICK}.id[0] : '')"
_COLUMN = "(scale('x', 1) - scale('x', 0))"  # in pixels, at the present zoom
_ROW = f"(scale('y', {GRID_ROOM}) - scale('y', 0))"

Spec = dict[str, Any]


@dataclass(frozen=True)
class Drawing:
    """Tables of what to draw, from `graph.drawing.drawing`. Heights are in pixels."""

    nodes: pd.DataFrame  # id, column, y, short, caption, role, pinned, and tooltip columns
    edges: pd.DataFrame  # id, kind, strength, look, pinned, route, and tooltip columns
    columns: list[str]  # the layer that each holds
    height: float
    routed: bool  # or else on a grid, with straight edges
    weight: str  # what an edge's width stands for
    title: tuple[str, ...]

    @property
    def zooms(self) -> bool:
        return not self.routed or len(self.columns) > _ROOMY_COLUMNS


def network_chart(drawing: Drawing, colour: Spec | None = None, zoom: bool = False) -> style.Chart:
    """A click picks a node's or an edge's `id`. `colour` replaces the colouring by kind."""
    on_mark = "click[event.item && event.item.datum && event.item.datum.id]"
    parameters = [
        alt.selection_point(name=style.PICK, fields=["id"], toggle=False, on=on_mark, clear=False),
        *[alt.selection_interval(name="zoom", bind="scales")] * (zoom or drawing.zooms),
    ]
    box, *words = _node_layers(drawing)
    edges = _edge_layers(drawing, colour) if len(drawing.edges) else []
    height = min(drawing.height, _GRID_HEIGHT)
    if drawing.routed:  # a low drawing has room to spread out
        height = max(drawing.height + 8, min(1.45 * drawing.height, _ROOMY_HEIGHT))
    legend = {"orient": "bottom", "direction": "vertical", "offset": 10, "labelLimit": 200}
    legend |= {"labelFontSize": 11, "titleFontSize": 11}
    return alt.LayerChart(
        layer=[*edges, box.add_params(*parameters), *words],
        width=min(max(WIDTH, COLUMN_WIDTH * len(drawing.columns)), 4000),
        height=max(60, round(height)),
        autosize={"type": "fit-x", "contains": "padding"},
        config={"view": {"stroke": None}, "legend": legend},
        title=_title(*drawing.title) if drawing.title else alt.Undefined,
    )


def _title(heading: str, notes: str) -> Spec:
    text, subtitle = (
        textwrap.wrap(style.drawable(words), width) or ""
        for words, width in ((heading, 80), (notes, 95))
    )
    look = {"fontSize": 13, "subtitleFontSize": 12, "subtitleColor": _MUTED, "anchor": "start"}
    return {"text": text, "subtitle": subtitle} | look


def _layer(data: Any, encoding: Spec, **spec: Any) -> style.Chart:
    return alt.Chart(data, alt.FacetedEncoding(**encoding), **spec)


def _field(name: str, kind: str = "nominal", **more: Any) -> Spec:
    return {"field": name, "type": kind} | more


def _expr(code: str) -> Spec:
    return {"expr": code}


def _placement(drawing: Drawing, table: pd.DataFrame, hidden: Collection[str]) -> Spec:
    """The channels that all marks share: where they are, and their tooltip."""
    count = len(drawing.columns)
    axis: Spec = {"values": list(range(count)), "labelExpr": f"{drawing.columns}[datum.value]"}
    axis |= {"orient": "top", "title": None, "grid": False, "domain": False, "ticks": False}
    axis |= {"labelColor": _MUTED, "labelFontSize": 10, "labelOverlap": True, "labelFlush": False}
    across, down = (
        {"domain": ends, "nice": False} for ends in ([-0.6, count - 0.4], [drawing.height + 4, -4])
    )
    return {
        "x": _field("x", "quantitative", scale=across, axis=axis),
        "y": _field("y", "quantitative", scale=down, axis=None, stack=None),
        "tooltip": [_field(name) for name in table if name not in hidden],
    }


def _edge_layers(drawing: Drawing, colour: Spec | None) -> list[style.Chart]:
    """Pinned and confirmed edges lie on top, and among equals the strongest."""
    edges = drawing.edges.assign(evident=drawing.edges["look"].isin(["helps", "harms"]))
    edges = edges.sort_values(["pinned", "evident", "strength"], kind="stable")
    place = _placement(drawing, edges, ("route", "strength", "look", "pinned", "evident"))
    kinds = [kind for kind in style.KIND_COLOURS if kind != "in" or (edges["kind"] == kind).any()]
    by_kind = {"domain": kinds, "range": [style.KIND_COLOURS[kind] for kind in kinds]}
    look = {"color": colour or _field("kind", scale=by_kind, title="Reader's input")}
    look |= {"description": _field("id"), **_evidence(drawing)}
    glow = _expr(f"datum.id == {_PICKED} ? 0.55 : datum.pinned ? 0.3 : 0.001")
    draw = _curves if drawing.routed else _rules
    return draw(_legible(edges), place, look, _HALO | {"opacity": glow})


def _evidence(drawing: Drawing) -> Spec:
    """The channels that tell an edge's strength and verdict."""
    legend: Spec = {"title": drawing.weight, "symbolStrokeColor": style.GREY, "symbolSize": 200}
    if drawing.weight == "Size of effect":
        top = float(drawing.edges["strength"].max())
        ticks = [float(f"{top / share:.1g}") for share in (50, 7, 1.4)]
        legend |= {"values": ticks, "format": ".1~g"}
        scale: Spec = {"type": "sqrt", "range": [1.2, 9.0], "zero": True}
    else:
        legend["tickCount"] = 3
        scale = {"range": [1.3, 4.0] if drawing.routed else [1.0, 3.0], "zero": False}
    width = {"strokeWidth": _field("strength", "quantitative", scale=scale, legend=legend)}
    looks = [look for look in _LOOKS if (drawing.edges["look"] == look).any()]
    if looks == ["untested"]:
        crowded = round(max(0.2, min(0.7, 16 / len(drawing.edges) ** 0.5)), 1)
        return width | {"opacity": {"value": 0.9 if drawing.routed else crowded}}
    words, dashes, opacities = map(list, zip(*(_LOOKS[look] for look in looks), strict=True))
    labels = f"{dict(zip(looks, words, strict=True))}[datum.label]"
    legend = {"title": "Verdict", "labelExpr": labels, "symbolType": "stroke", "symbolSize": 500}
    legend |= {"symbolStrokeColor": style.GREY, "symbolStrokeWidth": 2}
    return width | {
        "strokeDash": _field("look", scale={"domain": looks, "range": dashes}, legend=legend),
        "opacity": _field("look", scale={"domain": looks, "range": opacities}, legend=legend),
    }


def _curves(edges: pd.DataFrame, place: Spec, look: Spec, halo: Spec) -> list[style.Chart]:
    """Each edge leaves and enters a box level, so that its curve shows where it is attached.

    Its points travel as one string: a row for each would repeat all of its tooltip.
    """
    paths = []
    for kind, route in zip(edges["kind"], edges["route"], strict=True):
        (first, top), *lanes, (last, bottom) = route
        side, shift = 0.3 if last >= first else -0.3, _KIND_OFFSETS[kind]
        points = [(first, top + shift), (first + side, top + shift)]
        points += [(column + step, y) for column, y in lanes for step in (-side, side)]
        points += [(last - side, bottom + shift), (last, bottom + shift)]
        paths.append(" ".join(f"{x:.3f},{y:.1f}" for x, y in points))
    unpack = [
        {"calculate": "split(datum.points, ' ')", "as": "point"},
        {"flatten": ["point"]},
        {"calculate": "+split(datum.point, ',')[0]", "as": "x"},
        {"calculate": "+split(datum.point, ',')[1]", "as": "y"},
    ]
    layer = partial(_layer, edges.drop(columns="route").assign(points=paths), transform=unpack)
    place = place | {"detail": _field("id")}
    # A line shows its tooltip only near one of its points. An area of no height shows it all along.
    area = {"type": "area", "interpolate": "monotone", "orient": "vertical", "fillOpacity": 0}
    line = {name: channel for name, channel in place.items() if name != "tooltip"} | look
    return [
        layer(mark={"type": "line", "interpolate": "monotone"}, encoding=line),
        layer(mark=area | halo, encoding=place | {"y2": {"field": "y"}}),
    ]


def _rules(edges: pd.DataFrame, place: Spec, look: Spec, halo: Spec) -> list[style.Chart]:
    """Straight edges. Those of a picked head are lit, since a grid hides where a line ends."""
    ends = [(*first, *last) for first, last in edges["route"]]
    table = pd.DataFrame(ends, edges.index, ["x", "y", "x2", "y2"])
    table[["y", "y2"]] = table[["y", "y2"]].add(edges["kind"].map(_KIND_OFFSETS), axis="index")
    place = place | {"x2": {"field": "x2"}, "y2": {"field": "y2"}}
    layer = partial(_layer, style.rows(edges.drop(columns="route").join(table)), encoding=place)
    lines = layer(mark={"type": "rule", "cursor": "pointer"}, encoding=place | look)
    at_head = layer(
        mark={"type": "rule"} | _HALO | {"strokeWidth": 2},
        transform=[{"filter": f"indexof(split(datum.id, ':'), {_PICKED}) >= 0"}],
    )
    if len(edges) <= _WIDE_TARGETS:
        return [layer(mark={"type": "rule"} | halo), lines, at_head]
    marked = [{"filter": f"datum.pinned || datum.id == {_PICKED}"}]
    return [lines, at_head, layer(mark={"type": "rule", "opacity": 0.8} | _HALO, transform=marked)]


def _node_layers(drawing: Drawing) -> list[style.Chart]:
    """Boxes and words follow the room that a column has, so they fit at any width or zoom."""
    nodes = _legible(drawing.nodes).rename(columns={"column": "x"})
    place = _placement(drawing, nodes, ("x", "y", "short", "caption", "pinned"))
    layer = partial(_layer, style.rows(nodes), encoding=place)
    width, height = f"min(60, {_BOX} * {_COLUMN})", f"min({BOX_HEIGHT}, 0.75 * {_ROW})"
    marked = f"datum.pinned || datum.id == {_PICKED}"
    box = {"type": "rect", "width": _expr(width), "height": _expr(height), "cornerRadius": 4}
    box |= {"stroke": _expr(f"{marked} ? '#C2418F' : '#6B7280'"), "cursor": "pointer"}
    box |= {"strokeWidth": _expr(f"{marked} ? 3 : 1")}
    text = f"({_COLUMN} >= 42 ? datum.id : datum.short)"
    name = {"type": "text", "text": _expr(text), "color": _INK, "cursor": "pointer", "aria": False}
    name |= {"fontSize": _expr(f"min(12, {height}, {width} / (0.6 * length({text})))")}
    # Over a grid's many edges a role is left to the box's colour, until a zoom makes room.
    least_row = 0 if drawing.routed else f"{GRID_ROOM} * (datum.name ? 0.7 : 1.5)"
    caption = {"type": "text", "text": _expr("datum.caption"), "color": _MUTED, "aria": False}
    caption |= {"dy": BOX_HEIGHT / 2 + 2, "baseline": "top", "lineBreak": "\n"}
    caption |= {"lineHeight": LINE_ROOM, "fontSize": _expr(f"min(10.5, 0.19 * {_COLUMN})")}
    caption |= {"opacity": _expr(f"{_COLUMN} >= 36 && {_ROW} >= {least_row} ? 1 : 0")}
    filled = place | {"fill": _fill(nodes), "description": _field("id")}
    return [layer(mark=box, encoding=filled, name="boxes"), layer(mark=name), layer(mark=caption)]


def _fill(nodes: pd.DataFrame) -> Spec:
    roles = [role for role in _ROLE_FILLS if (nodes["role"] == role).any()]
    scale = {"domain": roles, "range": [_ROLE_FILLS[role] for role in roles]}
    legend: Spec = {"title": "Head's role", "symbolType": "square", "symbolStrokeColor": "#6B7280"}
    legend |= {"symbolStrokeWidth": 0.6, "symbolSize": 150}
    by_role = _field("role", scale=scale, legend=legend, test={"field": "role", "oneOf": roles})
    return {"value": _PLAIN_FILL} | ({"condition": by_role} if roles else {})


def _legible(table: pd.DataFrame) -> pd.DataFrame:
    texts = table.columns.intersection(["caption", "role", "name", "note", "at", "roles"])
    return table.assign(**{name: table[name].map(style.drawable) for name in texts})
