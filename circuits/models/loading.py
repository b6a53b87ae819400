"""From whatever names a model to the object that a verb needs."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from circuits.core.devices import analysis_mode, choose_device
from circuits.core.errors import InputError, check_choice
from circuits.core.files import expand
from circuits.core.progress import Progress, silent
from circuits.models import hub, teaching
from circuits.models.checkpoint import Checkpoint, open_checkpoint
from circuits.models.folders import Location
from circuits.models.model import Model, Weights
from circuits.models.presets import TOY
from circuits.models.pretrained import choose_dtype, load_folder, load_object
from circuits.models.weight_copies import check_one_model
from circuits.training import runs, toy

ModelLike = Any
"""A hub name, a path, `toy`, a `Model`, a transformers model or a `TransformerBridge`."""

Device = str | torch.device | None

_BUILDING = threading.Lock()


@analysis_mode()
def load(
    model: ModelLike,
    *,
    device: Device = None,
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    progress: Progress = silent,
) -> Model:
    """Loads a model, and checks the engine against it. A `Model` is returned as it is.

    Args:
        model: A hub name, a folder, a `.pth` file or `toy`. Or a transformers model or a
            `TransformerBridge`, which is copied and left as it was.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default it is CUDA if there is one.
        dtype: `float32` (the default), or `bfloat16`, which halves the weights' memory. The
            arithmetic stays float32.
        tokenizer: For a model in memory that does not come with one.
        progress: Called with a label and the share that is done.
    """
    if tokenizer is not None and isinstance(model, Model | str | os.PathLike):
        raise InputError(
            "A tokenizer can be given only with a transformers model or a TransformerBridge. Load "
            "the model with transformers and give that, or save the tokenizer in its folder."
        )
    if isinstance(model, Model):
        return _as_asked(model, device, dtype)
    chosen, precision = choose_device(device), choose_dtype(dtype or "float32")
    if not isinstance(model, str | os.PathLike):
        with _building():
            return load_object(model, tokenizer, chosen, precision)
    location = find(os.fspath(model), progress)
    progress("Loading the model", 0.0)
    with _building():
        loaded = load_folder(location, chosen, precision)
    if loaded.vocabulary.tokenizer is None and not os.path.exists(expand(model)):  # noqa: PTH110
        loaded.notes += (
            f"The tokenizer of {loaded.name} could not be had, so it reads only token ids, and no "
            "start token is added, which changes the numbers. If the hub has one, connect to the "
            "network and load it again.",
        )
        warnings.warn(loaded.notes[-1], stacklevel=3)
    progress("Loading the model", 1.0)
    return loaded


def _as_asked(model: Model, device: Device, dtype: str | torch.dtype | None) -> Model:
    """A loaded model is neither moved nor converted, since others may be using it."""
    asked = model.device if device is None else choose_device(device)
    if asked.type != model.device.type or asked.index not in (None, model.device.index or 0):
        raise InputError(f"{model.name} is on {model.device}. Load it by name to use {device}.")
    if dtype is not None and choose_dtype(dtype) != model.dtype:
        raise InputError(f"{model.name} is held in {model.dtype}. Load it by name to use {dtype}.")
    return model


@contextmanager
def _building() -> Iterator[None]:
    """Building a model changes transformers' global state, and draws random numbers."""
    with _BUILDING, torch.random.fork_rng(devices=[]):
        yield


def open_weights(
    model: ModelLike,
    *,
    device: Device = None,
    dtype: str | torch.dtype | None = None,
    progress: Progress = silent,
) -> Weights:
    """What scores need: a checkpoint's files where we can read them, else the loaded model."""
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, str | os.PathLike):
        choose_dtype(dtype or "float32")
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
    if hub.is_folder(name) and runs.is_run(folder := expand(name)):
        return _checkpoint_of(name, folder)
    if found := teaching.find_local(name):
        return found
    if teaching.repository(name) and not hub.is_folder(name):
        return teaching.download(name, progress)
    if name.endswith(teaching.SUFFIXES) and not hub.is_folder(name):
        raise InputError(f"There is no file {name!r}. Check the path.")
    location = hub.locate(name, progress)
    check_one_model(location)
    return location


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
