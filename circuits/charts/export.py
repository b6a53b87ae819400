"""Charts as files that need no network: SVG, PNG, PDF and interactive HTML."""

import json
from typing import Any

import altair as alt
import pandas as pd
import vl_convert
from altair.utils.html import spec_to_html

from circuits.charts.style import INERT_BRACKET, Chart, drawable, records
from circuits.core.errors import check_choice

MIME_TYPES = {
    "svg": "image/svg+xml",
    "png": "image/png",
    "pdf": "application/pdf",
    "html": "text/html",
}


class _ScriptSafeEncoder(json.JSONEncoder):
    """A token such as `</script>` must not end the page's script."""

    def encode(self, o: Any) -> str:
        return super().encode(o).replace("<", "\\u003c")


def chart_spec(chart: Chart) -> dict[str, Any]:
    """The chart as Vega-Lite, with its tables as DataFrames under `datasets`.

    Altair's own ways to do this swap a global setting, so two threads would mix their data.
    """
    tables: dict[int, pd.DataFrame] = {}

    def name(data: Any) -> alt.NamedData:
        if id(data) not in tables:
            tables[id(data)] = pd.DataFrame(data["values"] if isinstance(data, dict) else data)
        return alt.NamedData(name=f"table_{list(tables).index(id(data))}")

    def with_names(part: Chart) -> Chart:
        part = part.copy(deep=False)
        if isinstance(getattr(part, "data", None), pd.DataFrame | dict):
            part.data = name(part.data)
        for field in ("layer", "hconcat", "vconcat", "concat"):
            if isinstance(inner := getattr(part, field, None), list):
                setattr(part, field, [with_names(each) for each in inner])
        if isinstance(part, alt.FacetChart | alt.RepeatChart):
            part.spec = with_names(part.spec)
        return part

    spec = with_names(chart).to_dict(validate=False)
    return spec | {"datasets": {f"table_{i}": table for i, table in enumerate(tables.values())}}


def chart_bytes(
    chart: Chart, form: str, width: int | None = None, caption: str | None = None
) -> bytes:
    """`width` is the plot's, in pixels; for a row of panels it is shared among them.

    `caption` goes above the figure, and under any title that it has.
    """
    check_choice("figure format", form, MIME_TYPES)
    if width is not None:
        chart = _with_width(chart, width)
    spec = chart_spec(chart)
    spec["datasets"] = {name: records(table) for name, table in spec["datasets"].items()}
    if caption is not None:
        title = spec.get("title", {"text": "", "anchor": "start"})
        spec["title"] = (title if isinstance(title, dict) else {"text": title}) | {
            "subtitle": caption
        }
    spec = _drawable(spec)
    if form == "html":
        return spec_to_html(
            spec,
            "vega-lite",
            alt.VEGA_VERSION,
            alt.VEGAEMBED_VERSION,
            alt.VEGALITE_VERSION,
            embed_options={"renderer": "svg", "actions": False},
            json_kwds={"cls": _ScriptSafeEncoder},
            template="inline",
        ).encode()
    if form == "svg":
        return vl_convert.vegalite_to_svg(spec).encode()
    return (
        vl_convert.vegalite_to_png(spec, scale=2)
        if form == "png"
        else vl_convert.vegalite_to_pdf(spec)
    )


def _drawable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _drawable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_drawable(inner) for inner in value]
    # These files need no inert bracket, so text that is copied from them is exact.
    return drawable(value).replace(INERT_BRACKET, "<") if isinstance(value, str) else value


def _with_width(chart: Chart, width: int) -> Chart:
    chart = chart.copy(deep=False)
    if isinstance(chart, alt.VConcatChart):
        chart.vconcat = [_with_width(row, width) for row in chart.vconcat]
    elif isinstance(chart, alt.HConcatChart):
        chart.hconcat = [_with_width(panel, width // len(chart.hconcat)) for panel in chart.hconcat]
    elif isinstance(chart, alt.ConcatChart):
        chart.concat = [_with_width(panel, width // _columns(chart)) for panel in chart.concat]
    elif isinstance(chart, alt.FacetChart | alt.RepeatChart):
        chart.spec = _with_width(chart.spec, width // _columns(chart))
    else:
        chart.width = width
    return chart


def _columns(chart: Chart) -> int:
    return chart.columns if isinstance(chart.columns, int) else 1
