import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import circuits
from circuits.explain import tokens
from tests.support.dense_heads import Dense, llama_maps
from tests.support.observed import observe
from tests.support.small_models import small_model, small_native


def matrix(circuit):
    return (circuit.left @ circuit.right.T).numpy()


def centred(logits):
    return logits - logits.mean(-1, keepdims=True)


def top_rate(dense, best):
    return np.mean([row in np.argsort(-values)[:best] for row, values in enumerate(dense)])


@pytest.mark.parametrize("heads", [[(1, 2)], [(0, 1), (2, 3)], [(1, 0), (1, 1), (2, 0), (2, 1)]])
def test_the_ov_circuit_is_the_dense_product(small, family, heads):
    dense = Dense(small(family))
    expected = centred(dense.embed @ sum(dense.ov(*head) for head in heads) @ dense.unembed)
    eigenvalues = np.linalg.eigvals(expected)

    circuit = circuits.weight_circuit(small(family), ["{}.{}".format(*head) for head in heads])

    assert expected.shape == (257, 257)  # no spare rows
    np.testing.assert_allclose(matrix(circuit), expected, atol=1e-4)
    assert (circuit.top1, circuit.top5) == (top_rate(expected, 1), top_rate(expected, 5))
    bottoms = circuit.bottom1, circuit.bottom5, circuit.bottom10
    assert bottoms == tuple(top_rate(-expected, worst) for worst in (1, 5, 10))
    assert circuit.bottom_tokens(70, 3)["id"].tolist() == np.argsort(expected[70])[:3].tolist()
    copying = eigenvalues.sum().real / np.abs(eigenvalues).sum()
    assert circuit.copying == pytest.approx(copying, abs=1e-4)
    assert circuit.top_tokens(70, 3)["id"].tolist() == np.argsort(-expected[70])[:3].tolist()


def test_the_qk_circuit_and_full_circuits_are_the_dense_products(small, family):
    model = small(family)
    dense = Dense(model)
    e, ov, qk = dense.embed, dense.ov(0, 1), dense.qk(2, 3) * model.attention(2).scale
    expected = {
        ("L2H3", "QK"): e @ qk @ e.T,
        ("L0H1:L2H3:Q",): e @ ov @ qk @ e.T,
        ("L0H1:L2H3:K",): (e @ qk @ ov.T @ e.T).T,  # over queries, for each key
        ("L0H1:L2H3:V",): centred(e @ ov @ dense.ov(2, 3) @ dense.unembed),
    }

    for arguments, product in expected.items():
        circuit = circuits.weight_circuit(model, *arguments)
        np.testing.assert_allclose(matrix(circuit), product, atol=1e-4 * np.abs(product).max())
        assert circuit.top5 == top_rate(product, 5)


def test_the_unembedding_as_the_query_is_the_dense_product(small):
    model, block = small("gpt2"), small_model("gpt2").transformer.h[0]
    dense = Dense(model)
    extended = dense.embed + block.mlp(block.ln_2(torch.tensor(dense.embed).float())).data.numpy()

    for keys in (dense.embed, extended):
        expected = centred(dense.unembed).T @ dense.qk(2, 3) @ keys.T / 8**0.5
        options = {"query": "unembedding", "extended": keys is extended}
        circuit = circuits.weight_circuit(model, "L2H3", "QK", **options)
        np.testing.assert_allclose(matrix(circuit), expected, atol=1e-4)
        assert circuit.top10 == top_rate(expected, 10)


@pytest.mark.parametrize(("sign", "word"), [(1, "copies"), (-1, "suppresses"), (0, "neither")])
def test_a_circuit_says_what_it_does_to_the_token_attended_to(sign, word):
    twin = small_model("llama", tie_word_embeddings=True, num_key_value_heads=4, head_dim=8)
    block = twin.model.layers[1]
    block.self_attn.v_proj.weight.data = torch.eye(32) / block.input_layernorm.weight.data
    block.self_attn.o_proj.weight.data = sign * torch.eye(32) / twin.model.norm.weight.data

    circuit = circuits.weight_circuit(twin, [f"L1H{head}" for head in range(4)])

    assert circuit.reading.startswith(word) and word in repr(circuit)


def test_the_dense_oracle_agrees_with_raw_llama_weights(small):
    dense, (ov, qk) = Dense(small("llama")), llama_maps(small_model("llama"), layer=1, head=3)

    np.testing.assert_allclose(dense.ov(1, 3), ov, atol=1e-6)
    np.testing.assert_allclose(dense.qk(1, 3), qk, atol=1e-6)


def test_the_qk_circuit_at_a_distance_gives_the_first_layers_own_scores(small):
    twin, ids = small_model("llama"), [10, 20, 30, 40]
    scales = (twin.model.embed_tokens.weight.data.square().mean(-1) + 1e-6).sqrt()
    score = observe(twin, ids).scores[0][2, 3, 0] * scales[40] * scales[10]

    circuit = circuits.weight_circuit(small("llama"), "L0H2", "QK", distance=3)

    assert matrix(circuit)[40, 10] == pytest.approx(score.item(), rel=1e-4)


def test_the_extended_embedding_adds_the_first_mlp_after_layer_0(small):
    model, block = small("gpt2"), small_model("gpt2").transformer.h[0]
    dense = Dense(model)
    extended = dense.embed + block.mlp(block.ln_2(torch.tensor(dense.embed).float())).data.numpy()
    expected = dense.embed @ dense.ov(0, 1) @ dense.qk(1, 0) @ extended.T / 8**0.5

    circuit = circuits.weight_circuit(model, "L0H1:L1H0:Q", extended=True)

    np.testing.assert_allclose(matrix(circuit), expected, atol=1e-4)


def test_ranks_are_exact_across_tiles_and_ties_are_no_match(monkeypatch):
    monkeypatch.setattr(tokens, "_COLUMNS", 7)
    monkeypatch.setattr(tokens, "_ROWS", 4)
    left, noise = torch.randn(2, 60, 6, generator=torch.Generator().manual_seed(0))
    dense = left @ (left + noise).T

    ranks = tokens.own_ranks(left, left + noise, 5)

    assert torch.equal(ranks, (dense > dense.diag()[:, None]).sum(-1).clamp(max=5))
    assert (tokens.own_ranks(0 * left, left, 5) == 5).all()


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_view_holds_a_vocabulary_by_vocabulary_matrix():
    model = circuits.load(small_model("gpt2", vocab_size=20_000))

    with LargestTensor() as largest:
        for arguments in (["L1H0"], ["L1H0", "QK"], ["L0H0:L1H0:K"], ["L0H0:L1H0:V"]):
            circuit = circuits.weight_circuit(model, *arguments)
            assert len(circuit.chart().data) == 32 * 32
        circuits.edge_channels(model, "L0H0:L1H0:V").tokens()

    assert 20_000 < largest.size < 20_000**2 / 100


@pytest.mark.parametrize("norm", [None, "LN"])
def test_the_positional_circuit_of_a_shortformer(norm):
    bridge = small_native(normalization_type=norm)
    positions = bridge.W_pos.detach()
    scores = positions @ bridge.W_Q[0, 1] @ bridge.W_K[0, 1].T @ positions.T / 8**0.5
    expected = scores.masked_fill(torch.ones(96, 96).tril() == 0, -torch.inf).softmax(-1).detach()

    circuit = circuits.weight_circuit(bridge, "L0H1", "position")

    np.testing.assert_allclose(np.nan_to_num(circuit.pattern), expected, atol=1e-5)
    assert circuit.previous_token == pytest.approx(expected.diag(-1).mean().item(), abs=1e-5)
    variances = np.linalg.eigvalsh(np.cov(positions.T))[::-1]
    np.testing.assert_allclose(circuit.variance, variances[:5] / variances.sum(), rtol=1e-4)
    np.testing.assert_allclose(circuit.components.var(0), variances[:5], rtol=1e-4)


def test_erasers_find_a_planted_neuron(family):
    twin = small_model(family)
    mlp = circuits.load(twin).network.blocks[1].mlp
    gain = 1 if mlp.post_norm.gain is None else mlp.post_norm.gain
    for name, weight in twin.named_parameters():
        if ".1." in name and any(
            f"{end}.weight" in name for end in ("mlp.c_proj", "fc2", "4h_to_h", "down_proj")
        ):
            columns = weight.data.T if family == "gpt2" else weight.data
            columns[:, 7] = -mlp.norm.amplify(mlp.up.weight[7]) / gain

    table = circuits.find_erasers(twin).frame()

    assert table.iloc[0].tolist() == pytest.approx([1, 7, -1], abs=1e-5)
    assert table["cosine"][1] > -0.9


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("llama", ["L0H0", "position"], {}, "no position embedding.*rotary"),
        ("gpt2", ["L0H0"], {"extended": True}, "layer 0 come before it"),
        ("gpt2", ["L1H0", "QK"], {"distance": 2}, "no rotary positions"),
        ("gpt2", [["L1H0", "L1H1"], "QK"], {}, "Give one head"),
        ("gpt2", ["L0H0:L1H0:K", "OV"], {}, "one full circuit"),
        ("gpt2", ["L1H0", "VO"], {}, "Unknown circuit"),
        ("gpt2", ["L1H0"], {"query": "unembedding"}, "Only a head's QK"),
        ("gpt2", ["L7H0"], {}, "no head L7H0"),
    ],
)
def test_a_view_that_does_not_apply_says_why(small, name, arguments, options, message):
    with pytest.raises(circuits.InputError, match=message):
        circuits.weight_circuit(small(name), *arguments, **options)


def test_an_attention_only_model_has_no_mlp_views():
    model = circuits.load(small_native())
    with pytest.raises(circuits.InputError, match="no neurons"):
        circuits.find_erasers(model)
    with pytest.raises(circuits.InputError, match="has no MLPs"):
        circuits.weight_circuit(model, "L1H0", extended=True)


def test_a_token_is_named_by_its_text_and_must_be_one(small):
    circuit = circuits.weight_circuit(small("gpt2"), "L1H0")
    (token,) = circuit.vocabulary.encode("$", bos=False)

    assert circuit.top_tokens("$").equals(circuit.top_tokens(token))
    for text, message in (("ab", "2 tokens"), ("", "0 tokens"), (257, "0 to 256")):
        with pytest.raises(circuits.InputError, match=message):
            circuit.top_tokens(text)
