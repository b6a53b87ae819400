"""How much a circuit explains by its size, and where in a prompt a behaviour happens."""

from collections.abc import Sequence

import altair as alt
import pandas as pd

from circuits.charts import style

METHOD_COLOURS = {
    "discovered": style.BLUE,
    "EAP-IG": style.ORANGE,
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


def position_chart(
    table: pd.DataFrame, pieces: Sequence[str], value: str, scale: alt.Scale, title: str
) -> style.Chart:
    """Layers down, positions across."""
    x, tokens = _position_axis(pieces)
    return (
        alt.Chart(style.rows(table.assign(token=table["token"].map(style.token_label))))
        .mark_rect(stroke="#D0D0D0", strokeWidth=0.3)
        .encode(
            x=x,
            y=alt.Y("layer:O", title="Layer", axis=alt.Axis(labelOverlap=True)),
            color=alt.Color(f"{value}:Q", scale=scale, title=title),
            tooltip=["layer:O", *_position_tooltip()],
        )
        .add_params(tokens)
        .properties(width=_width(pieces), height=alt.Step(min(26, 420 / table["layer"].nunique())))
    )


def edge_position_chart(table: pd.DataFrame, pieces: Sequence[str]) -> style.Chart:
    """A bar for each position, with one standard error either side."""
    x, tokens = _position_axis(pieces)
    table = table.assign(
        token=table["token"].map(style.token_label),
        low=table["effect"] - table["stderr"],
        high=table["effect"] + table["stderr"],
    )
    base = alt.Chart(style.rows(table)).encode(x=x, tooltip=_position_tooltip())
    title = "Effect of ablating"
    bars = base.mark_bar(color=style.BLUE).encode(y=alt.Y("effect:Q", title=title))
    errors = base.mark_rule(color=style.GREY).encode(y=alt.Y("low:Q", title=title), y2="high:Q")
    return (bars + errors).add_params(tokens).properties(width=_width(pieces), height=340)


def _position_axis(pieces: Sequence[str]) -> tuple[alt.X, alt.Parameter]:
    angle, crowded = -90 if len(pieces) > 24 else -45, len(pieces) > 64
    axis, tokens = style.token_axis(pieces, labelAngle=angle, labelOverlap=crowded)
    return alt.X("position:O", title="Position", axis=axis), tokens


def _position_tooltip() -> list:
    numbers = (alt.Tooltip(f"{name}:Q", format=".4f") for name in ("effect", "stderr", "share"))
    return ["position:O", "token:N", *numbers]


def _width(pieces: Sequence[str]) -> alt.Step:
    return alt.Step(min(40, 720 / len(pieces)))
