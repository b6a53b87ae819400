"""Two graphs drawn as one, with each edge coloured by which of them has it."""

from collections.abc import Mapping
from dataclasses import replace

from circuits.charts import style
from circuits.charts.network import Drawing, network_chart

_COLOURS = (style.GREY, style.BLUE, style.ORANGE, style.GREEN)


def comparison_chart(
    drawing: Drawing, groups: Mapping[str, str], legend: tuple[str, ...]
) -> style.Chart:
    """`groups` gives each edge's `id` one of `legend`: in both, the first only, the second only,
    and, for circuits by position, in both but not at the same positions.
    """
    edges = drawing.edges.drop(columns="score", errors="ignore")  # a share here, not a score
    edges = edges.assign(found=edges["id"].map(groups).map(style.drawable))
    colour = {
        "field": "found",
        "type": "nominal",
        "scale": {"domain": [*map(style.drawable, legend)], "range": list(_COLOURS[: len(legend)])},
        "legend": {"title": "Edge is", "symbolStrokeWidth": 4, "labelLimit": 240},
    }
    return network_chart(replace(drawing, edges=edges, weight="Strength", title=()), colour=colour)
