"""Neurons among the parts of a sum, and MLPs as the writers of edges."""

import numpy as np
import pytest
import torch

import circuits
from circuits.explain import leading_neurons
from tests.support.dense_heads import Dense
from tests.support.direct import direct_logits, neuron
from tests.support.patched import PatchedRun
from tests.support.small_tasks import PAIRED, UNEVEN

TEXT = "the cat and the cat"


@pytest.fixture(params=["gpt2", "gpt_neox", "qwen3", "olmo2"])
def family(request):
    """Plain and gated MLPs, parallel blocks, rotary positions, and norms of q, k and the MLP."""
    return request.param


def every(model, layers):
    return [f"L{layer}N{index}" for layer in layers for index in range(model.n_neurons(layer))]


def neurons_in(result):
    return {part for part in result.parts if part[0] == "L" and "N" in part}


def test_a_neurons_share_is_what_it_writes_and_the_rest_makes_up_its_mlp(small, twin, family):
    whole = circuits.attribute_logits(small(family), PAIRED)
    found = circuits.attribute_logits(small(family), PAIRED, neurons=["L1N7", "l1n3"])
    shares = dict(zip(found.parts, found.shares, strict=True))

    rows = zip(PAIRED.clean, PAIRED.answers, PAIRED.wrong, strict=True)
    written = [(direct_logits(twin(family), ids, "L1N7")[1][-1], a, b) for ids, a, b in rows]
    np.testing.assert_allclose(shares["L1N7"], [x[a] - x[b] for x, a, b in written], atol=1e-5)
    together = shares["L1N7"] + shares["L1N3"] + shares["MLP1 (rest)"]
    np.testing.assert_allclose(together, whole.shares[whole.parts.index("MLP1")], atol=1e-5)


@pytest.mark.parametrize("given", [UNEVEN, TEXT], ids=["task", "text"])
def test_the_leading_neurons_are_the_largest_of_all(small, family, given, monkeypatch):
    monkeypatch.setattr(leading_neurons, "MOST_NEURONS", 1000)
    model = small(family)
    shares = circuits.attribute_logits(model, given, neurons=every(model, range(3)))
    lifts = circuits.decompose(model, "L2H1", given, neurons=every(model, range(2)))
    sizes = {
        "shares": dict(zip(shares.parts, shares.centred.mean(-1).abs().tolist(), strict=True)),
        "lifts": lifts.part_lifts()[["query_lift", "key_lift"]].abs().max(axis=1),
    }

    for name, all_of_them, leading in (
        ("shares", shares, circuits.attribute_logits(model, given, neurons=5)),
        ("lifts", lifts, circuits.decompose(model, "L2H1", given, neurons=5)),
    ):
        own, others = ([sizes[name][x] for x in neurons_in(y)] for y in (leading, all_of_them))
        assert sorted(own) == pytest.approx(sorted(others)[-5:], rel=1e-3)


def test_a_neurons_part_of_a_key_is_its_output_as_the_key_reads_it(small, twin):
    result, hf = circuits.decompose(small("gpt2"), "L2H1", TEXT, neurons="L0N9"), twin("gpt2")
    ids, block = result.text.ids, hf.transformer.h[2]
    resid = hf(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0]
    output = neuron(hf, ids, 0, 9)[1]

    scale = (resid.var(-1, correction=0, keepdim=True) + block.ln_1.eps).sqrt()
    normed = (output - output.mean(-1, keepdim=True)) / scale * block.ln_1.weight
    expected = normed @ block.attn.c_attn.weight[:, 40:48]
    np.testing.assert_allclose(result.k[result.parts.index("L0N9")], expected, atol=1e-5)
    assert result.remainder < 1e-5


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "K"), ("llama", "V"), ("gemma2", "Q")])
def test_an_mlps_channels_and_circuit_are_those_of_its_outputs(small, twin, family, kind):
    model, edge, dense = small(family), f"MLP1:L2H1:{kind}", Dense(small(family))
    outputs = np.concatenate(
        [PatchedRun(twin(family), x).outputs["MLP1"][1:] for x in PAIRED.clean]
    )
    outputs = (outputs - outputs.mean(0)) @ (np.eye(32) - (family == "gpt2") / 32)
    reading, ids = dense.reading(2, 1, kind), np.concatenate([x[1:] for x in PAIRED.clean])

    channels = circuits.edge_channels(model, edge, task=PAIRED)
    signals, strengths, _ = np.linalg.svd(outputs @ reading, full_matrices=False)
    strengths /= np.linalg.norm(outputs) * np.linalg.norm(reading)
    found = channels.frame()["strength"]
    np.testing.assert_allclose(found, strengths[: len(found)], atol=1e-5)
    responses = np.array([signals[ids == token, 0].mean() for token in np.unique(ids)])
    assert abs(np.corrcoef(responses, channels.responses[np.unique(ids), 0])[0, 1]) > 0.9999
    assert set(channels.tokens()["responds_to"].sum()) <= set(model.vocabulary.pieces(ids.tolist()))

    circuit = circuits.weight_circuit(model, edge, task=PAIRED)
    far = dense.unembed if kind == "V" else dense.embed.T * model.attention(2).scale
    matrix = {token: outputs[ids == token].mean(0) @ reading @ far for token in np.unique(ids)}
    row = matrix[8] - matrix[8].mean() * (kind == "V")
    np.testing.assert_allclose(circuit.top_tokens(8)["value"], np.sort(row)[:-11:-1], atol=1e-4)
    ranks = np.array([(row > row[token]).sum() for token, row in matrix.items()])
    assert (circuit.top10, circuit.bottom10) == ((ranks < 10).mean(), (ranks > 246).mean())
    assert set(circuit.sample().index) == set(ids)
    with pytest.raises(circuits.InputError, match="none of the task's prompts"):
        circuit.top_tokens(99)


def test_ablating_an_mlps_channel_takes_that_signal_alone_from_the_edge(small, twin):
    model, edge, task = small("gpt2"), "MLP0:L2H1:V", PAIRED
    found = circuits.edge_channels(model, edge, ablate=1, task=task, ablation="zero")
    projector = found.svd.projector(1)

    def carry(key, x):
        return x - x @ projector if ":".join(key) == edge else x

    effects = []
    for ids, (a,), (b,) in zip(task.clean, task.answers, task.wrong, strict=True):
        change = (
            PatchedRun(twin("gpt2"), ids, carry).logits - PatchedRun(twin("gpt2"), ids).logits
        )[-1]
        effects.append(float(change[a] - change[b]))
    assert found.ablations["effect"][1] == pytest.approx(np.mean(effects), abs=2e-5)
    np.testing.assert_allclose(found.svd.carriers @ found.svd.probes.T, np.eye(8), atol=1e-5)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: circuits.attribute_logits(m, PAIRED, neurons=101), "from 0 to 100"),
        (lambda m: circuits.attribute_logits(m, PAIRED, neurons=["MLP1"]), "not a neuron"),
        (lambda m: circuits.decompose(m, "L1H0", PAIRED, neurons="L1N0"), "before layer 1"),
        (lambda m: circuits.edge_channels(m, "L0N1:L1H0:K"), "from a head or an MLP"),
        (lambda m: circuits.weight_circuit(m, "MLP0:L1H0:V", extended=True), "no embedding"),
    ],
)
def test_a_mistake_gets_a_clear_message(small, ask, message):
    with pytest.raises(circuits.InputError, match=message):
        ask(small("gpt2"))
