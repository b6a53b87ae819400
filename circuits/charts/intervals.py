"""Means over a task's prompts. Each table has `low`, `high` and `n` beside its value."""

from collections.abc import Sequence

import altair as alt
import pandas as pd

from circuits.charts import style

_MOST_POINTS = 4000


def mean_bars(
    table: pd.DataFrame, label: str, value: str, caption: str, count: int = 16
) -> style.Chart:
    """The values largest in size, highest first, with their intervals. A click picks a label."""
    shown = table.loc[table[value].abs().nlargest(count).index].sort_values(value, ascending=False)
    shown = shown.assign(id=shown[label].astype(str).map(style.drawable))
    axis = _name_axis()
    y = alt.Y("id:N", title=style.heading(label), sort=shown["id"].tolist(), axis=axis)
    colour = alt.when(alt.datum[value] < 0).then(alt.value(style.BLUE))
    base = alt.Chart(shown).encode(
        y=y, tooltip=[alt.Tooltip("id:N", title=label), *style.numbers(table, value)]
    )
    bars = base.mark_bar(cursor="pointer").encode(
        x=alt.X(f"{value}:Q", title=style.heading(value)),
        color=colour.otherwise(alt.value(style.VERMILION)),
        description="id:N",
    )
    errors = base.mark_rule(color=style.GREY, strokeWidth=1.5).encode(x="low:Q", x2="high:Q")
    layers = bars.add_params(style.pick()) + errors
    return layers.properties(
        width=260, height=alt.Step(20), title=style.title(caption), autosize="pad"
    )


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
            title=style.heading(label),
            sort=order,
            axis=_name_axis(-45),
        ),
        xOffset=alt.XOffset(f"{series}:N", sort=groups),
        tooltip=[f"{label}:N", f"{series}:N", *style.numbers(table, value)],
    )
    scale = alt.Scale(domain=groups, range=style.PALETTE)
    bars = base.mark_bar(cursor="pointer").encode(
        y=alt.Y(f"{value}:Q", title=style.heading(value), scale=alt.Scale(domain=[0, 1])),
        color=alt.Color(f"{series}:N", scale=scale, title=None),
        description="id:N",
    )
    errors = base.mark_rule(color=style.GREY, strokeWidth=1.5).encode(y="low:Q", y2="high:Q")
    size = {"width": min(640, max(240, 44 * len(order))), "height": 260}
    layers = bars.add_params(style.pick()) + errors
    return layers.properties(**size, title=style.title(caption), autosize="pad")


def mean_points(
    table: pd.DataFrame,
    label: str,
    value: str,
    caption: str,
    series: str | None = None,
    title: str | None = None,
) -> style.Chart:
    """Means with their intervals, along a label: a number, or names in the table's order.

    Each of any `series` has a colour, and a line through its points.
    """
    heading, count = style.drawable(title or style.heading(label)), table[label].nunique()
    if pd.api.types.is_numeric_dtype(table[label]):
        x = alt.X(f"{label}:Q", title=heading, scale=alt.Scale(zero=False))
    else:
        order = [style.drawable(name) for name in table[label].unique()]
        axis = alt.Axis(labelAngle=-45, labelOverlap=count > 48, labelLimit=220)
        x = alt.X(f"{label}:N", title=heading, sort=order, axis=axis)
    names = [f"{name}:N" for name in (label, series) if name]
    base = alt.Chart(style.rows(table)).encode(x=x, tooltip=[*names, *style.numbers(table, value)])
    y, colour = alt.Y(f"{value}:Q", title=style.heading(value)), alt.value(style.BLUE)
    if series is not None:
        scale = alt.Scale(domain=table[series].unique().tolist(), range=style.PALETTE)
        colour = alt.Color(f"{series}:N", scale=scale, title=None)  # type: ignore[assignment]
    marks = base.mark_line(point=True) if series else base.mark_circle(size=45, opacity=1)
    errors = base.mark_rule(color=style.GREY).encode(y="low:Q", y2="high:Q")
    size = {"width": min(640, max(240, 32 * count)), "height": 260}
    layers = errors + marks.encode(y=y, color=colour)
    return layers.properties(**size, title=style.title(caption), autosize="pad")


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
        .properties(width=280, height=300, title=style.title(caption), autosize="pad")
    )


def _name_axis(angle: int = 0) -> alt.Axis:
    """It shows every label, since a row without one would be taken for its neighbour."""
    return alt.Axis(
        labelAngle=angle, labelOverlap=False, labelFlush=False, labelFontSize=11, labelLimit=220
    )
