from dataclasses import replace

import networkx as nx
import pytest
import torch

import circuits
from circuits.graph.layout import LANE_ROOM, NODE_ROOM, lay_out
from circuits.graph.queries import around, folded


@pytest.fixture(scope="module")
def scores(small_folder):
    return circuits.score(small_folder("llama"))


def keys(table):
    return set(zip(table["writer"], table["reader"], table["kind"], strict=True))


@pytest.mark.parametrize("threshold", [None, 0.0, -0.01])
@pytest.mark.parametrize("top_k", [None, 0, 2, 100])
@pytest.mark.parametrize("edges", [7, 1000])
@pytest.mark.parametrize("ties", [False, True])
def test_each_rule_narrows_in_order_and_ties_go_to_the_earlier_head(
    scores, threshold, top_k, edges, ties
):
    scores = replace(scores, values=scores.values.round(decimals=2)) if ties else scores
    table = scores.frame().sort_values("excess", ascending=False, kind="stable")
    table = table if threshold is None else table[table["excess"] >= threshold]
    table = table if top_k is None else table.groupby(["reader", "kind"]).head(top_k)

    graph = circuits.build_graph(scores, threshold=threshold, top_k=top_k, edges=edges)

    assert isinstance(graph, nx.MultiDiGraph)
    assert set(graph.edges) == keys(table.head(edges))


def test_kinds_and_layers(scores):
    graph = circuits.build_graph(scores, threshold=-1, kinds="QV", layers=(1, 2))
    assert {(u[:2], v[:2], kind) for u, v, kind in graph.edges} == {
        ("L1", "L2", "Q"),
        ("L1", "L2", "V"),
    }
    assert graph.number_of_edges() == 32


def test_a_head_that_composes_with_everything_does_not_stand_out(scores):
    values = torch.where(scores.values.isnan(), torch.nan, 0.2)
    values[0, 4:] = 0.9
    values[2, 9, 1] = 0.5
    graph = circuits.build_graph(replace(scores, values=values), standout=1)
    assert list(graph.edges) == [("L0H2", "L2H1", "K")]


@pytest.mark.parametrize(
    "rule",
    [
        {"threshold": float("nan")},
        {"top_k": -1},
        {"edges": 2.5},
        {"kinds": ["X"]},
        {"layers": (2, 1)},
    ],
)
def test_a_senseless_rule_is_refused(scores, rule):
    with pytest.raises(circuits.InputError):
        circuits.build_graph(scores, **rule)


def test_layers_are_in_order_and_no_edge_runs_behind_another_head(scores):
    layout = lay_out(circuits.build_graph(scores))

    assert all(column == int(name[1]) for name, (column, _) in layout.nodes.items())
    lanes = [point for route in layout.routes.values() for point in route[1:-1]]
    gaps = [abs(y - top) for x, y in lanes for column, top in layout.nodes.values() if x == column]
    assert min(gaps) >= (NODE_ROOM + LANE_ROOM) / 2 - 1e-6


def test_edges_that_need_not_cross_do_not():
    graph = nx.MultiDiGraph([(f"L0H{i}", f"L1H{3 - i}", "K", {}) for i in range(4)])
    starts_and_ends = sorted(
        (route[0][1], route[-1][1]) for route in lay_out(graph).routes.values()
    )
    assert [end for _, end in starts_and_ends] == sorted(end for _, end in starts_and_ends)


def test_focus_and_folding(scores):
    graph = circuits.build_graph(scores, threshold=-1)
    assert around(graph, "L1H0").number_of_edges() == 24
    assert {count for *_, count in folded(graph, "layer").edges(data="count")} == {16}


@pytest.mark.real
def test_gpt2s_default_graph_is_small_and_holds_its_induction_edge():
    graph = circuits.build_graph(circuits.score("gpt2"))
    assert graph.number_of_edges() <= 60
    assert graph.edges["L4H11", "L5H1", "K"]["excess"] == pytest.approx(0.0662, abs=1e-4)
    assert graph.graph["model"] == "openai-community/gpt2"
