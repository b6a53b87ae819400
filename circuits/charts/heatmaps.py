"""The one heatmap, and the tables that are drawn with it: of heads, tokens, means and matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from circuits.charts import style
from circuits.core.parts import parse_head

MAX_TOKENS_DRAWN = 64

_LABEL_PIXELS = 10  # in a narrower row, labels are thinned
_SLANTED_PIXELS = 20  # in a narrower column, they stand upright


@dataclass(frozen=True)
class Side:
    """One axis of a heatmap. Numbers rise along it, and names keep the table's order."""

    column: str
    title: str | None = None  # by default, the column's name
    step: float = 24  # pixels for each cell
    most: float = 680  # pixels in all
    pieces: Sequence[str] = ()  # the tokens that label its numbers

    def keys(self, cells: pd.DataFrame) -> list[Any]:
        found = cells[self.column].unique().tolist()
        return sorted(found) if self.counts(cells) else [style.drawable(str(x)) for x in found]

    def counts(self, cells: pd.DataFrame) -> bool:
        return pd.api.types.is_integer_dtype(cells[self.column])


def heatmap(
    cells: pd.DataFrame,
    down: Side,
    across: Side,
    value: str,
    scale: alt.Scale,
    legend: str | list[str],
    caption: str | None = None,
    tooltip: Sequence[Any] = (),
) -> style.Chart:
    """A cell for each row of the table. A click picks its `id`, which by default is `down:across`.

    A cell's tooltip has its place and value, any interval that the table has, and `tooltip`.
    """
    if "id" not in cells:
        row, column = (cells[side.column].astype(str) for side in (down, across))
        cells = cells.assign(id=row + ":" + column)
    encodings, sizes, parameters, places, steps = {}, {}, [style.pick()], [], []
    for channel, size, side in (("y", "height", down), ("x", "width", across)):
        keys, tokens = side.keys(cells), len(side.pieces) > 0 and side.counts(cells)
        steps.append(step := min(side.step, side.most / max(1, len(keys))))
        level = channel == "y" or (side.counts(cells) and not tokens)
        look: dict[str, Any] = {
            "labelAngle": 0 if level else -45 if step >= _SLANTED_PIXELS else -90,
            # A name without its label would be taken for its neighbour; a number would not.
            "labelOverlap": step < _LABEL_PIXELS or (side.counts(cells) and not tokens),
            "labelFlush": False,
            "labelFontSize": 11 if step > 13 else 10,
        }
        axis = alt.Axis(labelLimit=220, **look)
        places.append(f"{side.column}:N")
        if tokens:
            axis, labels = style.token_axis(side.pieces, f"{channel}_tokens", **look)
            shown = [style.token_label(side.pieces[key]) for key in cells[side.column]]
            cells = cells.assign(**{f"{side.column}_token": shown})
            parameters.append(labels)
            places.append(f"{side.column}_token:N")
        title = style.drawable(side.title or style.heading(side.column))
        encodings[channel] = (alt.Y if channel == "y" else alt.X)(
            f"{side.column}:O", title=title, axis=axis, scale=alt.Scale(domain=keys)
        )
        sizes[size] = step * len(keys)
    lines: dict[str, Any] = {"stroke": "#D0D0D0", "strokeWidth": 0.3} if min(steps) > 13 else {}
    chart = (
        alt.Chart(style.rows(cells))
        .mark_rect(cursor="pointer", **lines)
        .encode(
            color=alt.Color(f"{value}:Q", scale=scale, title=legend),
            tooltip=[*places, *style.numbers(cells, value), *tooltip],
            description="id:N",
            **encodings,
        )
        .add_params(*parameters)
        .properties(**sizes, autosize="pad")
    )
    return chart if caption is None else chart.properties(title=style.title(caption))


def side_by_side(
    panel: style.Chart, column: str, order: Sequence[str], most: int = 3
) -> style.Chart:
    """A copy of a heatmap for each value of a column, on one scale, with `most` in a row."""
    facet = alt.Facet(f"{column}:N", sort=list(order), title=None)
    panel.autosize = alt.Undefined  # only a whole chart may have one
    return panel.facet(facet, columns=most)


def head_heatmap(
    table: pd.DataFrame,
    value: str,
    scale: alt.Scale | None = None,
    legend: str | None = None,
    caption: str | None = None,
) -> style.Chart:
    """Layers down and heads across, by default white at 0. A click picks one of `table["head"]`."""
    heads = [parse_head(name) for name in table["head"]]
    cells = table.filter(dict.fromkeys([value, "effect", "low", "high", "n"])).assign(
        id=[str(head) for head in heads],
        layer=[head.layer for head in heads],
        head=[head.index for head in heads],
    )
    step = min(28, 420 // max(1, cells["layer"].nunique(), cells["head"].nunique()))
    scale = style.scale_for(cells[value].to_numpy()) if scale is None else scale
    sides = Side("layer", step=step), Side("head", step=step)
    return heatmap(cells, *sides, value, scale, legend or value.replace("_", " "), caption)


def matrix_heatmap(
    matrix: pd.DataFrame,
    legend: str,
    pieces: Sequence[str] = (),
    signed: bool = True,
    most: int = 676,
) -> style.Chart:
    """The axes take the index's and the columns' names, and are at most `most` pixels long.

    Given `pieces`, an axis of whole numbers is labelled with those tokens.
    """
    down, across = (Side(str(axis.name), None, 13, most, pieces) for axis in matrix.axes)
    cells, scale = matrix.stack().rename("value"), style.scale_for(matrix.to_numpy(), signed)
    return heatmap(cells.reset_index(), down, across, "value", scale, legend)


def mean_heatmap(
    table: pd.DataFrame, rows: str, columns: str, value: str, caption: str, signed: bool = False
) -> style.Chart:
    """A click picks `row:number`, with the column's place, since a user's name may hold a colon."""
    cells = table.assign(id=table[rows] + ":" + pd.factorize(table[columns])[0].astype(str))
    scale = style.scale_for(table[value].to_numpy()) if signed else style.sequential()
    return heatmap(cells, Side(rows, step=16), Side(columns), value, scale, value, caption)


def label_heatmap(matrices: Mapping[str, pd.DataFrame], caption: str) -> style.Chart:
    """For each part, a panel with a label's values down and output tokens across."""
    labels, outputs = next(iter(matrices.values())).axes
    numbered = {
        part: pd.DataFrame(matrix.to_numpy()).stack().rename("logit")
        for part, matrix in matrices.items()
    }
    cells = pd.concat(numbered, names=["part", "label", "output"]).dropna().reset_index()
    down = Side("label", str(labels.name), 20, 330, [str(value) for value in labels])
    across = Side("output", "Output token", 20, 330, list(outputs))
    reach = cells["logit"].abs().quantile(0.99)  # a few extremes would wash out the rest
    panel = heatmap(
        cells, down, across, "logit", style.diverging(reach), ["Logit, less", "row mean"]
    )
    return side_by_side(panel, "part", list(matrices), 2).properties(
        title=style.title(caption, 100)
    )


def token_cells(values: np.ndarray, queries: range, keys: range) -> pd.DataFrame:
    """The part of a (query, key) matrix that a query can see, as `query`, `key` and `value`."""
    query, key = (axis.ravel() for axis in np.meshgrid(queries, keys, indexing="ij"))
    cells = pd.DataFrame({"query": query, "key": key, "value": values[query, key]})
    return cells[cells["key"] <= cells["query"]].dropna().reset_index(drop=True)


def token_heatmap(
    cells: pd.DataFrame, pieces: Sequence[str], scale: alt.Scale, legend: str, most: int
) -> style.Chart:
    """Queries down and keys across, from `token_cells`."""
    down = Side("query", "Query (attending)", 24, most, pieces)
    across = Side("key", "Key (attended to)", 24, most, pieces)
    return heatmap(cells, down, across, "value", scale, legend)
