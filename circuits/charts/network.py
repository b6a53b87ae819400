"""The drawing of a graph: layers as columns, edges coloured by kind and weighted by strength."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import altair as alt
import pandas as pd

from circuits.charts import style

WIDTH, COLUMN_WIDTH, BOX_HEIGHT = 940, 72, 22  # a deep model's drawing grows wider, and scrolls
_DASHES: dict[str, list[float]] = {"local": [7, 4], "weak": [1.5, 4]}
_MARKS = {"confirmed": "circle", "missed": "diamond"}
_VERDICT_LABELS = {
    "missed": "confirmed, but not selected",
    "local": "local: only the reader changes",
    "weak": "weak: nothing changes",
}
_KIND_OFFSETS = {"Q": -6, "K": 0, "V": 6, "in": 0}


@dataclass(frozen=True)
class Drawing:
    """Tables of what to draw, from `graph.drawing.drawing`. Heights are in pixels."""

    nodes: pd.DataFrame  # id, column, y, text, role, and tooltip columns
    edges: pd.DataFrame  # id, kind, strength, verdict, route, and tooltip columns
    n_columns: int
    height: float


def network_chart(
    drawing: Drawing,
    selected: str | None = None,
    width: int | None = None,
    colour: alt.Color | None = None,
) -> style.Chart:
    """A click picks a node's or an edge's `id`. `colour` replaces the colouring by kind."""
    width = width or max(WIDTH, COLUMN_WIDTH * drawing.n_columns)
    half = min(0.3, 30 * drawing.n_columns / width)  # of a box's width, in columns
    x = alt.X("x:Q", scale=alt.Scale(domain=[-0.5, drawing.n_columns - 0.5], nice=False), axis=None)
    y = alt.Y("y:Q", scale=alt.Scale(domain=[drawing.height + 8, 0], nice=False), axis=None)
    nodes = drawing.nodes.assign(role=drawing.nodes["role"].map(style.drawable))
    edges = drawing.edges.sort_values("strength", kind="stable")
    kinds = [kind for kind in style.KIND_COLOURS if kind != "in" or (edges["kind"] == kind).any()]
    colour = colour or alt.Color("kind:N", scale=style.kind_scale(kinds), title="Reader's input")
    layers = _edge_layers(edges, half, x, y, colour, selected) if len(edges) else []
    layers += _node_layers(nodes, 2 * half / drawing.n_columns, x, y, selected)
    return (
        alt.layer(*layers)
        .properties(width=width, height=max(60, round(drawing.height + 8)), autosize="pad")
        .configure_view(stroke=None)
        .configure_legend(orient="bottom", direction="horizontal", titleOrient="top")
    )


def _points(edges: pd.DataFrame, half: float) -> pd.DataFrame:
    """Each edge leaves and enters a box level, so that its curve shows where it is attached.

    Its points travel as one string: a row for each would pass Altair's limit on rows.
    """
    rows = []
    for name, kind, route in zip(edges["id"], edges["kind"], edges["route"], strict=True):
        (first, top), *lanes, (last, bottom) = route
        side, shift = half if last >= first else -half, _KIND_OFFSETS[kind]
        points = [(first, top + shift), (first + side, top + shift)]
        points += [(column + step, y) for column, y in lanes for step in (-side, side)]
        points += [(last - side, bottom + shift), (last, bottom + shift)]
        mark = [(a + b) / 2 for a, b in zip(*points[-3:-1], strict=True)]
        rows.append((name, " ".join(f"{x:.3f},{y:.1f}" for x, y in points), *mark))
    table = pd.DataFrame(rows, columns=["id", "points", "mark_x", "mark_y"])
    return table.merge(edges.drop(columns="route"), on="id")


def _edge_layers(
    edges: pd.DataFrame, half: float, x: alt.X, y: alt.Y, colour: alt.Color, selected: str | None
) -> list[style.Chart]:
    table = _points(edges, half)
    hidden = ("id", "route", "strength")
    tooltip = [alt.Tooltip("id:N", title="edge")]
    tooltip += [alt.Tooltip(f"{name}:N") for name in edges.columns if name not in hidden]
    curves = (
        alt.Chart(table)
        .transform_calculate(point="split(datum.points, ' ')", step="sequence(length(datum.point))")
        .transform_flatten(["point", "step"])
        .transform_calculate(x="+split(datum.point, ',')[0]", y="+split(datum.point, ',')[1]")
        .encode(x=x, y=y, detail="id:N", order="step:Q", tooltip=tooltip)
    )
    weight = alt.StrokeWidth(
        "strength:Q",
        scale=alt.Scale(range=[1.4, 4.0], zero=False),
        legend=alt.Legend(title="Strength", tickCount=3, symbolStrokeColor=style.GREY),
    )
    dashed = [verdict for verdict in _DASHES if (edges["verdict"] == verdict).any()]
    solid = ["untested", *_MARKS]
    dashes = alt.Scale(domain=[*_DASHES, *solid], range=[*_DASHES.values(), *[[1, 0]] * len(solid)])
    legend = _verdict_legend("Not confirmed", dashed, symbolStrokeColor=style.GREY, symbolSize=500)
    glow = _where(alt.datum.id == (selected or ""), 0.45, 0.001)  # and a wider target for clicks
    line = partial(curves.mark_line, interpolate="monotone", cursor="pointer")
    layers = [
        line(strokeWidth=11, color=style.PURPLE).encode(opacity=glow),
        line().encode(
            color=colour,
            opacity=_where(alt.datum.verdict == "weak", 0.35, 0.9),
            strokeWidth=weight,
            strokeDash=alt.StrokeDash("verdict:N", scale=dashes, legend=legend),
            description="id",
        ),
    ]
    confirmed = table[table["verdict"].isin(_MARKS)]
    return layers + ([_marks(confirmed, x, y).encode(tooltip=tooltip)] if len(confirmed) else [])


def _marks(confirmed: pd.DataFrame, x: alt.X, y: alt.Y) -> style.Chart:
    found = [verdict for verdict in _MARKS if (confirmed["verdict"] == verdict).any()]
    shapes = alt.Scale(domain=found, range=[_MARKS[verdict] for verdict in found])
    legend = _verdict_legend(
        "Confirmed by ablation", found, symbolFillColor=style.VERMILION, symbolStrokeWidth=0
    )
    return (
        alt.Chart(confirmed.rename(columns={"mark_x": "x", "mark_y": "y"}))
        .transform_calculate(shape="datum.verdict")  # one field would share the dashes' legend
        .mark_point(size=75, opacity=1, fill=style.VERMILION, stroke="white", strokeWidth=0.8)
        .encode(x=x, y=y, shape=alt.Shape("shape:N", scale=shapes, legend=legend))
    )


def _verdict_legend(title: str, verdicts: list[str], **look: Any) -> alt.Legend | None:
    labels = f"{_VERDICT_LABELS}[datum.label] || datum.label"
    return (
        alt.Legend(title=title, values=verdicts, labelExpr=labels, labelLimit=220, **look)
        if verdicts
        else None
    )


def _where(test: Any, then: object, otherwise: object) -> Any:
    return alt.when(test).then(alt.value(then)).otherwise(alt.value(otherwise))


def _node_layers(
    nodes: pd.DataFrame, share: float, x: alt.X, y: alt.Y, selected: str | None
) -> list[style.Chart]:
    """A box takes `share` of the width, so that a figure saved at another width still fits."""

    def boxes(count: float, most: float = 1000) -> alt.ExprRef:
        return alt.ExprRef(f"min({most}, width * {count * share:.5f})")

    tooltip = [
        alt.Tooltip(f"{name}:N")
        for name in nodes.columns
        if name not in ("column", "y", "text", "role")
    ]
    base = alt.Chart(nodes.rename(columns={"column": "x"})).encode(x=x, y=y, tooltip=tooltip)
    fill = _where(alt.datum.id == (selected or ""), "#F7D9EA", "#F3F4F6")
    box = base.mark_rect(
        width=boxes(1), height=BOX_HEIGHT, cornerRadius=5, stroke="#6B7280", cursor="pointer"
    ).encode(fill=fill, description="id")
    name = base.mark_text(
        fontSize=boxes(0.24, 12), color="#111827", cursor="pointer", limit=boxes(1.2)
    )
    role = base.mark_text(
        fontSize=boxes(0.2, 9), dy=BOX_HEIGHT / 2 + 6, color="#7C8491", limit=boxes(1.65)
    )
    return [box.add_params(style.pick()), name.encode(text="text:N"), role.encode(text="role:N")]
