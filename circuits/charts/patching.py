"""Where in a prompt, and in which layer or head, a behaviour happens."""

from collections.abc import Sequence

import altair as alt
import pandas as pd

from circuits.charts import style
from circuits.charts.heatmaps import Side, head_heatmap, heatmap

_MOST_HEADS = 24


def patching_chart(
    table: pd.DataFrame, pieces: Sequence[str], direction: str, caption: str
) -> style.Chart:
    """`pieces` label the positions, unless those are names. A click on a head's row picks it."""
    value = "effect" if table["share"].isna().all() else "share"
    scale = style.diverging(table[value].abs().max())
    share = "Share restored" if direction == "restore" else "Change, as a share"
    legend = "Effect" if value == "effect" else share
    if "head" in table and ("position" not in table or table["position"].nunique() == 1):
        caption += f", at {table['position'][0]}" if "position" in table else ""
        return head_heatmap(table, value, scale, legend, caption)
    if not pd.api.types.is_integer_dtype(table["position"]):
        places, pieces = pd.factorize(table["position"])
        table = table.assign(position=places, token=table["position"])
    table = table.assign(token=table["token"].map(style.token_label))
    if "head" in table and table["head"].nunique() > _MOST_HEADS:
        sizes = table[value].abs().groupby(table["head"]).max()
        table = table[table["head"].isin(sizes.nlargest(_MOST_HEADS).index)]
        caption += f"; the {_MOST_HEADS} heads with the largest effects"
    if (rows := next((name for name in ("layer", "head") if name in table), None)) is None:
        return _bars(table, list(pieces), caption)
    sides = Side(rows, None, 26, 420), Side("position", None, 40, 720, list(pieces))
    return heatmap(table.assign(id=table[rows].astype(str)), *sides, value, scale, legend, caption)


def _bars(table: pd.DataFrame, pieces: list[str], caption: str) -> style.Chart:
    """A bar for each position, with its 95% interval."""
    angle, crowded = -90 if len(pieces) > 24 else -45, len(pieces) > 64
    axis, tokens = style.token_axis(pieces, labelAngle=angle, labelOverlap=crowded)
    base, label = alt.Chart(style.rows(table)), "Change in the metric"
    bars = base.mark_bar(color=style.BLUE).encode(y=alt.Y("effect:Q", title=label))
    errors = base.mark_rule(color=style.GREY).encode(y=alt.Y("low:Q", title=label), y2="high:Q")
    chart = (bars + errors).encode(
        x=alt.X("position:O", title="Position", axis=axis),
        tooltip=["token:N", *style.numbers(table, "share")],
    )
    size = {"width": alt.Step(min(40, 720 / len(pieces))), "height": 340}
    return chart.add_params(tokens).properties(**size, title=style.title(caption), autosize="pad")
