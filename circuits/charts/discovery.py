"""How much a circuit explains by its size, and where a circuit of nodes lies."""

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.core.parts import Node
from circuits.graph.build import Graph, Record, positions_of
from circuits.graph.circuit_graphs import describe_size, node_weights

METHOD_COLOURS = {
    "discovered": style.BLUE,
    "EAP-IG": style.ORANGE,
    "attribution": style.ORANGE,
    "composition": style.GREEN,
    "random": style.GREY,
}
_FIGURES = {"kl_recovered": "KL recovered", "faithfulness": "Faithfulness"}
_EVERYWHERE = "every position"
_MOST_IN_A_CELL, _WIDTH = 12, 1100
_SIZES = {"edge": "Edges", "node": "Heads and MLPs", "neuron": "Heads and neurons"}


def curve_chart(curve: pd.DataFrame, chosen: int | None = None, unit: str = "edge") -> style.Chart:
    """Both figures against size, for each method. A rule marks the `chosen` size."""
    methods = [method for method in METHOD_COLOURS if (curve["method"] == method).any()]
    colours = alt.Scale(domain=methods, range=[METHOD_COLOURS[method] for method in methods])
    ticks = [base * 10**power for power in range(7) for base in (1, 3)]
    axis = alt.Axis(values=ticks, format=",d")
    x = alt.X("size:Q", title=_SIZES[unit], scale=alt.Scale(type="log", nice=False), axis=axis)
    base = alt.Chart(curve).encode(x=x)
    tooltip = ["method:N", "edges:Q", *(alt.Tooltip(f"{f}:Q", format=".3f") for f in _FIGURES)]
    rule = base.transform_filter(alt.datum.size == (chosen or 0)).mark_rule(color=style.PURPLE)
    panels = [
        alt.layer(
            rule,
            base.mark_line(point=True).encode(
                y=alt.Y(f"{figure}:Q", title=title),
                color=alt.Color("method:N", scale=colours, title=None),
                shape=alt.Shape("method:N", scale=alt.Scale(domain=methods), title=None),
                tooltip=tooltip,
            ),
        ).properties(width=360, height=240)
        for figure, title in _FIGURES.items()
    ]
    return alt.hconcat(*panels).configure_legend(orient="bottom")


def node_chart(graph: Graph) -> style.Chart:
    """A circuit of nodes or neurons, with each as dark as its score is large."""
    about, weights = graph.graph, node_weights(graph)
    rows = [(str(part.what), part.at, weight) for part, weight in weights.items()]
    table = pd.DataFrame(rows, columns=["node", "at", "weight"])
    scale = alt.Scale(type="sqrt", range=["#F4F8FB", "#5AA9DD"], zero=True)
    fill = alt.Fill("weight:Q", scale=scale, title="Size of score")
    source = " on ".join(str(about[key])[-80:] for key in ("model", "task") if about.get(key))
    lines = ["Every edge between these nodes, the embedding and the logits is on."]
    if about.get("kl_recovered") is not None:
        lines[0] += f" KL recovered {about['kl_recovered']:.2f}."
    title = style.drawable(": ".join(filter(None, [source, describe_size(graph)])))
    grid = node_grid(table.sort_values("weight", ascending=False), position_order(graph), fill)
    return grid.properties(title=alt.Title(title, subtitle=lines, anchor="start"))


def position_order(*graphs: Graph) -> list[str]:
    listed = (positions_of({"at": graph.graph.get("positions")}) for graph in graphs)
    return [name for names in listed for name in names]


def node_grid(table: pd.DataFrame, positions: list[str], fill: alt.Fill) -> style.Chart:
    """Layers upward and positions across. A cell lists its `node`s in the table's order.

    A click picks an `id` such as `L9H9@END`.
    """
    nodes = [*map(Node.parse, table["node"])]
    at = table["at"].tolist() if "at" in table else [None] * len(table)
    at = [name if isinstance(name, str) else None for name in at]
    cells = table.assign(
        id=[f"{node}@{name}" if name else str(node) for node, name in zip(nodes, at, strict=True)],
        at=[name or _EVERYWHERE for name in at],
        layer=[node.layer for node in nodes],
        text=["MLP" if node.is_mlp else str(node).lstrip("L0123456789") for node in nodes],
    )
    by_cell = cells.groupby(["at", "layer"], sort=False)
    cells = cells.assign(place=by_cell.cumcount(), count=by_cell["id"].transform("size"))
    across = cells.groupby("at")["count"].max().clip(2, _MOST_IN_A_CELL)
    across = across[[at for at in dict.fromkeys([*positions, *across.index]) if at in across]]
    starts = (across + 0.5).cumsum() - across
    cells = cells[cells["place"] < _MOST_IN_A_CELL].assign(
        x=cells["at"].map(starts) + cells["place"]
    )
    more = (cells["place"] == _MOST_IN_A_CELL - 1) & (cells["count"] > _MOST_IN_A_CELL)
    cells.loc[more, "text"] = "+" + (cells["count"] - _MOST_IN_A_CELL + 1).astype(str)
    total = float((across + 0.5).sum()) + 0.5
    step = max(26, min(44, _WIDTH / total), 6 + 6 * max(map(len, cells["text"]), default=0))
    names = alt.param(name="columns", value=[*map(style.drawable, across.index)])
    ticks = [float(start) for start in starts]
    labels = f"columns[indexof({ticks}, datum.value)]"
    axis = alt.Axis(values=ticks, labelExpr=labels, labelAlign="left", labelFontSize=12, title=None)
    base = alt.Chart(style.rows(cells.assign(x2=cells["x"] + 1, middle=cells["x"] + 0.5))).encode(
        y=alt.Y("layer:O", title="Layer", sort="descending"),
        tooltip=[f"{name}:N" for name in ("id", "found", "weight") if name in cells],
    )
    x: Record = {"scale": alt.Scale(domain=[0, total], nice=False), "axis": axis}
    boxes = base.mark_rect(stroke="white", strokeWidth=2, cornerRadius=4, cursor="pointer")
    boxes = boxes.encode(x=alt.X("x:Q", **x), x2="x2:Q", fill=fill, description="id:N")
    words = base.mark_text(fontSize=10, color="#1A1A1A", aria=False)
    layers = boxes.add_params(style.pick()), words.encode(x=alt.X("middle:Q", **x), text="text:N")
    chart = alt.layer(*layers).add_params(names).configure_axis(grid=False, domain=False)
    return chart.configure_view(stroke=None).properties(width=step * total, height=alt.Step(22))
