import errno
import os
from pathlib import Path

import pytest
import torch

import circuits
from circuits.core import cache
from circuits.core.files import write_file
from tests.support.small_models import small_model


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path / "cache"))


def fetch(key, value, size=1):
    return int(cache.cached(key, lambda: {"x": torch.full((size,), value)})["x"][0])


def disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_second_visit_is_served_and_another_key_is_not():
    assert [fetch("a", 1), fetch("a", 2), fetch("b", 3)] == [1, 1, 3]
    assert cache.clear() == 2
    assert fetch("a", 4) == 4


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: b"", lambda x: x.replace(b"\7\0\0\0", b"\6\0\0\0")]
)
def test_a_damaged_entry_is_recomputed(damage):
    fetch("a", 7)
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch("a", 2), fetch("a", 3)] == [2, 2]


def test_a_full_or_unusable_disk_is_survived(monkeypatch):
    cache.results_folder().parent.write_text("a file is in the way")
    assert [fetch("a", 1), fetch("a", 2)] == [1, 2]
    cache.results_folder().parent.unlink()
    monkeypatch.setattr(Path, "open", disk_full)
    assert [fetch("a", 3), fetch("a", 4)] == [3, 4]


def test_the_entry_least_lately_used_goes_first(monkeypatch):
    monkeypatch.setenv("CIRCUITS_CACHE_GB", "0.0002")
    fetch("a", 1, 10_000), fetch("b", 2, 10_000)
    for entry in cache.entries():
        os.utime(entry, (0, 0))
    fetch("a", 0), fetch("c", 3, 10_000)
    assert [fetch(key, 9) for key in "acb"] == [1, 3, 9]


def test_changed_weights_are_never_served_old_numbers(tmp_path):
    results = []
    for seed in (0, 1):
        small_model("llama", seed).save_pretrained(tmp_path / "model")
        os.utime(tmp_path / "model/model.safetensors", (0, 0))  # as a copy that keeps dates would
        results.append(
            (circuits.score(tmp_path / "model"), circuits.sweep(tmp_path / "model", exact=1))
        )

    for old, new in zip(*results, strict=True):
        assert old.fingerprint != new.fingerprint
        assert not old.frame().equals(new.frame())


def test_the_same_weights_under_other_settings_are_swept_afresh():
    first, second = (
        circuits.sweep(small_model("llama", rms_norm_eps=e), exact=0) for e in (1e-6, 0.1)
    )
    assert first.fingerprint == second.fingerprint
    assert first.metric_clean != second.metric_clean


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_file(tmp_path / "graph.json", b"old")
    monkeypatch.setattr(Path, "replace", disk_full)
    with pytest.raises(circuits.InputError, match="No space"):
        write_file(tmp_path / "graph.json", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
