import pandas as pd
import pytest

import circuits
from circuits import InputError
from circuits.cli import main
from circuits.graph.build import new_graph
from tests.support.figures import ioi_figure

A, B, C = ("L0H0", "L1H1", "K"), ("L0H0", "L1H1", "Q"), ("L1H1", "L2H0", "V")
OUT = ("L2H0", "logits", "in")


def graph_of(scores, **record):
    return new_graph(record, [(key, {"score": score}) for key, score in scores.items()])


@pytest.fixture
def pair():
    return graph_of({A: 0.1, B: 0.3}), graph_of({A: 40.0, C: -20.0, OUT: 10.0})


def drawn_edges(chart):
    rows = [row for rows in chart.to_dict()["datasets"].values() for row in rows if "found" in row]
    return {row["id"]: (row["found"], round(row["strength"], 2)) for row in rows}


def test_edges_are_shared_only_if_their_kind_is_too(pair):
    result = circuits.compare_graphs(*pair)
    assert (result.shared, result.only_first, result.only_second) == ([A], [B], [C, OUT])
    assert (result.jaccard, result.shared_heads) == (0.25, ["L0H0", "L1H1"])
    row = result.frame().set_index(["writer", "reader", "kind"]).loc[A]
    assert row.tolist() == ["both", 0.1, 40.0, 2, 1]


def test_heads_only_compares_like_with_like(pair):
    assert "Only one graph has" in circuits.compare_graphs(*pair).notes[0]
    result = circuits.compare_graphs(*pair, heads_only=True)
    assert (result.only_second, result.jaccard, result.notes) == ([C], pytest.approx(1 / 3), ())


@pytest.mark.parametrize(
    ("other", "note"), [({"n_layers": 6}, "differ in shape"), ({"fingerprint": "b"}, "weights")]
)
def test_graphs_of_different_models_are_compared_with_a_note(other, note):
    record = {"n_layers": 12, "fingerprint": "a"}
    result = circuits.compare_graphs(graph_of({A: 1}, **record), graph_of({A: 1}, **record | other))
    assert note in result.notes[0]


def test_the_chart_colours_edges_by_graph_and_scales_each_graph_to_its_own_strongest(pair):
    result = circuits.compare_graphs(*pair, names=("scores", "circuit"))
    assert drawn_edges(circuits.chart(result)) == {
        "L0H0:L1H1:K": ("in both", 1.0),
        "L0H0:L1H1:Q": ("only in scores", 1.0),
        "L1H1:L2H0:V": ("only in circuit", 0.5),
        "L2H0:logits:in": ("only in circuit", 0.25),
    }
    assert set(drawn_edges(result.chart(2))) == {"L0H0:L1H1:K", "L0H0:L1H1:Q"}
    assert result.chart(2).title == "The 2 strongest of 4 edges"


def test_empty_graphs_are_compared_and_other_things_are_not(pair):
    empty = circuits.compare_graphs(new_graph({}), new_graph({}))
    assert (empty.jaccard, drawn_edges(empty.chart())) == (1.0, {})
    assert circuits.compare_graphs(pair[0], new_graph({})).jaccard == 0
    with pytest.raises(InputError, match="not a graph"):
        circuits.compare_graphs(pair[0], {"edges": []})


def test_the_command_summarises_and_writes_the_table_and_the_figure(pair, tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("a.json", "b.json", "out.csv", "both.svg")]
    for graph, path in zip(pair, paths, strict=False):
        circuits.save_graph(graph, path)
    assert main(["compare", *paths[:2]]) == 0
    assert "1 edges in both, 1 only in a.json, 2 only in b.json" in capsys.readouterr().out
    assert main(["compare", *paths[:2], "-o", paths[2], "--figure", paths[3]]) == 0
    assert sorted(pd.read_csv(paths[2])["found_in"]) == ["both", "first", "second", "second"]
    assert "only in b.json" in (tmp_path / "both.svg").read_text()


def test_two_models_reports_are_matched_by_what_their_boxes_do(tmp_path, capsys):
    """The second has other ids, names and heads. Two of its boxes have swapped their heads."""
    first, second = ioi_figure(fingerprint="a"), ioi_figure(fingerprint="b", model="other")
    attends = {"G4": "S2", "G5": "S1+1", "G6": "S1", "G7": "S1"}
    for group in (*first.graph["groups"], *second.graph["groups"]):
        group["attends"] = attends.get(group["id"], "IO")
        group["writes"] = {"G1": "lowers it", "G3": "raises it"}.get(group["id"], "")
        if "embed" in group["members"]:
            del group["attends"]
    boxes = {group["id"]: group for group in second.graph["groups"]}
    boxes["G1"]["members"], boxes["G3"]["members"] = boxes["G3"]["members"], boxes["G1"]["members"]
    boxes["G7"]["attends"] = "S2"
    for group in boxes.values():
        group["name"] = "Another"

    both = circuits.compare_graphs(first, second)
    table = both.boxes()

    paired = table[table["match"] != ""]
    assert len(paired) == 9 and (paired["box_first"] == paired["box_second"]).all()
    assert list(table.loc[table["match"] == "", "box_first"]) == ["G7", ""]
    assert "9 boxes matched" in repr(both) and "18 arrows" in repr(both)
    assert "heads in both" not in repr(both)
    for name, graph in (("a.json", first), ("b.json", second)):
        circuits.save_graph(graph, tmp_path / name)
    files = [str(tmp_path / name) for name in ("a.json", "b.json", "boxes.csv", "both.svg")]
    assert main(["compare", *files[:2], "--boxes", "-o", files[2], "--figure", files[3]]) == 0
    assert (tmp_path / "boxes.csv").read_text().count("Another") == 10
    assert (tmp_path / "both.svg").read_text().count(">I</text>") == 2
