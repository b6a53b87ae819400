"""How transformers may build a model, and how one in memory is read and certified."""

import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from circuits.core.devices import analysis_mode
from circuits.core.errors import UnsupportedModelError
from circuits.models.architecture import Config, read_architecture, text_config
from circuits.models.assembly import Parts, module_rotaries
from circuits.models.certify import PROBE_LENGTH, Listener, certify, in_float32, unsupported
from circuits.models.families import LAYOUTS
from circuits.models.tensor_names import TensorNames, UnrecognisedError, bare_key

_BUILDING = threading.RLock()


@contextmanager
def using_transformers() -> Iterator[None]:
    """Building changes their global state and draws random numbers. We report faults ourselves."""
    with _BUILDING, torch.random.fork_rng(devices=[]), analysis_mode():
        from transformers.utils import logging

        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def config_of(config: Any) -> Config:
    """A config object's settings, with the library's defaults filled in."""
    return text_config(json.loads(config.to_json_string(use_diff=False)))


def certified_parts(name: str, module: Any) -> Parts:
    """The module's own tensors. It raises `UnrecognisedError` unless its family is listed."""
    config = config_of(module.eval().requires_grad_(False).config)
    arch, tensors = read_architecture(name, config), module.state_dict()
    if arch.family not in LAYOUTS:
        raise UnrecognisedError
    names = TensorNames(arch, config, {key: tensor.shape for key, tensor in tensors.items()})
    layout, inside = LAYOUTS[arch.family], {bare_key(key): x for key, x in module.named_modules()}
    rotaries = module_rotaries(arch, config, inside.get("rotary_emb"))
    scale = float(getattr(module.get_input_embeddings(), "embed_scale", 1.0))
    parts = replace(
        names.parts(tensors.__getitem__, rotaries), arch=replace(arch, embed_scale=scale)
    )
    layers = list(inside[layout.layers])
    ends = [inside[end] for end in {*layout.ends.values(), "lm_head"} if end in inside]

    def run_theirs(tokens: Tensor, listener: Listener) -> Tensor:
        with in_float32([*ends, *layers]), ExitStack() as hooks:
            heard = [(x, listener.enter_layer) for x in (*layers, inside[layout.ends["ln_final"]])]
            heard += [
                (x.get_submodule(layout.block["attn.o"]), listener.leave_heads) for x in layers
            ]
            for part, hear in heard:
                hook = part.register_forward_pre_hook(lambda _, inputs, hear=hear: hear(inputs[0]))
                hooks.enter_context(hook)
            return module(tokens, use_cache=False).logits

    try:
        network = parts.network()
    except LookupError as error:
        raise unsupported(name, str(error)) from None
    certify(name, run_theirs, network, min(PROBE_LENGTH, arch.context))
    return parts


@contextmanager
def blaming_hooks(name: str, module: nn.Module) -> Iterator[None]:
    """If a model with its user's hooks fails the certification, they are the likely cause."""
    hooked = [
        key or "the whole model"
        for key, part in module.named_modules()
        for hook in _forward_hooks(part)
        if not str(getattr(hook, "__module__", "")).startswith("transformers.")
    ]
    try:
        yield
    except UnsupportedModelError as error:
        if not hooked:
            raise
        raise UnsupportedModelError(
            f"{name} has a forward hook on {hooked[0]}, and does not compute what its weights "
            "say. Analyses read only the weights, so remove the hook, or put its change into them."
        ) from error


def _forward_hooks(module: nn.Module) -> list[Any]:
    """torch has no public way to list them. Without these names, a refusal only names no cause."""
    tables = (getattr(module, name, {}) for name in ("_forward_hooks", "_forward_pre_hooks"))
    return [hook for table in tables for hook in table.values()]
