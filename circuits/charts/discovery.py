"""How much a circuit explains, by its size."""

import altair as alt
import pandas as pd

from circuits.charts import style

METHOD_COLOURS = {
    "discovered": style.BLUE,
    "EAP-IG": style.ORANGE,
    "attribution": style.ORANGE,
    "composition": style.GREEN,
    "random": style.GREY,
}
_FIGURES = {"kl_recovered": "KL recovered", "faithfulness": "Faithfulness"}


def curve_chart(curve: pd.DataFrame, chosen: int | None = None) -> style.Chart:
    """Both figures against size, for each method. A rule marks the `chosen` size."""
    methods = [method for method in METHOD_COLOURS if (curve["method"] == method).any()]
    colours = alt.Scale(domain=methods, range=[METHOD_COLOURS[method] for method in methods])
    ticks = [base * 10**power for power in range(7) for base in (1, 3)]
    axis = alt.Axis(values=ticks, format=",d")
    x = alt.X("size:Q", title="Edges", scale=alt.Scale(type="log", nice=False), axis=axis)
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
