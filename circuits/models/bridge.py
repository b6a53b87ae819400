"""Reads a `TransformerBridge`, which gives every family's modules the same names."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.sources import build_bridge_from_module

from circuits.core.errors import InputError, UnsupportedModelError, first_line
from circuits.engine.weights import Rotary
from circuits.models.architecture import Architecture, read_architecture
from circuits.models.assembly import Parts, Rotaries, fingerprint, module_rotaries
from circuits.models.certify import PROBE_LENGTH, Listener, certify, in_float32, unsupported
from circuits.models.families import LAYOUTS
from circuits.models.model import Model
from circuits.models.modules import config_of
from circuits.models.placement import Placement
from circuits.models.vocabulary import Vocabulary


def wrap(name: str, model: Any) -> Any:
    """A bridge around a Hugging Face model of our own, which it changes in place."""
    try:
        return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    except Exception as error:  # its adapters raise whatever a missing module leads to
        raise unsupported(name, f"TransformerLens cannot run it ({first_line(error)})") from error


def from_bridge(name: str, bridge: Any, vocabulary: Vocabulary) -> Model:
    """Takes the bridge over, and certifies our engine on it."""
    bridge.eval().requires_grad_(False)
    try:
        arch, rotaries = _architecture(name, bridge)
        parts = Parts(arch, partial(_has, bridge), partial(_tensor, bridge), rotaries)
        network = parts.network()
        table, check = (
            network.embedding.tokens,
            partial(certify, name, partial(_run, bridge), network),
        )
        placement = Placement((table.device,), table.dtype, stream=False)
        model = Model(
            name, arch, placement, fingerprint(name, parts), vocabulary, network, rotaries, check
        )
        model.certify_length(min(PROBE_LENGTH, arch.context))
    except (InputError, torch.OutOfMemoryError):
        raise
    except (LookupError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = f"its layers are not plain attention and MLP blocks ({first_line(error)})"
        raise unsupported(name, reason) from error
    return model


def _run(bridge: Any, tokens: Tensor, listener: Listener) -> Tensor:
    heard = [("ln_final.hook_in", listener.enter_layer)]
    for layer in range(len(bridge.blocks)):
        heard.append((f"blocks.{layer}.hook_in", listener.enter_layer))
        heard.append((f"blocks.{layer}.attn.o.hook_in", listener.leave_heads))
    hooks = [(point, lambda x, hook, hear=hear: hear(x)) for point, hear in heard]
    names = ("embed", "pos_embed", "ln_final", "unembed")
    ends = [module for name, module in bridge.named_children() if name in names]
    with in_float32([*ends, *bridge.blocks]):
        return bridge.run_with_hooks(tokens, fwd_hooks=hooks)


def _architecture(name: str, bridge: Any) -> tuple[Architecture, Rotaries]:
    cfg = bridge.cfg
    if cfg.architecture == "TransformerLensNative":
        return _native_architecture(cfg), (_native_rotary(bridge),) * cfg.n_layers
    config = config_of(bridge.original_model.config)
    if config.get("scale_attn_weights") is False:
        raise UnsupportedModelError(
            f"{name} cannot be run: TransformerLens ignores scale_attn_weights=False, so our "
            "engine cannot be checked. Give its folder, or the transformers model."
        )
    arch = read_architecture(name, config)
    embed_scale = float(getattr(bridge.embed.original_component, "embed_scale", 1.0))
    arch = dataclasses.replace(arch, embed_scale=embed_scale)
    if arch.family not in LAYOUTS:
        arch = dataclasses.replace(
            arch,
            norm=_norm_kind(cfg),
            eps=cfg.eps,
            positions="learned" if _has(bridge, "pos_embed") else "rotary",
            parallel=cfg.parallel_attn_mlp,
            gain_offset=float(getattr(cfg, "rmsnorm_uses_offset", False)),
        )
    module = _module(bridge, "rotary_emb")
    if module is None and arch.family not in LAYOUTS:
        return arch, (None,) * arch.n_layers
    return arch, module_rotaries(arch, config, module)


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
        module = dict(module.named_children()).get(step)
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


def _native_rotary(bridge: Any) -> Rotary | None:
    if (native := getattr(bridge.original_model, "rotary", None)) is None:
        return None
    angles = torch.atan2(native.sin_cached[1], native.cos_cached[1])
    return Rotary(angles[::2].float(), interleaved=True)
