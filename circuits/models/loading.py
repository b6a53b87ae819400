"""From whatever names a model to the object that a verb needs."""

import os
import threading
from pathlib import Path
from typing import Any

import torch

from circuits.core.devices import analysis_mode, choose_device
from circuits.core.errors import InputError, check_choice
from circuits.core.progress import Progress, silent
from circuits.models import hub, teaching
from circuits.models.checkpoint import Checkpoint, open_checkpoint
from circuits.models.folders import Location
from circuits.models.model import Model, Weights
from circuits.models.presets import TOY
from circuits.models.pretrained import choose_dtype, load_folder, load_object
from circuits.training import runs, toy

ModelLike = Any
"""A hub name, a path, `toy`, a `Model`, a transformers model or a `TransformerBridge`."""

Device = str | torch.device | None

_BUILDING = threading.Lock()  # transformers changes global state while it builds a model


@analysis_mode()
def load(
    model: ModelLike,
    *,
    device: Device = None,
    dtype: str | torch.dtype = "float32",
    tokenizer: Any = None,
    progress: Progress = silent,
) -> Model:
    """Loads a hub name, a folder, a `.pth` file, `toy`, or a copy of a model in memory.

    `dtype="bfloat16"` halves the weights' memory; the arithmetic stays float32. `tokenizer` is for
    a model in memory that does not come with one. A `Model` is returned as it is.
    """
    if isinstance(model, Model):
        if device is not None and choose_device(device).type != model.device.type:
            raise InputError(f"{model.name} is on {model.device}. Load it by name to use {device}.")
        return model
    chosen, precision = choose_device(device), choose_dtype(dtype)
    if not isinstance(model, str | os.PathLike):
        with _BUILDING:
            return load_object(model, tokenizer, chosen, precision)
    location = find(os.fspath(model), progress)
    progress("Loading the model", 0.0)
    with _BUILDING:
        loaded = load_folder(location, chosen, precision)
    progress("Loading the model", 1.0)
    return loaded


def open_weights(
    model: ModelLike,
    *,
    device: Device = None,
    dtype: str | torch.dtype = "float32",
    progress: Progress = silent,
) -> Weights:
    """What scores need: a checkpoint's files where we can read them, else the loaded model."""
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, str | os.PathLike):
        choose_dtype(dtype)
        chosen = choose_device(device)
        location = find(os.fspath(model), progress)
        is_pickle = isinstance(location, teaching.StateDictFile)
        if not is_pickle and (checkpoint := open_checkpoint(location, chosen)):
            return checkpoint
    return load(model, device=device, dtype=dtype, progress=progress)


def find(name: str, progress: Progress = silent) -> Location:
    """Where the named model is, once it has been downloaded or trained."""
    if _is_toy(name):
        return _checkpoint_of(name, toy.ensure_toy(progress))
    if hub.is_folder(name) and runs.is_run(folder := hub.local_path(name)):
        return _checkpoint_of(name, folder)
    if found := teaching.find_local(name):
        return found
    if teaching.repository(name) and not hub.is_folder(name):
        return teaching.download(name, progress)
    if name.endswith(teaching.SUFFIXES) and not hub.is_folder(name):
        raise InputError(f"There is no file {name!r}. Check the path.")
    return hub.locate(name, progress)


def is_at_hand(name: str) -> bool:
    """Whether the model can be used without a download or a training run."""
    if _is_toy(name):
        return toy.find_toy() is not None
    return (teaching.find_local(name) or hub.find_local(name)) is not None


def _is_toy(name: str) -> bool:
    """`toy`, or `toy@STEP`. A folder of that name is `./toy`."""
    return hub.split_revision(name)[0] == TOY


def _checkpoint_of(name: str, folder: Path) -> Location:
    """A run stands for its latest checkpoint."""
    checkpoints = runs.open_run(folder).checkpoints
    if not checkpoints:
        raise InputError(f"The run {name} has no checkpoint yet. Train it first.")
    latest = checkpoints[max(checkpoints)]
    if not _is_toy(name):
        return Location(str(latest.resolve()), latest)
    step = hub.split_revision(name)[1]
    if step is None:
        return Location(TOY, latest)
    check_choice("step of the toy", step, [str(saved) for saved in checkpoints])
    return Location(name, checkpoints[int(step)])
