"""Charts as files that need no network: SVG, PNG, PDF and interactive HTML."""

import io
import json
from typing import Any

import altair as alt
import vl_convert

from circuits.charts.style import Chart, drawable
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


def chart_bytes(chart: Chart, form: str, width: int | None = None) -> bytes:
    """`width` is the plot's, in pixels; for a row of panels it is shared among them."""
    check_choice("figure format", form, MIME_TYPES)
    if width is not None:
        chart = _with_width(chart, width)
    if form == "html":
        page, embed = io.StringIO(), {"renderer": "svg", "actions": False}
        safely = {"cls": _ScriptSafeEncoder}
        chart.save(page, format="html", inline=True, json_kwds=safely, embed_options=embed)
        return page.getvalue().encode()
    written = io.StringIO()
    chart.save(written, format="json")  # unlike `to_dict`, this has no limit on rows
    spec = _drawable(json.loads(written.getvalue()))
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
    return drawable(value) if isinstance(value, str) else value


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
