"""EAP-IG's graph JSON, against its published description and a literal file."""

import contextlib
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import circuits
from circuits import InputError
from circuits.cli import main
from circuits.graph.build import new_graph
from circuits.graph.exchange import from_eap
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes
from circuits.reporting.exchange import export_bytes
from tests.support.mutations import json_values, mutate

QUICK = settings(max_examples=100, deadline=None, derandomize=True, database=None)
GPT2 = {"n_layers": 12, "n_heads": 12, "parallel_attn_mlp": False, "d_model": 768}
TINY = {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 8}


def sample(**changes):
    return {
        "cfg": dict(GPT2),
        "nodes": {
            "input": {"in_graph": True, "score": float("nan")},
            "a4.h11": {"in_graph": True, "score": 0.5},
            "a5.h0": {"in_graph": False},
        },
        "edges": {
            "input->a4.h11<v>": {"score": 0.25, "in_graph": True},
            "a4.h11->a5.h5<k>": {"score": -0.1, "in_graph": True},
            "a4.h11->a5.h5<q>": {"score": 0.3, "in_graph": False},
            "a5.h5->m5": {"score": 1, "in_graph": True},
            "m5->logits": {"score": 2.0, "in_graph": True},
        },
    } | changes


def opened(content):
    return graph_from_bytes("g.json", json.dumps(content).encode())


def scores(graph):
    return {(u, v, kind): s for u, v, kind, s in graph.edges(keys=True, data="score")}


def exported(graph):
    return json.loads(export_bytes(graph, "eap"))


def test_the_marked_edges_open_under_our_names():
    graph = opened(sample())
    assert scores(graph) == {
        ("embed", "L4H11", "V"): 0.25,
        ("L4H11", "L5H5", "K"): -0.1,
        ("L5H5", "MLP5", "in"): 1.0,
        ("MLP5", "logits", "in"): 2.0,
    }
    assert graph.nodes["L4H11"] == {"layer": 4, "head": 11, "score": 0.5}
    assert "L5H0" not in graph
    assert scores(graph_from_bytes("ours.json", graph_bytes(graph))) == scores(graph)


def test_an_older_file_opens_and_is_exported_once_its_model_is_named(small_folder, tmp_path):
    old = {
        "cfg": {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": True},
        "nodes": {"input": True, "m0": True, "m1": False},
        "edges": {"input->m0": {"score": None, "in_graph": True}},
    }
    graph, path = opened(old), tmp_path / "out.json"
    assert (set(graph), scores(graph)) == ({"embed", "MLP0"}, {("embed", "MLP0", "in"): None})
    with pytest.raises(InputError, match="d_model.*--model"):
        circuits.export_graph(graph, path)
    with pytest.raises(InputError, match="parallel_attn_mlp = True"):
        circuits.export_graph(graph, path, model=small_folder("gpt2"))
    circuits.export_graph(graph, path, model=small_folder("gpt_neox"))
    written = json.loads(path.read_text())
    assert written["cfg"] == old["cfg"] | {"d_model": 32}
    assert written["edges"]["input->m0"] == {"score": 0.0, "in_graph": True}


def test_a_file_of_scores_alone_gives_every_scored_edge_and_says_so():
    edges = {name: {"score": s, "in_graph": False} for name, s in [("m0->m1", 2), ("m0->m2", 0)]}
    graph = opened(sample(edges=edges))
    assert scores(graph) == {("MLP0", "MLP1", "in"): 2.0}
    assert "marks no circuit" in graph.graph["notes"][0]


def test_an_export_lists_all_of_gpt2_and_marks_only_the_circuit():
    written = exported(opened(sample()))
    assert (written["cfg"], len(written["nodes"]), len(written["edges"])) == (GPT2, 158, 32_491)
    assert sum(name[0] == "a" and name[-1] == ">" for name in written["edges"]) == 28_512
    marked = {name: edge for name, edge in written["edges"].items() if edge["in_graph"]}
    assert marked == {name: edge for name, edge in sample()["edges"].items() if edge["in_graph"]}
    nodes = {name for name, node in written["nodes"].items() if node["in_graph"]}
    assert nodes == {"input", "a4.h11", "a5.h5", "m5", "logits"}


def test_a_parallel_mlp_does_not_read_its_own_layers_heads():
    serial = exported(new_graph(TINY))["edges"]
    parallel = exported(new_graph(TINY | {"parallel_attn_mlp": True}))["edges"]
    assert set(serial) - set(parallel) == {"a0.h0->m0", "a0.h1->m0", "a1.h0->m1", "a1.h1->m1"}


def test_a_helpful_effect_is_exported_as_a_positive_score():
    graph = new_graph(TINY, [(("L0H0", "L1H1", "K"), {"effect": -0.9})])
    assert exported(graph)["edges"]["a0.h0->a1.h1<k>"] == {"score": 0.9, "in_graph": True}


def test_a_huge_model_lists_only_the_circuit():
    shape = GPT2 | {"n_layers": 80, "n_heads": 64}
    graph = new_graph(shape, [(("L0H0", "L79H63", "Q"), {"score": 1.0})])
    assert list(exported(graph)["edges"]) == ["a0.h0->a79.h63<q>"]


def test_a_graph_of_scores_is_exported_with_its_models_shape(small, tmp_path):
    graph = circuits.build_graph(circuits.score(small("gpt_neox")), edges=9)
    circuits.export_graph(graph, tmp_path / "g.json")
    back = circuits.load_graph(tmp_path / "g.json")
    assert scores(back) == scores(graph)
    assert (back.graph["d_model"], back.graph["parallel_attn_mlp"]) == (32, True)


def test_an_edge_that_the_model_lacks_is_not_exported():
    with pytest.raises(InputError, match="L5H0"):
        exported(new_graph(TINY, [(("L0H0", "L5H0", "Q"), {})]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cfg": None}, "no object called cfg"),
        ({"edges": []}, "no object called edges"),
        ({"cfg": GPT2 | {"n_layers": "12"}}, "n_layers is '12'"),
        ({"cfg": GPT2 | {"n_layers": 10**6}}, "over 100,000 heads"),
        ({"cfg": GPT2 | {"parallel_attn_mlp": True}}, "no edge 'a5.h5->m5'"),
        ({"nodes": {"a12.h0": True}}, "no node 'a12.h0'"),
        ({"edges": {"a5.h5->a4.h11<k>": {"in_graph": True}}}, "no edge"),
        ({"edges": {"a4.h11->a5.h5": {"in_graph": True}}}, "no edge"),
        ({"edges": {"m0->m1<q>": {"in_graph": True}}}, "no edge"),
        ({"edges": {"m0->m1": {"in_graph": "false"}}}, "in_graph of m0->m1 is 'false'"),
        ({"edges": {"m0->m1": {"in_graph": True, "score": "0,5"}}}, "score of m0->m1"),
        ({"edges": {"m0->m1": {"in_graph": True, "score": float("inf")}}}, "not a finite"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(changes, message):
    with pytest.raises(InputError, match=message):
        opened(sample(**changes))


def test_a_file_nested_past_the_limit_is_refused():
    with pytest.raises(InputError, match="nested"):
        graph_from_bytes("g.json", b'{"cfg": ' + b"[" * 200_000)


@QUICK
@given(data=st.data(), parallel=st.booleans())
def test_any_circuit_survives_the_round_trip(data, parallel):
    content = exported(new_graph(TINY | {"parallel_attn_mlp": parallel}))
    names = st.sampled_from(sorted(content["edges"]))
    chosen = data.draw(st.dictionaries(names, st.floats(-1e30, 1e30), max_size=12))
    content["edges"] |= {name: {"score": s, "in_graph": True} for name, s in chosen.items()}
    graph = graph_from_bytes("ours.json", graph_bytes(opened(content)))
    assert graph.number_of_edges() == len(chosen)
    assert exported(graph)["edges"] == content["edges"]


@QUICK
@given(
    path=st.sampled_from(
        [("cfg", field) for field in GPT2]
        + [("cfg",), ("nodes",), ("edges",), ("nodes", "input"), ("nodes", "a4.h11", "score")]
        + [("edges", "m5->logits", *field) for field in [(), ("score",), ("in_graph",)]]
    ),
    value=json_values,
)
def test_any_value_anywhere_gives_a_savable_graph_or_a_message(path, value):
    content = parent = sample()
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = value
    graph = new_graph({})
    with contextlib.suppress(InputError):
        graph = from_eap(content)
    assert set(graph_from_bytes("ours.json", graph_bytes(graph))) == set(graph)


def test_damaged_bytes_give_a_savable_graph_or_a_message():
    original, rng, graphs = json.dumps(sample(), indent=4).encode(), random.Random(0), []
    for _ in range(1500):
        with contextlib.suppress(InputError):
            graphs.append(graph_from_bytes("g.json", mutate(original, rng)))
    assert 50 < len(graphs) < 1400
    assert all(graph_bytes(graph) for graph in graphs)


def test_the_command_converts_both_ways_and_never_replaces_its_input(tmp_path, capsys):
    theirs, ours, again = (tmp_path / f"{name}.json" for name in ("theirs", "ours", "again"))
    theirs.write_text(json.dumps(sample()))
    assert main(["export", str(theirs), "--format", "head-circuits", "-o", str(ours)]) == 0
    assert json.loads(ours.read_text())["graph"]["format"] == "head-circuits"
    assert main(["export", str(ours), "-o", str(again)]) == 0
    assert json.loads(again.read_text())["edges"]["m5->logits"]["in_graph"]
    for output, message in [(ours, "replace"), (tmp_path / "g.xlsx", ".graphml")]:
        assert main(["export", str(ours), "-o", str(output)]) == 2
        assert message in capsys.readouterr().err
