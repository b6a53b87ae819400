"""One safetensors file's tensors, whatever the file's size beside the memory that is free.

The library maps a whole file in order to open it, with either of its backends, which a cap on the
address space forbids. So a file that there is no room to map is read here, a tensor at a time.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from circuits.core.errors import InputError, first_line
from circuits.models.memory import free_memory

_MAPPINGS = 4  # of one file: opening it makes two, and the layers beside it may hold others
_LENGTH_BYTES, _LONGEST_HEADER = 8, 100_000_000  # as the format lays down
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class TensorFile:
    """`headers` has each tensor's shape and type."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            size = path.stat().st_size
            self._start, self._entries = _read_header(path, size)
            room = _MAPPINGS * size < free_memory(torch.device("cpu"))
            self._mapped = safe_open(path, "pt") if room else None  # faster: nothing is copied
        except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"The weights in {path} are damaged ({first_line(error)}). "
                "Save or download the model again."
            ) from None
        self.headers = {key: (each["shape"], each["dtype"]) for key, each in self._entries.items()}

    def tensor(self, key: str) -> Tensor:
        if self._mapped is not None:
            return self._mapped.get_tensor(key)
        shape, kind = self.headers[key]
        start, stop = self._entries[key]["data_offsets"]
        stored = torch.empty(stop - start, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self._start + start)
            if file.readinto(stored.numpy().data) < len(stored):
                raise InputError(f"{self.path} was cut short while it was read. Load it again.")
        return stored.view(_FLOATS[kind]).view(shape) if kind in _FLOATS else stored


def _read_header(path: Path, size: int) -> tuple[int, dict[str, Any]]:
    """Where the tensors' bytes start, and each one's entry. They must fill the file exactly."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > min(size, _LONGEST_HEADER):
            raise ValueError("its header is too long")
        entries = dict(json.loads(file.read(length)))
    entries.pop("__metadata__", None)
    end = 0
    for entry in sorted(entries.values(), key=lambda entry: entry["data_offsets"]):
        (start, stop), shape, kind = entry["data_offsets"], entry["shape"], entry["dtype"]
        filled = kind not in _FLOATS or stop - start == math.prod(shape) * _FLOATS[kind].itemsize
        if start != end or not filled:
            raise ValueError("its tensors do not lie where its header says")
        end = stop
    if _LENGTH_BYTES + length + end != size:
        raise ValueError("its size is not what its header says")
    return _LENGTH_BYTES + length, entries


def read_headers(files: list[Path]) -> dict[str, tuple[Path, list[int], str]]:
    """Each tensor's file, shape and type."""
    return {key: (path, *each) for path in files for key, each in TensorFile(path).headers.items()}


def file_stamps(files: list[Path]) -> list[tuple[str | int, ...]]:
    """They change whenever the files may have."""
    return [
        (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path in files
        for stat in [path.stat()]
    ]
