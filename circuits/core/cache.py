"""Results on disk, keyed by everything that determines them.

The cache is only ever a shortcut: a damaged entry is recomputed, and a failed write is ignored.
"""

import hashlib
import io
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from circuits.core.devices import gigabytes_setting
from circuits.core.errors import InputError
from circuits.core.files import cache_folder, write_file

Entry = dict[str, Any]
"""Tensors, numbers and strings by name."""

_DIGEST_BYTES = 32
_ONLY_SHOW_RESULTS = ("_app", "charts", "cli", "dashboard", "reporting")


def results_folder() -> Path:
    return cache_folder() / "results"


def size_limit() -> int:
    return gigabytes_setting("CIRCUITS_CACHE_GB", 2)


@cache
def code_key() -> str:
    """A hash of the code that computes results, so that no change to it can leave a stale one."""
    package, digest = Path(__file__).parents[1], hashlib.sha256(torch.__version__.encode())
    for path in sorted(package.glob("*/**/*.py")):
        if path.relative_to(package).parts[0] not in _ONLY_SHOW_RESULTS:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(key: object, compute: Callable[[], Entry], enabled: bool = True) -> Entry:
    """The stored entry for `key` (any JSON value), computing and storing it if there is none."""
    if not enabled:
        return compute()
    name = hashlib.sha256(json.dumps([code_key(), key], sort_keys=True).encode()).hexdigest()
    path = results_folder() / f"{name}.entry"
    entry = _read(path)
    if entry is None:
        entry = compute()
        _write(path, entry, size_limit())
    return entry


def entries() -> list[Path]:
    return list(results_folder().glob("*.entry"))


def clear() -> int:
    """Deletes every cached result, and returns how many there were."""
    paths = entries()
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot clear {results_folder()}: {error.strerror}.") from None
    return len(paths)


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> Entry | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    seal, payload = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if seal != _seal(path, payload):
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by last use
    return torch.load(io.BytesIO(payload), weights_only=True)


def _write(path: Path, entry: Entry, limit: int) -> None:
    buffer = io.BytesIO()
    torch.save(entry, buffer)
    payload = buffer.getvalue()
    if len(payload) > limit:
        return
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, _seal(path, payload) + payload)
        used = 0
        for other in sorted(entries(), key=lambda entry: -entry.stat().st_mtime_ns):
            used += other.stat().st_size
            if used > limit:
                other.unlink()
