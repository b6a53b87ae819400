"""Two graphs drawn as one, coloured by which has each edge or node; two reports side by side."""

from collections.abc import Mapping
from dataclasses import replace

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.discovery import node_grid, position_order
from circuits.charts.mechanism import Picture, side_by_side
from circuits.charts.network import Drawing, network_chart
from circuits.graph.box_matching import Match, match_letters
from circuits.graph.build import Graph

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


def node_comparison_chart(
    overlap: pd.DataFrame, words: Mapping[str, str], graphs: list[Graph]
) -> style.Chart:
    """`words` gives the legend's text for each value of `found_in`."""
    table = overlap.assign(found=overlap["found_in"].map(words)).filter(["node", "at", "found"])
    domain = [*map(style.drawable, words.values())]
    scale = alt.Scale(domain=domain, range=["#DADADA", "#A9D3EE", "#F7D58C"])
    fill = alt.Fill("found:N", scale=scale, legend=alt.Legend(title="Node is", labelLimit=240))
    return node_grid(table, position_order(*graphs), fill)


def report_comparison_chart(graphs: list[Graph], matches: list[Match]) -> style.Chart:
    """Matched boxes share a letter and a colour, and the others are white."""
    pairs = [*zip(matches, match_letters(matches), strict=True)]
    sides = ({box["id"]: x for match, x in pairs if x and (box := match.boxes[n])} for n in (0, 1))
    return side_by_side([Picture(x, letters=own) for x, own in zip(graphs, sides, strict=True)])
