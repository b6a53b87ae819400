"""From whatever names a model to the object that a verb needs."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice
from circuits.core.files import expand
from circuits.core.progress import Progress, report_progress, silent
from circuits.models import hub, teaching_models
from circuits.models.checkpoint import Checkpoint, open_checkpoint
from circuits.models.folders import Location
from circuits.models.model import Model, Weights
from circuits.models.placement import Placement
from circuits.models.presets import TOY
from circuits.models.pretrained import load_folder, load_object
from circuits.models.weight_copies import check_one_model
from circuits.training import runs, toy

ModelLike = Any
"""A hub name, a path, `toy`, a `Model`, a transformers model or a `TransformerBridge`."""

Device = str | torch.device | None
Dtype = str | torch.dtype | None


@verb
def load(
    model: ModelLike,
    *,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: Any = None,
    stream: bool | None = None,
    precision: str | None = None,
    progress: Progress = silent,
) -> Model:
    """Loads a model, and checks the engine against it. A `Model` is not loaded again.

    Args:
        model: A hub name, a folder, a `.pth` file or `toy`. Or a transformers model or a
            `TransformerBridge`, which is copied and left as it was.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default it is CUDA if there is one.
            Several, as in `cuda:0,cuda:1`, each hold some of the layers.
        dtype: `float32` (the default), or `bfloat16`, which halves the weights' memory. The
            arithmetic stays float32.
        tokenizer: For a model in memory that does not come with one.
        stream: Reads each layer from the checkpoint's files whenever it is run. By default, a
            model is streamed if it would not fit in memory.
        precision: `float32` (the default), or `fast`, which allows bfloat16 products in scores,
            in the sweep's estimates and in searches. Ablations are always run in float32.
        progress: Called with a label and the share that is done.
    """
    if tokenizer is not None and isinstance(model, Model | str | os.PathLike):
        raise InputError(
            "A tokenizer can be given only with a transformers model or a TransformerBridge. Load "
            "the model with transformers and give that, or save the tokenizer in its folder."
        )
    if isinstance(model, Model):
        return _as_asked(model, device, dtype, stream, precision)
    placement = Placement.of(device, dtype, stream, precision)
    if not isinstance(model, str | os.PathLike):
        return load_object(model, tokenizer, placement)
    location = find(os.fspath(model))
    report_progress("Loading the model", 0.0)
    loaded = load_folder(location, placement)
    loaded.source = str(expand(model).resolve() if os.path.exists(expand(model)) else model)  # noqa: PTH110
    if loaded.vocabulary.tokenizer is None and not os.path.exists(expand(model)):  # noqa: PTH110
        loaded.notes += (
            f"The tokenizer of {loaded.name} could not be had, so it reads only token ids, and no "
            "start token is added, which changes the numbers. If the hub has one, connect to the "
            "network and load it again.",
        )
        warnings.warn(loaded.notes[-1], stacklevel=4)
    report_progress("Loading the model", 1.0)
    return loaded


def _as_asked(
    model: Model, device: Device, dtype: Dtype, stream: bool | None, precision: str | None
) -> Model:
    """A loaded model is neither moved nor converted, since others may be using it."""
    own = model.placement
    if device is None and dtype is None and stream is None and precision is None:
        return model
    asked = Placement.of(device or "cpu", dtype, stream, precision)
    same = len(asked.devices) == len(own.devices) and all(
        theirs.type == ours.type and theirs.index in (None, ours.index or 0)
        for theirs, ours in zip(asked.devices, own.devices, strict=True)
    )
    if device is not None and not same:
        raise InputError(f"{model.name} is on {own}. Load it by name to use {device}.")
    if dtype is not None and asked.dtype != own.dtype:
        raise InputError(f"{model.name} is held in {own.dtype}. Load it by name to use {dtype}.")
    if stream not in (None, own.stream):
        raise InputError(f"{model.name} is on {own}. Load it by name to use stream={stream}.")
    if precision in (None, own.precision):
        return model
    return replace(model, placement=replace(own, precision=asked.precision))  # the same weights


def open_weights(
    model: ModelLike, *, device: Device = None, dtype: Dtype = None, precision: str | None = None
) -> Weights:
    """What scores need: a checkpoint's files where we can read them, else the loaded model."""
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, str | os.PathLike):
        placement = replace(Placement.of(device, dtype, None, precision), dtype=torch.float32)
        location = find(os.fspath(model))
        is_pickle = isinstance(location, teaching_models.StateDictFile)
        if not is_pickle and (checkpoint := open_checkpoint(location, placement)):
            return checkpoint
    return load(model, device=device, dtype=dtype, precision=precision)


def find(name: str) -> Location:
    """Where the named model is, once it has been downloaded or trained."""
    if _is_toy(name):
        return _checkpoint_of(name, toy.ensure_toy())
    if hub.is_folder(name) and runs.is_run(folder := expand(name)):
        return _checkpoint_of(name, folder)
    if found := teaching_models.find_local(name):
        return found
    if teaching_models.repository(name) and not hub.is_folder(name):
        return teaching_models.download(name)
    if name.endswith(teaching_models.SUFFIXES) and not hub.is_folder(name):
        raise InputError(f"There is no file {name!r}. Check the path.")
    location = hub.locate(name)
    check_one_model(location)
    return location


def is_at_hand(name: str) -> bool:
    """Whether the model can be used without a download or a training run."""
    if _is_toy(name):
        return toy.find_toy() is not None
    return (teaching_models.find_local(name) or hub.find_local(name)) is not None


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
