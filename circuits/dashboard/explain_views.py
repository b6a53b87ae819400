"""What the pages that explain share: running a verb, choosing tokens, and maps over them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
import streamlit as st

from circuits.charts import heatmaps, style, token_views
from circuits.dashboard import address, display, jobs
from circuits.dashboard.models import model_key
from circuits.models.model import Weights
from circuits.tasks.task import Task

_QUICK_OPERATIONS = 4e11  # a few seconds on a laptop
_GRID_CELLS = 16_000
_PAINTED_TOKENS = 512


def show_view(name: str, views: Mapping[str, Callable[[], None]]) -> None:
    """Offers a page's views, and runs only the chosen one."""
    look: dict[str, Any] = {"horizontal": True, "label_visibility": "collapsed"}
    views[address.choose(st.radio, "View", name, list(views), **look)]()


def run(
    verb: Callable[..., Any],
    model: Weights,
    *arguments: Any,
    button: str | None = None,
    size: str = "large result",
    task: Task | None = None,
    **options: Any,
) -> tuple[Any, str]:
    """A verb's result and the call that gives it. Halts the page until any button is pressed."""
    code = display.call(
        verb.__name__, "model", *map(repr, arguments), *["task=task"] * bool(task), **options
    )
    options |= {"task": task} if task else {}
    result = jobs.compute(
        (model_key(model), code, task and (task.name, task.digest)),
        lambda _: verb(model, *arguments, **options),
        button,
        size=size,
    )
    if result is None:
        jobs.halt()
    return result, code


def run_small(
    verb: Callable[..., Any], model: Weights, *args: Any, **options: Any
) -> tuple[Any, str]:
    """The same for a result that is small, and so kept for longer."""
    return run(verb, model, *args, size="result", **options)


def if_slow(button: str, model: Weights, tokens: int) -> str | None:
    """The button to ask with, if running the model on this many tokens takes a while."""
    operations = 24 * model.arch.n_layers * model.arch.d_model**2 * tokens
    return button if operations > _QUICK_OPERATIONS else None


def pick_token(label: str, name: str, pieces: Sequence[str], default: int, first: int = 0) -> int:
    """A position, offered with its token."""

    def describe(position: int) -> str:
        return f"{position}: {style.token_label(pieces[position])}"

    positions = list(range(first, len(pieces)))
    return address.choose(
        st.selectbox, label, name, positions, default, format_func=describe, width=220
    )


def pick_cell(pieces: Sequence[str], pattern: np.ndarray) -> tuple[int, int]:
    """(query, key). By default, where the pattern is highest away from the first token."""
    later = np.nan_to_num(pattern[1:, 1:])
    with st.container(horizontal=True):
        query = pick_token("From the token", "query", pieces, int(later.max(-1).argmax()) + 1)
        best = int(later[query - 1].argmax()) + 1 if query else 0
        return query, pick_token("To the token", "key", pieces[: query + 1], best)


def choose_cell(clicked: str) -> None:
    query, key = clicked.split(":")
    address.put(query=query, key=key)


def show_token_map(
    values: np.ndarray,
    pieces: Sequence[str],
    title: str,
    name: str,
    signed: bool = True,
    on_pick: Callable[[str], None] | None = None,
) -> tuple[int, int]:
    """A (query, key) map. A long one gets an overview, and a window whose corner is returned."""
    corner, spare = (0, 0), len(pieces) - heatmaps.MAX_TOKENS_DRAWN
    if spare > 0:
        overview, controls = st.columns(2)
        with overview:
            show_map_grid({"All tokens": values}, pieces, title, f"{name}-overview", signed)
        with controls:
            st.caption(f"The map below shows {heatmaps.MAX_TOKENS_DRAWN} tokens a side.")
            first = address.choose_number(st.slider, "First query", "first_query", 0, 0, spare)
            back = address.choose_number(st.slider, "Keys start this far back", "back", 0, 0, spare)
        corner = first, max(0, first - back)
    chart = token_views.token_map(values, pieces, title, signed, corner)
    display.show_chart(chart, name, chart.data.drop(columns="id"), on_pick)
    return corner


def show_map_grid(
    maps: Mapping[str, np.ndarray],
    pieces: Sequence[str],
    title: str,
    name: str,
    signed: bool = True,
    on_pick: Callable[[str], None] | None = None,
) -> None:
    columns = 3 if len(maps) <= 9 else 4
    show_grid(
        token_views.map_grid(maps, pieces, title, signed, columns, _GRID_CELLS), name, on_pick
    )


def show_grid(chart: style.Chart, name: str, on_pick: Callable[[str], None] | None = None) -> None:
    """A chart from `token_views.map_grid`, with its cells as the download."""
    cells = chart.layer[0].data.drop(columns=["x", "y", "side"])
    display.show_chart(chart, name, cells.rename(columns={"id": "map"}), on_pick)


def show_painted(
    values: pd.Series,
    pieces: Sequence[str],
    title: str,
    name: str,
    signed: bool = True,
    on_pick: Callable[[str], None] | None = None,
) -> None:
    """`values` is indexed by position. Tokens without one are left white."""
    every = values.reindex(range(len(pieces)))
    table = pd.DataFrame({"position": every.index, "token": pieces, "value": every.to_numpy()})
    shown = every.iloc[
        pick_window("First token shown", "first_painted", len(every), _PAINTED_TOKENS)
    ]
    display.show_chart(token_views.painted_text(shown, pieces, title, signed), name, table, on_pick)


def pick_window(label: str, name: str, length: int, size: int) -> slice:
    """At most `size` of `length` things. There is a slider only if they do not all fit."""
    spare = length - size
    first = address.choose_number(st.slider, label, name, 0, 0, spare) if spare > 0 else 0
    return slice(first, first + size)


def half_width(head_heatmap: style.Chart, model: Weights) -> style.Chart:
    """Shrinks a heatmap of heads so that two fit side by side."""
    step = alt.Step(min(24, 260 // model.arch.n_heads, 420 // model.arch.n_layers))
    return head_heatmap.properties(width=step, height=step)


def long_form(matrix: pd.DataFrame) -> pd.DataFrame:
    """A matrix as the rows of a chart's download."""
    return matrix.stack().rename("value").reset_index()


def long_form_code(matrix: str) -> str:
    return f"{matrix}.stack().rename('value').reset_index()"
