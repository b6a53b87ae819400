"""The drawing of a graph: layers as columns, colour for an edge's kind and line for its verdict."""

import textwrap
from dataclasses import dataclass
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
_HALO: dict[str, Any] = {
    "stroke": style.PURPLE,
    "strokeWidth": 8,
    "cursor": "pointer",
    "aria": False,
}
_PICKED = f"(isValid({style.PICK}.id) ? {style.PICK}.id[0] : '')"
_COLUMN = "(scale('x', 1) - scale('x', 0))"  # in pixels, at the present zoom
_ROW = f"(scale('y', {GRID_ROOM}) - scale('y', 0))"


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


def network_chart(
    drawing: Drawing, colour: alt.Color | None = None, zoom: bool = False
) -> style.Chart:
    """A click picks a node's or an edge's `id`. `colour` replaces the colouring by kind."""
    count = len(drawing.columns)
    layers_axis = alt.Axis(
        values=list(range(count)),
        labelExpr=f"{drawing.columns}[datum.value]",
        orient="top",
        title=None,
        labelColor=_MUTED,
        labelFontSize=10,
        labelOverlap=True,
        labelFlush=False,
        grid=False,
        domain=False,
        ticks=False,
    )
    x = alt.X("x:Q", scale=alt.Scale(domain=[-0.6, count - 0.4], nice=False), axis=layers_axis)
    y = alt.Y(
        "y:Q", scale=alt.Scale(domain=[drawing.height + 4, -4], nice=False), axis=None, stack=None
    )
    on_mark = "click[event.item && event.item.datum && event.item.datum.id]"
    pick = alt.selection_point(
        name=style.PICK, fields=["id"], toggle=False, on=on_mark, clear=False
    )
    layers = _edge_layers(drawing, x, y, colour) if len(drawing.edges) else []
    box, *words = _node_layers(drawing, x, y)
    box = box.add_params(pick)
    if zoom or drawing.zooms:
        box = box.add_params(alt.selection_interval(name="zoom", bind="scales"))
    height = min(drawing.height, _GRID_HEIGHT)
    if drawing.routed:  # a low drawing has room to spread out
        height = max(drawing.height + 8, min(1.45 * drawing.height, _ROOMY_HEIGHT))
    chart = alt.layer(*layers, box, *words).properties(
        width=min(max(WIDTH, COLUMN_WIDTH * count), 4000),
        height=max(60, round(height)),
        autosize=alt.AutoSizeParams(type="fit-x", contains="padding"),
    )
    if drawing.title:
        chart = chart.properties(title=_title(*drawing.title))
    return chart.configure_view(stroke=None).configure_legend(
        orient="bottom",
        direction="vertical",
        labelFontSize=11,
        titleFontSize=11,
        labelLimit=200,
        offset=10,
    )


def _title(heading: str, notes: str) -> alt.Title:
    heading_lines, note_lines = (
        textwrap.wrap(style.drawable(text), width) for text, width in ((heading, 80), (notes, 95))
    )
    look: dict[str, Any] = {"fontSize": 13, "subtitleFontSize": 12, "subtitleColor": _MUTED}
    return alt.Title(heading_lines or "", subtitle=note_lines or "", anchor="start", **look)


def _edge_layers(
    drawing: Drawing, x: alt.X, y: alt.Y, colour: alt.Color | None
) -> list[style.Chart]:
    """Pinned and confirmed edges lie on top, and among equals the strongest."""
    edges = drawing.edges.assign(evident=drawing.edges["look"].isin(["helps", "harms"]))
    edges = edges.sort_values(["pinned", "evident", "strength"], kind="stable").drop(
        columns="evident"
    )
    hidden = ("id", "route", "strength", "look", "pinned")
    tooltip = [alt.Tooltip("id:N", title="edge")]
    tooltip += [alt.Tooltip(f"{name}:N") for name in edges.columns if name not in hidden]
    base = (_curves if drawing.routed else _rules)(_legible(edges)).encode(x=x, y=y)
    kinds = [kind for kind in style.KIND_COLOURS if kind != "in" or (edges["kind"] == kind).any()]
    look = {
        "color": colour
        or alt.Color("kind:N", scale=style.kind_scale(kinds), title="Reader's input"),
        "description": "id:N",
        **_evidence(drawing),
    }
    glow = alt.value(alt.expr(f"datum.id == {_PICKED} ? 0.55 : datum.pinned ? 0.3 : 0.001"))
    if drawing.routed:
        # A line shows its tooltip only near one of its points. An area shows it all along.
        lines = base.mark_line(interpolate="monotone").encode(order="step:Q", **look)
        halo = base.mark_area(interpolate="monotone", orient="vertical", fillOpacity=0, **_HALO)
        return [lines, halo.encode(y2="y:Q", opacity=glow, tooltip=tooltip)]
    lines = base.mark_rule(cursor="pointer").encode(tooltip=tooltip, **look)
    halo = base.mark_rule(**_HALO).encode(opacity=glow, tooltip=tooltip)
    at_head = base.transform_filter(f"indexof(split(datum.id, ':'), {_PICKED}) >= 0").mark_rule(
        stroke=style.PURPLE, strokeWidth=2, aria=False, cursor="pointer"
    )
    if len(edges) > _WIDE_TARGETS:
        halo = halo.transform_filter(f"datum.pinned || datum.id == {_PICKED}")
        return [lines, at_head.encode(tooltip=tooltip), halo.encode(opacity=alt.value(0.8))]
    return [halo, lines, at_head.encode(tooltip=tooltip)]


def _evidence(drawing: Drawing) -> dict[str, Any]:
    """The channels that tell an edge's strength and verdict."""
    looks = [look for look in _LOOKS if (drawing.edges["look"] == look).any()]
    of_effects, tested = drawing.weight == "Size of effect", looks != ["untested"]
    widths = [1.2, 9.0] if of_effects else [1.3, 4.0] if drawing.routed else [1.0, 3.0]
    weight = alt.StrokeWidth(
        "strength:Q",
        scale=alt.Scale(type="sqrt" if of_effects else "linear", range=widths, zero=of_effects),
        legend=alt.Legend(
            title=drawing.weight, symbolStrokeColor=style.GREY, symbolSize=200, **_ticks(drawing)
        ),
    )
    if not tested:
        opacity = 0.9 if drawing.routed else max(0.2, min(0.7, 16 / len(drawing.edges) ** 0.5))
        return {"strokeWidth": weight, "opacity": alt.value(opacity)}
    words, dashes, opacities = zip(*(_LOOKS[look] for look in looks), strict=True)
    legend = alt.Legend(
        title="Verdict",
        labelExpr=f"{dict(zip(looks, words, strict=True))}[datum.label]",
        symbolType="stroke",
        symbolStrokeColor=style.GREY,
        symbolStrokeWidth=2,
        symbolSize=500,
    )
    return {
        "strokeWidth": weight,
        "strokeDash": alt.StrokeDash(
            "look:N", scale=alt.Scale(domain=looks, range=list(dashes)), legend=legend
        ),
        "opacity": alt.Opacity(
            "look:N", scale=alt.Scale(domain=looks, range=list(opacities)), legend=legend
        ),
    }


def _ticks(drawing: Drawing) -> dict[str, Any]:
    if drawing.weight != "Size of effect":
        return {"tickCount": 3}
    top = float(drawing.edges["strength"].max())
    return {"values": [float(f"{top / share:.1g}") for share in (50, 7, 1.4)], "format": ".1~g"}


def _curves(edges: pd.DataFrame) -> style.Chart:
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
    return (
        alt.Chart(edges.drop(columns="route").assign(points=paths))
        .transform_calculate(point="split(datum.points, ' ')", step="sequence(length(datum.point))")
        .transform_flatten(["point", "step"])
        .transform_calculate(x="+split(datum.point, ',')[0]", y="+split(datum.point, ',')[1]")
        .encode(detail="id:N")
    )


def _rules(edges: pd.DataFrame) -> style.Chart:
    ends = [(*first, *last) for first, last in edges["route"]]
    table = pd.DataFrame(ends, edges.index, ["x", "y", "x2", "y2"])
    table[["y", "y2"]] = table[["y", "y2"]].add(edges["kind"].map(_KIND_OFFSETS), axis="index")
    chart = alt.Chart(style.rows(edges.drop(columns="route").join(table)))
    return chart.encode(x2="x2:Q", y2="y2:Q")


def _node_layers(drawing: Drawing, x: alt.X, y: alt.Y) -> list[style.Chart]:
    """Boxes and words follow the room that a column has, so they fit at any width or zoom."""
    nodes = drawing.nodes
    hidden = ("column", "y", "short", "caption", "pinned")
    tooltip = [alt.Tooltip(f"{name}:N") for name in nodes.columns if name not in hidden]
    table = style.rows(_legible(nodes).rename(columns={"column": "x"}))
    base = alt.Chart(table).encode(x=x, y=y, tooltip=tooltip)
    height = f"min({BOX_HEIGHT}, 0.75 * {_ROW})"
    marked = alt.when(f"datum.pinned || datum.id == {_PICKED}")
    box = base.mark_rect(
        width=alt.ExprRef(f"min(60, {_BOX} * {_COLUMN})"),
        height=alt.ExprRef(height),
        cornerRadius=4,
        cursor="pointer",
    ).encode(
        fill=_fill(nodes),
        stroke=marked.then(alt.value("#C2418F")).otherwise(alt.value("#6B7280")),
        strokeWidth=marked.then(alt.value(3)).otherwise(alt.value(1)),
        description="id:N",
    )
    roomy = f"{_COLUMN} >= 48"
    name = base.mark_text(
        text=alt.ExprRef(f"{roomy} ? datum.id : datum.short"),
        fontSize=alt.ExprRef(f"min(12, {height}, {_COLUMN} * ({roomy} ? 0.2 : 0.34))"),
        color=_INK,
        cursor="pointer",
        aria=False,
    )
    # Over a grid's many edges a role is left to the box's colour, until a zoom makes room.
    least_row = 0 if drawing.routed else f"{GRID_ROOM} * (datum.name ? 0.7 : 1.5)"
    caption = base.mark_text(
        fontSize=alt.ExprRef(f"min(10.5, 0.19 * {_COLUMN})"),
        opacity=alt.ExprRef(f"{_COLUMN} >= 36 && {_ROW} >= {least_row} ? 1 : 0"),
        dy=BOX_HEIGHT / 2 + 2,
        baseline="top",
        lineBreak="\n",
        lineHeight=LINE_ROOM,
        color=_MUTED,
        aria=False,
    )
    return [box, name, caption.encode(text="caption:N")]


def _fill(nodes: pd.DataFrame) -> Any:
    roles = [role for role in _ROLE_FILLS if (nodes["role"] == role).any()]
    if not roles:
        return alt.value(_PLAIN_FILL)
    scale = alt.Scale(domain=roles, range=[_ROLE_FILLS[role] for role in roles])
    legend = alt.Legend(
        title="Head's role", symbolType="square", symbolStrokeWidth=0.6, symbolSize=150
    )
    known = alt.when(alt.FieldOneOfPredicate(field="role", oneOf=roles))
    return known.then(alt.Fill("role:N", scale=scale, legend=legend)).otherwise(
        alt.value(_PLAIN_FILL)
    )


def _legible(table: pd.DataFrame) -> pd.DataFrame:
    texts = table.columns.intersection(["caption", "role", "name", "note", "at", "roles"])
    return table.assign(**{name: table[name].map(style.drawable) for name in texts})
