"""The trained toy, shared between test sessions for as long as the trainer's code is the same."""

import hashlib
from pathlib import Path

import pytest

import circuits
from circuits.core.files import cache_folder

_SOURCES = ("training/recipe", "training/language", "training/learner")


@pytest.fixture(scope="session")
def toy_cache(request, private_cache):
    """A cache folder that holds the toy. It is the session's `CIRCUITS_CACHE`."""
    package = Path(circuits.__file__).parent
    sources = b"".join((package / f"{name}.py").read_bytes() for name in _SOURCES)
    store, link = getattr(request.config, "cache", None), cache_folder() / "toy"
    if store is not None and not link.exists():
        link.symlink_to(store.mkdir(f"toy-{hashlib.sha256(sources).hexdigest()[:12]}"))
    circuits.load("toy", device="cpu")
    return cache_folder()


@pytest.fixture(scope="session")
def toy(toy_cache):
    return circuits.load("toy", device="cpu")
