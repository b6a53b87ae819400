"""What a model's folder holds: its config and its weight files."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from circuits.core.errors import InputError, first_line
from circuits.core.files import name_as_text

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
MERGE_ADVICE = (
    "Merge it first, with peft: PeftModel.from_pretrained(base, adapter).merge_and_unload(), "
    "then use or save the merged model."
)


@dataclass(frozen=True)
class Location:
    """A model on this machine, under the name that results record."""

    name: str
    folder: Path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Save it again.")
    return content


def read_config(location: Location) -> dict[str, Any]:
    if (location.folder / "adapter_config.json").exists():
        raise InputError(f"{location.name} holds an adapter (LoRA), not a model. {MERGE_ADVICE}")
    if not (location.folder / "config.json").is_file():
        raise InputError(
            f"{location.name} is not a model: it has no config.json. Give a folder written by "
            "save_pretrained, one checkpoint of a training run, or a hub name such as gpt2."
        )
    return read_json(location.folder / "config.json")


def weight_files(location: Location) -> list[Path]:
    """The one file of weights, or all of its shards."""
    if (shown := name_as_text(location.folder)) != str(location.folder):
        raise InputError(f"Weights cannot be read from {shown}: its name is not UTF-8. Rename it.")
    for name in WEIGHT_FILES:
        if (whole := location.folder / name).is_file():
            return [whole]
        if shards := shard_files(location, name):
            return shards
    raise InputError(
        f"{location.name} is missing its weights: there is no {' or '.join(WEIGHT_FILES)}. "
        "Save or download the model again."
    )


def shard_files(location: Location, name: str) -> list[Path]:
    """The shards that stand for the file `name`. There are none if it has no index."""
    if not (index := location.folder / f"{name}.index.json").is_file():
        return []
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise InputError(
            f"{index} is damaged: its weight_map does not give each tensor's file. "
            "Save or download the model again."
        )
    shards = [location.folder / shard for shard in sorted(set(listed.values()))]
    missing = [shard.name for shard in shards if not os.path.isfile(shard)]  # noqa: PTH113 (this one never raises)
    if missing or not shards:
        raise InputError(
            f"{location.name} is missing weights: {', '.join(missing)[:300] or 'all shards'}. "
            "Save or download the model again."
        )
    return shards
