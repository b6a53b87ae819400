"""Weights read straight from safetensors files, a tensor at a time, without loading the model.

This reader never guesses. Whatever it does not recognise sends the caller to the loaded model.
"""

import math
import re
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from circuits.core.cache import cached
from circuits.core.errors import InputError, first_line
from circuits.engine.weights import Attention, Embedding, Rotary, map_tensors
from circuits.models.architecture import Architecture, Config, read_architecture, rope_settings
from circuits.models.assembly import Parts, fingerprint
from circuits.models.families import COMMON_SETTINGS, LAYOUTS
from circuits.models.folders import Location, read_config, weight_files
from circuits.models.vocabulary import Vocabulary

_PREFIX = re.compile(r"^(transformer\.|gpt_neox\.|model\.)?(decoder\.)?")
_BUFFER = re.compile(r"(\.attn|\.attention)\.(masked_)?bias$|inv_freq$")
_FLOATS = ("F32", "F16", "BF16")


class _UnrecognisedError(Exception):
    pass


def open_checkpoint(location: Location, device: torch.device) -> "Checkpoint | None":
    """The checkpoint's weights, or None if only the loaded model can be trusted with them."""
    try:
        return Checkpoint(location, device)
    except _UnrecognisedError:
        return None


def read_headers(files: list[Path]) -> dict[str, tuple[Path, list[int], str]]:
    """Each tensor's file, shape and type."""
    headers = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(key)
                    headers[key] = path, tensor.get_shape(), tensor.get_dtype()
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"The weights in {path} are damaged ({first_line(error)}). "
                "Save or download the model again."
            ) from None
    return headers


def file_stamps(files: list[Path]) -> list[tuple[str | int, ...]]:
    """They change whenever the files may have."""
    return [
        (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path in files
        for stat in [path.stat()]
    ]


def bare_key(key: str) -> str:
    """A tensor's name without the prefix that only some checkpoints of a family have."""
    return _PREFIX.sub("", key)


def is_weight(key: str) -> bool:
    """False for the masks and frequencies that older checkpoints store."""
    return not _BUFFER.search(key)


class Checkpoint:
    def __init__(self, location: Location, device: torch.device) -> None:
        self.name, self.device, self.folder = location.name, device, location.folder
        config = read_config(location)
        self._files = weight_files(location)
        layout = LAYOUTS.get(str(config.get("model_type")))
        if layout is None or self._files[0].suffix != ".safetensors":
            raise _UnrecognisedError
        if set(config) - COMMON_SETTINGS - layout.settings or config.get("rope_interleaved"):
            raise _UnrecognisedError
        self._layout = layout
        self.arch = read_architecture(self.name, config)
        self._headers = read_headers(self._files)
        self._keys = self._match_keys(config)
        self._parts = Parts(self.arch, self._has, self._tensor, _rotary(self.arch, config))
        self._check_shapes()

    @cached_property
    def fingerprint(self) -> str:
        """Reads every weight once. After that the files' stamps stand for their contents."""
        stamps = file_stamps([*self._files, self.folder / "config.json"])
        entry = cached(stamps, lambda: {"fingerprint": fingerprint(self.name, self._parts)})
        return entry["fingerprint"]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_folder(self.folder, self.arch.d_vocab)

    def attention(self, layer: int) -> Attention:
        return map_tensors(self._parts.attention(layer), lambda tensor: tensor.to(self.device))

    def embedding(self) -> Embedding:
        return map_tensors(self._parts.embedding(), lambda tensor: tensor.to(self.device))

    def _match_keys(self, config: Config) -> dict[tuple[str, str], str]:
        """Pairs the tensors that the config implies with those in the files, one for one."""
        layout = self._layout
        biased = set(layout.biased)
        biased |= {f"attn.{letter}" for letter in "qkvo" if config.get("attention_bias")}
        biased |= {f"mlp.{name}" for name in ("gate", "in", "out") if config.get("mlp_bias")}
        modules = [(name, name, stored) for name, stored in layout.ends.items()]
        modules += [
            (f"blocks.{layer}.{name}", name, f"{layout.layers}.{layer}.{stored}")
            for layer in range(self.arch.n_layers)
            for name, stored in layout.block.items()
        ]
        wanted = {
            (module, kind): f"{stored}.{kind}"
            for module, name, stored in modules
            for kind in (("weight", "bias") if name in biased else ("weight",))
        }
        found = {bare_key(key): key for key in self._headers if is_weight(key)}
        if config.get("tie_word_embeddings", layout.tied):
            if wanted["unembed", "weight"] not in found:
                wanted["unembed", "weight"] = wanted["embed", "weight"]
        elif "lm_head.weight" in found:
            wanted["unembed", "weight"] = "lm_head.weight"
        floats = all(self._headers[key][2] in _FLOATS for key in found.values())
        if set(wanted.values()) != set(found) or not floats:
            raise _UnrecognisedError
        return {name: found[stored] for name, stored in wanted.items()}

    def _check_shapes(self) -> None:
        arch, layout = self.arch, self._layout
        heads = {"q": arch.n_heads, "k": arch.n_kv_heads, "v": arch.n_kv_heads, "o": arch.n_heads}
        expected = {"embed": [arch.d_vocab, arch.d_model]}
        for layer in range(arch.n_layers):
            for letter, count in heads.items():
                width = count * arch.d_head * (3 if layout.fused and letter != "o" else 1)
                flipped = layout.transposed != (letter == "o")
                shape = [arch.d_model, width] if flipped else [width, arch.d_model]
                expected[f"blocks.{layer}.attn.{letter}"] = shape
        if any(self._headers[self._keys[name, "weight"]][1] != s for name, s in expected.items()):
            raise _UnrecognisedError

    def _has(self, module: str) -> bool:
        return (module, "weight") in self._keys

    def _tensor(self, module: str, kind: str) -> Tensor | None:
        key = self._keys.get((module, kind))
        if key is None:
            return None
        # One mapping per tensor, so that its pages leave memory when the tensor does.
        with safe_open(self._headers[key][0], "pt") as file:
            tensor = file.get_tensor(key)
        if self._layout.transposed and module.startswith("blocks.") and tensor.ndim == 2:
            tensor = tensor.T
        if self._layout.fused and module.endswith((".q", ".k", ".v")):
            groups = self.arch.n_heads if self._layout.fused == "by head" else 1
            tensor = tensor.unflatten(0, (groups, 3, -1))[:, "qkv".index(module[-1])].flatten(0, 1)
        return tensor


def _rotary(arch: Architecture, config: Config) -> Rotary | None:
    if arch.positions != "rotary":
        return None
    rope = rope_settings(config)
    width = int(arch.d_head * rope["partial_rotary_factor"])
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    if rope["rope_type"] == "llama3":
        # Waves shorter than the original context keep their speed; longer ones are slowed.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return Rotary(frequencies * (kept + (1 - kept) / rope["factor"]))
    if rope["rope_type"] != "default":
        raise _UnrecognisedError
    return Rotary(frequencies)
