"""A model's shape and settings, read from its Hugging Face config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from circuits.core.errors import InputError, UnsupportedModelError
from circuits.core.parts import Edge, Node, all_heads, parse_head

Config = Mapping[str, Any]

MAX_TOKENS = 8192
_LAYER_NORM_FAMILIES = ("gpt2", "gpt_neo", "opt", "gpt_neox", "gptj", "phi")
_WITHOUT_WINDOWS = ("gpt2", "opt", "gpt_neox", "gptj", "phi", "llama", "olmo2", "olmoe")
_GEMMAS = ("gemma2", "gemma3_text")
_ENCODER_SUFFIXES = ("ForMaskedLM", "ForPreTraining", "ForConditionalGeneration")
_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "electra", "albert")


@dataclass(frozen=True)
class Architecture:
    family: str
    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    d_head: int
    d_vocab: int  # embedding rows, of which the tokenizer may use fewer
    n_ctx: int
    norm: Literal["layer", "rms", "none"]
    eps: float
    positions: Literal["learned", "rotary", "shortformer"]
    activation: str
    scales: tuple[float, ...]  # of q·k, by layer
    windows: tuple[int | None, ...]
    parallel: bool = False  # attention and MLP both read the layer's input
    gain_offset: float = 0.0  # Gemma stores each gain minus 1
    embed_scale: float = 1.0
    position_offset: int = 0  # OPT's position table starts at row 2
    cap: float | None = None
    final_cap: float | None = None
    rope_context: int | None = None  # the context before rotary scaling
    rope_switches: bool = False  # past that context, longrope turns every token differently
    experts_per_token: int = 0
    experts_normalised: bool = False

    @property
    def heads(self) -> list[Node]:
        return all_heads(self.n_layers, self.n_heads)

    @property
    def context(self) -> int:
        """The longest prompt that we run."""
        limits = self.n_ctx, MAX_TOKENS, self.rope_switches and self.rope_context
        return min(filter(None, limits))

    @property
    def context_reason(self) -> str:
        """To follow "takes at most N", where the config promises more."""
        if not (self.rope_switches and self.context == self.rope_context):
            return ""
        return (
            ", its original context: past that, longrope turns every token by other frequencies, "
            "so that a prompt's start would depend on its length"
        )

    @property
    def n_edges(self) -> int:
        return 3 * self.n_heads**2 * self.n_layers * (self.n_layers - 1) // 2

    def head(self, name: str | Node) -> Node:
        """The named head, checked against this model."""
        head = parse_head(name)
        if not (0 <= head.layer < self.n_layers and 0 <= head.index < self.n_heads):
            last = Node.head(self.n_layers - 1, self.n_heads - 1)
            raise InputError(f"This model has no head {head}. Its heads run from L0H0 to {last}.")
        return head

    def edge(self, name: str | Edge | tuple[str, str, str]) -> Edge:
        """An edge between two of this model's heads."""
        edge = Edge.parse(name)
        return Edge(self.head(edge.writer), self.head(edge.reader), edge.kind)


def setting(config: Config, *names: str, default: Any = None) -> Any:
    """The first of these keys that is set: families spell the same setting differently."""
    return next((config[name] for name in names if config.get(name) is not None), default)


def text_config(config: Config) -> Config:
    """The language model's part of a multimodal Gemma-3's config, and otherwise the whole."""
    if config.get("model_type") != "gemma3" or not isinstance(config.get("text_config"), dict):
        return config
    outer = {"tie_word_embeddings", "quantization_config"} & set(config)
    return config["text_config"] | {"model_type": "gemma3_text"} | {x: config[x] for x in outer}


def rope_settings(config: Config) -> dict[str, Any]:
    """The rotary settings in transformers 5's form, also from an older config."""
    neox = config.get("model_type") == "gpt_neox"
    given = setting(config, "rope_scaling", "rope_parameters", default={})
    return {
        "rope_theta": setting(config, "rope_theta", "rotary_emb_base", default=10_000.0),
        "partial_rotary_factor": setting(
            config, "partial_rotary_factor", "rotary_pct", default=0.25 if neox else 1.0
        ),
        "rope_type": given.get("type", "default"),
    } | given


def check_supported(name: str, config: Config) -> None:
    """Refuses, before any weights are fetched, what a config shows that we cannot analyse."""
    config = text_config(config)
    family = config.get("model_type")
    classes = config.get("architectures") or []
    reason = None
    if config.get("quantization_config") or config.get("quantization"):
        reason = "its weights are quantised. Use the checkpoint in float32, bfloat16 or float16"
    elif (
        config.get("is_encoder_decoder")
        or family in _ENCODERS
        or any(kind.endswith(_ENCODER_SUFFIXES) for kind in classes)
    ):
        reason = "it is an encoder, or has one. Use a decoder-only language model, such as gpt2"
    elif config.get("do_layer_norm_before") is False:
        reason = (
            "its norms come after the residual sum, as in OPT-350m, so one head's output does "
            "not reach later heads linearly. Use another size, such as OPT-125m"
        )
    elif setting(config, "word_embed_proj_dim") not in (None, config.get("hidden_size")):
        reason = "its embedding is narrower than its residual stream. Use another model"
    elif family in ("bloom", "mpt") or config.get("alibi"):
        reason = "ALiBi positions are not supported. Use a model with learned or rotary positions"
    elif config.get("clip_qkv") or config.get("use_bidirectional_attention"):
        reason = "clipped or bidirectional attention is not supported. Use another model"
    if reason:
        raise UnsupportedModelError(f"{name} cannot be analysed: {reason}.")


def read_architecture(name: str, config: Config) -> Architecture:
    """Families that we do not list are read as if Llama. The certification then tests that."""
    check_supported(name, config)
    config = text_config(config)
    family = str(config.get("model_type"))
    n_layers = setting(config, "num_hidden_layers", "n_layer", "num_layers")
    n_heads = setting(config, "num_attention_heads", "n_head", "num_heads")
    d_model = setting(config, "hidden_size", "n_embd")
    if not all(isinstance(size, int) and size > 0 for size in (n_layers, n_heads, d_model)):
        raise UnsupportedModelError(
            f"{name} cannot be analysed: its config names no layers of attention heads. "
            "Use a decoder-only transformer, such as gpt2."
        )
    d_head = setting(config, "head_dim", default=d_model // n_heads)
    rope = rope_settings(config)
    return Architecture(
        family=family,
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=setting(config, "num_key_value_heads", default=n_heads),
        d_model=d_model,
        d_head=d_head,
        d_vocab=setting(config, "vocab_size", default=0),
        n_ctx=setting(config, "max_position_embeddings", "n_positions", default=2048),
        norm="layer" if family in _LAYER_NORM_FAMILIES else "rms",
        eps=setting(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", default=1e-5),
        positions="learned" if family in ("gpt2", "gpt_neo", "opt") else "rotary",
        activation=setting(config, "hidden_activation", "hidden_act", "activation_function"),
        scales=tuple(_scale(config, d_head, layer) for layer in range(n_layers)),
        windows=tuple(_window(config, layer) for layer in range(n_layers)),
        parallel=bool(config.get("use_parallel_residual", family in ("gpt_neox", "gptj", "phi"))),
        gain_offset=float(family in _GEMMAS),
        embed_scale=math.sqrt(d_model) if family in _GEMMAS else 1.0,
        position_offset=2 if family == "opt" else 0,
        cap=config.get("attn_logit_softcapping"),
        final_cap=config.get("final_logit_softcapping"),
        rope_context=rope.get("original_max_position_embeddings"),
        rope_switches=rope["rope_type"] == "longrope",
        experts_per_token=setting(config, "num_experts_per_tok", default=0),
        experts_normalised=family == "mixtral" or bool(config.get("norm_topk_prob")),
    )


def _scale(config: Config, d_head: int, layer: int) -> float:
    unscaled = config.get("model_type") == "gpt_neo" or config.get("scale_attn_weights") is False
    scale = 1.0 if unscaled else setting(config, "query_pre_attn_scalar", default=d_head) ** -0.5
    return scale / (layer + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale


def _window(config: Config, layer: int) -> int | None:
    types = setting(config, "layer_types", "attention_layers")
    if config.get("model_type") in _WITHOUT_WINDOWS:  # whatever a converted config still says
        return None
    if types and types[layer] not in ("sliding_attention", "local"):
        return None
    return setting(config, "sliding_window", "window_size")
