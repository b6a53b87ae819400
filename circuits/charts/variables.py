"""What parts carry: each variable's effect, the prompts in its directions, and steering."""

from typing import Any

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.intervals import mean_bars

_NAMED_VALUES = 7  # more cannot be told apart by colour
_LABELLED_POINTS = 40


def kl_bars(table: pd.DataFrame, caption: str) -> style.Chart:
    shown = table[["variable", "kl", "n"]].assign(low=table["kl_low"], high=table["kl_high"])
    return mean_bars(shown, "variable", "kl", f"{caption}: KL from the model, in nats", len(table))


def prompt_scatter(points: pd.DataFrame, variable: str, label: str | None) -> style.Chart:
    """Numbers colour by size. Of many words, the commonest have colours, and each has its name."""
    shown = points[["first", "second"]].assign(prompt=points["prompt"].str[:200])
    colour: Any = alt.value(style.BLUE)
    if label is not None:
        values, title = points[f"label:{label}"], style.drawable(label)
        shown["value"] = values
        if pd.api.types.is_numeric_dtype(values):
            colour = alt.Color("value:Q", title=title, scale=alt.Scale(scheme="viridis"))
        else:
            named = list(values.value_counts().sort_index().nlargest(_NAMED_VALUES).index)
            shown["group"] = values.where(values.isin(named), "any other")
            others = ["any other"] * (values.nunique() > len(named))
            palette = [x for x in style.PALETTE if x != style.GREY][: len(named)] + [style.GREY]
            scale = alt.Scale(domain=[*map(style.drawable, named), *others], range=palette)
            colour = alt.Color("group:N", title=title, scale=scale)
    x = alt.X("first:Q", title="First direction", scale=alt.Scale(padding=24))
    y = alt.Y("second:Q", title="Second direction", scale=alt.Scale(padding=24))
    tooltip = ["prompt:N", *["value:N"] * (label is not None)]
    chart = alt.Chart(style.rows(shown)).mark_circle(size=55, opacity=0.85)
    chart = chart.encode(x=x, y=y, color=colour, tooltip=tooltip)
    if "group" in shown and _NAMED_VALUES < shown["value"].nunique() <= _LABELLED_POINTS:
        centres = shown.groupby("value", as_index=False)[["first", "second"]].mean()
        names = alt.Chart(style.rows(centres)).mark_text(dy=-9, fontSize=10, color=style.GREY)
        chart += names.encode(x=x, y=y, text="value:N")
    caption = f"{len(shown):,} prompts, in the directions that carry {variable}"
    return chart.properties(width=380, height=340, title=style.title(caption))


def steering_curves(table: pd.DataFrame, caption: str) -> style.Chart:
    """What each strength achieves, beside what it costs."""
    scale = alt.Scale(domain=["steering", "random"], range=[style.VERMILION, style.GREY])
    base = alt.Chart(table).mark_line(point=True).properties(width=220, height=200)
    base = base.encode(
        x=alt.X("scale:Q", title="Scale"), color=alt.Color("vector:N", title="Vector", scale=scale)
    )
    gained = alt.Y("new_answer:Q", title="Share given the new answer").scale(domain=[0, 1])
    if table["new_answer"].isna().all():
        gained = alt.Y("kl:Q", title="KL on the test prompts")
    cost = alt.Y("cost:Q", title="KL on unrelated text")
    tips = [alt.Tooltip(f"{name}:Q", format=".3g") for name in table.columns[1:]]
    panels = (base.encode(y=y, tooltip=tips) for y in (gained, cost))
    return alt.hconcat(*panels).properties(title=style.title(caption))
