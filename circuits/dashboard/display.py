"""Charts and tables with their downloads, and the Python that reproduces them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st
from altair.utils import schemapi

from circuits.charts import style
from circuits.charts.export import MIME_TYPES, chart_bytes
from circuits.charts.tables import csv_bytes
from circuits.dashboard import address

MAX_ROWS = 2000

# Altair would validate every piece of a chart as it is built, and then the whole of it again.
schemapi.disable_debug_mode()


def show_chart(
    chart: style.Chart,
    name: str,
    data: pd.DataFrame,
    on_pick: Callable[[str], None] | None = None,
) -> None:
    """`name` is unique on the page, and names the files. `on_pick` gets a clicked mark's `id`.

    It is called before the page runs again, so it may use `address.put` and `frame.go_to`.
    """
    if on_pick is None:
        st.altair_chart(chart, width="content")
    else:
        # A selection outlives its data and a second click on it is silent: so a new key each time.
        turn = st.session_state.get(f"_turn_{name}", 0)
        key = f"chart_{name}_{turn}"

        def picked() -> None:
            st.session_state[f"_turn_{name}"] = turn + 1
            for point in st.session_state[key]["selection"].get(style.PICK) or []:
                if "id" in point:
                    on_pick(str(point["id"]))

        st.altair_chart(
            chart, width="content", key=key, on_select=picked, selection_mode=style.PICK
        )
    with st.popover("Save figure", icon=":material/download:", type="tertiary"):
        width = st.number_input(
            "Width in pixels", 100, 4000, None, 50, placeholder="as drawn", key=f"width_{name}"
        )
        with st.container(horizontal=True):
            for form in ("svg", "png", "pdf"):
                content = partial(chart_bytes, chart, form, width)
                download(form.upper(), content, f"{name}.{form}", MIME_TYPES[form])
            download("CSV", partial(csv_bytes, data), f"{name}.csv", "text/csv")


def show_table(
    table: pd.DataFrame, name: str, whole: Callable[[], pd.DataFrame] | None = None
) -> None:
    """Sends the browser only the first rows. The download is all of `table`, or `whole()`."""
    st.dataframe(table.head(MAX_ROWS), hide_index=True, placeholder="")
    if len(table) > MAX_ROWS:
        st.caption(f"The first {MAX_ROWS:,} of {len(table):,} rows. The download has them all.")
    source = whole or (lambda: table)
    download("Download CSV", lambda: csv_bytes(source()), f"{name}-table.csv", "text/csv")


def download(
    label: str, content: Callable[[], bytes], filename: str, mime: str, primary: bool = False
) -> None:
    """`content` runs only on a click, in a thread of its own."""
    kind: Any = "primary" if primary else "secondary"
    st.download_button(
        label, content, filename, mime, f"save_{filename}", on_click="ignore", type=kind
    )


def show_code(*lines: str, model: bool = True) -> None:
    """The lines that reproduce a result, after those that load `model`. Quote values with `!r`."""
    options = [f", {n}={address.get(n)!r}" for n in ("device", "dtype") if address.get(n)]
    loading = (
        [f"model = circuits.load({address.get('model')!r}{''.join(options)})"] if model else []
    )
    with st.expander("Reproduce in Python"):
        st.code("\n".join(["import circuits", "", *loading, *lines]), "python", wrap_lines=True)


def call(function: str, *arguments: str, **options: object) -> str:
    """A line for `show_code`. `arguments` are code; options that are None are left out."""
    given = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"circuits.{function}({', '.join([*arguments, *given])})"
