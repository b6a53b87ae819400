"""Loads a whole model, from a folder or from an object in memory."""

import copy
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from circuits.core.cache import cached
from circuits.core.errors import InputError, NotEnoughMemoryError, UnsupportedModelError, first_line
from circuits.models import native
from circuits.models.architecture import check_supported
from circuits.models.assembly import fingerprint
from circuits.models.certify import PROBE_LENGTH, check_in_range
from circuits.models.checkpoint import Checkpoint, open_checkpoint
from circuits.models.folders import MERGE_ADVICE, Location, read_config, weight_files
from circuits.models.hub import find_local
from circuits.models.memory import check_free, is_out_of_memory
from circuits.models.model import Model
from circuits.models.modules import blaming_hooks, certified_parts, config_of, using_transformers
from circuits.models.placement import Placement, fit, place, spread
from circuits.models.state_dicts import load_state_dict
from circuits.models.teaching_models import StateDictFile
from circuits.models.tensor_files import read_headers
from circuits.models.tensor_names import UnrecognisedError, bare_key
from circuits.models.twin import certify_config
from circuits.models.vocabulary import Vocabulary

_LAYER = re.compile(r"([^0-9]+)\.([0-9]+)\.")  # the stack of layers, and the number in it


def load_folder(location: Location, placement: Placement) -> Model:
    home, dtype = placement.built_on, placement.dtype
    if isinstance(location, StateDictFile):
        with using_transformers():
            return _placed(load_state_dict(location, home, dtype), placement)
    config = read_config(location)
    if config.get("format") == native.FORMAT:
        with using_transformers():
            return _placed(native.load_native(location, home, dtype), placement)
    if checkpoint := open_checkpoint(location, placement, to_run=True):
        return from_checkpoint(checkpoint)
    check_supported(location.name, config)
    _check_fits(location, placement)
    certify_config(location.name, config)
    with using_transformers():
        module = _read_module(location, dtype).to(home)
        vocabulary = Vocabulary.from_folder(location.folder, _embedding_rows(module))
        return _from_module(location.name, module, vocabulary, placement)


def from_checkpoint(checkpoint: Checkpoint) -> Model:
    """Its twin has been certified, so the model's own library never builds it."""
    name, arch = checkpoint.name, checkpoint.arch
    sizes = checkpoint.n_parameters, checkpoint.stored_bytes, arch.n_layers
    placement, widened = fit(name, checkpoint.placement, *sizes)
    mark, network = checkpoint.fingerprint, place(checkpoint.parts, placement, widened)

    def probe() -> dict[str, Any]:
        check_in_range(name, network, min(PROBE_LENGTH, arch.context))
        return {}

    cached(["in range", mark, repr(arch)], probe)
    with using_transformers():
        return Model(
            name, arch, placement, mark, checkpoint.vocabulary, network, checkpoint.rotaries
        )


def load_object(module: Any, tokenizer: Any, placement: Placement) -> Model:
    """Works on a copy, so the caller's model keeps its mode, type and weights."""
    from transformers import PreTrainedModel

    if placement.stream:
        raise InputError(
            "Only a checkpoint's files can be streamed. Save the model, and give its folder."
        )
    if isinstance(module, nn.Module) and any("lora_" in key for key in module.state_dict()):
        raise InputError(f"This model has an unmerged adapter (LoRA). {MERGE_ADVICE}")
    if not isinstance(module, PreTrainedModel):
        return _load_bridge(module, tokenizer, placement)
    name, rows = module.name_or_path or type(module).__name__, _embedding_rows(module)
    check_supported(name, config_of(module.config))
    if module.get_output_embeddings() is None:
        raise InputError(f"{name} has no output layer. Load it with AutoModelForCausalLM.")
    home = find_local(module.name_or_path) if tokenizer is None and module.name_or_path else None
    with using_transformers():
        tokenizer = Vocabulary.from_folder(home.folder, rows).tokenizer if home else tokenizer
        vocabulary = Vocabulary(tokenizer, rows, ends=_ends_of(module))
        copied = _cast(copy.deepcopy(module).to(placement.built_on), placement.dtype)
        copied.set_attn_implementation("eager")
        return _from_module(home.name if home else name, copied, vocabulary, placement)


def _load_bridge(given: Any, tokenizer: Any, placement: Placement) -> Model:
    from transformer_lens.model_bridge import TransformerBridge

    from circuits.models.bridge import from_bridge

    if not isinstance(given, TransformerBridge):
        raise InputError(
            f"A {type(given).__name__} is not a model. Give a hub name, a folder, a transformers "
            "model or a TransformerBridge."
        )
    name, rows = str(given.cfg.model_name), given.cfg.d_vocab
    with using_transformers():
        bridge = copy.deepcopy(given).to(placement.built_on, print_details=False)
        _cast(bridge, placement.dtype).reset_hooks(including_permanent=True)
        # Where a tokenizer was made without a start token, TransformerLens makes one up.
        own = bridge.tokenizer
        has_start = tokenizer is not None or bool(
            own is not None and own.init_kwargs.get("bos_token")
        )
        ends = _ends_of(bridge.original_model)
        vocabulary = Vocabulary(own if tokenizer is None else tokenizer, rows, has_start, ends)
        return _placed(from_bridge(name, bridge, vocabulary), placement)


def _from_module(name: str, module: Any, vocabulary: Vocabulary, placement: Placement) -> Model:
    """A family that we do not list is read through TransformerLens, which names its modules."""
    with blaming_hooks(name, module):
        try:
            parts = certified_parts(name, module)
        except UnrecognisedError:
            from circuits.models.bridge import from_bridge, wrap

            return _placed(from_bridge(name, wrap(name, module), vocabulary), placement)
    certify_config(name, config_of(module.config))  # the twin passes its window, as no probe does
    weights = fingerprint(name, parts), vocabulary, parts.network(), tuple(parts.rotaries)
    return _placed(Model(name, parts.arch, placement, *weights), placement)


def _placed(model: Model, placement: Placement) -> Model:
    """For a model that was built whole, and so is never streamed."""
    model.placement = replace(placement, stream=False)
    if len(placement.devices) > 1:
        model.network = spread(model.network, placement.devices)
    return model


def _cast(module: Any, dtype: torch.dtype) -> Any:
    for parameter in module.parameters():  # buffers, such as rotary frequencies, stay exact
        parameter.data = parameter.data.to(dtype)
    return module


def _ends_of(module: Any) -> Any:
    return getattr(getattr(module, "generation_config", None), "eos_token_id", None)


def _embedding_rows(module: Any) -> int:
    return len(module.get_input_embeddings().weight)


def _check_fits(location: Location, placement: Placement) -> None:
    """For a model that its own library must build, which it does on the host."""
    files, dtype = weight_files(location), placement.dtype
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
    remedy = "Only safetensors files of a listed family, with no other tensors, can be streamed."
    if placement.stream:
        raise InputError(f"{location.name} cannot be streamed. {remedy}")
    remedy += " The dtype bfloat16 needs half." * (dtype == torch.float32)
    for device in {torch.device("cpu"), placement.built_on}:
        check_free(needed, device, location.name, remedy)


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
