"""Reading users' files within a limit, and writing them whole or not at all."""

import os
import uuid
from pathlib import Path

from circuits.core.errors import InputError

PathLike = str | os.PathLike[str]


def read_file(path: PathLike, limit: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    check_size(str(path), data, limit)
    return data


def check_size(name: str, data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise InputError(f"{name} is over the limit of {limit / 1e6:g} MB. Use a smaller file.")


def write_file(path: PathLike, data: bytes) -> None:
    """Atomic: a failure part-way leaves any earlier file as it was."""
    target = Path(path).expanduser()
    try:
        if target.is_char_device() or target.is_fifo():  # /dev/stdout is written, not replaced
            target.write_bytes(data)
        else:
            _replace(target.resolve(), data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _replace(target: Path, data: bytes) -> None:
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        draft.write_bytes(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Where the toy, cached results and the dashboard's saved work live."""
    if chosen := os.environ.get("CIRCUITS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "head-circuits"
