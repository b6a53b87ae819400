"""CPR and CMD against circuits that are chosen from an export and run with hooks."""

import json
import random

import numpy as np
import pytest

from circuits.ablation.experiment import Experiment
from circuits.discovery.mib import mib_figures
from circuits.graph.build import new_graph
from circuits.graph.verbs import graph_from_bytes
from circuits.reporting.exchange import export_bytes
from tests.support import circuit_oracle, mib_oracle
from tests.support.small_models import small_model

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
    assert ["do not compare" in note for note in found["notes"]] == [True] * (which == "unpaired")


def test_a_graph_that_scores_few_edges_is_told_that_the_figures_mean_little(small, paired):
    graph = new_graph(SHAPE, [(("embed", "logits", "in"), {"score": 1.0, "at": ["END"]})])
    notes = mib_figures(Experiment(small("gpt2"), paired), graph)["notes"]
    assert "no positions" in notes[0] and "Only 1 of the model's 262 edges" in notes[1]
