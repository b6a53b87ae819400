"""Charts of named things: a matrix with labelled rows, ranked bars, and lines by position."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from circuits.charts import style

_ROW_PIXELS = 13


def scale_for(values: np.ndarray, signed: bool = True) -> alt.Scale:
    """White at zero, saturating at the largest finite value."""
    reach = np.abs(values[np.isfinite(values)]).max(initial=0)
    return style.diverging(reach) if signed else style.sequential(reach)


def matrix_heatmap(
    matrix: pd.DataFrame,
    title: str,
    pieces: Sequence[str] = (),
    signed: bool = True,
    most: int = 676,
) -> style.Chart:
    """The axes take the index's and the columns' names. A click picks the id `row:column`.

    Given `pieces`, an axis of whole numbers is labelled with those tokens. No side is longer
    than `most` pixels.
    """
    rows, columns = str(matrix.index.name), str(matrix.columns.name)
    cells = matrix.stack().rename("value").reset_index()
    cells["id"] = cells[rows].astype(str) + ":" + cells[columns].astype(str)
    encodings, parameters, tooltip = {}, [style.pick()], []
    for channel, keys, angle in (("y", matrix.index, 0), ("x", matrix.columns, -90)):
        name = str(keys.name)
        look: dict[str, Any] = {"labelAngle": angle, "labelFontSize": 10, "labelFlush": False}
        look["labelOverlap"] = _ROW_PIXELS * len(keys) > most
        axis = alt.Axis(**look)
        tooltip.append(f"{name}:N")
        if len(pieces) and keys.dtype.kind == "i":
            axis, labels = style.token_axis(pieces, f"{channel}_tokens", **look)
            parameters.append(labels)
            cells[f"{name}_token"] = [style.token_label(pieces[key]) for key in cells[name]]
            tooltip.append(f"{name}_token:N")
        encodings[channel] = (alt.Y if channel == "y" else alt.X)(
            f"{name}:O", title=_heading(name), axis=axis, scale=alt.Scale(domain=keys.tolist())
        )
    colour = alt.Color("value:Q", scale=scale_for(matrix.to_numpy(), signed), title=title)
    return (
        alt.Chart(style.rows(cells))
        .mark_rect()
        .encode(color=colour, description="id:N", **encodings)
        .encode(tooltip=[*tooltip, alt.Tooltip("value:Q", format=".4g", title=title)])
        .add_params(*parameters)
        .properties(
            width=min(_ROW_PIXELS * len(matrix.columns), most),
            height=min(_ROW_PIXELS * len(matrix), most),
            autosize="pad",
        )
    )


def ranked_bars(values: pd.Series, count: int = 12) -> style.Chart:
    """The values largest in size, from highest to lowest. The series and its index are named."""
    label, value = str(values.index.name), str(values.name)
    largest = values.loc[values.abs().nlargest(count).index].sort_values(ascending=False)
    largest = largest.rename(lambda name: style.drawable(str(name)))
    order = largest.index.tolist()  # a chart that is given new data keeps any other order
    colour = alt.when(alt.datum[value] < 0).then(alt.value(style.BLUE))
    return (
        alt.Chart(largest.reset_index())
        .mark_bar()
        .encode(
            x=alt.X(f"{value}:Q", title=_heading(value)),
            y=alt.Y(f"{label}:N", title=_heading(label), sort=order, axis=alt.Axis(labelLimit=220)),
            color=colour.otherwise(alt.value(style.VERMILION)),
            tooltip=[f"{label}:N", alt.Tooltip(f"{value}:Q", format=".4g")],
        )
        .properties(width=280, height=alt.Step(20), autosize="pad")
    )


def position_lines(table: pd.DataFrame, value: str, series: str) -> style.Chart:
    """`value` against the `position` column, one line for each entry of the `series` column."""
    return (
        alt.Chart(style.rows(table))
        .mark_line()
        .encode(
            x=alt.X("position:Q", title="Position", scale=alt.Scale(nice=False)),
            y=alt.Y(f"{value}:Q", title=_heading(value)),
            color=alt.Color(f"{series}:N", scale=alt.Scale(range=style.PALETTE)),
            tooltip=["position:Q", f"{series}:N", alt.Tooltip(f"{value}:Q", format=".4g")],
        )
        .properties(width=560, height=240, autosize="pad")
    )


def _heading(column: str) -> str:
    return column.replace("_", " ").capitalize()
