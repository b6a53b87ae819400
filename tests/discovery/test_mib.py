"""CPR and CMD against circuits that are chosen from an export and run with hooks."""

import json
import random

import numpy as np
import pytest

import circuits
from circuits.ablation.experiment import Experiment
from circuits.cli import main
from circuits.discovery.mib import mib_figures
from circuits.graph.build import new_graph
from circuits.graph.verbs import graph_from_bytes
from circuits.reporting.exchange import export_bytes
from tests.support import circuit_oracle, mib_oracle
from tests.support.small_models import small_model, small_native

SHAPE = {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32}


def scored_file():
    """Edges into the logits and out of the embedding lead, so that small circuits connect."""
    content, rng = json.loads(export_bytes(new_graph(SHAPE), "eap")), random.Random(0)
    for name, edge in content["edges"].items():
        edge["score"] = rng.gauss(0.3) * (10 if "logits" in name or "input" in name else 1)
    return content


@pytest.mark.parametrize("which", ["paired", "unpaired"])
def test_cpr_and_cmd_match_their_definition(small, which, request):
    task, hf = request.getfixturevalue(which).take([1, 2]), small_model("gpt2").double()
    content = scored_file()
    signed, absolute = (
        [
            circuit_oracle.figures(hf, task, edges)[0]
            for edges in mib_oracle.circuits_of(content, by)
        ]
        for by in (False, True)
    )
    graph = graph_from_bytes("g.json", json.dumps(content).encode())

    found = mib_figures(Experiment(small("gpt2"), task), graph)

    assert len(set(np.round(signed + absolute, 3))) > 7
    np.testing.assert_allclose(found["mib"]["signed"], signed, atol=5e-4)
    assert found["cpr"] == pytest.approx(np.trapezoid(signed, mib_oracle.SHARES), abs=5e-4)
    distances = abs(1 - np.array(absolute))
    assert found["cmd"] == pytest.approx(np.trapezoid(distances, mib_oracle.SHARES), abs=5e-4)
    *others, last = found["notes"]
    assert ["do not compare" in note for note in others] == [True] * (which == "unpaired")
    assert "puts a start token before every prompt" in last


def test_a_graph_that_scores_few_edges_is_told_that_the_figures_mean_little(small, paired):
    graph = new_graph(SHAPE, [(("embed", "logits", "in"), {"score": 1.0, "at": ["END"]})])
    notes = mib_figures(Experiment(small("gpt2"), paired), graph)["notes"]
    assert "no positions" in notes[0] and "Only 1 of the model's 262 edges" in notes[1]


@pytest.mark.parametrize("mlps", [True, False])
def test_mibs_ranking_of_a_discovered_circuit_gives_it_back(small, paired, mlps):
    model = small("gpt2") if mlps else circuits.load(small_native(), device="cpu")
    found = circuits.discover(model, paired, edges=20, steps=0, baselines=False)
    edited = circuits.evaluate_circuit(model, found, remove=[next(iter(found.graph.edges))])
    for graph in (*found.graphs.values(), edited.graph):
        content = json.loads(export_bytes(graph, "eap"))
        assert (
            sum(edge["score"] > 0 for edge in content["edges"].values()) == model.full_graph.n_edges
        )
        for absolute in (False, True):
            assert set(mib_oracle.ranking(content, absolute)[: len(graph.edges)]) == set(
                graph.edges
            )


def test_the_command_gives_the_librarys_figures_and_the_files_notes(
    small, small_folder, tmp_path, capsys
):
    content = scored_file() | {"neurons": {"m0": [True]}}
    content["edges"]["input->logits"]["in_graph"] = True
    (path := tmp_path / "g.json").write_text(json.dumps(content))
    command = ["evaluate", str(small_folder("gpt2")), str(path)]
    assert main(command) == 2 and "needs the task" in capsys.readouterr().err
    command += ["--task", "induction", "--prompts", "2"]

    assert main([*command, "--mib", "-o", str(tmp_path / "out.json")]) == 0

    written = json.loads((tmp_path / "out.json").read_text())
    task = circuits.make_task(small("gpt2"), "induction", n_prompts=2)
    expected = circuits.evaluate_circuit(small("gpt2"), path, task).graph.graph
    expected |= mib_figures(Experiment(small("gpt2"), task), circuits.load_graph(path))
    for name in ("kl_recovered", "kl", "agreement", "faithfulness", "cpr", "cmd", "intervals"):
        assert written[name] == expected[name]
    assert "masks over neurons" in capsys.readouterr().err and "eap_scores" not in written
    assert main(command) == 0
    summary = capsys.readouterr().out
    assert f"KL recovered: {expected['kl_recovered']:.3f}" in summary and "CPR" not in summary


@pytest.mark.parametrize(
    ("family", "bos", "words"),
    [("gemma2", True, "afresh for each reader"), ("qwen2", False, "puts a start token")],
)
def test_a_model_that_mib_runs_otherwise_gets_a_note(small, family, bos, words):
    model, graph = small(family), new_graph(SHAPE, [(("embed", "logits", "in"), {"score": 1.0})])
    rows = [{"clean": "a b(", "corrupt": "a c(", "answer": "x", "wrong": "y"}]
    task = circuits.make_task(model, rows, bos=bos)
    note = mib_figures(Experiment(model, task), graph)["notes"][-1]
    assert "in bfloat16" in note and words in note
