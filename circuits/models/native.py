"""Models that TransformerLens builds itself, and the folder in which we save one."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from circuits.core.errors import InputError, first_line
from circuits.models.folders import Location, read_config, weight_files
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary

FORMAT = "head-circuits-model"
VERSION = 1


def check_format(path: Path, record: Mapping[str, Any], name: str, newest: int) -> None:
    version = record.get("version")
    if record.get("format") != name or type(version) is not int or version < 1:
        raise InputError(f"{path} is not in the format {name}. Use a folder that `train` wrote.")
    if version > newest:
        raise InputError(
            f"{path} is in version {version} of the format {name}, and this release reads up to "
            f"version {newest}. Upgrade Head Circuits."
        )


def native_files(
    settings: Mapping[str, Any], weights: Mapping[str, Tensor], own_text: Sequence[str]
) -> dict[str, bytes]:
    """A model's folder, but for its tokenizer. Settings and weights use TransformerLens's names."""
    config = {"format": FORMAT, "version": VERSION, "settings": settings, "own_text": own_text}
    return {
        "config.json": json.dumps(config, indent=1).encode() + b"\n",
        "model.safetensors": save({name: w.detach().cpu() for name, w in weights.items()}),
    }


def load_native(location: Location, device: torch.device, dtype: torch.dtype) -> Model:
    config = read_config(location)
    check_format(location.folder / "config.json", config, FORMAT, VERSION)
    try:
        settings, own_text = dict(config["settings"]), tuple(config["own_text"])
        weights = load_file(weight_files(location)[0])
        rows = settings["d_vocab"]
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{location.name} is damaged ({first_line(error)}). Use another checkpoint, or train "
            "it again."
        ) from None
    vocabulary = Vocabulary.from_folder(location.folder, rows)
    model = boot(location.name, settings, weights, vocabulary, device, dtype)
    model.own_text = own_text
    return model


def boot(
    name: str,
    settings: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    vocabulary: Vocabulary,
    device: torch.device,
    dtype: torch.dtype,
) -> Model:
    """Every weight must be given, except biases, which are zero if left out."""
    from transformer_lens.model_bridge import TransformerBridge

    from circuits.models.bridge import from_bridge

    try:
        with torch.random.fork_rng(devices=[]):  # building layers draws on the caller's generator
            bridge = TransformerBridge.boot_native(
                {**settings, "init_weights": False}, device="cpu"
            )
    except Exception as error:  # TransformerLens raises whatever a bad setting leads to
        raise InputError(
            f"{name} has settings that TransformerLens cannot build ({first_line(error)}). "
            "Check its config.json."
        ) from error
    own = bridge.state_dict()
    full = {key: torch.zeros_like(own[key]) for key in own if key.endswith(".bias")} | dict(weights)
    odd = sorted({*own} ^ {*full}) or [key for key in own if own[key].shape != full[key].shape]
    if odd:
        raise InputError(
            f"The weights of {name} do not match its settings: {', '.join(odd[:3])}"
            f"{', …' * (len(odd) > 3)}. Check its config.json, or save or download it again."
        )
    bridge.load_state_dict(full, strict=True)
    bridge.to(device, print_details=False)
    for parameter in bridge.parameters():
        parameter.data = parameter.data.to(dtype)
    return from_bridge(name, bridge, vocabulary)
