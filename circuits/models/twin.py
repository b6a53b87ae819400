"""Certifies a config before any of its weights are fetched, on a tiny twin with random ones.

The twin keeps the number of layers, the width of a head and every setting that changes the
arithmetic. It has fewer heads, neurons, experts and tokens, and a window that the probe passes.
"""

import json
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from circuits.core.cache import Entry, cached
from circuits.core.errors import NotEnoughMemoryError, UnsupportedModelError, first_line
from circuits.engine.weights import Rotary
from circuits.models.architecture import Config, check_supported, read_architecture, text_config
from circuits.models.assembly import Rotaries
from circuits.models.memory import is_out_of_memory
from circuits.models.modules import certified_parts, config_of, using_transformers
from circuits.models.tensor_names import UnrecognisedError
from circuits.models.vocabulary import Vocabulary

_TOKENS = 64
_SMALLER = {
    "vocab_size": _TOKENS,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim"), 16),
    **dict.fromkeys(("num_local_experts", "num_experts"), 4),
    "num_experts_per_tok": 2,
    **dict.fromkeys(("sliding_window", "window_size"), 5),
}
_LARGEST = 200_000_000  # parameters, in a family whose sizes go by names that we do not know


class Certified(NamedTuple):
    config: Config  # with the library's defaults filled in
    rotaries: Rotaries


def certify_config(name: str, config: Config) -> Certified | None:
    """Refuses a model that we cannot run. None means that only its own weights can tell."""
    check_supported(name, config)
    if "model_type" not in (config := text_config(config)):
        return None
    entry = cached(["twin", config, version("transformers")], lambda: _certify(name, config))
    if not entry:
        return None
    rotaries = tuple(each and Rotary(**each) for each in entry["rotaries"])
    return Certified(json.loads(entry["config"]), rotaries)


def _certify(name: str, config: Config) -> Entry:
    with using_transformers():
        complete = config_of(_config_object(name, config))
        if (twin := _build(name, complete)) is None:
            return {}
        try:
            parts = certified_parts(name, twin)
        except UnrecognisedError:
            from circuits.models.bridge import from_bridge, wrap

            from_bridge(name, wrap(name, twin), Vocabulary(None, _TOKENS))
            return {}
    rotaries = [each and vars(each) for each in parts.rotaries]
    return {"config": json.dumps(complete), "rotaries": rotaries}


def _config_object(name: str, config: Config) -> Any:
    from transformers import CONFIG_MAPPING

    family = str(config.get("model_type"))
    if family not in CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"{name} cannot be analysed: this version of transformers does not know its "
            f"model_type, {family}, and we run no code from a model. Upgrade transformers, or "
            "use another model."
        )
    try:
        return CONFIG_MAPPING[family].from_dict(json.loads(json.dumps(config)))
    except Exception as error:  # each family checks its settings in its own way
        raise UnsupportedModelError(
            f"transformers does not accept the config.json of {name}: "
            f"{first_line(error.__cause__ or error)} Correct it, or download the model again."
        ) from error


def _build(name: str, config: Config) -> Any:
    from transformers import AutoModelForCausalLM

    small = _shrunk(name, config)
    try:
        settings = _config_object(name, small)
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(settings).num_parameters() > _LARGEST:
                return None
        twin = AutoModelForCausalLM.from_config(
            settings, attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
        )
        generator = torch.Generator().manual_seed(0)
        for parameter in twin.eval().parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            matrix = parameter.ndim > 1
            parameter.data = noise / noise.shape[-1] ** 0.5 if matrix else parameter + 0.3 * noise
        twin(torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except Exception as error:  # our shrinking may be at fault, so this refuses nothing
        if is_out_of_memory(error):  # which says nothing of the config, and must not be cached
            raise NotEnoughMemoryError(
                f"Memory ran out while {name} was checked. Free some."
            ) from error
        return None
    return twin


def _shrunk(name: str, config: Config) -> Config:
    arch = read_architecture(name, config)
    grouped = arch.n_kv_heads < arch.n_heads
    heads = 4 if grouped else 2
    width = heads * (arch.d_head if arch.d_model // arch.n_heads == arch.d_head else 8)
    smaller = _SMALLER | {"num_key_value_heads": 2 if grouped else heads}
    smaller |= dict.fromkeys(("num_attention_heads", "n_head", "num_heads"), heads)
    smaller |= dict.fromkeys(("hidden_size", "n_embd", "word_embed_proj_dim"), width)
    unused = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return {**config, **unused} | {key: size for key, size in smaller.items() if config.get(key)}
