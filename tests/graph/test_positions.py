"""Circuits by position: graph JSON of version 2, compared and exported."""

import json
from pathlib import Path

import networkx as nx
import pytest

import circuits
from circuits.cli import main
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes

VERSION_2 = Path(__file__).parents[1] / "fixtures/graph-v2.json"
EVERYWHERE, KEY, OUT = ("embed", "L0H1", "V"), ("L0H1", "L1H1", "K"), ("L1H1", "logits", "in")


@pytest.fixture
def graph():
    return circuits.load_graph(VERSION_2)


def without_positions(graph):
    graph = graph.copy()
    for *_, data in graph.edges(data=True):
        data.pop("at", None)
    return graph


def test_a_version_2_file_opens_whole(graph):
    plain = nx.node_link_graph(json.loads(VERSION_2.read_bytes()), edges="edges")
    assert nx.utils.graphs_equal(graph, plain)
    assert graph_bytes(graph) == VERSION_2.read_bytes()


def test_the_version_written_follows_from_the_edges(graph):
    graph.graph["version"] = 1
    assert json.loads(graph_bytes(graph))["graph"]["version"] == 2
    graph.graph["version"] = 2
    assert json.loads(graph_bytes(without_positions(graph)))["graph"]["version"] == 1


def test_a_version_1_file_may_use_the_new_keys_for_something_else():
    content = json.loads(VERSION_2.with_name("graph-v1.json").read_bytes())
    content["graph"]["accuracy"], content["nodes"][0]["roles"] = "high", ["mine"]
    content["edges"][0]["at"] = 1800
    graph = graph_from_bytes("g.json", json.dumps(content).encode())
    assert json.loads(graph_bytes(graph)) == content
    assert circuits.chart(graph).layer


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("edges", {"at": []}, "edges.at"),
        ("edges", {"at": "END"}, "edges.at"),
        ("edges", {"at": [" "]}, "edges.at"),
        ("edges", {"at": ["END", "end"]}, "position twice"),
        ("edges", {"scores": {"END": "1"}}, "edges.scores"),
        ("nodes", {"roles": [{"at": "END"}]}, "nodes.roles"),
        ("graph", {"backups": ["MLP0"]}, "graph.backups"),
        ("graph", {"intervals": {"kl": [0.1]}}, "graph.intervals"),
        ("graph", {"failing": [0.5]}, "graph.failing"),
    ],
)
def test_damage_is_named(section, change, message):
    content = json.loads(VERSION_2.read_bytes())
    (content["graph"] if section == "graph" else content[section][1]).update(change)
    with pytest.raises(circuits.InputError, match=message):
        graph_from_bytes("g.json", json.dumps(content).encode())


def test_two_circuits_by_position_are_compared_pair_by_pair(graph):
    other = graph.copy()
    other.edges[KEY]["at"], other.edges[EVERYWHERE]["at"] = ["s2", "END"], ["S1"]

    result = circuits.compare_graphs(graph, other)

    assert result.shared == [(*OUT, "END"), (*KEY, "S2"), (*EVERYWHERE, "S1")]
    assert result.only_second == [(*KEY, "END")]
    assert result.only_first == [
        (*KEY, "S1"),
        *((*EVERYWHERE, at) for at in ("END", "S2", "other")),
    ]
    assert (result.jaccard, result.notes) == (3 / 8, ())
    assert result.frame().set_index("at").loc["S1", "strength_first"].tolist() == [0.25, 0.125]
    assert "3 (edge, position) pairs in both" in result._repr_html_()
    rows = [row for rows in result.chart(2).to_dict()["datasets"].values() for row in rows]
    assert {row["id"]: row["found"] for row in rows if "found" in row} == {
        "L1H1:logits:in": "in both",
        "L0H1:L1H1:K": "in both, but its positions differ",
    }


def test_positions_that_cannot_be_matched_get_a_note(graph):
    result = circuits.compare_graphs(graph, without_positions(graph))
    assert (result.shared, "at" in result.frame()) == ([OUT, KEY, EVERYWHERE], False)
    assert "Only one graph has positions" in result.notes[0]
    renamed = graph.copy()
    renamed.edges[KEY]["at"] = ["X1"]
    assert "only one graph has X1" in circuits.compare_graphs(graph, renamed).notes[0]


@pytest.mark.filterwarnings("error:.*cannot hold")
def test_graphml_dot_and_html_keep_positions_and_roles(graph, tmp_path):
    for suffix in ("graphml", "dot", "html"):
        circuits.export_graph(graph, tmp_path / f"g.{suffix}")
    back = nx.read_graphml(tmp_path / "g.graphml", force_multigraph=True)
    assert json.loads(back.edges[KEY]["at"]) == ["S1", "S2"]
    assert json.loads(back.nodes["L1H1"]["roles"]) == graph.nodes["L1H1"]["roles"]
    dot = nx.nx_pydot.read_dot(tmp_path / "g.dot").edges[KEY]
    assert (dot["label"], json.loads(json.loads(dot["at"]))) == ('"S1, S2"', ["S1", "S2"])
    page = (tmp_path / "g.html").read_text(encoding="utf-8")
    assert '"at": "S1, S2"' in page and "name mover at END" in page


def test_a_format_without_positions_says_so(graph, tmp_path, capsys):
    with pytest.warns(UserWarning, match="cannot hold positions"):
        circuits.export_graph(graph, tmp_path / "g.json")
    assert main(["export", str(VERSION_2), "-o", str(tmp_path / "g.json")]) == 0
    assert "warning: EAP-IG's format cannot hold positions" in capsys.readouterr().err
