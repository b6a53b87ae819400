"""Loads a `.pth` file with TransformerLens's older names, such as `blocks.0.attn.W_Q`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from circuits.core.errors import InputError, first_line
from circuits.models import hub
from circuits.models.folders import read_json
from circuits.models.model import Model
from circuits.models.native import boot
from circuits.models.teaching_models import StateDictFile
from circuits.models.vocabulary import Vocabulary

_SIZES = ("n_layers", "n_heads", "d_model", "d_head", "n_ctx", "d_vocab")
_ARENA_SIZES = (2, 12, 768, 64, 2048, 50278)
# The course names GPT-NeoX-20B's tokenizer. Pythia has the same one, and is often already here.
_ARENA_TOKENIZER = "EleutherAI/pythia-70m"
# What a config may say that changes the model without changing any weight's shape.
_BEHAVIOUR = (
    *("attn_only", "d_mlp", "act_fn", "gated_mlp", "final_rms", "eps", "n_key_value_heads"),
    *("attention_dir", "use_attn_scale", "attn_scale", "attn_scores_soft_cap"),
    *("output_logits_soft_cap", "rotary_dim", "rotary_base"),
)
_UNSUPPORTED = ("use_local_attn", "scale_attn_by_inverse_layer_idx", "parallel_attn_mlp")


def load_state_dict(location: StateDictFile, device: torch.device, dtype: torch.dtype) -> Model:
    weights = _read(location)
    path = location.folder / "config.json"
    notes: list[str] = []
    config = read_json(path) if path.is_file() else _arena_config(location.name, weights, notes)
    settings = _settings(location.name, config)
    converted = _convert(location.name, weights, settings)
    vocabulary = _vocabulary(location, config.get("tokenizer_name"), settings["d_vocab"], notes)
    model = boot(location.name, settings, converted, vocabulary, device, dtype)
    model.notes = tuple(notes)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return model


def _read(location: StateDictFile) -> dict[str, Tensor]:
    try:
        weights = torch.load(location.weights, map_location="cpu", weights_only=True)
    except Exception:  # a damaged or refused pickle fails in many ways
        raise InputError(
            f"{location.name} is damaged, or holds objects other than tensors, which are never "
            "unpickled. Download it again, or save the model's state_dict() alone."
        ) from None
    tensors = isinstance(weights, dict) and all(isinstance(w, Tensor) for w in weights.values())
    if not tensors or not {"embed.W_E", "blocks.0.attn.W_Q"} <= set(weights):
        raise InputError(
            f"{location.name} is not a TransformerLens state dict, with tensors named like "
            "blocks.0.attn.W_Q. For a transformers model, give the folder of save_pretrained."
        )
    return weights


def _arena_config(name: str, weights: dict[str, Tensor], notes: list[str]) -> dict[str, Any]:
    """A file that comes with no config must be laid out as the ARENA course's model is."""
    ends = ("embed.W_E", "pos_embed.W_pos", "blocks.0.attn.W_Q")
    extra = any(".mlp." in key or "ln" in key or "rotary" in key for key in weights)
    if extra or [weights[key].ndim for key in ends if key in weights] != [2, 2, 3]:
        raise InputError(
            f"{name} is not laid out like the ARENA course's model, and its weights do not say "
            "how to run it. Put its TransformerLens settings in a config.json beside it."
        )
    n_layers = sum(key.endswith(".attn.W_Q") for key in weights)
    sizes = (n_layers, *weights[ends[2]].shape, len(weights[ends[1]]), len(weights[ends[0]]))
    if sizes != _ARENA_SIZES:
        notes.append(
            f"{name} has no config.json, so it is run as the ARENA course's model is: with "
            "shortformer positions and no norms. If that is wrong, put a config.json beside it."
        )
    return dict(zip(_SIZES, sizes, strict=True)) | {
        "attn_only": True,
        "normalization": None,
        "shortformer_pos": True,
        "tokenizer_name": _ARENA_TOKENIZER if sizes[-1] == _ARENA_SIZES[-1] else None,
    }


def _settings(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """From a repository's config.json, or from a `HookedTransformerConfig` saved as JSON."""
    norms = [config[key] for key in ("normalization", "normalization_type") if key in config]
    missing = [key for key in _SIZES if key not in config] + ([] if norms else ["normalization"])
    if missing:
        raise InputError(f"The config.json beside {name} lacks {', '.join(missing)}. Add that.")
    if used := [key for key in _UNSUPPORTED if config.get(key)]:
        raise InputError(f"{name} uses {used[0]}, which is not supported. Use another model.")
    positions = "shortformer" if config.get("shortformer_pos") else None
    positions = positions or config.get("positional_embedding_type", "standard")
    if positions == "rotary" or config.get("use_attn_scale") is False:
        raise InputError(
            f"{name} has rotary positions or unscaled attention, which TransformerLens no longer "
            "runs as it did when the file was saved. Use another model."
        )
    given = {key: config[key] for key in (*_SIZES, *_BEHAVIOUR) if config.get(key) is not None}
    return given | {"normalization_type": norms[0], "positional_embedding_type": positions}


def _convert(name: str, weights: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    try:
        return convert_tl_checkpoint(weights, TransformerBridgeConfig.from_dict(settings))
    except Exception as error:  # its config checks by assertion
        raise InputError(
            f"The weights of {name} do not match its settings ({first_line(error)}). "
            "Check its config.json."
        ) from error


def _vocabulary(
    location: StateDictFile, named: str | None, rows: int, notes: list[str]
) -> Vocabulary:
    """The tokenizer beside the weights, else the one that the config names."""
    if named is None or hub.has_tokenizer(location.folder):
        return Vocabulary.from_folder(location.folder, rows)
    try:
        return Vocabulary.from_folder(hub.locate_tokenizer(named), rows)
    except InputError as error:
        notes.append(
            f"{location.name} runs on token ids, with no start token, for want of its tokenizer. "
            f"Save one in {location.folder}. {error}"
        )
        return Vocabulary(None, rows)
