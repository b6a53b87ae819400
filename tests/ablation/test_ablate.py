"""`ablate`, and the verbs that share its runs, against Hugging Face with hooks."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import circuits
from circuits import InputError
from circuits.graph.build import new_graph
from tests.support.hooked import Hooked
from tests.support.patched import PatchedRun
from tests.support.small_models import small_model
from tests.support.small_tasks import LINED_UP, NAMES, PAIRED, PLAIN, UNEVEN

MIXED = ["L0H2", "MLP1", "L0H1:L1H3:K", "L0H1:L1H2:K", "MLP0:L2H0:V", "embed:L1H0:Q", "L1H1:MLP2"]
MIXED += ["L2H3:logits", "L0H2:L2H1:Q", "L1H0:L2H1:Q"]
AT_POSITIONS = ["L0H2@place", "MLP0:L2H0:V@place", "L1H1:MLP2@END", "MLP1@place+1", "L0H1:L1H3:K"]


def assert_same(result, expected, atol=1e-4):
    found, expected = result.frame().drop(columns="prompt").to_numpy(), np.array(expected)
    np.testing.assert_allclose(found, expected, atol=atol)
    assert np.abs(expected[:, 1] - expected[:, 0]).max() > 20 * atol


@pytest.mark.parametrize(("task", "how"), [(PAIRED, "resample"), (PLAIN, "mean"), (PAIRED, "zero")])
def test_heads_mlps_and_edges_removed_together(family, small, task, how):
    expected = Hooked(small_model(family).double(), task, how).rows(MIXED)
    assert_same(circuits.ablate(small(family), MIXED, task, ablation=how), expected)


@pytest.mark.parametrize("how", ["resample", "mean"])
def test_long_answers_and_uneven_pairs_at_named_positions(family, small, how):
    expected = Hooked(small_model(family).double(), UNEVEN, how, LINED_UP, NAMES).rows(AT_POSITIONS)
    assert_same(circuits.ablate(small(family), AT_POSITIONS, UNEVEN, ablation=how), expected)


def test_the_embedding_and_a_mean_over_reference_prompts(small):
    other, parts = ((1, 2, 3, 4, 5, 6), (9, 8, 7)), ["embed@END", "L1H1", "embed:MLP0"]
    names = [["other"] * (len(prompt) - 1) + ["END"] for prompt in PAIRED.clean]
    hooked = Hooked(small_model("gpt2").double(), PAIRED, "mean", names=names, reference=other)
    result = circuits.ablate(small("gpt2"), parts, PAIRED, reference=[*map(list, other)])
    assert_same(result, hooked.rows(parts))
    assert result.settings["ablation"] == "mean" and "reference_digest" in result.settings


@pytest.mark.parametrize(
    ("family", "how"),
    # The oracle divides by the sum of a layer's heads where a norm follows it, and that can be 0.
    [*product(["gpt2", "gpt_neox", "gemma2", "olmo2"], ["resample", "mean"]), ("qwen2", "zero")],
)
def test_only_a_circuit_is_kept_some_of_it_at_one_position(family, small, how):
    task = replace(PAIRED, positions=((("x", (4, 5)),), (("x", (2,)),), (("x", (3,)),)))
    names = [
        ["other"] * before + ["x"] * n + ["x+1"] + ["other"] * after + ["END"]
        for before, n, after in ((4, 2, 1), (2, 1, 0), (3, 1, 1))
    ]
    keep = ["embed:L0H1:V@x", "embed:MLP0", "L0H1:L1H2:K", "MLP0:L1H2:V@x", "MLP0:L1H2:Q@END"]
    keep += ["L1H2:MLP2", "MLP2:logits", "L1H2:logits", "L0H1:logits", "MLP0:logits", "L0H3:L2H0:V"]
    hooked = Hooked(small_model(family).double(), task, how, names=names)
    result = circuits.ablate(small(family), ["L0H1@END"], task, keep=keep, ablation=how)
    assert_same(result, hooked.rows(["L0H1@END"], keep))


def test_the_full_circuit_is_the_clean_prompt_and_the_empty_one_its_pair(family, small):
    model, full_graph = small(family), small(family).full_graph
    every = [full_graph.edge(*cell) for cell in full_graph.edges.nonzero().tolist()]
    swapped = replace(UNEVEN, clean=UNEVEN.corrupt, positions=None)
    for keep, task in ((every, UNEVEN), ([], swapped)):
        expected = [row[0] for row in Hooked(small_model(family).double(), task, "zero").rows()]
        found = circuits.ablate(model, task=UNEVEN, keep=keep).frame()["metric_ablated"]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_row_is_the_same_alone_in_a_mixed_batch_and_with_no_memory(small, monkeypatch):
    model = small("mistral")
    together = circuits.ablate(model, AT_POSITIONS, UNEVEN).frame()["metric_ablated"]
    alone = [
        circuits.ablate(model, AT_POSITIONS, UNEVEN.take([i])).metric_ablated for i in range(4)
    ]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    pooled = circuits.ablate(model, MIXED, UNEVEN, ablation="mean").frame()["metric_ablated"]
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0")
    one_by_one = circuits.ablate(model, MIXED, UNEVEN, ablation="mean").frame()["metric_ablated"]
    np.testing.assert_allclose(pooled, one_by_one, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_verify_takes_every_sort_of_edge(family, small):
    hooked = Hooked(small_model(family).double(), UNEVEN, "resample", LINED_UP, NAMES)
    for edge in ["embed:L0H1:K", "MLP0:L2H0:V@place", "L0H1:MLP1", "embed:MLP0", "L2H3:logits"]:
        result = circuits.verify(small(family), edge, UNEVEN, controls=True)
        effects = [ablated - clean for clean, ablated, *_ in hooked.rows([edge])]
        np.testing.assert_allclose(result.per_prompt["effect"], effects, atol=1e-4)
        own = result.controls.set_index("writer").loc[edge.split(":")[0]]
        assert own["output_change"] == pytest.approx(result.output_change, abs=1e-5)
        assert (result.pattern_clean is None) == (edge.count(":") == 1)
        assert result.chart().to_dict()


def test_an_mlps_output_change_is_the_relative_norm_of_its_change(small):
    model, task = small("llama"), PAIRED.take([0])
    before, after = (
        circuits.activations(model, task, "MLP1", remove=parts)["MLP1"][0, 1:]
        for parts in ([], ["L0H1:MLP1"])
    )
    result = circuits.verify(model, "L0H1:MLP1", task)
    assert result.output_change == pytest.approx(
        float((after - before).norm() / before.norm()), 1e-4
    )
    assert result.pattern_change == 0


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_sweep_at_one_position_agrees_with_verify(family, small):
    swept = circuits.sweep(small(family), UNEVEN, position="PLACE", exact=3)
    table = swept.frame()
    estimates = circuits.sweep(small(family), UNEVEN, position="place", exact=0).frame()["effect"]
    for index, row in table[table["exact"]].iterrows():
        edge = f"{row.writer}:{row.reader}:{row.kind}@place"
        one = circuits.verify(small(family), edge, UNEVEN, controls=True)
        expected = one.effect, one.pattern_change, one.output_change
        assert (row.effect, row.pattern_change, row.output_change) == pytest.approx(
            expected, abs=1e-4
        )
        estimate = one.controls.set_index("writer").loc[row.writer, "effect_estimate"]
        assert estimates[index] == pytest.approx(estimate, abs=1e-4)
    assert swept.settings["position"] == "place"


def test_a_graph_is_verified_at_one_position(small):
    edges = [("L0H1", "L2H0", "V"), ("MLP0", "L1H1", "K")]
    graph = new_graph({}, [(edge, {"score": 1.0}) for edge in edges])
    verified = circuits.verify_graph(small("gpt2"), graph, UNEVEN, position="PLACE", exact=0)
    for edge in edges:
        (record,) = verified.edges[edge]["verifications"]
        one = circuits.verify(small("gpt2"), f"{':'.join(edge)}@place", UNEVEN).record()
        assert record.pop("cutoffs") == one.pop("cutoffs")
        assert record == pytest.approx(one, abs=1e-4)


def test_every_edge_of_a_discovered_circuit_is_verified_and_none_is_added(small, monkeypatch):
    model = small("llama")
    found = circuits.discover(model, UNEVEN, edges=30, steps=2, baselines=False)
    verified = circuits.verify_graph(model, found.graph, UNEVEN)
    assert set(verified.edges) == set(found.graph.edges)
    monkeypatch.setattr("circuits.ablation.graphs.RUN_IN_FULL_OF_A_CIRCUIT", 5)
    estimated = circuits.verify_graph(model, found.graph, UNEVEN)
    for *key, (record,) in verified.edges(keys=True, data="verifications"):
        expected = circuits.verify(model, tuple(key), UNEVEN).record()
        assert record.pop("cutoffs") == expected.pop("cutoffs")
        assert record == pytest.approx(expected, abs=1e-4)
    records = [records[0] for *_, records in estimated.edges(data="verifications")]
    assert sum(record["exact"] for record in records) == 5
    assert all(record["exact"] for record in records if record["verdict"] == "confirmed")


@pytest.mark.parametrize("edge", ["embed:MLP0", "L0H1:MLP1", "MLP0:L1H2:K"])
def test_an_estimate_is_the_metrics_slope_along_the_readers_exact_change(small, edge):
    model, task, (writer, reader) = small("llama"), PAIRED.take([0]), edge.split(":")[:2]
    hf = small_model("llama").double()
    before, after = (
        circuits.activations(model, task, reader, remove=r)[reader][0] for r in ([], edge)
    )

    def metric(step):
        def write(node, x):
            return x + step * (after - before) * (node == reader)

        logits = PatchedRun(hf, task.clean[0], write=write).logits[-1]
        return float(logits[3] - logits[4])

    controls = circuits.verify(model, edge, task, controls=True).controls.set_index("writer")
    slope = (metric(0.01) - metric(-0.01)) / 0.02
    assert controls.loc[writer, "effect_estimate"] == pytest.approx(slope, rel=2e-3, abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"ablation": "zero"}, {"reference": [[1, 2, 3, 4], [9, 8, 7]]}]
)
def test_circuits_are_found_and_judged_under_any_ablation(small, options):
    model = small("gpt2")
    found = circuits.discover(model, PAIRED, edges=20, steps=2, baselines=False, **options)
    kept, empty = (
        circuits.ablate(model, task=found.held_out, keep=keep, **options) for keep in (found, [])
    )
    assert found.kl_recovered == pytest.approx(1 - kept.kl / empty.kl, abs=1e-4)
    assert circuits.evaluate_circuit(model, found).kl_recovered == pytest.approx(
        found.kl_recovered, 1e-4
    )
    assert found.graph.graph["ablation"] == options.get("ablation", "mean")
    assert circuits.chart(circuits.evaluate_circuit(model, found)).to_dict()


def test_means_come_with_their_count_and_interval(small):
    result = circuits.ablate(small("gpt2"), "L0H0", "induction")
    summary = result.summary().set_index("quantity")
    assert summary.loc["effect", "mean"] == pytest.approx(result.effect)
    assert (summary["n"] == 8).all()
    assert ((summary["low"] <= summary["mean"]) & (summary["mean"] <= summary["high"])).all()
    width = (summary["high"] - summary["low"]) / summary["stderr"]
    assert width["metric_clean"] == pytest.approx(2 * 1.96 * (7 / 8) ** 0.5, rel=0.1)
    assert circuits.ablate(small("gpt2"), "L0H0", PAIRED.take([0])).summary()["low"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remove": "L9H0"}, "no head L9H0"),
        ({"remove": "logits"}, "writes nothing"),
        ({"remove": "L0H0@nowhere"}, "Its positions are: other, X1, X1\\+1, END"),
        ({"remove": "L0H0@"}, "names no position"),
        ({"remove": "L1H0:MLP1"}, "runs beside its heads"),
        ({"remove": 7}, "not a list"),
        ({"keep": ["L0H0"]}, "a circuit is made of edges"),
        ({"ablation": "zero", "reference": "induction"}, "no use for them"),
    ],
)
def test_mistakes_are_named(small, options, message):
    with pytest.raises(InputError, match=message):
        circuits.ablate(small("gpt_neox"), task=PAIRED, **options)


@pytest.mark.real
@pytest.mark.parametrize(("name", "atol"), [("gpt2", 5e-4), ("pythia-160m", 2e-2)])
def test_real_models_match_their_hooks(real, name, atol):
    model = real(name)
    task = circuits.make_task(model, "ioi", n_prompts=1)
    parts = ["L9H9", "L8H9", "MLP7", "L8H6:L9H6:Q", "MLP0:L8H10:V", "L3H0:MLP5", "L10H7:logits"]
    hf = AutoModelForCausalLM.from_pretrained(
        model.name, dtype="float32", attn_implementation="eager"
    )
    with torch.no_grad():
        expected = Hooked(hf, task, "resample").rows(parts)
    assert_same(circuits.ablate(model, parts, task), expected, atol)


@pytest.mark.real
def test_discovery_on_a_real_pythia_runs_its_circuit_as_hooks_do(real):
    model = real("pythia-70m")
    task = circuits.make_task(model, "greater-than", n_prompts=6)
    found = circuits.discover(model, task, edges=50, steps=5, baselines=False)
    hf = AutoModelForCausalLM.from_pretrained(
        model.name, dtype="float64", attn_implementation="eager"
    )
    keep = [":".join(key).removesuffix(":in") for key in found.graph.edges]
    with torch.no_grad():
        kl = np.mean([row[2] for row in Hooked(hf, found.held_out, "resample").rows(keep=keep)])
    assert found.kl_recovered == pytest.approx(1 - kl / found.graph.graph["kl_empty"], abs=0.01)
    assert found.kl_recovered > 0.5


def test_a_mean_over_one_text_is_said_to_leak(small):
    with pytest.warns(UserWarning, match="this text alone, so it leaks"):
        assert circuits.ablate(small("gpt2"), "L0H0", [[3, 4, 5, 6]]).notes
    assert not circuits.ablate(small("gpt2"), "L0H0", [[3, 4, 5, 6]], ablation="zero").notes
