"""A graph's figure: one experiment, every edge up to the limit, and evidence in its lines."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import altair as alt
import numpy as np
import pandas as pd
import pytest

import circuits
from circuits.charts.export import chart_bytes, chart_spec
from circuits.charts.parts import position_lines
from circuits.charts.scores import heatmaps
from circuits.graph.build import new_graph
from circuits.graph.experiments import add_verification
from circuits.graph.layout import lay_out
from circuits.graph.queries import edge_table


def record(verdict, effect, ablation="resample", **more):
    return {"task": "induction", "ablation": ablation, "verdict": verdict, "effect": effect} | more


def drawn(chart):
    return next(t for t in chart_spec(chart)["datasets"].values() if "look" in t).set_index("id")


def line(svg, name, attribute):
    (mark,) = re.findall(f'<path aria-label="{name}"[^>]*>', svg)
    return re.search(f' {attribute}="([^"]*)"', mark)[1]


def dense(layers, heads):
    """Every edge, each weaker than the one before."""
    nodes = itertools.product(range(layers), range(heads))
    pairs = [(w, r) for w, r in itertools.combinations(nodes, 2) if w[0] < r[0]]
    keys = [("L{}H{}".format(*w), "L{}H{}".format(*r), kind) for w, r in pairs for kind in "QKV"]
    edges = [(key, {"excess": 1 / (n + 1)}) for n, key in enumerate(keys)]
    return new_graph({"n_layers": layers, "n_heads": heads}, edges)


@pytest.fixture
def tested():
    """Verified under zero, then under resample. The scores run against the effects."""
    found = {"Q": ("confirmed", -0.8), "K": ("confirmed", 0.2), "V": ("weak", 0.001)}
    graph = new_graph({"model": "gpt2"})
    for score, (kind, (verdict, effect)) in enumerate(found.items()):
        records = [record("local", 0.005, "zero"), record(verdict, effect)]
        graph.add_edge("L0H0", "L1H0", kind, excess=score, verifications=records)
    return graph


def test_width_is_the_effect_and_a_harmful_edge_is_dashed(tested):
    svg = chart_bytes(circuits.chart(tested), "svg").decode()
    widths = [float(line(svg, f"L0H0:L1H0:{kind}", "stroke-width")) for kind in "QKV"]
    assert widths == sorted(widths, reverse=True)
    assert [line(svg, f"L0H0:L1H0:{kind}", "stroke-dasharray") for kind in "QK"] == ["1,0", "10,4"]
    assert "gpt2: induction, resample ablation" in svg


def test_a_figure_and_a_table_show_one_experiment(tested):
    add_verification(tested.edges["L0H0", "L1H0", "V"], record("confirmed", 1.0, "mean"))
    add_verification(tested.edges["L0H0", "L1H0", "Q"], record("weak", 0.0, position="END"))
    add_verification(tested.edges["L0H0", "L1H0", "Q"], record("confirmed", -0.8))

    assert list(edge_table(tested)["effect"]) == [0.001, 0.2, -0.8]
    assert set(drawn(circuits.chart(tested, experiment={"ablation": "zero"}))["look"]) == {"local"}
    other = circuits.chart(tested, experiment={"ablation": "mean"})
    assert sorted(drawn(other)["look"]) == ["harms", "untested", "untested"]
    with pytest.raises(circuits.InputError, match="It holds: induction, resample ablation; "):
        circuits.chart(tested, experiment={"task": "ioi"})


def test_weak_edges_fold_into_a_count_unless_pinned(tested):
    folded = circuits.chart(tested, fold_weak=True)
    assert len(drawn(folded)) == 2 and "1 weak edge is folded" in folded.title["subtitle"][0]
    assert len(drawn(circuits.chart(tested, fold_weak=True, pinned="0.0:1.0:v"))) == 3


def test_a_long_name_is_written_out(tested):
    tested.nodes["L0H0"]["name"] = name = "backup name mover for the second clause"
    svg = chart_bytes(circuits.chart(tested), "svg").decode()
    assert name in " ".join(re.findall("<tspan[^>]*>([^<]*)", svg))


def test_on_the_grid_a_head_keeps_its_place_as_edges_come_and_go():
    graph = dense(5, 4)
    fewer = graph.edge_subgraph(list(graph.edges)[-150:])
    assert lay_out(fewer).nodes.items() < lay_out(graph).nodes.items()
    assert len(drawn(circuits.chart(graph))) == graph.number_of_edges() == 480


def test_only_past_5000_edges_are_any_left_out_and_never_a_confirmed_or_pinned_one():
    graph = dense(8, 8)
    *_, dropped, pinned, confirmed = graph.edges
    graph.edges[confirmed]["verifications"] = [record("confirmed", -1.0)]

    chart = circuits.chart(graph, pinned=[pinned])

    names = set(drawn(chart).index)
    assert [":".join(key) in names for key in (dropped, pinned, confirmed)] == [False, True, True]
    assert len(names) == 5000 and "5,000 of 5,376 edges" in " ".join(chart.title["subtitle"])
    assert chart.to_dict()


def test_a_chart_of_many_rows_can_be_shown_in_a_notebook():
    writer, reader = np.triu_indices(64, 1)
    layers = pd.DataFrame({"id": "", "writer": writer, "reader": reader, "score": 0.1})
    table = pd.concat([layers.assign(kind=kind) for kind in "QKV"])
    lines = pd.DataFrame({"position": range(6000), "value": np.nan, "component": "first"})
    for chart in (heatmaps(table, 0.05, "layer"), position_lines(lines, "value", "component")):
        assert sum(map(len, chart.to_dict()["datasets"].values())) >= 6000


def test_a_figure_is_whole_whatever_another_thread_has_set_in_altair(tested):
    chart = circuits.chart(tested)
    whole = chart_bytes(chart, "svg").count(b"<path")
    alt.data_transformers.register("elsewhere", lambda data: {"name": "lost"})

    with alt.data_transformers.enable("elsewhere"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chart_bytes, chart, "svg").result().count(b"<path") == whole
        assert alt.data_transformers.active == "elsewhere"
