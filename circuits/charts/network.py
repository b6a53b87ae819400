"""The drawing of a graph: layers as columns, edges coloured by kind and weighted by strength."""

from dataclasses import dataclass

import altair as alt
import pandas as pd

from circuits.charts import style

BOX_HEIGHT = 24
VERDICT_DASHES = {
    "untested": [1, 0],
    "confirmed": [1, 0],
    "missed": [1, 0],
    "local": [7, 4],
    "weak": [1.5, 4],
}
VERDICT_MARKS = {
    "confirmed": "circle",
    "missed": "diamond",
    "local": "triangle-up",
    "weak": "M-1,-.7L-.7,-1L0,-.3L.7,-1L1,-.7L.3,0L1,.7L.7,1L0,.3L-.7,1L-1,.7L-.3,0Z",
}
_KIND_OFFSETS = {"Q": -6, "K": 0, "V": 6, "in": 0}
_MARK_LABELS = "datum.label == 'missed' ? 'confirmed, but not selected' : datum.label"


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
    width: int = 880,
    colour: alt.Color | None = None,
) -> style.Chart:
    """A click picks a node's or an edge's `id`. `colour` replaces the colouring by kind."""
    half = min(0.34, 29 * drawing.n_columns / width)  # of a box's width, in columns
    x = alt.X("x:Q", scale=alt.Scale(domain=[-0.5, drawing.n_columns - 0.5], nice=False), axis=None)
    y = alt.Y("y:Q", scale=alt.Scale(domain=[drawing.height + 8, 0], nice=False), axis=None)
    edges = drawing.edges.sort_values("strength", kind="stable")
    kinds = [kind for kind in style.KIND_COLOURS if kind != "in" or (edges["kind"] == kind).any()]
    colour = colour or alt.Color(
        "kind:N", scale=style.kind_scale(kinds), title="Enters the reader's"
    )
    layers = _edge_layers(edges, half, x, y, colour, selected) if len(edges) else []
    layers += _node_layers(drawing.nodes, half, x, y, selected, half * width / drawing.n_columns)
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
        rows.append((name, " ".join(f"{x:.3f},{y:.1f}" for x, y in points), *points[-2]))
    table = pd.DataFrame(rows, columns=["id", "points", "end_x", "end_y"])
    table["end_x"] -= 0.22 * half
    return table.merge(edges.drop(columns="route"), on="id")


def _edge_layers(
    edges: pd.DataFrame, half: float, x: alt.X, y: alt.Y, colour: alt.Color, selected: str | None
) -> list[style.Chart]:
    table = _points(edges, half)
    hidden = ("id", "route", "strength")
    tooltip = [alt.Tooltip("id:N", title="edge")]
    tooltip += [f"{name}:N" for name in edges.columns if name not in hidden]
    curves = (
        alt.Chart(table)
        .transform_calculate(point="split(datum.points, ' ')", step="sequence(length(datum.point))")
        .transform_flatten(["point", "step"])
        .transform_calculate(x="+split(datum.point, ',')[0]", y="+split(datum.point, ',')[1]")
        .encode(x=x, y=y, detail="id:N", order="step:Q", tooltip=tooltip)
    )
    weight = alt.StrokeWidth(
        "strength:Q",
        scale=alt.Scale(range=[0.8, 4.0], zero=False),
        legend=alt.Legend(title="Strength", tickCount=3, symbolStrokeColor=style.GREY),
    )
    dashes = alt.Scale(domain=list(VERDICT_DASHES), range=list(VERDICT_DASHES.values()))
    layers = [
        curves.mark_line(
            interpolate="monotone", strokeWidth=11, color=style.PURPLE, cursor="pointer"
        ).encode(
            opacity=alt.when(alt.datum.id == (selected or ""))
            .then(alt.value(0.45))
            .otherwise(alt.value(0.001))
        ),
        curves.mark_line(interpolate="monotone", cursor="pointer", opacity=0.85).encode(
            color=colour,
            strokeWidth=weight,
            strokeDash=alt.StrokeDash("verdict:N", scale=dashes, legend=None),
            description="id",
        ),
    ]
    found = [verdict for verdict in VERDICT_MARKS if (edges["verdict"] == verdict).any()]
    if found:
        shapes = alt.Scale(domain=found, range=[VERDICT_MARKS[verdict] for verdict in found])
        legend = alt.Legend(
            title="Verdict", labelExpr=_MARK_LABELS, symbolFillColor=style.VERMILION
        )
        marks = alt.Chart(table).transform_filter(alt.datum.verdict != "untested")
        layers.append(
            marks.transform_calculate(x="datum.end_x", y="datum.end_y")
            .mark_point(
                filled=True,
                size=70,
                opacity=1,
                fill=style.VERMILION,
                stroke="white",
                strokeWidth=0.6,
            )
            .encode(
                x=x, y=y, shape=alt.Shape("verdict:N", scale=shapes, legend=legend), tooltip=tooltip
            )
        )
    return layers


def _node_layers(
    nodes: pd.DataFrame, half: float, x: alt.X, y: alt.Y, selected: str | None, half_pixels: float
) -> list[style.Chart]:
    tooltip = [f"{name}:N" for name in nodes.columns if name not in ("column", "y", "text", "role")]
    base = alt.Chart(nodes.rename(columns={"column": "x"})).encode(x=x, y=y, tooltip=tooltip)
    fill = alt.when(alt.datum.id == (selected or "")).then(alt.value("#F7D9EA"))
    box = base.mark_rect(
        width=2 * half_pixels, height=BOX_HEIGHT, cornerRadius=5, stroke="#6B7280", cursor="pointer"
    ).encode(fill=fill.otherwise(alt.value("#F3F4F6")), description="id")
    size = min(12.0, max(7.0, half_pixels / 2.1))
    name = base.mark_text(
        fontSize=size, color="#111827", cursor="pointer", limit=2 * half_pixels + 8
    )
    role = base.mark_text(
        fontSize=9, dy=BOX_HEIGHT / 2 + 6, color="#7C8491", limit=3.2 * half_pixels
    )
    return [box.add_params(style.pick()), name.encode(text="text:N"), role.encode(text="role:N")]
