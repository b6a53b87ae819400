import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import ndtr, softmax

import circuits
from circuits import InputError
from circuits.models.loading import is_at_hand
from circuits.models.teaching_models import REPOSITORIES
from tests.support.mock_hub import mock_hub  # noqa: F401
from tests.support.small_models import byte_tokenizer

SIZES = {"n_layers": 2, "n_heads": 3, "d_model": 12, "d_head": 4, "n_ctx": 32, "d_vocab": 260}
CONFIG = SIZES | {"d_mlp": 48, "act_fn": "solu_ln", "attn_only": True, "normalization": "LN"}
NEEL, ARENA = "NeelNanda/Attn_Only_2L512W_C4_Code", "callummcdougall/attn_only_2L_half"
TOKENS = [5, 9, 200, 5, 9, 17, 3]


def state_dict(seed=0, norms=True, mlp=None, **sizes):
    """As `HookedTransformer.state_dict()` gave it, buffers included."""
    layers, heads, d, m, context, vocab = (SIZES | sizes).values()
    shapes = {"embed.W_E": (vocab, d), "pos_embed.W_pos": (context, d)}
    shapes |= {"unembed.W_U": (d, vocab), "unembed.b_U": (vocab,)}
    for block in (f"blocks.{layer}" for layer in range(layers)):
        shapes |= {f"{block}.attn.W_{x}": (heads, d, m) for x in "QKV"}
        shapes |= {f"{block}.attn.b_{x}": (heads, m) for x in "QKV"}
        shapes |= {f"{block}.attn.W_O": (heads, m, d), f"{block}.attn.b_O": (d,)}
        shapes |= {f"{block}.attn.mask": (context, context), f"{block}.attn.IGNORE": ()}
        shapes |= {
            f"{name}.{x}": (d,) for name in (f"{block}.ln1", "ln_final") for x in "wb" if norms
        }
        if mlp:
            shapes |= {f"{block}.mlp.W_in": (d, 48), f"{block}.mlp.b_in": (48,)}
            shapes |= {f"{block}.mlp.W_out": (48, d), f"{block}.mlp.b_out": (d,)}
            shapes |= {f"{block}.ln2.{x}": (d,) for x in "wb"}
            shapes |= {f"{block}.mlp.ln.{x}": (48,) for x in "wb" if mlp == "solu_ln"}
    generator = torch.Generator().manual_seed(seed)
    return {key: (0.5 * torch.randn(s, generator=generator)).half() for key, s in shapes.items()}


def dense_logits(weights, shortformer):
    w = {key: value.double().numpy() for key, value in weights.items()}

    def norm(x, name):
        if f"{name}.w" not in w:
            return x
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.w"] + w[f"{name}.b"]

    positions = w["pos_embed.W_pos"][: len(TOKENS)]
    x = w["embed.W_E"][TOKENS] + (0 if shortformer else positions)
    for layer in range(2):
        normed, a = norm(x, f"blocks.{layer}.ln1"), f"blocks.{layer}.attn"
        placed = normed + (positions if shortformer else 0)
        q, k, v = (
            source @ w[f"{a}.W_{n}"] + w[f"{a}.b_{n}"][:, None]
            for n, source in zip("QKV", (placed, placed, normed), strict=True)
        )
        pattern = np.tril(np.exp(q @ k.transpose(0, 2, 1) / 2))
        z = pattern / pattern.sum(-1, keepdims=True) @ v
        x = x + (z @ w[f"{a}.W_O"]).sum(0) + w[f"{a}.b_O"]
        if (m := f"blocks.{layer}.mlp") + ".W_in" in w:
            h = norm(x, f"blocks.{layer}.ln2") @ w[f"{m}.W_in"] + w[f"{m}.b_in"]
            gate = softmax(h, axis=-1) if f"{m}.ln.w" in w else ndtr(h)  # SoLU, or GELU
            x = x + norm(h * gate, f"{m}.ln") @ w[f"{m}.W_out"] + w[f"{m}.b_out"]
    return norm(x, "ln_final") @ w["unembed.W_U"] + w.get("unembed.b_U", 0)


def assert_runs_as(model, weights, shortformer=False):
    logits = circuits.activations(model, [TOKENS], "logits")["logits"][0]
    np.testing.assert_allclose(logits, dense_logits(weights, shortformer), rtol=1e-3, atol=1e-3)


def save_repository(folder, **config):
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    torch.save(state_dict(), folder / "model_final.pth")
    for step in (1200, 200, 30):
        torch.save(state_dict(step), folder / "checkpoints" / f"model_{step}.pth")
    return folder


@pytest.mark.parametrize("shortformer", [False, True])
def test_a_repository_folder_runs_as_its_config_says(tmp_path, shortformer):
    folder = save_repository(tmp_path / "a repo", shortformer_pos=shortformer)
    assert_runs_as(circuits.load(folder), state_dict(), shortformer)
    step = circuits.load(folder / "checkpoints" / "model_200.pth")
    assert_runs_as(step, state_dict(200), shortformer)
    assert list(circuits.timeline(folder).checkpoints) == [30, 200, 1200]


def test_a_hub_checkpoint_goes_by_its_whole_label_and_then_needs_no_network(tmp_path, mock_hub):  # noqa: F811
    mock_hub.add(NEEL, save_repository(tmp_path / "repo", tokenizer_name="neel/tokenizer"))
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    mock_hub.add("neel/tokenizer", tmp_path / "tokenizer")
    assert not is_at_hand("attn-only-2l@200")

    assert_runs_as(circuits.load("attn-only-2l@200"), state_dict(200))
    assert [file for *_, file in mock_hub.downloads if file.endswith(".pth")] == [
        "checkpoints/model_200.pth"
    ]
    with pytest.raises(InputError, match="30, 200, 1200"):
        circuits.load("attn-only-2l@20")
    assert circuits.timeline("attn-only-2l").checkpoints[30] == f"{NEEL}@30"
    assert not is_at_hand(NEEL)

    mock_hub.online = False
    model = circuits.load(f"{NEEL}@200")
    assert model.name == f"{NEEL}@200"
    assert model.vocabulary.encode("a")[0] == 256


@pytest.mark.parametrize(
    ("name", "repository", "activation"),
    [
        ("gelu-2l", "NeelNanda/GELU_2L512W_C4_Code", "gelu"),
        ("NeelNanda/GELU_2L512W_C4_Code", "NeelNanda/GELU_2L512W_C4_Code", "gelu"),
        ("solu-2l", "NeelNanda/SoLU_2L512W_C4_Code", "solu_ln"),
    ],
)
def test_the_models_with_mlps_load_by_name(tmp_path, mock_hub, name, repository, activation):  # noqa: F811
    folder = save_repository(tmp_path / "repo", attn_only=False, act_fn=activation)
    torch.save(weights := state_dict(mlp=activation), folder / "model_final.pth")
    mock_hub.add(repository, folder)

    with pytest.warns(UserWarning, match="tokenizer"):
        model = circuits.load(name)

    assert_runs_as(model, weights)
    assert model.name == repository and is_at_hand(name)


def test_each_repository_is_one_that_transformer_lens_knows():
    from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES

    others = set(REPOSITORIES.values()) - TL_LEGACY_MODEL_NAMES
    assert {name.split("/")[1] for name in others} == {"attn_only_2L_half"}


def test_a_tokenizer_out_of_reach_is_a_warning(tmp_path, mock_hub):  # noqa: F811
    mock_hub.online = False
    with pytest.warns(UserWarning, match="token ids"):
        model = circuits.load(save_repository(tmp_path / "repo", tokenizer_name="neel/tokenizer"))
    assert model.vocabulary.bos is None


def test_the_arena_layout_is_a_shortformer_from_the_hub_or_a_file(tmp_path, mock_hub):  # noqa: F811
    weights = state_dict(norms=False)
    del weights["unembed.b_U"]
    (tmp_path / "repo").mkdir()
    torch.save(weights, path := tmp_path / "repo" / "attn_only_2L_half.pth")
    mock_hub.add(ARENA, path.parent)
    mock_hub.add(moved := "arena-education/attn_only_2L_half", path.parent)
    for name in (path, ARENA, moved):
        with pytest.warns(UserWarning, match="shortformer"):  # these are not the course's sizes
            assert_runs_as(circuits.load(name), weights, shortformer=True)
    assert is_at_hand(ARENA)
    with warnings.catch_warnings(action="ignore"):
        assert len(circuits.score(path).frame()) == 27


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_never_runs_code(tmp_path):
    torch.save({"embed.W_E": Trap(tmp_path / "sprung")}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="never unpickled"):
        circuits.load(tmp_path / "model.pth")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        (state_dict(), None, "config.json beside it"),
        ({"weight": torch.ones(2)}, None, "not a TransformerLens state dict"),
        (state_dict(), CONFIG | {"n_heads": 6, "d_head": 2}, "do not match"),
        (state_dict(), CONFIG | {"n_layers": 3}, "blocks.2"),
        (state_dict(norms=False), CONFIG, "ln1"),
        (state_dict(), SIZES, "lacks normalization"),
        (state_dict(), CONFIG | {"use_attn_scale": False}, "unscaled"),
        (state_dict(), CONFIG | {"attention_dir": "bidirectional"}, "cannot be analysed"),
    ],
)
def test_weights_that_their_settings_do_not_explain_are_refused(tmp_path, weights, config, message):
    torch.save(weights, tmp_path / "model.pth")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        circuits.load(tmp_path / "model.pth")


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="no file"):
        circuits.load("absent.pth")
