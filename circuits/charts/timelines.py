"""Curves over training steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import altair as alt
import pandas as pd

from circuits.charts import style

WIDTH = 640
_FEW_STEPS = 12  # up to this many, each is drawn as a dot


class Line(NamedTuple):
    label: str
    colour: str
    dashed: bool = False


@dataclass(frozen=True)
class Curves:
    """Both tables are indexed by step."""

    model: pd.DataFrame  # a timeline's columns, the largest Q, K and V scores, and ranks
    ablations: pd.DataFrame  # the followed edge's score, effect and stderr
    edge: str
    measure: str


_BEHAVIOUR = {
    "previous_token": Line("previous token", style.SKY),
    "induction": Line("induction", style.VERMILION),
}
_RANKS = {
    "ov_rank": Line("OV, median", style.GREEN),
    "ov_rank_least": Line("OV, lowest", style.GREEN, dashed=True),
    "qk_rank": Line("QK, median", style.BLUE),
    "qk_rank_least": Line("QK, lowest", style.BLUE, dashed=True),
}
_BASELINE = {"baseline": Line("baseline", style.GREY, dashed=True)}


def training_curves(history: pd.DataFrame, steps: int) -> style.Chart:
    """A run as far as it has come, on the axis of the whole run."""
    table = history.set_index("step")
    x = alt.X("step:Q", scale=alt.Scale(domain=[0, steps]), title=None)
    panels = [
        panel(table, {"loss": Line("on a batch", style.BLUE)}, "Loss", x),
        panel(table, _BEHAVIOUR, "Best head's attention", x, domain=[0, 1]),
    ]
    return stack([chart.properties(height=150) for chart in panels])


def timeline_chart(curves: Curves, phase: tuple[int, int] | None) -> style.Chart:
    table = curves.model.join(curves.ablations)
    x = step_axis(table.index)
    panels = [
        panel(table, {"loss": Line("loss", style.BLUE)}, "Loss", x),
        panel(table, {"in_context": Line("late − early loss", style.BLUE)}, "In-context score", x),
        panel(table, _BEHAVIOUR, "Best head", x, domain=[0, 1]),
        panel(table, _RANKS, "Effective rank", x, zero=True),
    ]
    if len(curves.ablations):
        lines = {kind: Line(f"largest {kind}", style.KIND_COLOURS[kind]) for kind in "QKV"}
        lines |= {"score": Line(curves.edge, style.PURPLE)} | _BASELINE
        scores = panel(table, lines, f"Score ({curves.measure})", x, zero=True)
        effect = panel(table, {"effect": Line(curves.edge, style.PURPLE)}, "Ablation effect", x)
        panels += [scores.properties(height=150), effect + _error_band(table, x)]
    return stack([mark_phase(chart, phase, x, not i) for i, chart in enumerate(panels)])


def step_axis(steps: pd.Index) -> alt.X:
    """Stretches early steps, where the checkpoints are dense and most happens."""
    first, last = int(steps.min()), int(steps.max())
    wide = steps.to_series().diff().min() <= last / 10_000
    powers = [10**power for power in range(len(str(last)))]
    ticks = powers if wide else [n * p for p in powers for n in (1, 2, 5) if n * p > last / 300]
    return alt.X(
        "step:Q",
        scale=alt.Scale(type="symlog" if wide else "sqrt", domain=[first, last], nice=False),
        axis=alt.Axis(
            values=[first, *(tick for tick in ticks if first < tick <= last)], format=",d"
        ),
        title=None,
    )


def panel(
    table: pd.DataFrame, lines: Mapping[str, Line], title: str, x: alt.X, **scale: object
) -> style.Chart:
    """The named columns of a table that is indexed by step."""
    labels = [line.label for line in lines.values()]
    wide = table[list(lines)].set_axis(labels, axis=1).reset_index(drop=True)
    colours = alt.Scale(domain=labels, range=[line.colour for line in lines.values()])
    dashes = [[4, 3] if line.dashed else [1, 0] for line in lines.values()]
    base = (
        alt.Chart(wide.assign(step=table.index))
        .transform_fold([*labels], as_=["line", "value"])
        .encode(
            x=x,
            y=alt.Y("value:Q", title=title, scale=alt.Scale(**{"zero": False} | scale)),  # type: ignore[arg-type]
            color=alt.Color("line:N", scale=colours, title=None),
        )
    )
    dash = alt.StrokeDash("line:N", scale=alt.Scale(domain=labels, range=dashes), title=None)
    tooltip = ["step:Q", "line:N", alt.Tooltip("value:Q", format=".4g")]
    targets = base.mark_circle(size=50, opacity=float(len(table) <= _FEW_STEPS))
    curves = base.mark_line().encode(strokeDash=dash)
    return alt.layer(curves, targets.encode(tooltip=tooltip)).properties(width=WIDTH, height=95)


def mark_phase(
    chart: style.Chart, phase: tuple[int, int] | None, x: alt.X, named: bool
) -> style.Chart:
    if phase is None:
        return chart
    span = alt.Chart(pd.DataFrame({"step": [phase[0]], "end": [phase[1]]})).encode(x=x)
    chart = chart + span.mark_rect(color=style.ORANGE, opacity=0.16).encode(x2="end:Q")
    name = span.mark_text(text="phase change", align="left", dy=-7, color=style.VERMILION)
    return chart + name.encode(y=alt.value(0)) if named else chart


def stack(panels: list[style.Chart]) -> style.Chart:
    """One above another, each with its own legend."""
    below = alt.Title("Training step", orient="bottom", anchor="middle", fontSize=12)
    chart = alt.vconcat(*panels, spacing=12, title=below)
    chart = chart.resolve_scale(color="independent", strokeDash="independent")
    return chart.configure_legend(symbolType="stroke", symbolOpacity=1, symbolSize=300)


def with_fixed_widths(network: style.Chart, strongest: float) -> style.Chart:
    """Pins a graph's line widths, so that an edge looks as strong at one step as at another."""
    ends = alt.Chart(pd.DataFrame({"strength": [0.0, strongest]})).mark_rule(opacity=0)
    network.layer.append(ends.encode(strokeWidth="strength:Q", x=alt.value(0), y2=alt.value(0)))
    return network


def _error_band(table: pd.DataFrame, x: alt.X) -> style.Chart:
    spread = table["stderr"].fillna(0)
    band = pd.DataFrame({"value": table["effect"] - spread, "high": table["effect"] + spread})
    area = alt.Chart(band.reset_index()).mark_area(color=style.PURPLE, opacity=0.25)
    return area.encode(x=x, y="value:Q", y2="high:Q")
