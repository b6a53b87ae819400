"""What ablations found: an edge beside its controls, and scores against effects."""

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.heatmaps import token_heatmap


def patterns_chart(cells: pd.DataFrame, tokens: list[str]) -> style.Chart:
    """A head's pattern in each `run`, side by side."""
    panel = token_heatmap(cells, tokens, style.sequential(), "Attention", size=350)
    return panel.facet(alt.Facet("run:N", sort=list(cells["run"].unique()), title=None), columns=2)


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
