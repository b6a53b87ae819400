import numpy as np
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import circuits
from circuits.engine.folding import fold
from circuits.scores.measures import MEASURES
from tests.support.small_models import small_model, small_native


def peer_scores(name):
    bridge = TransformerBridge.boot_transformers(str(name), device="cpu")
    bridge.enable_compatibility_mode(disable_warnings=True)
    with torch.no_grad():
        scores = torch.stack([bridge.all_composition_scores(kind).scores for kind in "QKV"], -1)
    return scores.flatten(2, 3).flatten(0, 1)


@pytest.mark.parametrize(
    "family", ["gpt2", "gpt_neo", "opt", "gpt_neox", "llama", "mistral", "qwen2"]
)
def test_scores_equal_transformer_lens(family, small_folder):
    found = circuits.score(small_folder(family)).values.nan_to_num()
    torch.testing.assert_close(found, peer_scores(small_folder(family)), atol=1e-5, rtol=0)


@pytest.mark.real
def test_pythias_scores_equal_transformer_lens():
    found = circuits.score("pythia-70m").values.nan_to_num()
    torch.testing.assert_close(found, peer_scores("EleutherAI/pythia-70m"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "olmo2"])
def test_gains_on_queries_keys_and_outputs_are_folded(family, small):
    first, _, last = small_model(family).double().requires_grad_(False).model.layers
    offset = float(family == "gemma2")

    def rows(layer, name, head):
        weight = getattr(layer.self_attn, f"{name}_proj").weight
        if family != "olmo2":
            weight = weight * (layer.input_layernorm.weight + offset)
        if norm := getattr(layer.self_attn, f"{name}_norm", None):
            weight = weight * norm.weight.repeat(len(weight) // len(norm.weight))[:, None]
        return weight.split(12)[head if name == "q" else head // 2]

    written = first.self_attn.o_proj.weight.T.split(12)[1]
    if family != "qwen3":
        written = written * (first.post_attention_layernorm.weight + offset)
    a, b = rows(first, "v", 1).T @ written, rows(last, "k", 3).T @ rows(last, "q", 3)

    scores = circuits.score(small(family))

    assert float(scores.values[1, 11, 1]) == pytest.approx(
        float((a @ b).norm() / a.norm() / b.norm()), abs=1e-6
    )
    assert "per-token scale" in scores.notes[0]


@pytest.mark.parametrize("family", ["gpt_neox", "llama"])
def test_qk_at_a_distance_gives_the_models_own_attention(family):
    module = small_model(family).requires_grad_(False)
    for name, parameter in module.named_parameters():
        parameter.mul_(not name.endswith("bias"))
    model, tokens = circuits.load(module), torch.tensor([[5, 6, 7, 8, 9, 10]])
    attention, resid = model.attention(0), model.embedding()(tokens)[0]
    x = resid / attention.norm.scale(resid)

    folded = [fold(attention, distance=5 - key) for key in range(6)]
    scores = torch.stack(
        [(f.q @ x[5] * (f.k @ x[key])).sum(-1) for key, f in enumerate(folded)], -1
    )

    expected = module(tokens, output_attentions=True).attentions[0][0, :, 5]
    torch.testing.assert_close((scores * attention.scale).softmax(-1), expected, atol=1e-5, rtol=0)
    near, far = (circuits.score(model, distance=d).values.nan_to_num() for d in (0, 5))
    assert (near - far).abs().amax((0, 1)).gt(1e-3).tolist() == [True, True, False]


def test_the_distance_is_refused_without_rotary_positions(small):
    with pytest.raises(circuits.InputError, match="no rotary positions"):
        circuits.score(small("gpt2"), distance=3)


@pytest.mark.parametrize("measure", MEASURES)
def test_a_zero_head_scores_zero(measure):
    bridge = small_native()
    bridge.blocks[0].attn.o.weight.data[:, :8] = 0
    bridge.blocks[1].attn.q.weight.data[:8] = 0
    text = {"text": "induction"} if MEASURES[measure].needs_text else {}

    table = circuits.score(bridge, measure, **text).frame()

    dead = (table["writer"] == "L0H0") | ((table["reader"] == "L1H0") & (table["kind"] != "V"))
    assert (table["score"][dead] == 0).all()
    assert (table["score"][~dead] > 0).all()
    assert table["z"].isna().all() or np.isfinite(table["z"]).all()


@pytest.mark.real
def test_gpt2s_reference_values():
    table = circuits.score("gpt2").frame()
    from_previous = table[table["writer"] == "L4H11"].groupby("reader")["score"].apply(list)

    assert len(table) == 28_512
    assert from_previous["L5H5"] == pytest.approx([0.0428, 0.0972, 0.0587], abs=6e-5)
    assert from_previous["L5H1"] == pytest.approx([0.0705, 0.1023, 0.0406], abs=6e-5)
    assert table["baseline"][0] == pytest.approx(768**-0.5, abs=1e-4)
    above = (table["excess"] > 0).groupby(table["kind"]).mean()
    assert above[["Q", "K", "V"]].tolist() == pytest.approx([0.67, 0.61, 0.29], abs=0.01)
