"""The engine against each family's own forward pass, and files against the loaded model."""

import json
import shutil

import pytest
import torch

import circuits
from circuits.core.errors import UnsupportedModelError
from circuits.engine.loop import LayerState, forward
from circuits.models.checkpoint import Checkpoint
from circuits.models.loading import open_weights
from circuits.models.model import Model
from tests.support.small_models import save_small_model, small_model

TOKENS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))


def logits(model, tokens=TOKENS):
    model.certify_length(tokens.shape[1])
    return model.network.unembedding(forward(model.network, tokens).resid)


def assert_same_scores(a, b, **options):
    found, expected = (circuits.score(x, cache=False, **options).values for x in (a, b))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0, equal_nan=True)


def test_the_engine_gives_the_models_logits(family, small):
    torch.testing.assert_close(
        logits(small(family)), small_model(family)(TOKENS).logits, atol=5e-5, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_files_read_as_the_loaded_model(family, dtype, tmp_path):
    small_model(family).to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    files, model = open_weights(tmp_path, device="cpu"), circuits.load(tmp_path, device="cpu")

    assert isinstance(files, Checkpoint)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert files.fingerprint == model.fingerprint
    assert_same_scores(files, model, distance=7 * (model.arch.positions == "rotary"))
    assert_same_scores(files, model, measure="whitened")


def test_bfloat16_halves_the_weights_and_only_rounds_them(family, small_folder):
    model, rounded = (
        circuits.load(small_folder(family), dtype="bfloat16", device="cpu"),
        small_model(family),
    )
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()

    assert model.attention(0).q.weight.dtype == torch.bfloat16
    torch.testing.assert_close(
        logits(model), rounded(TOKENS).logits, atol=2e-3 if family == "gemma2" else 5e-5, rtol=0
    )


def test_a_bfloat16_model_sweeps_as_its_float32_copy(tmp_path):
    small_model("llama").bfloat16().save_pretrained(tmp_path)
    half, full = (
        circuits.sweep(circuits.load(tmp_path, dtype=dtype), exact=3, cache=False).effect
        for dtype in ("bfloat16", "float32")
    )
    torch.testing.assert_close(half, full, atol=1e-6, rtol=0, equal_nan=True)


def test_llama_3s_rotary_scaling_is_read_from_the_files(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    files = open_weights(save_small_model(tmp_path, "llama", rope_parameters=rope))

    assert isinstance(files, Checkpoint)
    assert_same_scores(files, circuits.load(tmp_path), distance=20)


def test_an_unknown_setting_sends_scores_to_the_loaded_model(small_folder, tmp_path):
    shutil.copytree(small_folder("llama"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"new_attention_trick": True}))
    assert isinstance(open_weights(tmp_path), Model)


@pytest.mark.parametrize("other", ["gemma", "phi3", "stablelm"])
def test_an_unlisted_family_that_passes_the_check_is_right(other):
    module = small_model(other, num_key_value_heads=4, intermediate_size=40)
    torch.testing.assert_close(
        logits(circuits.load(module, device="cpu")), module(TOKENS).logits, atol=5e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("other", "changes", "reason"),
    [
        ("bloom", {}, "ALiBi"),
        ("gptj", {"rotary_dim": 4}, "attention in layer 0"),
        ("mixtral", {"num_key_value_heads": 4, "intermediate_size": 8}, "MLP"),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, "after the residual"),
        ("bert", {"is_decoder": True, "intermediate_size": 8}, "encoder"),
    ],
)
def test_any_other_model_is_refused_with_the_reason(other, changes, reason, tmp_path):
    small_model(other, **changes).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=reason):
        circuits.score(tmp_path)


def test_gpt2s_scaling_by_layer_is_right():
    module = small_model("gpt2", scale_attn_by_inverse_layer_idx=True)
    torch.testing.assert_close(
        logits(circuits.load(module, device="cpu")), module(TOKENS).logits, atol=5e-5, rtol=0
    )


def test_unscaled_gpt2_is_scored_but_not_run(tmp_path):
    small_model("gpt2", scale_attn_weights=False).save_pretrained(tmp_path)
    assert len(circuits.score(tmp_path).frame()) == 144
    with pytest.raises(UnsupportedModelError, match="scale_attn_weights"):
        circuits.load(tmp_path)


def test_the_check_is_repeated_past_the_rotary_scalings_first_context():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 3.0,
        "original_max_position_embeddings": 32,
    }
    rope |= {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    model = circuits.load(small_model("llama", rope_parameters=rope))

    model.certify_length(32)
    with pytest.raises(UnsupportedModelError, match="on 33 tokens"):
        model.certify_length(33)


def test_the_check_is_repeated_once_past_a_sliding_window():
    model, lengths = circuits.load(small_model("mistral", sliding_window=30)), []
    certify, model.certify = model.certify, lambda n: lengths.append(n) or certify(n)
    for length in (30, 35, 50):
        model.certify_length(length)
    assert lengths == [35]


@pytest.mark.real
def test_pythias_huge_scores_leak_nothing_to_later_tokens(real):
    from transformers import AutoModelForCausalLM

    model = real("pythia-70m")
    tokens = torch.tensor([model.vocabulary.encode("Hello, world! Pad Pad Pad")])
    module = AutoModelForCausalLM.from_pretrained(
        model.name, dtype="float32", attn_implementation="eager"
    )

    pattern = forward(model.network, tokens, LayerState.pattern).captured[5]

    assert pattern.triu(1).sum() == 0
    torch.testing.assert_close(
        pattern, module(tokens, output_attentions=True).attentions[5], atol=2e-2, rtol=0
    )
