"""Charts as files that need no network: SVG, PNG, PDF and interactive HTML."""

import io
import json
from typing import Any

import altair as alt

from circuits.charts.style import Chart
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
    buffer = io.BytesIO() if form in ("png", "pdf") else io.StringIO()
    options: dict[str, Any] = {"scale_factor": 2} if form == "png" else {}
    if form == "html":
        embed = {"renderer": "svg", "actions": False}
        options = {"inline": True, "json_kwds": {"cls": _ScriptSafeEncoder}, "embed_options": embed}
    chart.save(buffer, format=form, **options)
    content = buffer.getvalue()
    return content if isinstance(content, bytes) else content.encode()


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
