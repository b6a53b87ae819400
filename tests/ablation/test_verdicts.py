import pandas as pd
import pytest
from scipy.stats import spearmanr

import circuits
from circuits.core.verdicts import Cutoffs
from circuits.tasks.task import Task
from tests.support.planted import planted_model


@pytest.fixture(scope="module")
def planted():
    return circuits.load(planted_model(), device="cpu")


@pytest.mark.parametrize(
    ("effect", "stderr", "change", "exact", "verdict"),
    [
        (-0.01, 0.001, 0.0, True, "confirmed"),
        (0.5, None, 0.0, True, "confirmed"),
        (-0.5, 0.2, 0.2, True, "local"),
        (-0.009, 0.0, 0.19, True, "weak"),
        (-5.0, 0.1, 0.9, False, "local"),
    ],
)
def test_the_verdict_follows_its_rule(effect, stderr, change, exact, verdict):
    assert Cutoffs().judge(effect, stderr, change, exact)[0] == verdict


def test_a_planted_circuit_is_found_and_confirmed(planted):
    top = circuits.score(planted).frame().nlargest(1, "score").iloc[0]
    result = circuits.verify(planted, "L0H0:L1H0:K")

    assert (top.writer, top.reader, top.kind) == ("L0H0", "L1H0", "K")
    assert top.score == pytest.approx(1 / 8)  # two identities on 64 dimensions
    assert result.verdict == "confirmed"
    assert result.per_prompt["induction_clean"].mean() > 0.9
    assert result.per_prompt["induction_ablated"].mean() < 0.1


@pytest.mark.parametrize("edge", ["L0H1:L1H0:K", "L0H0:L1H0:V", "L0H0:L1H1:Q"])
def test_a_planted_dead_edge_is_weak(planted, edge):
    result = circuits.verify(planted, edge, ablation="zero")
    assert (result.verdict, result.effect, result.output_change) == ("weak", 0, 0)


def test_a_verified_graph_gains_the_edge_that_its_selection_missed(planted):
    graph = circuits.build_graph(circuits.score(planted), kinds="V", edges=2)

    verified = circuits.verify_graph(planted, graph)

    verdicts = {
        (u, v, k): x[0]["verdict"] for u, v, k, x in verified.edges(keys=True, data="verifications")
    }
    assert sorted(verdicts.values()) == ["confirmed", "weak", "weak"]
    assert verified.edges["L0H0", "L1H0", "K"]["missed"]
    assert verified.edges["L0H0", "L1H0", "K"]["score"] == pytest.approx(1 / 8)
    assert not any(data for *_, data in graph.edges(data="verifications"))


def test_a_graph_of_effects_marks_its_estimates(planted):
    graph = circuits.build_graph(circuits.sweep(planted, exact=1), edges=2)

    records = sorted(
        (x[0] for *_, x in graph.edges(data="verifications")), key=lambda r: r["effect"]
    )
    assert [(r["exact"], r["verdict"]) for r in records] == [(True, "confirmed"), (False, "weak")]


def test_another_models_graph_is_refused(planted, small):
    with pytest.raises(circuits.InputError, match="other weights"):
        circuits.verify_graph(planted, circuits.build_graph(circuits.score(small("gpt2"))))


def test_one_prompt_has_no_standard_error(planted):
    task = Task("one", ((1, 2, 3, 1, 2),))
    assert circuits.verify(planted, "L0H0:L1H0:K", task).stderr is None
    assert circuits.sweep(planted, task, exact=1).verification((0, 2, 1))["stderr"] is None


def test_a_prompt_too_long_for_memory_is_refused_before_it_runs(planted, monkeypatch):
    monkeypatch.setattr("circuits.models.memory.free_memory", lambda device: 1000)
    with pytest.raises(circuits.InputError, match="50 tokens will not fit"):
        circuits.verify(planted, "L0H0:L1H0:K")


def test_resampling_needs_pairs(planted):
    with pytest.raises(circuits.InputError, match="no corrupt prompts"):
        circuits.verify(planted, "L0H0:L1H0:K", Task("one", ((1, 2, 3),)), ablation="resample")


def test_trust_is_scipys_rank_correlation_and_a_count(small):
    model = small("llama")
    result = circuits.trust(model, "text", measures=["tight"], cutoffs=Cutoffs(output_change=0.3))
    edges = pd.merge(
        circuits.score(model, "tight").frame(), circuits.sweep(model, "text", exact=0).frame()
    )

    for row in result.frame().itertuples():
        own = edges[edges["kind"] == row.kind]
        assert row.spearman == pytest.approx(spearmanr(own["score"], own["output_change"])[0])
    kept = edges[(edges["excess"] >= 0) & (edges["kind"] == "V")]
    assert result.survival("tight", 0).iloc[2].tolist() == [
        "V",
        len(kept),
        (kept["output_change"] >= 0.3).mean(),
    ]

    def f1(threshold):
        chosen, survives = edges["excess"] >= threshold, edges["output_change"] >= 0.3
        return (chosen & survives).sum() / (chosen.sum() + survives.sum())

    assert f1(result.suggested_threshold("tight")) == max(map(f1, edges["excess"]))


@pytest.mark.real
@pytest.mark.parametrize(
    ("edge", "verdict", "effect", "change"),
    [
        ("4.11:5.1:k", "confirmed", -0.9, 0.8),
        ("a4.h11:a5.h5:K", "local", 0, 0.47),
        ("L4H7:L5H5:K", "weak", 0, 0.11),
    ],
)
def test_gpt2s_known_edges(gpt2, edge, verdict, effect, change):
    result = circuits.verify(gpt2, edge)
    assert result.verdict == verdict
    assert result.effect == pytest.approx(effect, abs=0.1)
    assert result.output_change == pytest.approx(change, abs=0.04)
