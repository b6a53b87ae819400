"""Each verb gives on CUDA what it gives on the CPU."""

import pandas as pd
import pytest
import torch

import circuits
from circuits.scores.measures import MEASURES

pytestmark = pytest.mark.gpu

EDGE, TEXT = "L0H1:L2H2:K", "One and two, one and two."
EDITS = [
    circuits.Edit("L0H1:L2H2:K", to="mean", along=torch.eye(32)[:3]),
    circuits.Edit("L1N3", to="resample", scale=2),
    circuits.Edit("resid2@END", add=torch.ones(8, 32)),
]
VERBS = {
    **{m: lambda model, m=m: circuits.score(model, m, cache=False) for m in MEASURES},
    "verify": lambda model: circuits.verify(model, EDGE, "text", controls=True),
    "verify a head": lambda model: circuits.verify(model, EDGE, scope="head", controls=True),
    "sweep": lambda model: circuits.sweep(model, ablation="zero", exact=200, cache=False),
    "estimates": lambda model: circuits.sweep(model, "text", exact=0, cache=False),
    "edits": lambda model: circuits.intervene(model, EDITS),
    "interchange": lambda model: circuits.interchange(model, [EDGE, "L1N3@END"]),
    "roles": circuits.head_roles,
    "decompose": lambda model: circuits.decompose(model, "L2H2", TEXT),
    "logits": lambda model: circuits.attribute_logits(model, TEXT),
    "heads": lambda model: circuits.ablate_heads(model, text=TEXT),
    "OV": lambda model: circuits.weight_circuit(model, "L1H0"),
    "full circuit": lambda model: circuits.weight_circuit(model, EDGE, extended=True),
    "channels": lambda model: circuits.edge_channels(model, EDGE, ablate=0),
    "paths": lambda model: circuits.rank_paths(model, "L2H2"),
    "erasers": circuits.find_erasers,
    "circuit": lambda model: circuits.evaluate_circuit(
        model, ["embed:L1H0:V", "L1H0:logits"], "induction"
    ),
    "patching": lambda model: circuits.patch_activations(model, by="head"),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "olmo2"])
def test_cuda_gives_the_cpus_table(verb, family, small, small_folder):
    model = circuits.load(small_folder(family))

    found, expected = (
        VERBS[verb](m).frame().select_dtypes("number") for m in (model, small(family))
    )

    assert (model.device.type, model.fingerprint) == ("cuda", small(family).fingerprint)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-4)


def test_cuda_continues_a_text_as_the_cpu_does(small, small_folder):
    found, expected = (
        circuits.generate(model, circuits.make_task(model), edits=EDITS, tokens=4, temperature=0.5)
        for model in (circuits.load(small_folder("llama")), small("llama"))
    )
    assert found == expected


@pytest.mark.parametrize("precision", ["float32", "fast"])
@pytest.mark.parametrize("unit", ["node", "neuron", "figure"])
def test_what_cuda_finds_has_the_same_numbers_on_the_cpu(unit, precision, small, small_folder):
    model = circuits.load(small_folder("llama"), precision=precision)
    task, quick = circuits.make_task(model, n_prompts=12), {"steps": 6, "cache": False}
    if unit == "figure":
        found = circuits.report(model, task, stability=1, **quick)
        held_out = found.held_out(task)
    else:
        found = circuits.discover(model, task, unit=unit, nodes=20, **quick)
        held_out = found.held_out
    on_cpu = circuits.evaluate_circuit(small("llama"), found.graph, held_out)
    assert found.graph.graph["kl"] == pytest.approx(on_cpu.kl, rel=1e-3, abs=1e-4)


def test_scores_from_files_and_a_bfloat16_sweep(family, small_folder):
    def tables(device):
        model = circuits.load(small_folder(family), device=device, dtype="bfloat16")
        return circuits.score(small_folder(family), device=device), circuits.sweep(model, exact=0)

    for found, expected in zip(tables("cuda"), tables("cpu"), strict=True):
        pd.testing.assert_frame_equal(found.frame(), expected.frame(), rtol=1e-3, atol=1e-4)


def test_the_toy_is_trained_followed_and_searched_on_cuda(tmp_path):
    circuits.train(tmp_path / "run", device="cuda")

    assert circuits.timeline(tmp_path / "run", at_most=3).frame()["induction"].iloc[-1] > 0.5
    assert circuits.discover(tmp_path / "run").graph.graph["kl_recovered"] > 0.7
