"""From whatever names a model to the object that a verb needs."""

import os
from typing import Any

import torch

from circuits.core.devices import analysis_mode, choose_device
from circuits.core.progress import Progress, silent
from circuits.models.checkpoint import Checkpoint, open_checkpoint
from circuits.models.folders import Location
from circuits.models.hub import find_local, locate
from circuits.models.loading import choose_dtype, load_folder, load_object
from circuits.models.model import Model, Weights

ModelLike = Any
"""A hub name, a folder, `toy`, a `Model`, a transformers model or a `TransformerBridge`."""

Device = str | torch.device | None


@analysis_mode()
def load(
    model: ModelLike,
    *,
    device: Device = None,
    dtype: str | torch.dtype = "float32",
    tokenizer: Any = None,
    progress: Progress = silent,
) -> Model:
    """Loads a hub name, a folder, `toy`, or a copy of a model in memory.

    `dtype="bfloat16"` halves the weights' memory; the arithmetic stays float32. `tokenizer` is for
    a model in memory that does not come with one. A `Model` is returned as it is.
    """
    if isinstance(model, Model):
        return model
    chosen, precision = choose_device(device), choose_dtype(dtype)
    if not isinstance(model, str | os.PathLike):
        return load_object(model, tokenizer, chosen, precision)
    location = find(os.fspath(model), progress)
    progress("Loading the model", 0.0)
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
        checkpoint = open_checkpoint(find(os.fspath(model), progress), chosen)
        if checkpoint is not None:
            return checkpoint
    return load(model, device=device, dtype=dtype, progress=progress)


def find(name: str, progress: Progress = silent) -> Location:
    """Where the named model is, once it has been downloaded."""
    return locate(name, progress)


def is_at_hand(name: str) -> bool:
    """Whether the model can be used without a download or a training run."""
    return find_local(name) is not None
