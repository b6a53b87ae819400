import json

import networkx as nx
import pytest

import circuits
from circuits.cli import main


def test_discover_writes_a_graph_that_networkx_opens(small, small_folder, tmp_path, capsys):
    rows = [f"Ab {word} c,Ax {word} c,y,n" for word in ("one", "two", "three", "four", "five")]
    task, output = tmp_path / "task.csv", tmp_path / "circuit.json"
    task.write_text("\n".join(["clean,corrupt,answer,wrong", *rows]))
    flags = ["--task", str(task), "--verbatim", "--edges", "30", "--steps", "3", "-o", str(output)]
    assert main(["discover", str(small_folder("llama")), *flags]) == 0
    graph = nx.node_link_graph(json.loads(output.read_text()), edges="edges")
    made = circuits.make_task(small("llama"), task, verbatim=True)
    expected = circuits.discover(small("llama"), made, edges=30, steps=3, baselines=False)
    assert set(graph.edges) == set(expected.graph.edges)
    assert graph.graph["faithfulness"] == pytest.approx(expected.faithfulness)
    assert graph.graph["kl_recovered"] == pytest.approx(expected.kl_recovered)
    assert (graph.graph["n_search"], graph.graph["n_held_out"]) == (3, 2)
    printed = capsys.readouterr()
    assert printed.out == "" and "The shortlist's first edges" in printed.err


def test_without_a_file_it_prints_the_curve_beside_the_baselines(small_folder, capsys):
    flags = ["--prompts", "2", "--steps", "0", "--edges", "9999"]
    assert main(["discover", str(small_folder("gpt2")), *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("A circuit of 262 edges recovers 1.000 of the KL")
    assert ["edges", "discovered", "EAP-IG", "composition", "random"] in map(str.split, lines)


def test_a_mistake_exits_2_with_the_remedy(capsys):
    assert main(["discover", "toy", "--edges", "0"]) == 2
    assert "a whole number of 1 or more" in capsys.readouterr().err
