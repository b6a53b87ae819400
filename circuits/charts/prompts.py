"""What an ablation did, prompt by prompt."""

import altair as alt
import pandas as pd

from circuits.charts import style

_MOST_POINTS = 4000


def before_and_after(table: pd.DataFrame, metric: str) -> style.Chart:
    """A point for each `prompt`. One below the diagonal was hurt by the ablation."""
    shown = table[["prompt", "metric_clean", "metric_ablated"]]
    shown = shown.iloc[:: 1 + len(table) // _MOST_POINTS]
    shown = shown.assign(prompt=shown["prompt"].astype(str).str[:200].map(style.drawable))
    values = shown[["metric_clean", "metric_ablated"]]
    ends = [float(values.min(axis=None)), float(values.max(axis=None))]
    scale, name = alt.Scale(domain=ends, padding=12), style.drawable(metric)
    x = alt.X("metric_clean:Q", title=f"{name}, clean", scale=scale)
    y = alt.Y("metric_ablated:Q", title=f"{name}, ablated", scale=scale)
    diagonal = pd.DataFrame({"metric_clean": ends, "metric_ablated": ends})
    line = alt.Chart(diagonal).mark_line(color=style.GREY, strokeDash=[4, 3]).encode(x=x, y=y)
    numbers = [alt.Tooltip(f"{column}:Q", format=".3f") for column in values]
    points = alt.Chart(shown).mark_circle(size=50, color=style.BLUE)
    count = f"{len(shown):,} of {len(table):,}" if len(shown) < len(table) else f"{len(table):,}"
    layers = line + points.encode(x=x, y=y, tooltip=["prompt:N", *numbers])
    return layers.properties(width=320, height=320, title=f"{count} prompts")
