"""Finds the field's teaching models, which are `.pth` files in TransformerLens's older layout.

These repositories keep checkpoints as files, not branches: `name@N` is `checkpoints/*_N.pth`.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf

from circuits.core.errors import InputError
from circuits.core.files import expand
from circuits.models import hub
from circuits.models.folders import WEIGHT_FILES, Location

_SOLU_WIDTHS = {1: 512, 2: 512, 3: 512, 4: 512, 6: 768, 8: 1024, 10: 1280, 12: 1536}
REPOSITORIES = {
    **{f"attn-only-{n}l": f"NeelNanda/Attn_Only_{n}L512W_C4_Code" for n in range(1, 5)},
    **{f"gelu-{n}l": f"NeelNanda/GELU_{n}L512W_C4_Code" for n in range(1, 5)},
    **{f"solu-{n}l": f"NeelNanda/SoLU_{n}L{width}W_C4_Code" for n, width in _SOLU_WIDTHS.items()},
    **{f"solu-{n}l-wiki": f"NeelNanda/SoLU_{n}L512W_Wiki_Finetune" for n in (1, 4)},
    "attn-only-2l-demo": "NeelNanda/Attn-Only-2L512W-Shortformer-6B-big-lr",
    "redwood_attn_2l": "ArthurConmy/redwood_attn_2l",
    "attn_only_2l_half": "callummcdougall/attn_only_2L_half",
    "arena-education/attn_only_2l_half": "arena-education/attn_only_2L_half",
}
SUFFIXES = (".pth", ".pt")

_ARENA_FILE = "attn_only_2L_half.pth"
_CHECKPOINT = re.compile(r"checkpoints/[^/]*_([0-9]+)\.pth")


@dataclass(frozen=True)
class StateDictFile(Location):
    """`folder` is where its config and tokenizer are, if it has them."""

    weights: Path


def repository(name: str) -> str | None:
    """The teaching repository that a name, short or full, stands for."""
    typed = hub.split_revision(name)[0].lower()
    return next(
        (full for short, full in REPOSITORIES.items() if typed in (short, full.lower())), None
    )


def checkpoint_files(files: Iterable[str]) -> dict[int, str]:
    """A repository's checkpoints by their whole label, so that 200 is never taken for 1200."""
    matches = filter(None, map(_CHECKPOINT.fullmatch, files))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def find_local(name: str) -> StateDictFile | None:
    """A `.pth` file, a folder laid out like one of the repositories, or one already downloaded."""
    path = expand(name)
    if hub.is_folder(name):
        if any(next(path.glob(f"{file}*"), None) for file in WEIGHT_FILES):
            return None
        return _in_folder(str(path.resolve()), path, None)
    if path.suffix in SUFFIXES and os.path.isfile(path):  # noqa: PTH113 (this one never raises)
        parent = path.parent.resolve()  # not the file: in the hub's cache that is a link to a blob
        folder = parent.parent if parent.name == "checkpoints" else parent
        return StateDictFile(str(parent / path.name), folder, path)
    if (full := repository(name)) is None:
        return None
    for file in ("config.json", _ARENA_FILE):
        if isinstance(found := hf.try_to_load_from_cache(full, file), str):
            return _in_folder(_recorded(name), Path(found).parent, hub.split_revision(name)[1])
    return None


def download(name: str) -> StateDictFile:
    full, label = str(repository(name)), hub.split_revision(name)[1]
    files = hub.list_files(full)
    chosen = _choose(files, label)
    if chosen is None:
        steps = ", ".join(map(str, list(checkpoint_files(files))[:5])) or "none"
        raise InputError(f"{full} has no weights for {name}. Its first checkpoints are: {steps}.")
    if "config.json" in files:
        hub.download_file(full, "config.json")
    weights = hub.download_file(full, chosen)
    return StateDictFile(_recorded(name), weights.parents[chosen.count("/")], weights)


def _recorded(name: str) -> str:
    return str(repository(name)) + "".join(name.partition("@")[1:])


def _in_folder(name: str, folder: Path, label: str | None) -> StateDictFile | None:
    paths = [*folder.glob("*.pth"), *folder.glob("checkpoints/*.pth")]
    chosen = _choose([path.relative_to(folder).as_posix() for path in paths], label)
    return None if chosen is None else StateDictFile(name, folder, folder / chosen)


def _choose(files: list[str], label: str | None) -> str | None:
    if label is not None:
        return checkpoint_files(files).get(int(label)) if label.isdecimal() else None
    finals = [file for file in files if file.endswith("final.pth") or file == _ARENA_FILE]
    return min(finals, default=None)
