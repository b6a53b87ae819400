"""Where in a prompt, and in which layer or head, a behaviour happens."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.intervals import head_grid, name_axis, title

_MOST_HEADS = 24


def patching_chart(
    table: pd.DataFrame, pieces: Sequence[str], direction: str, caption: str
) -> style.Chart:
    """`pieces` label the positions, unless those are names."""
    value = "effect" if table["share"].isna().all() else "share"
    scale = style.diverging(table[value].abs().max())
    share = "Share restored" if direction == "restore" else "Change, as a share"
    colour = alt.Color(f"{value}:Q", scale=scale, title="Effect" if value == "effect" else share)
    names = {"effect": "effect", "low": "95% from", "high": "95% to", "share": "share"}
    numbers = [alt.Tooltip(f"{name}:Q", format=".4f", title=text) for name, text in names.items()]
    numbers.append(alt.Tooltip("n:Q", title="prompts"))
    if "head" in table and ("position" not in table or table["position"].nunique() == 1):
        caption += f", at {table['position'][0]}" if "position" in table else ""
        tooltip: list[Any] = [alt.Tooltip("id:N", title="head"), *numbers]
        return head_grid(table, value, caption).encode(color=colour, tooltip=tooltip)
    if not pd.api.types.is_integer_dtype(table["position"]):
        places, pieces = pd.factorize(table["position"])
        table = table.assign(position=places, token=table["position"])
    table = table.assign(token=table["token"].map(style.token_label))
    if "head" in table and table["head"].nunique() > _MOST_HEADS:
        sizes = table[value].abs().groupby(table["head"]).max()
        table = table[table["head"].isin(sizes.nlargest(_MOST_HEADS).index)]
        caption += f"; the {_MOST_HEADS} heads with the largest effects"
    rows = next((name for name in ("layer", "head") if name in table), None)
    chart = _bars(table) if rows is None else _grid(table, rows, colour)
    angle, crowded = -90 if len(pieces) > 24 else -45, len(pieces) > 64
    axis, tokens = style.token_axis(list(pieces), labelAngle=angle, labelOverlap=crowded)
    tooltip = [*([f"{rows}:O"] if rows else []), "token:N", *numbers]
    chart = chart.encode(x=alt.X("position:O", title="Position", axis=axis), tooltip=tooltip)
    width = alt.Step(min(40, 720 / len(pieces)))
    return chart.add_params(tokens).properties(width=width, title=title(caption), autosize="pad")


def _grid(table: pd.DataFrame, rows: str, colour: alt.Color) -> style.Chart:
    """A click on a head's row picks that head."""
    order = list(table[rows].drop_duplicates())
    return (
        alt.Chart(style.rows(table.assign(id=table[rows].astype(str))))
        .mark_rect(stroke="#D0D0D0", strokeWidth=0.3)
        .encode(
            y=alt.Y(
                f"{rows}:O",
                title=rows.title(),
                sort=order,
                axis=name_axis(crowded=len(order) > 32),
            ),
            color=colour,
            description="id:N",
        )
        .add_params(style.pick())
        .properties(height=alt.Step(min(26, 420 / len(order))))
    )


def _bars(table: pd.DataFrame) -> style.Chart:
    """A bar for each position, with its 95% interval."""
    base, label = alt.Chart(style.rows(table)), "Change in the metric"
    bars = base.mark_bar(color=style.BLUE).encode(y=alt.Y("effect:Q", title=label))
    errors = base.mark_rule(color=style.GREY).encode(y=alt.Y("low:Q", title=label), y2="high:Q")
    return (bars + errors).properties(height=340)
