"""Values laid over a text: a (query, key) map, a grid of small maps, and painted tokens.

A map's hidden cells are NaN. However long the text, a chart holds only what it can draw.
"""

import math
import unicodedata
from collections.abc import Mapping, Sequence

import altair as alt
import numpy as np
import pandas as pd

from circuits.charts import heatmaps, style

_NOTEBOOK_CELLS = 4250  # with the diagonals, under the 5,000 rows that Altair shows unasked
_TOKEN_PIXELS = 10
_GAP = 0.16  # between a grid's maps, as a share of their side
_LINE_LETTERS, _LETTER_PIXELS, _LINE_PIXELS = 96, 7.5, 24


def token_map(
    values: np.ndarray,
    pieces: Sequence[str],
    title: str,
    signed: bool = True,
    corner: tuple[int, int] = (0, 0),
) -> style.Chart:
    """The cells that can be labelled, from the (query, key) `corner`, on the whole map's scale."""
    queries, keys = (range(len(pieces))[first:][: heatmaps.MAX_TOKENS_DRAWN] for first in corner)
    cells = heatmaps.token_cells(values, queries, keys)
    most = max(480, _TOKEN_PIXELS * len(queries))  # every token has room for its label
    return heatmaps.token_heatmap(cells, pieces, style.scale_for(values, signed), title, most)


def pooled_cells(values: np.ndarray, side: int) -> pd.DataFrame:
    """The map in at most `side` squares a side, each standing for its cell largest in size."""
    step = math.ceil(len(values) / side)
    count = math.ceil(len(values) / step)
    padded = np.pad(values, (0, count * step - len(values)), constant_values=np.nan)
    squares = padded.reshape(count, step, count, step).swapaxes(1, 2).reshape(count**2, -1)
    largest = np.nan_to_num(np.abs(squares), nan=-1).argmax(-1)
    row, column = np.divmod(np.arange(count**2), count)
    cells = {
        "query": row * step + largest // step,
        "key": column * step + largest % step,
        "value": squares[np.arange(count**2), largest],
        "top": row / count,
        "left": column / count,
        "side": 1 / count,
    }
    return pd.DataFrame(cells).dropna()


def map_grid(
    maps: Mapping[str, np.ndarray],
    pieces: Sequence[str],
    title: str,
    signed: bool = True,
    columns: int = 4,
    budget: int = _NOTEBOOK_CELLS,
) -> style.Chart:
    """Small maps on one scale, in about `budget` cells. A click picks a map's name."""
    side = min(heatmaps.MAX_TOKENS_DRAWN, math.isqrt(2 * budget // len(maps)))
    columns, rows = min(columns, len(maps)), math.ceil(len(maps) / columns)
    down, across = np.divmod(np.arange(len(maps)), columns)
    names = pd.DataFrame({"id": list(maps), "x": across * (1 + _GAP), "y": down * (1 + _GAP)})
    cells = pd.concat(pooled_cells(values, side).assign(id=name) for name, values in maps.items())
    cells = cells.merge(names, on="id")
    cells["x"] += cells.pop("left")
    cells["y"] += cells.pop("top")
    for axis in ("query", "key"):
        cells[f"{axis}_token"] = [style.token_label(pieces[position]) for position in cells[axis]]
    place = _placement([0, columns * (1 + _GAP) - _GAP], [-_GAP, rows * (1 + _GAP) - _GAP])
    squares = (
        alt.Chart(cells)
        .transform_calculate(x2="datum.x + datum.side", y2="datum.y + datum.side")
        .mark_rect(cursor="pointer")
        .encode(x2="x2:Q", y2="y2:Q", description="id:N", **place)
        .encode(
            color=alt.Color(
                "value:Q", scale=style.scale_for(cells["value"].to_numpy(), signed), title=title
            ),
            tooltip=["id:N", "query:O", "query_token:N", "key:O", "key_token:N", _value(title)],
        )
        .add_params(style.pick())
    )
    labels = alt.Chart(names).mark_text(align="left", baseline="bottom", dy=-3, color=style.GREY)
    pixels = min(240, 720 // columns)
    grid = squares + labels.encode(text="id:N", **place)
    return grid.properties(width=pixels * columns, height=pixels * rows, autosize="pad")


def painted_text(
    values: pd.Series, pieces: Sequence[str], title: str, signed: bool = True
) -> style.Chart:
    """The tokens at the series' positions, each on its value's colour. A click picks a position."""
    tokens = _typeset({position: style.token_label(pieces[position]) for position in values.index})
    tokens["value"] = values.fillna(0).to_numpy()
    lines, sizes = int(tokens["y"].max()) + 1, tokens["value"].abs()
    tokens["ink"] = np.where(sizes > 0.6 * sizes.max(), "white", "black")
    base = alt.Chart(tokens).encode(
        tooltip=[alt.Tooltip("id:N", title="position"), "token:N", _value(title)],
        description="id:N",
    )
    place = _placement([0, _LINE_LETTERS], [0, lines])
    scale = style.scale_for(tokens["value"].to_numpy(), signed)
    legend = alt.Legend(orient="bottom", direction="horizontal", gradientLength=220)
    boxes = (
        base.transform_calculate(y2="datum.y + 0.88")
        .mark_rect(stroke="#D0D0D0", strokeWidth=0.4)
        .encode(x2="x2:Q", y2="y2:Q", **place)
        .encode(color=alt.Color("value:Q", scale=scale, title=title, legend=legend))
        .add_params(style.pick())
    )
    letters = base.mark_text(
        align="left", baseline="top", dx=1, dy=4, font="monospace", fontSize=12
    )
    letters = letters.encode(text="shown:N", fill=alt.Fill("ink:N", scale=None), **place)
    return (boxes + letters).properties(
        width=_LINE_LETTERS * _LETTER_PIXELS, height=lines * _LINE_PIXELS, autosize="pad"
    )


def _typeset(labels: Mapping[int, str]) -> pd.DataFrame:
    """Each token's place in lines of fixed-width letters."""
    rows, x, line = [], 0.0, 0
    for position, label in labels.items():
        shown = label if len(label) <= _LINE_LETTERS // 3 else label[: _LINE_LETTERS // 3] + "…"
        width = 0.3 + sum(1 + (unicodedata.east_asian_width(letter) == "W") for letter in shown)
        if x + width > _LINE_LETTERS:
            x, line = 0.0, line + 1
        rows.append((str(position), label, shown, x, x + width, line))
        x += width
    return pd.DataFrame(rows, columns=["id", "token", "shown", "x", "x2", "y"])


def _placement(across: list[float], down: list[float]) -> dict[str, alt.X | alt.Y]:
    """Bare coordinates, with y running down the page."""
    return {
        "x": alt.X("x:Q", axis=None, scale=alt.Scale(domain=across, nice=False)),
        "y": alt.Y("y:Q", axis=None, scale=alt.Scale(domain=down, nice=False, reverse=True)),
    }


def _value(title: str) -> alt.Tooltip:
    return alt.Tooltip("value:Q", format=".4g", title=title)
