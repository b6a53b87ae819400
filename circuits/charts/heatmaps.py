"""The two grids that many views share: a value for each head, and for each pair of tokens."""

from collections.abc import Sequence

import altair as alt
import numpy as np
import pandas as pd

from circuits.charts import style
from circuits.core.parts import parse_head

MAX_TOKENS_DRAWN = 64


def head_heatmap(
    table: pd.DataFrame, value: str, scale: alt.Scale, title: str | None = None
) -> style.Chart:
    """Layers down, heads across. `table` has a `head` column; a click picks that head."""
    heads = [parse_head(name) for name in table["head"]]
    cells = pd.DataFrame(
        {
            "id": [str(head) for head in heads],
            "layer": [head.layer for head in heads],
            "head": [head.index for head in heads],
            value: table[value].to_numpy(),
        }
    )
    side = min(28, 420 // max(1, cells["layer"].nunique(), cells["head"].nunique()))
    return (
        alt.Chart(style.rows(cells))
        .mark_rect(stroke="#D0D0D0", strokeWidth=0.4, cursor="pointer")
        .encode(
            x=alt.X("head:O", title="Head", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            y=alt.Y("layer:O", title="Layer", axis=alt.Axis(labelOverlap=True)),
            color=alt.Color(f"{value}:Q", scale=scale, title=title or value.replace("_", " ")),
            tooltip=[alt.Tooltip("id:N", title="head"), alt.Tooltip(f"{value}:Q", format=".4f")],
            description="id:N",
        )
        .add_params(style.pick())
        .properties(width=alt.Step(side), height=alt.Step(side))
    )


def token_cells(values: np.ndarray, queries: range, keys: range) -> pd.DataFrame:
    """The part of a (query, key) matrix that a query can see, as `query`, `key` and `value`."""
    query, key = (axis.ravel() for axis in np.meshgrid(queries, keys, indexing="ij"))
    cells = pd.DataFrame({"query": query, "key": key, "value": values[query, key]})
    return cells[cells["key"] <= cells["query"]].dropna().reset_index(drop=True)


def token_heatmap(
    cells: pd.DataFrame, pieces: Sequence[str], scale: alt.Scale, title: str, size: int = 440
) -> style.Chart:
    """Queries down, keys across, from `token_cells`. A click picks the id `query:key`."""
    labels = np.array([style.token_label(piece) for piece in pieces], dtype=object)
    cells = cells.assign(
        id=cells["query"].astype(str) + ":" + cells["key"].astype(str),
        query_token=labels[cells["query"]],
        key_token=labels[cells["key"]],
    )
    across, tokens = style.token_axis(pieces, labelAngle=-90, labelFontSize=9)
    down, _ = style.token_axis(pieces, labelFontSize=9)
    return (
        alt.Chart(cells)
        .mark_rect()
        .encode(
            x=alt.X("key:O", title="Key (attended to)", axis=across),
            y=alt.Y("query:O", title="Query (attending)", axis=down),
            color=alt.Color("value:Q", scale=scale, title=title),
            tooltip=[
                "query:O",
                "query_token:N",
                "key:O",
                "key_token:N",
                alt.Tooltip("value:Q", format=".4f", title=title),
            ],
            description="id:N",
        )
        .add_params(tokens, style.pick())
        .properties(width=size, height=size)
    )
