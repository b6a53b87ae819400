import io
import re

import altair as alt
import networkx as nx
import pandas as pd
import pytest
from PIL import Image

import circuits
from circuits.charts.export import chart_bytes
from circuits.charts.tables import csv_bytes


@pytest.fixture(scope="module")
def chart():
    graph = nx.MultiDiGraph(
        [("L0H0", "L2H1", "K", {"excess": 0.1}), ("L1H0", "L2H1", "V", {"excess": 0.2})]
    )
    graph.nodes["L0H0"]["name"] = "</script><b>"
    return circuits.chart(graph)


def test_a_figure_holds_its_edges_at_the_chosen_width(chart):
    svg = chart_bytes(chart, "svg").decode()
    assert len(re.search(r'aria-label="L0H0:L2H1:K"[^>]* d="([^"]*)"', svg)[1].split("C")) == 6
    narrow, wide = (Image.open(io.BytesIO(chart_bytes(chart, "png", n))).width for n in (500, 800))
    assert wide - narrow == pytest.approx(600, abs=10)
    assert chart_bytes(chart, "pdf").startswith(b"%PDF")


def test_a_name_cannot_end_the_pages_script(chart):
    assert b"</script><b>" not in chart_bytes(chart, "html")


def test_a_control_character_is_drawn_as_its_escape():
    chart = alt.Chart(pd.DataFrame({"token": ["a\x01"]})).mark_text().encode(text="token:N")
    assert rb">a\x01<" in chart_bytes(chart, "svg")


def test_each_result_of_the_main_verbs_has_a_chart(small):
    model = small("gpt2")
    results = [
        circuits.score(model),
        circuits.verify(model, "L0H0:L1H0:K"),
        circuits.sweep(model, exact=0),
        circuits.trust(model, measures=["frobenius"]),
    ]
    for result in results:
        assert b'aria-label="' in chart_bytes(circuits.chart(result), "svg", 600)


def test_text_is_never_a_formula_and_numbers_stay_numbers():
    table = pd.DataFrame({"token": ["=1+1", " @cmd", "plain"], "effect": [-1.5, 2.0, 3.0]})
    assert csv_bytes(table) == b"token,effect\n'=1+1,-1.5\n' @cmd,2.0\nplain,3.0\n"


@pytest.mark.parametrize("title", [alt.Undefined, "Its own title"])
def test_a_caption_is_written_on_a_figure_with_or_without_a_title(title):
    chart = alt.Chart(pd.DataFrame({"x": [1]}), title=title).mark_tick().encode(x="x:Q")
    assert b">gpt2: ioi<" in chart_bytes(chart, "svg", caption="gpt2: ioi")
