"""Means over a task's prompts. Each table has `low`, `high` and `n` beside its value."""

import textwrap
from collections.abc import Sequence

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.heatmaps import head_heatmap
from circuits.charts.parts import scale_for
from circuits.core.parts import parse_head

_MOST_POINTS = 4000


def mean_bars(
    table: pd.DataFrame, label: str, value: str, caption: str, count: int = 16
) -> style.Chart:
    """The values largest in size, highest first, with their intervals. A click picks a label."""
    shown = table.loc[table[value].abs().nlargest(count).index].sort_values(value, ascending=False)
    shown = shown.assign(id=shown[label].astype(str).map(style.drawable))
    axis = name_axis()
    y = alt.Y("id:N", title=_heading(label), sort=shown["id"].tolist(), axis=axis)
    colour = alt.when(alt.datum[value] < 0).then(alt.value(style.BLUE))
    base = alt.Chart(shown).encode(
        y=y, tooltip=[alt.Tooltip("id:N", title=label), *_numbers(value)]
    )
    bars = base.mark_bar(cursor="pointer").encode(
        x=alt.X(f"{value}:Q", title=_heading(value)),
        color=colour.otherwise(alt.value(style.VERMILION)),
        description="id:N",
    )
    errors = base.mark_rule(color=style.GREY, strokeWidth=1.5).encode(x="low:Q", x2="high:Q")
    layers = bars.add_params(style.pick()) + errors
    return layers.properties(width=260, height=alt.Step(20), title=title(caption), autosize="pad")


def token_bars(table: pd.DataFrame, value: str, caption: str) -> style.Chart:
    """The same for a table of tokens. Two that read alike are told apart by their ids."""
    labels = table["token"].map(style.token_label)
    labels = labels.where(~labels.duplicated(keep=False), labels + " #" + table["id"].astype(str))
    return mean_bars(table.assign(token=labels), "token", value, caption, len(table))


def grouped_bars(
    table: pd.DataFrame, label: str, value: str, series: str, caption: str
) -> style.Chart:
    """A bar for each series at each label, in the table's order. A click picks `series:number`,
    where the number is the label's place in that order."""
    numbers, labels = pd.factorize(table[label])
    shown = table.assign(id=table[series] + ":" + numbers.astype(str))
    shown[label] = shown[label].map(style.drawable)
    order, groups = [style.drawable(name) for name in labels], list(table[series].unique())
    base = alt.Chart(shown).encode(
        x=alt.X(
            f"{label}:N",
            title=_heading(label),
            sort=order,
            axis=name_axis(-45),
        ),
        xOffset=alt.XOffset(f"{series}:N", sort=groups),
        tooltip=[f"{label}:N", f"{series}:N", *_numbers(value)],
    )
    scale = alt.Scale(domain=groups, range=style.PALETTE)
    bars = base.mark_bar(cursor="pointer").encode(
        y=alt.Y(f"{value}:Q", title=_heading(value), scale=alt.Scale(domain=[0, 1])),
        color=alt.Color(f"{series}:N", scale=scale, title=None),
        description="id:N",
    )
    errors = base.mark_rule(color=style.GREY, strokeWidth=1.5).encode(y="low:Q", y2="high:Q")
    size = {"width": min(640, max(240, 44 * len(order))), "height": 260}
    layers = bars.add_params(style.pick()) + errors
    return layers.properties(**size, title=title(caption), autosize="pad")


def mean_grid(
    table: pd.DataFrame, rows: str, columns: str, value: str, caption: str, signed: bool = False
) -> style.Chart:
    """A heatmap in the table's order. A click picks `row:number`, with the column's place."""
    numbers, labels = pd.factorize(table[columns])
    shown = table.assign(id=table[rows] + ":" + numbers.astype(str))
    shown[columns] = shown[columns].map(style.drawable)
    order = [style.drawable(name) for name in labels]
    scale = scale_for(table[value].to_numpy()) if signed else style.sequential()
    across = name_axis(-45, crowded=len(order) > 48)
    return (
        alt.Chart(style.rows(shown))
        .mark_rect(stroke="#D0D0D0", strokeWidth=0.3, cursor="pointer")
        .encode(
            x=alt.X(f"{columns}:N", title=_heading(columns), sort=order, axis=across),
            y=alt.Y(
                f"{rows}:N",
                title=_heading(rows),
                sort=list(table[rows].unique()),
                axis=name_axis(),
            ),
            color=alt.Color(f"{value}:Q", scale=scale, title=value),
            tooltip=[f"{rows}:N", f"{columns}:N", *_numbers(value)],
            description="id:N",
        )
        .add_params(style.pick())
        .properties(width=alt.Step(min(24, 640 / len(order))), height=alt.Step(16))
        .properties(title=title(caption), autosize="pad")
    )


def head_grid(table: pd.DataFrame, value: str, caption: str) -> style.Chart:
    """Layers down and heads across, white at 0. A click picks a head."""
    heads = pd.DataFrame(map(parse_head, table["head"]), table.index, ["layer", "head"])
    cells = table.rename(columns={"head": "id"}).join(heads)
    chart = head_heatmap(table, value, scale_for(table[value].to_numpy()))
    tooltip = [alt.Tooltip("id:N", title="head"), *_numbers(value)]
    return chart.encode(tooltip=tooltip).properties(
        data=style.rows(cells), title=title(caption), autosize="pad"
    )


def attention_and_logit(table: pd.DataFrame, keys: Sequence[str], caption: str) -> style.Chart:
    """A point for each token of each prompt, coloured by its position."""
    shown = table.nlargest(_MOST_POINTS, "attention")[::-1]
    if len(shown) < len(table):
        caption += f"; the {len(shown):,} of {len(table):,} tokens that are attended to most"
    shown = shown.assign(
        token=shown["token"].map(style.token_label),
        key=shown["key"].map(style.drawable),
    )
    strongest = shown.groupby("key")["attention"].mean().sort_values(ascending=False).index
    colours = {key: style.GREY for key in map(style.drawable, keys) if key in strongest}
    colours |= zip(strongest, style.PALETTE[:6], strict=False)
    scale = alt.Scale(domain=list(colours), range=list(colours.values()))
    numbers = [alt.Tooltip(f"{name}:Q", format=".3f") for name in ("attention", "logit")]
    return (
        alt.Chart(shown)
        .mark_circle(size=45, opacity=0.75)
        .encode(
            x=alt.X("attention:Q", title="Attention to the token", scale=alt.Scale(domain=[0, 1])),
            y=alt.Y("logit:Q", title="Added to that token's logit"),
            color=alt.Color("key:N", scale=scale, title="Position"),
            tooltip=["row:O", "position:O", "token:N", "key:N", *numbers],
        )
        .properties(width=280, height=300, title=title(caption), autosize="pad")
    )


def name_axis(angle: int = 0, crowded: bool = False) -> alt.Axis:
    """It shows every label, since a row without one would be taken for its neighbour."""
    return alt.Axis(
        labelAngle=angle, labelOverlap=crowded, labelFlush=False, labelFontSize=11, labelLimit=220
    )


def title(caption: str) -> alt.Title:
    """In short lines, so that it is no wider than its chart."""
    lines = textwrap.wrap(style.drawable(caption), 60, max_lines=4, placeholder="…")
    return alt.Title(lines, anchor="start", fontSize=12, fontWeight="normal")


def _numbers(value: str) -> list[alt.Tooltip]:
    names = {value: value, "low": "95% from", "high": "95% to"}
    means = [alt.Tooltip(f"{name}:Q", format=".4g", title=shown) for name, shown in names.items()]
    return [*means, alt.Tooltip("n:Q", title="prompts")]


def _heading(column: str) -> str:
    return column.replace("_", " ").capitalize()
