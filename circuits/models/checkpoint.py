"""Weights read straight from safetensors files, a tensor at a time, without loading the model.

This reader never guesses. Whatever it does not recognise sends the caller to the loaded model.
"""

import math
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from pathlib import Path

import torch
from torch import Tensor

from circuits.core.cache import cached
from circuits.core.errors import InputError
from circuits.engine.weights import Attention, Embedding, map_tensors
from circuits.models.architecture import (
    Config,
    check_supported,
    read_architecture,
    rope_settings,
    text_config,
)
from circuits.models.assembly import Parts, fingerprint, plain_rotaries
from circuits.models.families import COMMON_SETTINGS, LAYOUTS
from circuits.models.folders import Location, read_config, weight_files
from circuits.models.placement import Placement
from circuits.models.tensor_files import TensorFile, file_stamps, read_headers
from circuits.models.tensor_names import TensorNames, UnrecognisedError
from circuits.models.twin import Certified, certify_config
from circuits.models.vocabulary import Vocabulary

_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def open_checkpoint(
    location: Location, placement: Placement, to_run: bool = False
) -> "Checkpoint | None":
    """The checkpoint's weights, or None if only the loaded model can be trusted with them.

    Its config is certified first, unless it is a plain one and only attention weights will be read.
    """
    config = text_config(read_config(location))
    if config.get("model_type") not in LAYOUTS:
        return None
    check_supported(location.name, config)
    if weight_files(location)[0].suffix != ".safetensors":
        return None
    known: Certified | None
    if not to_run and _is_plain(config):
        known = Certified(config, plain_rotaries(read_architecture(location.name, config), config))
    else:
        known = certify_config(location.name, config)
    try:
        return known and Checkpoint(location, placement, known)
    except UnrecognisedError:
        return None


def _is_plain(config: Config) -> bool:
    """Whether we can read it without transformers, whose import takes longer than small scores."""
    settings = LAYOUTS[config["model_type"]].settings
    return (
        bool(settings)
        and set(config) <= COMMON_SETTINGS | settings
        and rope_settings(config)["rope_type"] == "default"
        and (bool(config.get("layer_types")) or not config.get("sliding_window"))
    )


class Checkpoint:
    def __init__(self, location: Location, placement: Placement, known: Certified) -> None:
        self.name, self.folder, self.placement = location.name, location.folder, placement
        self.device, self.precision = placement.devices[0], placement.precision
        self.arch, self.rotaries = read_architecture(self.name, known.config), known.rotaries
        files = weight_files(location)
        self._stamps = dict(zip(files, file_stamps(files), strict=True))
        self._headers = read_headers(files)
        shapes = {key: shape for key, (_, shape, _) in self._headers.items()}
        self._names = TensorNames(self.arch, known.config, shapes)
        used = [self._headers[key] for key in self._names.keys]
        if not all(kind in _FLOAT_BYTES for *_, kind in used):
            raise UnrecognisedError
        self.n_parameters = sum(math.prod(shape) for _, shape, _ in used)
        self.stored_bytes = sum(math.prod(shape) * _FLOAT_BYTES[kind] for _, shape, kind in used)

    @cached_property
    def fingerprint(self) -> str:
        """Reads every weight once. After that the files' stamps stand for their contents."""
        config = file_stamps([self.folder / "config.json"])
        key = [*self._stamps.values(), config, str(self.placement.dtype)]
        afresh = lru_cache(1)(lambda layer: self.parts())  # so that one layer is in memory

        def tensor(module: str, kind: str) -> Tensor | None:
            return afresh(tuple(module.split(".")[:2])).tensor(module, kind)

        parts = replace(self.parts(), tensor=tensor)
        return cached(key, lambda: {"fingerprint": fingerprint(self.name, parts)})["fingerprint"]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_folder(self.folder, self.arch.d_vocab)

    def attention(self, layer: int) -> Attention:
        return map_tensors(self.parts().attention(layer), lambda tensor: tensor.to(self.device))

    def embedding(self) -> Embedding:
        return map_tensors(self.parts().embedding(), lambda tensor: tensor.to(self.device))

    def parts(self) -> Parts:
        """On the CPU. What it reads from the files leaves memory when it and its tensors do."""
        opened = cache(self._open)

        @cache
        def read(key: str) -> Tensor:
            tensor = opened(self._headers[key][0]).tensor(key)
            return tensor.bfloat16() if self.placement.dtype == torch.bfloat16 else tensor

        return self._names.parts(read, self.rotaries)

    def _open(self, path: Path) -> TensorFile:
        if not path.is_file() or file_stamps([path]) != [self._stamps[path]]:
            raise InputError(f"{path} has changed since {self.name} was opened. Load it again.")
        return TensorFile(path)
