"""The current model. Pages that only read weights never load the whole of it."""

import gc
from collections.abc import Hashable
from pathlib import Path

import streamlit as st

from circuits.core.devices import choose_device, describe_device
from circuits.core.progress import Progress
from circuits.dashboard import address, frame
from circuits.dashboard.jobs import compute
from circuits.dashboard.store import MODELS
from circuits.dashboard.text import literal, sentence
from circuits.models.loading import is_at_hand, load, open_weights
from circuits.models.model import Model, Weights
from circuits.models.presets import TOY


def require_model() -> Model:
    """The loaded model. Stops the page, saying why, if there is none yet."""
    name, device, dtype = _request()

    def work(progress: Progress) -> Model:
        progress("Loading the model", 0.0)
        gc.collect()  # an evicted model is held by reference cycles until then
        return load(name, device=device, dtype=dtype, progress=progress)

    model = compute((name, device, dtype, _stamp(name)), work, store=MODELS)
    for note in model.notes:
        st.warning(sentence(note))
    return model


def require_weights() -> Weights:
    """Enough of the model for scores and graphs: its files, where we can read them."""
    name, device, dtype = _request()

    key = name, device, dtype, _stamp(name)

    def work(progress: Progress) -> Weights | None:
        progress("Reading the weights", 0.0)
        weights = open_weights(name, device=device, progress=progress)
        if not isinstance(weights, Model) and weights.fingerprint:  # slow, so read with progress
            return weights
        MODELS.start(key, lambda _: weights)  # only that store may hold a whole model
        return None

    files = compute(("files", key), work) if dtype == "float32" else None
    return files or require_model()


def model_key(weights: Weights) -> Hashable:
    """The part of a result's key that says which model it is from."""
    return weights.name, weights.fingerprint, weights.arch, str(weights.device)


def show_architecture(weights: Weights) -> None:
    arch = weights.arch
    groups = f" in {arch.n_kv_heads} groups" if arch.n_kv_heads != arch.n_heads else ""
    norm = {"layer": "LayerNorm", "rms": "RMSNorm", "none": "no norm"}[arch.norm]
    with st.container(border=True):
        st.markdown(
            f"{literal(weights.name)} is ready, on {describe_device(weights.device)}.  \n"
            f"**{arch.n_layers} layers of {arch.n_heads} heads**{groups}, and {arch.n_edges:,} "
            f"edges between them. Residual width {arch.d_model:,}, head width {arch.d_head}, "
            f"context {arch.n_ctx:,}, {arch.positions} positions, {norm}."
        )
        with st.container(horizontal=True):
            frame.link("scores", "See its scores")
            frame.link("graph", "Draw its graph")


def _request() -> tuple[str, str, str]:
    name = address.get("model")
    if not name:
        st.info("This page needs a model.")
        frame.link("app.py", "Choose a model")
        st.stop()
    device = choose_device(address.get("device"))
    frame.show_device(describe_device(device))
    if not address.may_download(name) and not is_at_hand(name):
        st.info(f"{literal(name)} is not on this machine yet.")
        action = "Train it (about half a minute)" if name == TOY else "Download it"
        st.button(action, type="primary", on_click=address.allow_download, args=(name,))
        st.stop()
    return name, str(device), address.option("dtype", ["float32", "bfloat16"])


def _stamp(name: str) -> Hashable:
    """Changes when a local model's files do, so that new weights are never served old numbers."""
    try:
        path = Path(name).expanduser()
        return tuple(file.stat().st_mtime_ns for file in [path, *sorted(path.glob("*.*"))])
    except (OSError, ValueError, RuntimeError):  # not a path: a hub name
        return None
