"""What users give as a model, and what they are told when it is wrong."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub as hf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge

import circuits
from tests.support.mock_hub import mock_hub  # noqa: F401
from tests.support.small_models import byte_tokenizer, small_model

both_doors = pytest.mark.parametrize("door", [circuits.load, circuits.score], ids=["load", "score"])


@pytest.fixture
def folder(small_folder, tmp_path):
    return shutil.copytree(small_folder("llama"), tmp_path / "runs" / "my model")


def edit_weights(folder, edit):
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


UP = "model.layers.1.mlp.up_proj.weight"


@both_doors
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop(UP), "missing weights.*up_proj"),
        (lambda weights: weights[UP][0].fill_(torch.nan), "NaN.*layer 1"),
        (lambda weights: weights.update({UP: weights[UP].to(torch.int8)}), "quantised"),
    ],
    ids=["missing", "NaN", "quantised"],
)
def test_bad_weights_are_named(folder, door, edit, message):
    edit_weights(folder, edit)
    with pytest.raises(circuits.InputError, match=message):
        door(folder)


@both_doors
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"cut short", "damaged"),
        ("config.json", b"{", "Cannot read"),
        (
            "config.json",
            b'{"model_type": "llama", "quantization_config": {"bits": 4}}',
            "quantised",
        ),
        ("adapter_config.json", b"{}", "merge_and_unload"),
    ],
)
def test_bad_files_are_named(folder, door, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(circuits.InputError, match=message):
        door(folder)


def test_a_folder_with_a_space_loads_without_the_hub(folder, monkeypatch, mock_hub):  # noqa: F811
    mock_hub.online = False
    monkeypatch.chdir(folder.parents[1])
    assert circuits.load("./runs/my model/").name == str(folder)


def test_a_downloaded_model_loads_with_the_network_gone(folder, mock_hub):  # noqa: F811
    mock_hub.add("lab/small", folder)
    first, mock_hub.online = circuits.load("lab/small"), False

    assert circuits.load("lab/small").fingerprint == first.fingerprint
    with pytest.raises(circuits.InputError, match="Check the network.*toy"):
        circuits.load("lab/other")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hf.errors.GatedRepoError, "gated.*hf auth login"),
        (hf.errors.RepositoryNotFoundError, "not found"),
    ],
)
def test_the_hubs_refusals_come_with_a_remedy(monkeypatch, error, message):
    def refuse(*_, **__):
        raise error("no", response=SimpleNamespace(status_code=401, headers={}, request=None))

    monkeypatch.setattr(hf, "model_info", refuse)
    with pytest.raises(circuits.InputError, match=message):
        circuits.load("lab/private")


@pytest.mark.parametrize("device", ["cuda:99", "abacus"])
def test_an_absent_device_is_named(folder, device):
    with pytest.raises(circuits.InputError, match=device):
        circuits.load(folder, device=device)


def test_a_loaded_model_does_not_ignore_an_absent_device(small):
    with pytest.raises(circuits.InputError, match="not available"):
        circuits.score(small("llama"), device="cuda:99")


def test_a_model_that_will_not_fit_is_refused_first_and_still_scored(folder, monkeypatch):
    monkeypatch.setattr("circuits.models.memory.free_memory", lambda device: 1000)
    with pytest.raises(circuits.InputError, match="a layer at a time.*will not fit"):
        circuits.load(folder, device="cpu")
    assert len(circuits.score(folder, device="cpu").frame()) == 144


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_memory_is_left_as_it_was(dtype):
    module = small_model("gpt2").to(dtype).train()
    before = {name: x.clone() for name, x in module.state_dict().items()}

    found = [circuits.verify(module, "L0H0:L1H1:K").effect for _ in range(2)]

    assert module.training
    torch.testing.assert_close(dict(module.state_dict()), before, atol=0, rtol=0)
    assert found == [circuits.verify(module.float().eval(), "L0H0:L1H1:K").effect] * 2


def test_a_bridge_in_memory_keeps_its_hooks_and_we_do_not_run_them(folder):
    bridge, calls = TransformerBridge.boot_transformers(str(folder), device="cpu"), []
    bridge.add_hook("blocks.0.attn.hook_z", lambda z, hook: calls.append(1) or z * 0)

    assert circuits.load(bridge).fingerprint == circuits.load(folder).fingerprint
    bridge(torch.tensor([[1, 2]]))
    assert calls == [1]


def test_an_unmerged_adapter_in_memory_is_refused():
    module = small_model("llama")
    module.model.layers[0].self_attn.q_proj.lora_A = torch.nn.Linear(32, 2)
    with pytest.raises(circuits.InputError, match="merge_and_unload"):
        circuits.score(module)


def test_the_start_token_comes_exactly_once(small):
    vocabulary = small("gpt2").vocabulary
    plain = vocabulary.encode("hi", bos=False)
    assert vocabulary.encode("hi") == vocabulary.encode("<|endoftext|>hi") == [256, *plain]


@pytest.mark.parametrize("bridged", [False, True])
def test_no_start_token_is_made_up(folder, bridged):
    byte_tokenizer(bos=False).save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    assert not config.get("bos_token")
    model = circuits.load(TransformerBridge.boot_transformers(str(folder)) if bridged else folder)

    assert len(model.vocabulary.encode("hi")) == 2
    assert circuits.verify(model, "L0H0:L1H0:K").record()["start_token"] is False


def test_a_folder_without_a_tokenizer_runs_on_ids_and_refuses_text(tmp_path):
    small_model("gpt2").save_pretrained(tmp_path)
    model = circuits.load(tmp_path)

    assert len(circuits.make_task(model).clean[0]) == 50
    with pytest.raises(circuits.InputError, match="no tokenizer"):
        circuits.make_task(model, ["some text"])


def test_spare_rows_and_special_tokens_stay_out_of_random_prompts(small):
    task = circuits.make_task(small("gpt2"), n_prompts=200)
    assert max(max(prompt[1:]) for prompt in task.clean + task.corrupt) == 255


def test_half_an_emoji_shows_as_its_bytes(small):
    vocabulary = small("gpt2").vocabulary
    assert vocabulary.pieces(vocabulary.encode("é\n$", bos=False)) == ["\\xc3", "\\xa9", "\n", "$"]


def test_the_end_tokens_are_the_tokenizers_and_those_of_the_settings_for_generation(tmp_path):
    module, tokenizer = small_model("llama", eos_token_id=7), byte_tokenizer(bos=False)
    module.generation_config.eos_token_id = [3, 5]
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert circuits.load(tmp_path).vocabulary.end_tokens == {3, 5, 256}
    assert circuits.load(module, tokenizer=tokenizer).vocabulary.end_tokens == {3, 5, 256}
    (tmp_path / "generation_config.json").unlink()
    assert circuits.load(tmp_path).vocabulary.end_tokens == {7, 256}
