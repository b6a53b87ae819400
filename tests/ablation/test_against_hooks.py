"""Verification and the sweep against a plain forward pass that alters only one input."""

import random

import pytest
import torch

import circuits
from circuits.core.parts import Edge
from circuits.scores.table import cell_of
from circuits.tasks.task import Task
from tests.support.plain_ablation import PlainAblation
from tests.support.small_models import FAMILIES, small_model

ABLATIONS = ["zero", "mean", "resample"]


def ragged_task(metric="next-token", lengths=(11, 7)):
    """Prompts of unequal length, longer than the small models' sliding window."""
    rng = random.Random(0)
    clean, corrupt = ([tuple(rng.choices(range(256), k=n)) for n in lengths] for _ in range(2))
    width = 3 if metric == "probability-difference" else 1
    answers, wrong = ([tuple(rng.sample(range(256), width)) for _ in lengths] for _ in range(2))
    return Task("ragged", tuple(clean), tuple(corrupt), tuple(answers), tuple(wrong), metric)


def edges_of(result):
    return [
        Edge.parse(key) for key in result.frame()[["writer", "reader", "kind"]].itertuples(False)
    ]


def test_every_edge_of_every_family(family, small):
    ablation, task = ABLATIONS[list(FAMILIES).index(family) % 3], ragged_task()
    plain = PlainAblation(small_model(family), task, ablation)

    result = circuits.sweep(small(family), task, ablation=ablation, exact=1000)

    expected = torch.stack([plain.edge(edge).mean(0) for edge in edges_of(result)])
    found = torch.tensor(result.frame()[["effect", "pattern_change", "output_change"]].to_numpy())
    assert result.frame()["exact"].all()
    assert expected[:, 0].abs().max() > 1e-2
    torch.testing.assert_close(found.float(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("ablation", ABLATIONS)
@pytest.mark.parametrize("scope", ["edge", "head"])
def test_one_edge_or_head_of_every_family(family, small, ablation, scope):
    task, edge = ragged_task(), Edge.parse(f"L0H1:L2H2:{'QKV'[ABLATIONS.index(ablation)]}")
    expected = getattr(PlainAblation(small_model(family), task, ablation), scope)(edge)

    result = circuits.verify(small(family), edge, task, ablation=ablation, scope=scope)

    found = [result.effect, result.pattern_change, result.output_change]
    assert found == pytest.approx(expected.mean(0).tolist(), abs=2e-5)
    assert result.stderr == pytest.approx(float(expected[:, 0].std() / 2**0.5), abs=2e-5)


@pytest.mark.parametrize(
    "metric", ["logit-difference", "probability-difference", "log-probability"]
)
def test_each_metric(small, metric):
    task, edge = ragged_task(metric), Edge.parse("L0H0:L1H3:V")
    plain = PlainAblation(small_model("llama"), task, "zero")
    clean = [plain.metric(row, run["logits"]) for row, run in enumerate(plain.clean)]

    result = circuits.verify(small("llama"), edge, task, ablation="zero")

    assert result.metric_clean == pytest.approx(sum(clean) / 2, abs=2e-5)
    assert result.effect == pytest.approx(float(plain.edge(edge)[:, 0].mean()), abs=2e-5)


def test_the_estimate_is_the_first_order_effect(family):
    """Later layers are linear in a reader whose output is tiny, however its softmax moves."""
    module, task = small_model(family), ragged_task()
    plain = PlainAblation(module, task, "zero")
    weight = module.get_submodule(plain.layers_name)[1].get_submodule(plain.out).weight
    (weight.data if family == "gpt2" else weight.data.T).chunk(4)[2].mul_(1e-3)
    plain = PlainAblation(module, task, "zero")

    result = circuits.sweep(module, task, ablation="zero", exact=0)

    edges = [edge for edge in edges_of(result) if str(edge.reader) == "L1H2"]
    expected = torch.stack([plain.edge(edge)[:, 0].mean() for edge in edges])
    found = torch.stack([result.effect[cell_of(edge, 4)] for edge in edges])
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_a_small_memory_budget_changes_no_number(small, monkeypatch, ablation):
    task, model = ragged_task(lengths=(6, 12, 9, 4)), small("qwen2")
    whole = circuits.sweep(model, task, ablation=ablation, exact=5, cache=False)

    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0.00001")
    chunked = circuits.sweep(model, task, ablation=ablation, exact=5, cache=False)

    for name in ("pattern_change", "output_change", "effect", "stderr", "exact"):
        found, expected = getattr(chunked, name), getattr(whole, name)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize("scope", ["edge", "head"])
def test_controls_are_the_same_ablation_of_each_writer(small, scope):
    task = ragged_task()
    plain = PlainAblation(small_model("gemma2"), task, "resample")

    result = circuits.verify(small("gemma2"), "L0H0:L2H1:K", task, scope=scope, controls=True)

    edges = [Edge.parse(f"{writer}:L2H1:K") for writer in result.controls["writer"]]
    expected = [float(getattr(plain, scope)(edge)[:, 2].mean()) for edge in edges]
    assert len(edges) == 8
    assert list(result.controls["output_change"]) == pytest.approx(expected, abs=2e-5)


@pytest.mark.real
def test_a_sample_of_gpt2s_edges(gpt2):
    from transformers import AutoModelForCausalLM

    task = ragged_task(lengths=(12,))
    module = AutoModelForCausalLM.from_pretrained(gpt2.name, attn_implementation="eager")
    plain = PlainAblation(module, task, "resample")
    edges = ["L4H11:L5H1:K", "L0H1:L11H3:Q", "L5H1:L7H6:V", "L10H7:L11H10:Q", "L0H9:L1H0:K"]

    result = circuits.sweep(gpt2, task, exact=0, also=edges)

    for edge in map(Edge.parse, edges):
        record = result.verification(cell_of(edge, 12))
        found = [record[name] for name in ("effect", "pattern_change", "output_change")]
        assert found == pytest.approx(plain.edge(edge)[0].tolist(), abs=1e-4)


@pytest.mark.real
def test_a_padding_token_in_a_chat_prompt_counts_like_any_other(real):
    from transformers import AutoModelForCausalLM

    model = real("SmolLM2-135M-Instruct")
    prompts = ["user\nHi<|im_end|>\nYes", "user\nName three rivers in Europe, please.<|im_end|>"]
    task = circuits.make_task(model, prompts)
    module = AutoModelForCausalLM.from_pretrained(model.name, dtype="float32")
    alone = [torch.tensor([prompt]) for prompt in task.clean]

    result = circuits.verify(model, "L16H0:L18H6:K", task)

    assert model.vocabulary.tokenizer.pad_token_id in task.clean[0]
    expected = [-module(tokens, labels=tokens).loss.item() for tokens in alone]
    assert result.per_prompt["metric_clean"].tolist() == pytest.approx(expected, abs=1e-4)
