"""Seeded random text, as names, notes, positions and prompts, through every format."""

import csv
import io
import json
import random
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import pandas as pd
import pytest

import circuits
from circuits.charts import style
from circuits.charts.export import chart_bytes
from circuits.charts.parts import ranked_bars
from circuits.charts.patching import patching_chart
from circuits.charts.tables import csv_bytes
from circuits.graph.queries import edge_table
from circuits.graph.verbs import graph_from_bytes
from circuits.reporting.exchange import export_bytes

VERSION_2 = Path(__file__).parents[1] / "fixtures/graph-v2.json"
PIECES = [
    *("</script><b>", "</ScRiPt ", "<!--<script>", "]]>", "&amp;", "{{1}}", "=1+1", "datum.id"),
    *"\0\v\x1b\r\n\t\u2028\ufffe'\"\\<>&$@é図😀",
]
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def text(rng):
    """Every piece, so that no seed passes by luck, in a new order with a hostile start."""
    return rng.choice(PIECES[:3]) + "".join(rng.sample(PIECES, len(PIECES)))


def written_on(seed):
    graph, rng = circuits.load_graph(VERSION_2), random.Random(seed)
    graph.graph.update(model=text(rng), measure=text(rng))
    for _, node in graph.nodes(data=True):
        node.update(name=text(rng), note=text(rng), label=text(rng))
        node["roles"] = [{"at": text(rng), "role": text(rng)}]
    for *_, edge in graph.edges(data=True):
        record = {"verdict": "confirmed", "task": text(rng), "ablation": "zero", "effect": -1.0}
        edge.update(note=text(rng), at=[text(rng)], verifications=[record])
    return graph


def strings(value):
    if isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from strings(inner)
    elif isinstance(value, str):
        yield value


def assert_safe(chart):
    """Altair's every way of saving or showing a chart starts from this dictionary."""
    found = list(strings(chart.to_dict(validate=False)))
    assert any("script" in each.lower() for each in found)
    assert [each for each in found if re.search("</script|<!--", each, re.IGNORECASE)] == []
    assert [each for each in found if NOT_XML.search(each)] == []


@pytest.mark.parametrize("seed", range(4))
def test_charts_of_graphs_hold_only_safe_text(seed):
    graph, rng = written_on(seed), random.Random(seed)
    assert_safe(circuits.chart(graph))
    names = text(rng), text(rng)
    assert_safe(circuits.compare_graphs(graph, written_on(seed + 9), names=names).chart())


def test_charts_of_prompts_hold_only_safe_text(small):
    model, rng = small("llama"), random.Random(0)
    rows = [{"clean": "</script>\0\v a", "corrupt": "</script>\0\v b", "answer": "c"}]
    task = replace(circuits.make_task(model, rows), name=text(rng))
    assert_safe(circuits.ablate(model, "L0H0", task).chart())
    table = circuits.patch_activations(model, task).frame()
    assert_safe(patching_chart(table, [text(rng)] * task.longest, "restore", text(rng)))
    assert_safe(ranked_bars(pd.Series({text(rng): 1.0}, name="share").rename_axis("token")))


def test_a_charts_rows_are_safe_and_the_table_is_left_as_it_was():
    table = pd.DataFrame({"text": ["</script>\0", None], "mixed": [1, "<!--"]})
    assert style.records(style.rows(table)) == [
        {"text": "<\u2060/script>\\x00", "mixed": 1},
        {"text": None, "mixed": "<\u2060!--"},
    ]
    assert table["text"][0] == "</script>\0"


def test_altairs_own_save_gives_sound_files(tmp_path):
    chart, plain = circuits.chart(written_on(0)), circuits.chart(circuits.load_graph(VERSION_2))
    for suffix in ("html", "svg", "pdf"):
        chart.save(tmp_path / f"g.{suffix}")
    page = (tmp_path / "g.html").read_text(encoding="utf-8").lower()
    assert page.count("</script") == plain.to_html().count("</script")
    assert ElementTree.parse(tmp_path / "g.svg").getroot().tag.endswith("svg")
    assert (tmp_path / "g.pdf").read_bytes().startswith(b"%PDF")


def test_our_own_figures_hold_the_exact_text():
    graph = circuits.load_graph(VERSION_2)
    graph.nodes["L0H1"]["name"] = "</script>"
    assert (
        "</script>" in ElementTree.fromstring(chart_bytes(circuits.chart(graph), "svg")).itertext()
    )


@pytest.mark.parametrize("seed", range(2))
def test_exports_keep_text_as_text(seed):
    graph, key = written_on(seed), ("L0H1", "L1H1", "K")
    assert nx.utils.graphs_equal(graph_from_bytes("g", export_bytes(graph, "head-circuits")), graph)
    back = nx.read_graphml(io.BytesIO(export_bytes(graph, "graphml")), force_multigraph=True)
    assert back.edges[key]["note"] == NOT_XML.sub("\ufffd", graph.edges[key]["note"])
    assert json.loads(back.edges[key]["at"]) == graph.edges[key]["at"]
    dot = nx.nx_pydot.read_dot(io.StringIO(export_bytes(graph, "dot").decode()))
    assert (set(dot), set(dot.edges)) == (set(graph), set(graph.edges))
    graph.edges[key]["note"] = formula = f"={graph.edges[key]['note']}"
    table = csv.DictReader(io.StringIO(csv_bytes(edge_table(graph)).decode(), newline=""))
    assert f"'{formula}" in [row["note"] for row in table]


def test_a_carriage_return_in_a_cell_does_not_split_its_row():
    table = pd.DataFrame({"prompt": ["one\rtwo", "three"], "effect": [0.5, float("nan")]})
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(csv_bytes(table))), table)
