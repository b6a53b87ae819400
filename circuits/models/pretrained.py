"""Loads a whole model, from a folder or from an object in memory."""

import copy
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from circuits.core.errors import (
    InputError,
    NotEnoughMemoryError,
    UnsupportedModelError,
    check_choice,
    first_line,
)
from circuits.models import native
from circuits.models.architecture import check_supported
from circuits.models.checkpoint import bare_key, read_headers
from circuits.models.folders import MERGE_ADVICE, Location, read_config, weight_files
from circuits.models.hub import find_local
from circuits.models.memory import check_memory, is_out_of_memory
from circuits.models.model import Model
from circuits.models.state_dicts import load_state_dict
from circuits.models.teaching import StateDictFile
from circuits.models.vocabulary import Vocabulary

_LAYER = re.compile(r"([^0-9]+)\.([0-9]+)\.")  # the stack of layers, and the number in it
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def choose_dtype(name: str | torch.dtype) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return DTYPES[name]


def load_folder(location: Location, device: torch.device, dtype: torch.dtype) -> Model:
    if isinstance(location, StateDictFile):
        return load_state_dict(location, device, dtype)
    config = read_config(location)
    if config.get("format") == native.FORMAT:
        with _quiet_transformers():
            return native.load_native(location, device, dtype)
    check_supported(location.name, config)
    _check_fits(location, device, dtype)
    # These take seconds to import, so what can be refused without them is refused first.
    from circuits.models.bridge import from_bridge, wrap

    with _quiet_transformers():
        module = _read_module(location, dtype).to(device)
        vocabulary = Vocabulary.from_folder(location.folder, _embedding_rows(module))
        return from_bridge(location.name, wrap(location.name, module), vocabulary)


def load_object(module: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> Model:
    """Works on a copy, so the caller's model keeps its mode, type and weights."""
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import PreTrainedModel

    from circuits.models.bridge import from_bridge, wrap

    if isinstance(module, nn.Module) and any("lora_" in key for key in module.state_dict()):
        raise InputError(f"This model has an unmerged adapter (LoRA). {MERGE_ADVICE}")
    if isinstance(module, TransformerBridge):
        name, rows = str(module.cfg.model_name), module.cfg.d_vocab
        bridge = _cast(copy.deepcopy(module).to(device, print_details=False), dtype)
        bridge.reset_hooks(including_permanent=True)
        # Where a tokenizer was made without a start token, TransformerLens makes one up.
        own = bridge.tokenizer
        has_start = tokenizer is not None or bool(
            own is not None and own.init_kwargs.get("bos_token")
        )
        vocabulary = Vocabulary(own if tokenizer is None else tokenizer, rows, has_start)
        return from_bridge(name, bridge, vocabulary)
    if not isinstance(module, PreTrainedModel):
        raise InputError(
            f"A {type(module).__name__} is not a model. Give a hub name, a folder, a transformers "
            "model or a TransformerBridge."
        )
    name, rows = module.name_or_path or type(module).__name__, _embedding_rows(module)
    check_supported(name, module.config.to_dict())
    if module.get_output_embeddings() is None:
        raise InputError(f"{name} has no output layer. Load it with AutoModelForCausalLM.")
    home = find_local(module.name_or_path) if tokenizer is None else None
    with _quiet_transformers():
        vocabulary = (
            Vocabulary.from_folder(home.folder, rows) if home else Vocabulary(tokenizer, rows)
        )
        copied = _cast(copy.deepcopy(module).to(device), dtype)
        copied.set_attn_implementation("eager")
        return from_bridge(home.name if home else name, wrap(name, copied), vocabulary)


def _cast(module: Any, dtype: torch.dtype) -> Any:
    for parameter in module.parameters():  # buffers, such as rotary frequencies, stay exact
        parameter.data = parameter.data.to(dtype)
    return module


def _embedding_rows(module: Any) -> int:
    return len(module.get_input_embeddings().weight)


def _check_fits(location: Location, device: torch.device, dtype: torch.dtype) -> None:
    files = weight_files(location)
    if files[0].suffix == ".safetensors":
        headers = read_headers(files)
        if any(
            len(shape) == 2 and kind not in ("F64", "F32", "F16", "BF16")
            for _, shape, kind in headers.values()
        ):
            raise UnsupportedModelError(
                f"{location.name} cannot be analysed: its weights are quantised. "
                "Use the checkpoint in float32, bfloat16 or float16."
            )
        needed = sum(math.prod(shape) for _, shape, _ in headers.values()) * dtype.itemsize
    else:  # a pickle does not say its type without being read: this is a lower bound
        needed = sum(file.stat().st_size for file in files) * dtype.itemsize // 4
    halve = "The dtype bfloat16 needs half. " if dtype == torch.float32 else ""
    check_memory(
        needed, device, location.name, f"{halve}Scores and graphs work without loading it."
    )


def _read_module(location: Location, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            location.folder,
            dtype=dtype,
            attn_implementation="eager",
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they reach the report, and our message
        )
    except Exception as error:  # configs, pickles and safetensors each fail in their own way
        if is_out_of_memory(error):
            raise NotEnoughMemoryError(
                f"{location.name} ran out of memory while it was loaded. Free some, or use the "
                "dtype bfloat16, which needs half."
            ) from error
        raise InputError(
            f"{location.name} cannot be loaded as a decoder-only language model: "
            f"{first_line(error)} Save or download it again, or use another model."
        ) from error
    # transformers would fill these with random numbers.
    missing = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if missing:
        raise InputError(
            f"{location.name} is missing weights, or holds them in another shape than its config "
            f"says: {', '.join(missing[:3])}{', …' * (len(missing) > 3)}. "
            "Save or download it again."
        )
    _check_no_layer_is_dropped(location.name, module, report["unexpected_keys"])
    return module


def _check_no_layer_is_dropped(name: str, module: Any, unused: Iterable[str]) -> None:
    """transformers builds as many layers as the config says, and ignores the weights of others."""
    built = {
        match.groups() for key in module.state_dict() if (match := _LAYER.match(bare_key(key)))
    }
    stacks = {stack for stack, _ in built}
    for key in sorted(unused):
        match = _LAYER.match(bare_key(key))
        if match and match[1] in stacks and match.groups() not in built:
            raise InputError(
                f"{name} holds weights for more layers than its config.json says, such as {key}. "
                "Correct the number of layers there, or save or download the model again."
            )


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """We report progress and faults ourselves."""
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
