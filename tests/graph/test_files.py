import contextlib
import json
import random
from pathlib import Path

import jsonschema
import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import circuits
from circuits.graph import files
from circuits.graph.verbs import graph_from_bytes
from tests.support.mutations import json_values, mutate

VERSION_1 = Path(__file__).parents[1] / "fixtures/graph-v1.json"


def opened_with(edit):
    content = json.loads(VERSION_1.read_bytes())
    edit(content)
    return graph_from_bytes("graph.json", json.dumps(content).encode())


def test_a_version_1_file_opens_whole(tmp_path):
    graph = circuits.load_graph(VERSION_1)
    circuits.save_graph(graph, tmp_path / "again.json")

    assert nx.utils.graphs_equal(
        graph, nx.node_link_graph(json.loads(VERSION_1.read_bytes()), edges="edges")
    )
    assert graph.edges["L4H11", "L5H1", "K"]["verifications"][0]["verdict"] == "confirmed"
    assert (tmp_path / "again.json").read_bytes() == VERSION_1.read_bytes()


def test_a_saved_graph_fits_the_schema_and_comes_back_equal(small, tmp_path):
    model = small("gpt2")
    graph = circuits.verify_graph(model, circuits.build_graph(circuits.score(model), edges=5))
    graph.nodes[next(iter(graph))]["note"] = "</script> é $x$"
    graph.graph["mine"] = {"count": np.int64(3)}

    circuits.save_graph(graph, tmp_path / "graph.json")

    jsonschema.validate(json.loads((tmp_path / "graph.json").read_bytes()), files.schema())
    assert nx.utils.graphs_equal(circuits.load_graph(tmp_path / "graph.json"), graph)
    assert {"fingerprint", "baseline", "selection", "seed", "product_version"} <= set(graph.graph)


def test_the_order_of_building_does_not_change_the_bytes():
    graph, backwards = circuits.load_graph(VERSION_1), nx.MultiDiGraph()
    backwards.add_edges_from(reversed(list(graph.edges(keys=True, data=True))))
    backwards.add_nodes_from(graph.nodes(data=True))
    backwards.graph.update(graph.graph)
    assert files.graph_bytes(backwards) == files.graph_bytes(graph)


def test_a_graph_that_could_not_be_read_back_is_not_written(tmp_path):
    graph = circuits.load_graph(VERSION_1)
    graph.edges["L4H11", "L5H1", "K"]["score"] = float("nan")
    with pytest.raises(circuits.InputError, match="cannot be saved"):
        circuits.save_graph(graph, tmp_path / "graph.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows(encoding):
    data = VERSION_1.read_text().replace("\n", "\r\n").encode(encoding)
    assert files.graph_bytes(graph_from_bytes("graph.json", data)) == VERSION_1.read_bytes()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c["graph"].update(version=4), "newer.*Upgrade"),
        (lambda c: c["graph"].pop("format"), "not a Head Circuits graph"),
        (lambda c: c.pop("edges"), "damaged.*edges"),
        (lambda c: c["nodes"].pop(), "not listed"),
        (lambda c: c["edges"].append(c["edges"][0]), "listed twice"),
        (lambda c: c["edges"][0].update(score=float("nan")), "NaN"),
        (lambda c: c["edges"][0].update(score="0.1"), "edges.score"),
        (lambda c: c["edges"][0].update(target=c["edges"][0]["source"]), "cannot exist"),
        (lambda c: c["nodes"][0].update(layer=11), "layer"),
        (lambda c: c["graph"].update(deep=json.loads("[" * 40 + "]" * 40)), "nested"),
    ],
)
def test_damage_is_named(edit, message):
    with pytest.raises(circuits.InputError, match=message):
        opened_with(edit)


def test_the_limits_on_size_and_nesting(monkeypatch):
    with pytest.raises(circuits.InputError, match="nested"):
        graph_from_bytes("graph.json", b"[" * 100_000)
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(circuits.InputError, match="over the limit"):
        circuits.load_graph(VERSION_1)


def assert_usable(graph):
    assert nx.utils.graphs_equal(graph_from_bytes("again", files.graph_bytes(graph)), graph)
    assert circuits.chart(graph).layer


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["graph", "nodes", "edges"]), st.data(), json_values)
def test_any_value_anywhere_is_refused_or_kept(section, data, value):
    def edit(content):
        record = content[section] if section == "graph" else content[section][0]
        record[
            data.draw(st.sampled_from([*record, "members", "depth", "count", "name", "effect"]))
        ] = value

    with contextlib.suppress(circuits.InputError):
        assert_usable(opened_with(edit))


def test_fuzzed_files_are_refused_or_usable():
    rng, opened = random.Random(0), []
    for _ in range(400):
        with contextlib.suppress(circuits.InputError):
            opened.append(graph_from_bytes("graph.json", mutate(VERSION_1.read_bytes(), rng)))
    assert 0 < len(opened) < 400
    for graph in opened[:15]:
        assert_usable(graph)
