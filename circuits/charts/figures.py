"""`chart`: the dashboard's figure for a result, as an Altair chart for a notebook or a paper."""

from typing import Any

import networkx as nx

from circuits.charts import style
from circuits.charts.network import Drawing, network_chart
from circuits.charts.scores import overview_chart
from circuits.core.errors import InputError
from circuits.graph.build import Graph
from circuits.graph.drawing import MAX_DRAWN, drawing
from circuits.graph.layout import Layout
from circuits.graph.queries import strongest
from circuits.scores.result import Scores


def chart(result: Any) -> style.Chart:
    """Takes a graph, or the result of another verb. Save it with `.save("figure.pdf")`."""
    if isinstance(result, nx.MultiDiGraph):
        return graph_chart(result)
    if isinstance(result, Scores):
        return overview_chart(result)
    if not hasattr(result, "chart"):
        raise InputError(
            f"A {type(result).__name__} has no chart. Give a graph or a verb's result."
        )
    return result.chart()


def graph_chart(
    graph: Graph, selected: str | None = None, layout: Layout | None = None, **options: Any
) -> style.Chart:
    """Draws the strongest part of a graph that is too large, and says so in its title."""
    total = graph.number_of_edges()
    if total <= MAX_DRAWN:
        return network_chart(Drawing(**drawing(graph, layout)), selected, **options)
    part = graph_chart(strongest(graph, MAX_DRAWN), selected, layout, **options)
    return part.properties(title=f"The {MAX_DRAWN} strongest of {total:,} edges")
