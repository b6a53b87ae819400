"""Circuits of nodes: graph JSON of version 3, compared, drawn and exported."""

import json
from pathlib import Path

import networkx as nx
import pytest

import circuits
from circuits import InputError
from circuits.charts.export import chart_bytes
from circuits.graph.circuit_graphs import as_graph, circuit_parts
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes

FILE = Path(__file__).parents[1] / "fixtures" / "graph-v3.json"


@pytest.fixture
def graph():
    return circuits.load_graph(FILE)


def test_a_version_3_file_opens_whole_and_is_saved_as_it_was(graph):
    parts = ["L0H3@value", "MLP0@key", "MLP0@value", "L1H0@END"]
    assert [*map(str, circuit_parts(graph))] == parts
    assert graph_bytes(graph) == FILE.read_bytes()


def test_a_unit_of_the_users_own_leaves_a_graph_of_edges_in_its_version():
    edges = as_graph(["L0H3:L1H0:K"])
    edges.graph["unit"] = "node"
    assert json.loads(graph_bytes(edges))["graph"]["version"] == 1
    assert [*map(str, circuit_parts(edges))] == ["L0H3:L1H0:K"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["graph"].pop("unit"), "unit"),
        (lambda c: c["nodes"][0].update(at="END"), "nodes.at"),
        (lambda c: c["nodes"][0].update(at=["END", "end"]), "a position twice"),
    ],
)
def test_a_damaged_file_is_refused(damage, message):
    content = json.loads(FILE.read_text())
    damage(content)
    with pytest.raises(InputError, match=message):
        graph_from_bytes("nodes.json", json.dumps(content).encode())


def test_it_is_compared_with_a_circuit_of_edges_by_the_nodes_that_write(graph):
    edges = as_graph(["embed:L0H3:V@key", "L0H3:L1H1:K@VALUE", "L1H1:logits@END"])
    both = circuits.compare_graphs(graph, edges)
    assert (both.shared, both.only_second) == ([("L0H3", "value")], [("L1H1", "END")])
    assert both.only_first == [("L1H0", "END"), ("MLP0", "value"), ("MLP0", "key")]
    assert "1 (node, position) pairs in both" in repr(both) and "nodes are" in both.notes[0]
    assert b'aria-label="L1H1@END"' in chart_bytes(both.chart(), "svg")
    assert circuits.compare_graphs(graph, graph, heads_only=True).shared_heads == ["L0H3", "L1H0"]


def test_an_export_lists_the_edges_that_are_on_or_keeps_the_positions(graph, tmp_path):
    with pytest.warns(UserWarning, match="cannot hold positions"):
        circuits.export_graph(graph, tmp_path / "eap.json")
    listed = json.loads((tmp_path / "eap.json").read_text())["edges"]
    kept = {"input", "a0.h3", "m0", "a1.h0", "logits"}
    for name, edge in listed.items():
        assert edge["in_graph"] == (set(name.split("<")[0].split("->")) <= kept), name
    circuits.export_graph(graph, tmp_path / "nodes.graphml")
    assert nx.read_graphml(tmp_path / "nodes.graphml").nodes["MLP0"]["at"] == '["key", "value"]'
    drawn = chart_bytes(circuits.chart(graph), "svg").decode()
    assert all(f'aria-label="{part}"' in drawn for part in circuit_parts(graph))
