"""The study's model. Pages that only read weights never load the whole of it."""

import gc
import math
from collections.abc import Hashable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import streamlit as st
import torch

from circuits.core.devices import describe_device
from circuits.core.progress import report_progress
from circuits.dashboard import address, frame, jobs
from circuits.dashboard.job_queue import JOBS
from circuits.dashboard.text import literal, sentence
from circuits.models.loading import find, is_at_hand, load, open_weights
from circuits.models.model import Model, Weights
from circuits.models.placement import Placement
from circuits.models.presets import TOY, short_name

_SHARE_OF_PEAK = 0.6  # of a large matrix product's speed, which a forward pass reaches
_SPEEDS: dict[str, tuple[float, float]] = {}  # by device: when it was measured, and the speed


class ModelRequest(NamedTuple):
    """The chosen model, as a job can load it. It is also the key of the job that does."""

    name: str
    placement: Placement
    stamp: Hashable  # changes when a local model's files do, so new weights never get old numbers

    def read(self) -> Model:
        report_progress("Loading the model", 0.0)
        gc.collect()  # an evicted model is held by reference cycles until then
        return load(self.name, device=self.devices, **self.placement.options())

    def load(self) -> Model:
        """From a job: the model that pages use, loaded now if it must be."""
        job = JOBS.find(self)
        if job is None or job.error is not None:
            job = JOBS.start(self, self.title, lambda _: self.read(), asked=False, size="model")
        return job.wait()

    @property
    def devices(self) -> str:
        return ",".join(map(str, self.placement.devices))

    @property
    def title(self) -> str:
        return f"Loading {short_name(self.name)}"

    @property
    def is_loaded(self) -> bool:
        job = JOBS.find(self)
        return job is not None and job.result is not None


def request_model() -> ModelRequest:
    """Halts the page, saying why, if no model is chosen or it has yet to be downloaded."""
    name = address.get("model")
    if not name:
        st.info("This page needs a model.")
        frame.link("app.py", "Choose a model")
        jobs.halt()
    placement = Placement.of(**address.placement())
    frame.show_device(str(placement))
    asked, key = address.was_asked_for(("download", name)), ("download", name)
    if jobs.is_active(key) or not is_at_hand(name):
        _fetch(name, asked)
    return ModelRequest(name, placement, _stamp(name))


def _fetch(name: str, asked: bool) -> None:
    key, toy = ("download", name), name.partition("@")[0] == TOY
    if not asked and JOBS.find(key) is None:
        st.info(f"{literal(name)} is not on this machine yet.")
    label = "Train it (about half a minute)" if toy else "Download it"
    title = "Training the toy" if toy else f"Downloading {name}"
    if not jobs.compute(key, lambda _: bool(find(name)), label, asked=asked, title=title):
        jobs.halt()


def require_model() -> Model:
    """The loaded model. Halts the page until there is one."""
    request = request_model()
    model = jobs.compute(request, lambda _: request.read(), title=request.title, size="model")
    frame.show_device(str(model.placement))
    for note in model.notes:
        st.warning(sentence(note))
    return model


def require_weights() -> Weights:
    """Enough of the model for scores and graphs: its files, where we can read them."""
    request = request_model()

    def work(_: jobs.Job) -> Weights | None:
        report_progress("Reading the weights", 0.0)
        options: dict[str, Any] = {
            "device": request.devices,
            "precision": request.placement.precision,
        }
        weights = open_weights(request.name, **options)
        if not isinstance(weights, Model) and weights.fingerprint:  # slow, so read with progress
            return weights
        JOBS.start(request, title, lambda _: weights, asked=False, size="model")
        return None  # only that job may hold a whole model

    title = request.title
    unrounded = request.placement.dtype == torch.float32
    files = jobs.compute(("files", request), work, title=title) if unrounded else None
    return files or require_model()


def model_key(weights: Weights) -> Hashable:
    """The part of a result's key that says which model it is from."""
    return weights.name, weights.fingerprint, weights.arch, str(weights.device), weights.precision


def forward_seconds(weights: Weights, tokens: int) -> float:
    """Roughly how long the model takes on this many tokens, at this machine's measured speed."""
    arch = weights.arch
    operations = tokens * arch.d_model * (24 * arch.n_layers * arch.d_model + arch.d_vocab)
    return operations / (_SHARE_OF_PEAK * _operations_a_second(str(weights.device)))


def _operations_a_second(device: str) -> float:
    """The best seen. It is measured again now and then, in case the machine was busy."""
    when, best = _SPEEDS.get(device, (-math.inf, 0.0))
    if perf_counter() - when > 60 and not JOBS.active() or not best:
        side = 512 if device == "cpu" else 4096
        matrix = torch.ones(side, side, device=device)
        for _ in range(8):
            start = perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * side**3 / (perf_counter() - start))
        _SPEEDS[device] = perf_counter(), best
    return best


def show_architecture(weights: Weights) -> None:
    arch = weights.arch
    groups = f" in {arch.n_kv_heads} groups" if arch.n_kv_heads != arch.n_heads else ""
    norm = {"layer": "LayerNorm", "rms": "RMSNorm", "none": "no norm"}[arch.norm]
    st.markdown(
        f"{literal(weights.name)} is ready, on {describe_device(weights.device)}. "
        f"**{arch.n_layers} layers of {arch.n_heads} heads**{groups}, and {arch.n_edges:,} "
        f"edges between them. Residual width {arch.d_model:,}, head width {arch.d_head}, "
        f"context {arch.n_ctx:,}, {arch.positions} positions, {norm}."
    )


def _stamp(name: str) -> Hashable:
    try:
        path = Path(name).expanduser()
        return tuple(file.stat().st_mtime_ns for file in [path, *sorted(path.glob("*.*"))])
    except (OSError, ValueError, RuntimeError):  # not a path: a hub name
        return None
