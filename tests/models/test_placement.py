"""Streamed and spread models give what resident ones do."""

import shutil
import weakref

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

import circuits
from circuits.cli import main
from circuits.engine.loop import Fetched, forward
from circuits.engine.weights import map_tensors
from circuits.models import memory, placement, tensor_files
from circuits.models.checkpoint import Checkpoint
from tests.support.small_models import small_model


def everything(model):
    task = circuits.make_task(model, n_prompts=4)
    found = circuits.discover(model, task, edges=12, steps=3, cache=False).graph
    return [
        circuits.verify(model, "L0H1:L2H0:K", task, ablation="mean").frame(),
        circuits.sweep(model, task, exact=4, cache=False).frame(),
        circuits.ablate(model, ["L1H1", "MLP0:L2H3:V"], task).frame(),
        circuits.head_roles(model).frame(),
        pd.DataFrame([[*edge, found.graph["kl"]] for edge in found.edges(keys=True)]),
    ]


@pytest.mark.parametrize("kind", ["gpt2", "olmoe"])
def test_every_verb_gives_the_same_wherever_the_layers_are(kind, tmp_path):
    small_model(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    expected = everything(circuits.load(tmp_path, device="cpu"))
    for options in ({"device": "cpu", "stream": True}, {"device": "cpu,cpu"}):
        model = circuits.load(tmp_path, **options)
        assert isinstance(model.network.blocks, Fetched)
        for found, same in zip(everything(model), expected, strict=True):
            pd.testing.assert_frame_equal(found, same, atol=1e-6)


@pytest.mark.parametrize("verb", ["sweep", "discover"])
def test_a_streamed_model_holds_one_layer_at_a_time(verb, small_folder, monkeypatch):
    model, alive, most = circuits.load(small_folder("llama"), stream=True), [], []
    fetch = model.network.blocks._fetch

    def copied(layer):  # as onto a GPU
        block = map_tensors(fetch(layer), torch.clone)
        alive.append([weakref.ref(x.weight) for x in (block.mlp.up, block.attention.q)])
        most.append(sum(any(ref() is not None for ref in refs) for refs in alive))
        return block

    monkeypatch.setattr(model.network.blocks, "_fetch", copied)
    options = {"sweep": {"exact": 3}, "discover": {"edges": 10, "steps": 2}}[verb]
    getattr(circuits, verb)(model, circuits.make_task(model, n_prompts=4), cache=False, **options)

    assert max(most) <= 2  # the one that is finished with, and the next


def test_a_model_is_widened_held_as_stored_or_streamed_as_memory_allows(tmp_path, monkeypatch):
    module = small_model("llama").bfloat16()
    module.save_pretrained(tmp_path)

    def loaded(bytes_a_weight, **options):
        free = bytes_a_weight * module.num_parameters()
        monkeypatch.setattr(memory, "free_memory", lambda device: free)
        model = circuits.load(tmp_path, device="cpu", **options)
        return model.placement.stream, model.attention(0).q.weight.dtype

    assert loaded(10) == (False, torch.float32)
    assert loaded(3) == (False, torch.bfloat16)
    assert loaded(1.5) == (True, torch.bfloat16)
    with pytest.raises(circuits.InputError, match="will not fit.*Stream it"):
        loaded(1.5, stream=False)


def test_files_that_change_are_named_if_streamed_and_ignored_if_loaded(small_folder, tmp_path):
    folder = shutil.copytree(small_folder("llama"), tmp_path / "model")
    resident, streamed = (circuits.load(folder, stream=stream) for stream in (False, True))
    before = circuits.verify(resident, "L0H0:L1H1:K").effect
    small_model("llama", seed=1).save_pretrained(tmp_path / "other")
    shutil.copyfile(tmp_path / "other" / "model.safetensors", folder / "model.safetensors")

    assert circuits.verify(resident, "L0H0:L1H1:K").effect == before
    with pytest.raises(circuits.InputError, match="has changed"):
        circuits.verify(streamed, "L0H0:L1H1:K")


def test_what_cannot_be_streamed_says_so(tmp_path):
    module = small_model("llama")
    module.config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    for given, cause in ((tmp_path, "Only safetensors"), (module, "Save the model")):
        with pytest.raises(circuits.InputError, match=cause):
            circuits.load(given, stream=True)
    assert circuits.load(tmp_path).fingerprint == circuits.load(module).fingerprint


def test_layers_are_spread_by_free_memory_and_run_across_devices(small, monkeypatch):
    """Fake tensors carry a device and no data, and refuse to mix two."""
    model, devices = small("gemma2"), (torch.device("cpu"), torch.device("meta"))
    monkeypatch.setattr(memory, "free_memory", {devices[0]: 100, devices[1]: 200}.get)
    with FakeTensorMode() as mode:
        resident = map_tensors(model.network, mode.from_tensor)
        network = placement.spread(resident, devices)
        done = forward(network, torch.zeros(2, 9, dtype=torch.long))

        assert [block.mlp.up.weight.device.type for block in network.blocks] == [
            "cpu",
            "meta",
            "meta",
        ]
        assert done.resid.device.type == "cpu"


def test_the_command_streams_without_building_the_model(small_folder, monkeypatch, capsys):
    monkeypatch.setattr("circuits.models.pretrained._read_module", None)
    reads, parts = [], Checkpoint.parts
    monkeypatch.setattr(Checkpoint, "parts", lambda self: reads.append(1) or parts(self))

    assert main(["verify", str(small_folder("phi")), "--edge", "L0H0:L1H1:K", "--stream"]) == 0
    assert "streamed from its files" in capsys.readouterr().err
    assert len(reads) > 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_file_with_no_room_to_be_mapped_is_read_alike_or_refused_if_cut(
    tmp_path, monkeypatch, dtype
):
    small_model("gpt2").to(dtype).save_pretrained(tmp_path)
    monkeypatch.setattr(tensor_files, "free_memory", lambda device: 0)
    file = tensor_files.TensorFile(path := tmp_path / "model.safetensors")
    torch.testing.assert_close(
        {key: file.tensor(key) for key in file.headers}, load_file(path), rtol=0, atol=0
    )
    (cut := tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(circuits.InputError, match="damaged"):
        tensor_files.TensorFile(cut)
