"""Charts and tables with their downloads, and the Python that reproduces them."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import pandas as pd
import streamlit as st
from altair.utils import schemapi

from circuits.charts import style
from circuits.charts.export import MIME_TYPES, chart_bytes, chart_spec
from circuits.charts.tables import csv_bytes
from circuits.dashboard import address, transfers
from circuits.graph.experiments import describe_experiment
from circuits.tasks.registry import LEFT_OUT

MAX_ROWS = 2000
_WIDE = 'pandas.set_option("display.max_columns", None, "display.width", 200)'
_RECORDED = ("model", "measure", "task", "ablation", "position", *LEFT_OUT)  # a CSV's last columns

Table: TypeAlias = pd.DataFrame | Callable[[], pd.DataFrame]
OnPick = Callable[[str], None]

# Altair would validate every piece of a chart as it is built.
schemapi.disable_debug_mode()


def name_results(model: str, record: Mapping[str, Any]) -> None:
    """The figures and tables saved from the rest of this page name this model and experiment."""
    st.session_state["_results_of"] = {**record, "model": model}


def count_left_out(counts: Mapping[str, int]) -> None:
    """The tables saved from the rest of this page say how many of a task's rows were left out."""
    st.session_state["_results_of"] = {**(st.session_state.get("_results_of") or {}), **counts}


@contextmanager
def results_of(model: str, record: Mapping[str, Any]) -> Iterator[None]:
    """The same, for one part of a page."""
    before = st.session_state.get("_results_of")
    name_results(model, record)
    try:
        yield
    finally:
        st.session_state["_results_of"] = before


def show_chart(chart: style.Chart, name: str, data: Table, on_pick: OnPick | None = None) -> None:
    """`name` is unique on the page, and names the files. `on_pick` gets a clicked mark's `id`.

    It is called before the page runs again, so it may use `address.put` and `frame.go_to`.
    """
    # A selection outlives its data and a second click on it is silent: so a new key each time.
    turn = st.session_state.get(f"_turn_{name}", 0)

    def picked(mark: str) -> None:
        st.session_state[f"_turn_{name}"] = turn + 1
        if on_pick is not None and mark:
            on_pick(mark)

    listening = {} if on_pick is None else _listening(f"chart_{name}_{turn}", picked)
    st.vega_lite_chart(chart_spec(chart), width="content", **listening)
    offer_figure(chart, name, data)


def show_network(
    chart: style.Chart,
    name: str,
    selected: str | None = None,
    on_pick: OnPick | None = None,
    own_size: bool = False,
) -> None:
    """A drawing, as wide as the page or scaled down to it, with `selected` lit.

    The browser itself lights a clicked mark, and stays zoomed.
    Only a selection made elsewhere redraws the chart.
    """
    held = st.session_state.setdefault(f"_network_{name}", {"turn": 0, "first": None, "lit": None})
    if selected != held["lit"] or (own_size and chart is not held.get("chart")):
        held.update(turn=held["turn"] + 1, first=selected, lit=selected, chart=chart)

    def picked(mark: str) -> None:
        if mark and on_pick is not None:
            held["lit"] = mark
            on_pick(mark)

    spec, key = chart_spec(chart), f"network_{name}_{held['turn']}"
    spec["usermeta"] = {"embedOptions": {"renderer": "svg"}}  # so screen readers get its marks
    spec["config"]["aria"] = True
    if key not in st.session_state:  # back from another page
        held["first"] = selected
    for parameter in spec["params"]:
        if parameter["name"] == style.PICK and held["first"]:
            parameter["value"] = [{"id": held["first"]}]
    listening = {} if on_pick is None else _listening(key, picked)
    st.vega_lite_chart(spec, width="content" if own_size else "stretch", **listening)


def _listening(key: str, picked: OnPick) -> dict[str, Any]:
    def changed() -> None:
        points = st.session_state[key]["selection"].get(style.PICK) or [{}]
        picked(str(points[0].get("id", "")))

    return {"key": key, "on_select": changed, "selection_mode": style.PICK}


def offer_figure(chart: style.Chart, name: str, data: Table) -> None:
    about = st.session_state.get("_results_of")
    named = about and "task" in about and "model" in about and not about.get("titled")
    caption = f"{about['model']}: {describe_experiment(about)}" if about and named else None
    with st.popover("Save figure", icon=":material/download:", type="tertiary"):
        width = st.number_input(
            "Width in pixels", 100, 4000, None, 50, placeholder="as drawn", key=f"width_{name}"
        )
        with st.container(horizontal=True):
            for form in ("svg", "png", "pdf"):
                content = partial(chart_bytes, chart, form, width, caption)
                transfers.offer_download(form.upper(), content, f"{name}.{form}", MIME_TYPES[form])
            offer_csv("CSV", data, f"{name}.csv")


def show_table(table: pd.DataFrame, name: str, whole: Table | None = None) -> None:
    """Sends the browser only the first rows. The download is all of `table`, or `whole`."""
    st.dataframe(table.head(MAX_ROWS), hide_index=True, placeholder="")
    if len(table) > MAX_ROWS:
        st.caption(f"The first {MAX_ROWS:,} of {len(table):,} rows. The download has them all.")
    offer_csv("Download CSV", table if whole is None else whole, f"{name}-table.csv")


def offer_csv(label: str, data: Table, filename: str) -> None:
    about = st.session_state.get("_results_of") or {}

    def content() -> bytes:
        table = data() if callable(data) else data
        missing = (name for name in _RECORDED if name not in table)
        return csv_bytes(table.assign(**{name: about[name] for name in missing if about.get(name)}))

    transfers.offer_download(label, content, filename, "text/csv")


def show_code(
    *lines: str, table: str, shown: str = "table", chart: str | None = None, model: bool = True
) -> None:
    """The program behind a page: it loads `model`, runs `lines`, and prints the page's numbers.

    `table` is an expression for one of the page's CSV downloads, and `chart` for one of its
    charts. `shown` is the table as the page shows it, if that differs. Quote values with `!r`.
    """
    loading = [f"model = {call('load', repr(address.get('model')), **address.placement())}"] * model
    showing = [f"table = {table}", f"print({shown}.head({MAX_ROWS}).to_string(index=False))"]
    showing += [f"chart = {chart}", 'chart.save("figure.svg")'] if chart else []
    with st.expander("Reproduce in Python"):
        imports = ["import circuits", *["import pandas"] * ("pandas." in "".join([*lines, table]))]
        if re.search(r"print\(\w+\.\w+\(", "".join(lines)):  # other tables, with all their columns
            imports = ["import circuits", "import pandas", "", _WIDE]
        program = "\n".join([*imports, "", *loading, *lines, *showing])
        st.code(program, "python", wrap_lines=True)


class Code(str):
    """An option of a `call` that is an expression, and so is not quoted."""

    __repr__ = str.__str__


def call(function: str, *arguments: str, **options: object) -> str:
    """A line for `show_code`. `arguments` are code; options that are None are left out."""
    given = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"circuits.{function}({', '.join([*arguments, *given])})"
