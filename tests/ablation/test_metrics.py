"""The metric `kl`, and the user's own functions."""

import json

import numpy as np
import pytest

import circuits
from circuits import InputError
from circuits.core.cache import entries
from tests.support.small_tasks import PAIRED, UNEVEN


def difference(logits, batch):
    rows = range(len(logits))
    right, wrong = ([group[0] for group in column] for column in (batch.answers, batch.wrong))
    assert logits.shape[:2] == batch.tokens.shape and (batch.lengths == logits.shape[1]).all()
    assert [PAIRED.clean.index(tuple(ids)) for ids in batch.tokens.tolist()]
    return logits[rows, -1, right] - logits[rows, -1, wrong]


def test_a_function_gives_what_the_same_named_metric_gives(small):
    model = small("gemma2")
    own = circuits.make_task(model, PAIRED, metric=difference)
    verbs = [
        lambda task: circuits.ablate(model, ["L0H1", "MLP1:logits"], task).frame()[
            "metric_ablated"
        ],
        lambda task: circuits.sweep(model, task, exact=4).frame()["effect"],
        lambda task: circuits.patch_activations(model, task, by="mlp").frame()["effect"],
        lambda task: (
            circuits.evaluate_circuit(model, ["embed:MLP0", "MLP0:logits"], task).faithfulness
        ),
    ]
    for verb in verbs:
        np.testing.assert_allclose(verb(own), verb(PAIRED), atol=2e-5)
    assert circuits.discover(model, own, edges=5, steps=1).graph.number_of_edges() > 0


def test_only_a_named_function_is_cached_or_named_in_a_file(small, tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path))
    model = small("gpt2")
    first, second = (
        circuits.make_task(model, PAIRED, metric=lambda logits, _, i=i: logits[:, -1, i])
        for i in (0, 1)
    )
    sweeps = [circuits.sweep(model, task, exact=1) for task in (first, second)]
    assert not entries() and first.digest != second.digest
    assert sweeps[0].metric_clean != sweeps[1].metric_clean
    named = circuits.make_task(model, PAIRED, metric=difference, metric_name="margin")
    for result, name in ((sweeps[0], "unnamed function"), (circuits.sweep(model, named), "margin")):
        circuits.save_graph(circuits.build_graph(result), tmp_path / "graph.json")
        assert json.loads((tmp_path / "graph.json").read_text())["graph"]["metric"] == name
    assert entries()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits, _: logits.mean(), "one number for each prompt"),
        (lambda logits, _: logits[:, -1, 0] / 0, "NaN or infinity"),
        (lambda logits, _: logits[:, -1].argmax(-1) == 3, "no gradient"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused(small, function, message):
    with pytest.raises(InputError, match=message):
        circuits.sweep(small("gpt2"), circuits.make_task(small("gpt2"), PAIRED, metric=function))


def test_kl_as_a_metric_is_minus_the_kl(small):
    task = circuits.make_task(small("llama"), UNEVEN, metric="kl")
    table = circuits.ablate(small("llama"), "L0H1", task).frame()
    expected = circuits.ablate(small("llama"), "L0H1", UNEVEN).frame()["kl"]
    np.testing.assert_allclose(-table["metric_ablated"], expected, atol=1e-6)
    assert (table["metric_clean"] == 0).all() and (expected > 0).all()


def test_the_sweep_estimates_the_kl_though_its_gradient_is_zero(small):
    model = small("gpt2")
    task = circuits.make_task(model, "induction", n_prompts=48, metric="kl")
    estimated, exact = (circuits.sweep(model, task, exact=n).frame()["effect"] for n in (0, 144))
    assert estimated.corr(exact, "spearman") > 0.95
    assert (estimated / exact).median() == pytest.approx(1, abs=0.2)
