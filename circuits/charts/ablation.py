"""What ablations found: by prompt, beside an edge's controls, and against the scores."""

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.heatmaps import side_by_side, token_heatmap

_MOST_POINTS = 4000


def patterns_chart(cells: pd.DataFrame, tokens: list[str]) -> style.Chart:
    """A head's pattern in each `run`, side by side."""
    panel = token_heatmap(cells, tokens, style.sequential(), "Attention", 350)
    return side_by_side(panel, "run", list(cells["run"].unique()))


def controls_chart(table: pd.DataFrame, writer: str, value: str, title: str) -> style.Chart:
    """The twelve writers with the largest `value`, and the chosen one, with standard errors."""
    ranked = table.reindex(table[value].abs().sort_values(ascending=False, kind="stable").index)
    shown = pd.concat([ranked.head(12), ranked[ranked["writer"] == writer]]).drop_duplicates(
        "writer"
    )
    error = shown[f"{value}_stderr"].fillna(0)
    data = pd.DataFrame({"id": shown["writer"], "value": shown[value]})
    base = alt.Chart(data.assign(low=data["value"] - error, high=data["value"] + error)).encode(
        y=alt.Y("id:N", sort=list(data["id"]), title="Writer", axis=alt.Axis(labelOverlap=False))
    )
    chosen = alt.when(alt.datum.id == writer).then(alt.value(style.VERMILION))
    bars = base.mark_bar(cursor="pointer").encode(
        x=alt.X("value:Q", title=title, axis=alt.Axis(tickCount=5)),
        color=chosen.otherwise(alt.value(style.SKY)),
        tooltip=[alt.Tooltip("id:N", title="writer"), alt.Tooltip("value:Q", format=".4f")],
        description="id:N",
    )
    errors = base.mark_rule(color=style.GREY, strokeWidth=2).encode(x="low:Q", x2="high:Q")
    return (bars.add_params(style.pick()) + errors).properties(width=420, height=alt.Step(19))


def scatter(
    points: pd.DataFrame, measure: str, cutoff: float, threshold: float | None
) -> style.Chart:
    """A click picks an edge. The dashed lines are the `local` cut-off and the threshold."""
    dots = (
        alt.Chart(points)
        .mark_point(
            size=28, strokeWidth=1.2, opacity=0.65, fillOpacity=0, fill="white", cursor="pointer"
        )
        .encode(
            x=alt.X("excess:Q", title=f"Excess of the {measure} score over its baseline"),
            y=alt.Y(
                "output_change:Q",
                title="Change in the reader's output",
                scale=alt.Scale(type="sqrt"),
            ),
            stroke=alt.Stroke("kind:N", scale=style.kind_scale(), title="Kind"),
            shape=alt.Shape("kind:N", scale=alt.Scale(domain=["Q", "K", "V"]), title="Kind"),
            tooltip=[
                alt.Tooltip("id:N", title="edge"),
                *(
                    alt.Tooltip(f"{name}:Q", format=".4f")
                    for name in ("excess", "output_change", "effect")
                ),
                alt.Tooltip("exact:N", title="effect is exact"),
            ],
            description="id:N",
        )
        .add_params(style.pick())
    )
    rule = alt.Chart(points.head(1)).mark_rule(strokeDash=[4, 3], color=style.GREY)
    lines = [rule.encode(y=alt.datum(cutoff))]
    lines += [] if threshold is None else [rule.encode(x=alt.datum(threshold))]
    return alt.layer(dots, *lines).properties(width=860, height=460)


def before_and_after(table: pd.DataFrame, metric: str, after: str = "ablated") -> style.Chart:
    """A point for each `prompt`. One below the diagonal was hurt by the change."""
    shown = table[["prompt", "metric_clean", "metric_ablated"]]
    shown = shown.iloc[:: 1 + len(table) // _MOST_POINTS]
    shown = shown.assign(prompt=shown["prompt"].astype(str).str[:200].map(style.drawable))
    values = shown[["metric_clean", "metric_ablated"]]
    ends = [float(values.min(axis=None)), float(values.max(axis=None))]
    scale, name = alt.Scale(domain=ends, padding=12), style.drawable(metric)
    x = alt.X("metric_clean:Q", title=f"{name}, clean", scale=scale)
    y = alt.Y("metric_ablated:Q", title=f"{name}, {after}", scale=scale)
    diagonal = pd.DataFrame({"metric_clean": ends, "metric_ablated": ends})
    line = alt.Chart(diagonal).mark_line(color=style.GREY, strokeDash=[4, 3]).encode(x=x, y=y)
    numbers = [alt.Tooltip(f"{column}:Q", format=".3f") for column in values]
    points = alt.Chart(shown).mark_circle(size=50, color=style.BLUE)
    count = f"{len(shown):,} of {len(table):,}" if len(shown) < len(table) else f"{len(table):,}"
    layers = line + points.encode(x=x, y=y, tooltip=["prompt:N", *numbers])
    return layers.properties(width=320, height=320, title=f"{count} prompts")
