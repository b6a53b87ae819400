"""Folders whose files disagree about which model they hold."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import circuits
from circuits import InputError
from tests.support.mock_hub import mock_hub  # noqa: F401
from tests.support.small_models import small_model


@pytest.fixture
def folder(small_folder, tmp_path):
    return shutil.copytree(small_folder("gpt_neox"), tmp_path / "model")


def add_shards(folder, seed, name="model.safetensors"):
    """Beside the single file, which is seed 0's."""
    small_model("gpt_neox", seed).save_pretrained(folder.with_name("other"))
    weights = load_file(folder.with_name("other") / "model.safetensors")
    files = {key: name.replace(".", f"-0000{n % 2 + 1}-of-00002.") for n, key in enumerate(weights)}
    for file in set(files.values()):
        shard = {key: weights[key] for key in weights if files[key] == file}
        (torch.save if name.endswith(".bin") else save_file)(shard, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return circuits.score(folder.with_name("other")).fingerprint


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_single_file_beside_other_shards_is_refused_and_beside_a_copy_is_not(folder, name):
    own = add_shards(folder, 0, name)
    assert circuits.score(folder).fingerprint == own
    add_shards(folder, 1, name)
    for verb in (circuits.load, circuits.score):
        with pytest.raises(InputError, match="two different models"):
            verb(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_revision_is_its_own_shards(folder, name, mock_hub):  # noqa: F811
    own = add_shards(folder, 1, name)
    mock_hub.add("lab/model", folder)
    mock_hub.add("lab/model", folder, "step1")
    assert circuits.score("lab/model@step1").fingerprint == own


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_a_config_with_fewer_layers_than_the_weights_is_refused(small_folder, family, tmp_path):
    path = shutil.copytree(small_folder(family), tmp_path / "cut") / "config.json"
    config = json.loads(path.read_text())
    config["n_layer" if family == "gpt2" else "num_hidden_layers"] = 2
    path.write_text(json.dumps(config))
    for verb in (circuits.load, circuits.score):
        with pytest.raises(InputError, match="more layers than its config"):
            verb(path.parent)


@pytest.mark.parametrize("weight_map", [None, [], {"a": 1}, {"a": "\0"}, {}])
def test_a_damaged_index_gets_a_message(folder, weight_map):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(InputError, match="Save or download the model again"):
        circuits.score(folder)


def test_a_folder_whose_name_safetensors_cannot_take_is_not_called_damaged(folder):
    with pytest.raises(InputError, match="not UTF-8. Rename"):
        circuits.score(folder.rename(folder.with_name(os.fsdecode(b"caf\xe9"))))
