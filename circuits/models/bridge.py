"""Reads a `TransformerBridge`, which gives every family's modules the same names."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.sources import build_bridge_from_module

from circuits.core.errors import InputError, UnsupportedModelError, first_line
from circuits.engine.weights import ACTIVATIONS, Rotary
from circuits.models.architecture import Architecture, read_architecture
from circuits.models.assembly import Parts, fingerprint
from circuits.models.certify import certify
from circuits.models.families import LAYOUTS
from circuits.models.model import PROBE_LENGTH, Model
from circuits.models.vocabulary import Vocabulary


def wrap(name: str, model: Any) -> Any:
    """A bridge around a Hugging Face model of our own, which it changes in place."""
    try:
        return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    except Exception as error:  # its adapters raise whatever a missing module leads to
        raise _unsupported(name, f"TransformerLens cannot run it ({first_line(error)})") from error


def from_bridge(name: str, bridge: Any, vocabulary: Vocabulary) -> Model:
    """Takes the bridge over, and certifies our engine on it."""
    bridge.eval().requires_grad_(False)
    try:
        arch = _architecture(name, bridge)
        parts = Parts(arch, partial(_has, bridge), partial(_tensor, bridge), _rotary(bridge))
        network = parts.network()
        if any(block.mlp for block in network.blocks) and arch.activation not in ACTIVATIONS:
            raise LookupError(f"its activation is {arch.activation}")
        device = network.embedding.tokens.device
        check = partial(certify, name, bridge, network)
        model = Model(name, arch, device, fingerprint(name, parts), vocabulary, network, check)
        model.certify_length(min(PROBE_LENGTH, arch.n_ctx))
    except (InputError, torch.OutOfMemoryError):
        raise
    except (LookupError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = f"its layers are not plain attention and MLP blocks ({first_line(error)})"
        raise _unsupported(name, reason) from error
    return model


def _unsupported(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} cannot be analysed: {reason}. Use one of these families: {', '.join(LAYOUTS)}."
    )


def _architecture(name: str, bridge: Any) -> Architecture:
    cfg = bridge.cfg
    if cfg.architecture == "TransformerLensNative":
        return _native_architecture(cfg)
    config = bridge.original_model.config.to_dict()
    if config.get("scale_attn_weights") is False:
        raise UnsupportedModelError(
            f"{name} cannot be run: TransformerLens ignores scale_attn_weights=False, so our "
            "engine cannot be checked. Its scores still work, from its folder."
        )
    arch = read_architecture(name, config)
    embed_scale = float(getattr(bridge.embed.original_component, "embed_scale", 1.0))
    arch = dataclasses.replace(arch, embed_scale=embed_scale)
    if arch.family in LAYOUTS:
        return arch
    return dataclasses.replace(
        arch,
        norm=_norm_kind(cfg),
        eps=cfg.eps,
        positions="learned" if _has(bridge, "pos_embed") else "rotary",
        parallel=cfg.parallel_attn_mlp,
        gain_offset=float(getattr(cfg, "rmsnorm_uses_offset", False)),
    )


def _native_architecture(cfg: Any) -> Architecture:
    divisor = cfg.attn_scale if cfg.use_attn_scale and cfg.attn_scale > 0 else math.sqrt(cfg.d_head)
    positions = cfg.positional_embedding_type
    return Architecture(
        family="native",
        n_layers=cfg.n_layers,
        n_heads=cfg.n_heads,
        n_kv_heads=cfg.n_key_value_heads or cfg.n_heads,
        d_model=cfg.d_model,
        d_head=cfg.d_head,
        d_vocab=cfg.d_vocab,
        n_ctx=cfg.n_ctx,
        norm=_norm_kind(cfg),
        eps=cfg.eps,
        positions="learned" if positions == "standard" else positions,
        activation=(cfg.act_fn or "gelu").lower(),
        scales=(1 / divisor,) * cfg.n_layers,
        windows=(None,) * cfg.n_layers,
        cap=cfg.attn_scores_soft_cap if cfg.attn_scores_soft_cap > 0 else None,
        final_cap=cfg.output_logits_soft_cap if cfg.output_logits_soft_cap > 0 else None,
    )


def _norm_kind(cfg: Any) -> Literal["layer", "rms", "none"]:
    if cfg.normalization_type is None:
        return "none"
    return "rms" if cfg.normalization_type.upper().startswith("RMS") else "layer"


def _module(bridge: Any, name: str) -> nn.Module | None:
    """The model's own module behind one of the bridge's names."""
    module = bridge
    for step in name.split("."):
        module = module._modules.get(step)
        if module is None:
            return None
    return module.original_component


def _has(bridge: Any, name: str) -> bool:
    return not isinstance(_module(bridge, name), nn.Identity | None)


def _tensor(bridge: Any, name: str, kind: str) -> Tensor | None:
    module = _module(bridge, name)
    tensor = getattr(module, kind, None)
    if tensor is None:
        return None
    transposed = kind == "weight" and type(module).__name__ == "Conv1D"
    return tensor.data.T if transposed else tensor.data


def _rotary(bridge: Any) -> Rotary | None:
    native = getattr(bridge.original_model, "rotary", None)
    if native is not None:
        angles = torch.atan2(native.sin_cached[1], native.cos_cached[1])
        return Rotary(angles[::2].float(), interleaved=True)
    module: Any = _module(bridge, "rotary_emb")
    if module is None:
        return None
    return Rotary(module.inv_freq.float().clone(), float(module.attention_scaling))
