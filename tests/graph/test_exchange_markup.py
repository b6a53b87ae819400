"""GraphML and DOT, read back by networkx and pydot."""

import json
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest

import circuits
from circuits.graph.build import new_graph
from circuits.reporting.exchange import export_bytes

NOTE = 'a "quoted" <b>note</b> & more; é\x1b\nline \\'
VERIFICATION = {"task": "ioi", "verdict": "local", "stderr": None, "cutoffs": {"z": np.int64(3)}}
SCORES = {"Q": 1.5e-9, "K": 0.5, "V": 1}


@pytest.fixture
def graph():
    edges = {
        "Q": {"score": np.float64(1.5e-9), "z": None},
        "K": {"score": np.float32(0.5), "verifications": [VERIFICATION], "note": NOTE},
        "V": {"score": 1, "z": float("nan"), "exact": np.True_, "image": "a.png"},
    }
    record = {"model": "m", "selection": {"layers": (0, 3)}, "measure": None, "node_default": [1]}
    graph = new_graph(record, [(("L0H1", "L1H10", kind), data) for kind, data in edges.items()])
    graph.add_edge("L1H10", "logits", "in")
    graph.nodes["L0H1"].update(label="previous-token", name=NOTE)
    graph.nodes["L1H10"]["label"] = None
    return graph


def test_graphml_gives_back_all_three_edges_with_their_scores_as_numbers(graph, tmp_path):
    circuits.export_graph(graph, tmp_path / "g.GraphML")
    back = nx.read_graphml(tmp_path / "g.GraphML")
    edges = back["L0H1"]["L1H10"]
    assert {kind: data["score"] for kind, data in edges.items()} == SCORES
    assert json.loads(edges["K"]["verifications"]) == [VERIFICATION]
    assert (edges["K"]["verdict"], edges["V"]["exact"], "z" in edges["V"]) == ("local", True, False)
    assert edges["K"]["note"] == NOTE.replace("\x1b", "\ufffd")
    assert back.nodes["L1H10"] == {"layer": 1, "head": 10}
    assert json.loads(back.graph["selection"]) == {"layers": [0, 3]}


def test_graphml_repeats_no_id_and_declares_each_attribute_once(graph):
    elements = list(ElementTree.fromstring(export_bytes(graph, "graphml")).iter())
    ids = [element.get("id") for element in elements if element.get("id")]
    declared = [(e.get("for"), e.get("attr.name")) for e in elements if e.get("attr.name")]
    assert (len(set(ids)), len(set(declared))) == (len(ids), len(declared))


def test_dot_gives_back_all_three_edges_and_keeps_text_as_text(graph, tmp_path):
    circuits.export_graph(graph, tmp_path / "g.dot")
    back = nx.nx_pydot.read_dot(tmp_path / "g.dot")
    edges = back["L0H1"]["L1H10"]
    assert set(back) == set(graph)
    assert {kind: float(data["score"]) for kind, data in edges.items()} == SCORES
    assert edges["K"]["note"] == '"a \\"quoted\\" <b>note</b> & more; é\ufffd\\nline \\\\"'
    assert edges["K"]["style"] == '"dashed"'
    assert "image" not in edges["V"]


@pytest.mark.parametrize("form", ["graphml", "dot"])
def test_the_same_graph_gives_the_same_bytes_and_is_left_as_it_was(graph, form):
    shuffled = new_graph(graph.graph)
    shuffled.add_nodes_from(reversed(list(graph.nodes(data=True))))
    shuffled.add_edges_from(reversed(list(graph.edges(keys=True, data=True))))
    assert export_bytes(graph, form) == export_bytes(shuffled, form)
    assert graph.edges["L0H1", "L1H10", "K"]["verifications"] == [VERIFICATION]
    assert export_bytes(new_graph({}), form)
