"""Colours and axes that all charts share.

The colours are Okabe and Ito's, which colour-blind readers can tell apart, and read on both a
light and a dark page.
"""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, YELLOW, GREY = "#56B4E9", "#CC79A7", "#F0E442", "#8C8C8C"
PALETTE = [BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE, GREY, YELLOW]
KIND_COLOURS = {"Q": BLUE, "K": ORANGE, "V": GREEN, "in": GREY}

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ENDS_A_SCRIPT = re.compile("<(?=/script|!--)", re.IGNORECASE)
INERT_BRACKET = "<\u2060"  # the word joiner has no width, and an HTML parser sees no tag

_ALTAIR_ROWS = 5000

PICK = "pick"
"""The one selection that pages listen to. It reports the clicked mark's `id` column."""

Chart = Any
"""Any of Altair's chart classes, which share no public base."""


def rows(table: pd.DataFrame) -> Any:
    """A chart's data, with its text made `drawable`.

    Altair refuses to show a long table, but takes its rows as a list.
    """
    table = table.copy(deep=False)
    for name in table.select_dtypes(["object", "str"]):
        texts = {cell for cell in table[name].tolist() if isinstance(cell, str)}
        if any(drawable(text) != text for text in texts):
            table[name] = table[name].map(lambda x: drawable(x) if isinstance(x, str) else x)
    return table if len(table) <= _ALTAIR_ROWS else {"values": records(table)}


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table as JSON's values: NaN becomes None."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def pick() -> alt.Parameter:
    """Add to one layer with `add_params`, and encode `description="id:N"` to name the marks."""
    return alt.selection_point(name=PICK, fields=["id"], toggle=False)


def diverging(reach: float, centre: float = 0.0, floor: float = -math.inf) -> alt.Scale:
    """White at `centre`, blue below and red above, saturating `reach` away or at `floor`."""
    reach = float(reach) or 1e-9
    return alt.Scale(
        domain=[max(floor, centre - reach), centre, centre + reach],
        range=["#2166AC", "#FFFFFF", "#B2182B"],
        interpolate="lab",
        clamp=True,
    )


def sequential(top: float = 1.0) -> alt.Scale:
    """White at 0, for attention and other sizes."""
    return alt.Scale(
        domain=[0, float(top) or 1e-9], range=["#FFFFFF", "#08306B"], interpolate="lab", clamp=True
    )


def scale_for(values: np.ndarray, signed: bool = True) -> alt.Scale:
    """White at zero, saturating at the largest finite value."""
    reach = np.abs(values[np.isfinite(values)]).max(initial=0)
    return diverging(reach) if signed else sequential(reach)


def kind_scale(kinds: Sequence[str] = ("Q", "K", "V")) -> alt.Scale:
    return alt.Scale(domain=list(kinds), range=[KIND_COLOURS[kind] for kind in kinds])


def drawable(text: str) -> str:
    """Users' text as it may enter a chart, whichever way the chart is then saved or shown.

    What XML forbids is escaped, since one such character makes the figure exporter abort the
    process. Altair puts a chart into a page's script as it is, so nothing may end that script.
    """
    escaped = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
    return _ENDS_A_SCRIPT.sub(INERT_BRACKET, escaped)


def token_label(piece: str) -> str:
    """A token with its white space and control characters made visible."""
    return drawable(piece).translate({32: "·", 10: "\\n", 9: "\\t", 13: "\\r"})


def token_axis(
    pieces: Sequence[str], name: str = "tokens", **axis: Any
) -> tuple[alt.Axis, alt.Parameter]:
    """An axis that labels positions with tokens, so repeated tokens do not merge.

    Encode the position, and add the parameter to the chart.
    """
    labels = alt.param(name=name, value=[token_label(piece) for piece in pieces])
    settings: dict[str, Any] = {"labelLimit": 90, "labelOverlap": True} | axis
    return alt.Axis(labelExpr=f"{name}[datum.value]", **settings), labels


def title(caption: str, letters: int = 60) -> alt.Title:
    """In short lines, so that it is no wider than its chart."""
    lines = textwrap.wrap(drawable(caption), letters, max_lines=4, placeholder="…")
    return alt.Title(lines, anchor="start", fontSize=12, fontWeight="normal")


def heading(column: str) -> str:
    return column.replace("_", " ").capitalize()


def numbers(table: pd.DataFrame, value: str) -> list[alt.Tooltip]:
    """A tooltip's lines for a value, and for any interval and count that the table has."""
    names = {value: value.replace("_", " ")}
    if "low" in table:  # where a share is drawn, the interval is still its effect's
        names |= {"effect": "effect"} if "effect" in table else {}
        names |= {"low": "95% from", "high": "95% to"}
    lines = [alt.Tooltip(f"{name}:Q", format=".4g", title=shown) for name, shown in names.items()]
    return lines + [alt.Tooltip("n:Q", title="prompts")] * ("n" in table)
