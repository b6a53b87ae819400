"""Charts of named things: ranked bars, and lines by position."""

import altair as alt
import pandas as pd

from circuits.charts import style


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
            x=alt.X(f"{value}:Q", title=style.heading(value)),
            y=alt.Y(
                f"{label}:N", title=style.heading(label), sort=order, axis=alt.Axis(labelLimit=220)
            ),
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
            y=alt.Y(f"{value}:Q", title=style.heading(value)),
            color=alt.Color(f"{series}:N", scale=alt.Scale(range=style.PALETTE)),
            tooltip=["position:Q", f"{series}:N", alt.Tooltip(f"{value}:Q", format=".4g")],
        )
        .properties(width=560, height=240, autosize="pad")
    )
