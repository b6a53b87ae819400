"""Stands in for the hub: serves local folders as repositories, into a cache of the real layout."""

import hashlib
import shutil
from types import SimpleNamespace

import huggingface_hub as hf
import pytest


class MockHub:
    def __init__(self, cache):
        self.cache, self.folders, self.downloads, self.online = cache, {}, [], True

    def add(self, repository, folder, revision="main"):
        self.folders[repository, revision] = folder

    def list_repo_refs(self, repository):
        self._find(repository, None)
        names = [revision for name, revision in self.folders if name == repository]
        refs = [SimpleNamespace(name=name, target_commit=_commit(name)) for name in names]
        return SimpleNamespace(branches=refs, tags=[])

    def model_info(self, repository, revision=None, **_):
        folder = self._find(repository, revision)
        files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=str(file)) for file in files])

    def hf_hub_download(self, repository, filename, revision=None, **_):
        source, revision = self._find(repository, revision) / filename, revision or "main"
        home = self.cache / f"models--{repository.replace('/', '--')}"
        target = home / "snapshots" / _commit(revision) / filename
        target.parent.mkdir(parents=True, exist_ok=True)
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs" / revision).write_text(_commit(revision))
        self.downloads.append((repository, revision, filename))
        return str(shutil.copy(source, target))

    def _find(self, repository, revision):
        if not self.online:
            raise ConnectionError("no network")
        return self.folders[repository, revision or "main"]


def _commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "hub cache")
    hub.cache.mkdir()
    hf.scan_cache_dir(hub.cache)  # imports the scanner, which must not keep a test's folder
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(hub.cache))
    for name in ("list_repo_refs", "model_info", "hf_hub_download"):
        monkeypatch.setattr(hf, name, getattr(hub, name))
    return hub
