"""Refuses a folder that holds two different models: one as a single file, and one as shards.

Many of Pythia's steps were uploaded so. Their single file is the final model, and every loader
prefers it to the shards, which are the step's own.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from zipfile import is_zipfile

import torch
from torch import Tensor

from circuits.core.cache import cached
from circuits.core.errors import InputError, first_line
from circuits.models.folders import WEIGHT_FILES, Location, shard_files
from circuits.models.tensor_files import TensorFile, file_stamps
from circuits.models.tensor_names import bare_key, is_weight


def check_one_model(location: Location) -> None:
    whole = next(
        (path for name in WEIGHT_FILES if (path := location.folder / name).is_file()), None
    )
    for name in WEIGHT_FILES if whole else ():
        shards: list[Path] = []
        with suppress(InputError):  # an index may be left over from an earlier save
            shards = shard_files(location, name)
        if whole and shards and shards != [whole] and _differ(whole, shards):
            raise InputError(
                f"{location.name} holds two different models: {whole.name}, and the shards that "
                f"{name}.index.json lists. Remove the wrong one from {location.folder}. In a step "
                "of a training run, the shards are usually the step's own."
            )


def _differ(whole: Path, shards: list[Path]) -> bool:
    """The files are read once. After that their stamps stand for their contents."""

    def compare() -> dict[str, bool]:
        try:
            # Only the two tensors that are being compared are in memory.
            ours = dict(_tensors(whole))
            pairs = ((ours.get(key), each) for path in shards for key, each in _tensors(path))
            same = (_same(one(), other()) for one, other in pairs if one is not None)
            return {"differ": not (next(same, False) and all(same))}
        except Exception as error:  # pickles and safetensors each fail in their own way
            raise InputError(
                f"{whole.parent} holds both {whole.name} and shards, and they cannot be compared "
                f"({first_line(error)}). Remove the one that is not the model."
            ) from None

    return cached(["copies", file_stamps([whole, *shards])], compare)["differ"]


def _tensors(path: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Each weight's key, with what reads it."""
    if path.suffix == ".safetensors":
        file = TensorFile(path)
        keys, read = file.headers, file.tensor
    else:
        keys = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        read = keys.get
    return ((bare_key(key), partial(read, key)) for key in keys if is_weight(key))


def _same(one: Tensor, other: Tensor) -> bool:
    """One copy may have been saved at a lower precision."""
    narrow, wide = sorted((one, other), key=lambda tensor: tensor.dtype.itemsize)
    return torch.equal(narrow, wide.to(narrow.dtype)) or torch.equal(narrow.to(wide.dtype), wide)
