"""Assembles the engine's weights from named tensors, whether a model's or a checkpoint's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

import torch
import xxhash
from torch import Tensor

from circuits.core.errors import InputError
from circuits.engine.loop import Network
from circuits.engine.weights import (
    ACTIVATIONS,
    MLP,
    Attention,
    Block,
    Embedding,
    FeedForward,
    Linear,
    Mixture,
    Norm,
    Rotary,
    Unembedding,
    named_values,
    widen,
)
from circuits.models.architecture import Architecture, Config, rope_settings

Rotaries = tuple[Rotary | None, ...]


@dataclass(frozen=True)
class Parts:
    """Modules go by TransformerLens's names, such as `blocks.0.attn.q`.

    `tensor(module, "weight" or "bias")` gives matrices as (out, in), and None for what is absent.
    """

    arch: Architecture
    has: Callable[[str], bool]
    tensor: Callable[[str, str], Tensor | None]
    rotaries: Sequence[Rotary | None]  # by layer

    def network(self) -> Network:
        blocks = tuple(self.block(layer) for layer in range(self.arch.n_layers))
        return Network(self.embedding(), blocks, self.unembedding())

    def each(self) -> Iterator[Embedding | Block | Unembedding]:
        """The whole model, holding one part at a time."""
        yield self.embedding()
        yield from map(self.block, range(self.arch.n_layers))
        yield self.unembedding()

    def embedding(self) -> Embedding:
        positions = self._positions() if self.arch.positions == "learned" else None
        return Embedding(self._linear("embed").weight, positions, self.arch.embed_scale)

    def unembedding(self) -> Unembedding:
        return Unembedding(self._norm("ln_final"), self._linear("unembed"), self.arch.final_cap)

    def block(self, layer: int) -> Block:
        return Block(self.attention(layer), self._mlp(f"blocks.{layer}"))

    def attention(self, layer: int) -> Attention:
        arch, block = self.arch, f"blocks.{layer}"
        q, k, v, o = (self._linear(f"{block}.attn.{letter}") for letter in "qkvo")
        return Attention(
            self._norm(f"{block}.ln1"),
            q,
            k,
            v,
            o,
            n_heads=arch.n_heads,
            scale=arch.scales[layer],
            q_norm=self._norm(f"{block}.attn.q_norm"),
            k_norm=self._norm(f"{block}.attn.k_norm"),
            post_norm=self._norm(f"{block}.ln1_post"),
            rotary=self.rotaries[layer],
            positions=self._positions() if arch.positions == "shortformer" else None,
            cap=arch.cap,
            window=arch.windows[layer],
        )

    def _mlp(self, block: str) -> FeedForward | None:
        arch, mlp = self.arch, f"{block}.mlp"
        shares_norm = arch.parallel and not self.has(f"{block}.ln2")
        norm = self._norm(f"{block}.ln1" if shares_norm else f"{block}.ln2")
        if self.has(f"{mlp}.router"):
            names = (f"{mlp}.experts.{number}" for number in count())
            experts = tuple(map(self._dense, takewhile(lambda x: self.has(f"{x}.out"), names)))
            router = self._linear(f"{mlp}.router")
            return Mixture(norm, router, experts, arch.experts_per_token, arch.experts_normalised)
        if not self.has(f"{mlp}.out"):
            return None
        post_norm = self._norm(f"{block}.ln2_post")
        return replace(self._dense(mlp), norm=norm, post_norm=post_norm, parallel=arch.parallel)

    def _dense(self, mlp: str) -> MLP:
        if self.arch.activation not in ACTIVATIONS:
            raise LookupError(f"its activation is {self.arch.activation}")
        return MLP(
            Norm(),
            up=self._linear(f"{mlp}.in"),
            down=self._linear(f"{mlp}.out"),
            activation=self.arch.activation,
            gate=self._linear(f"{mlp}.gate") if self.has(f"{mlp}.gate") else None,
            hidden_norm=self._norm(f"{mlp}.ln"),
        )

    def _positions(self) -> Tensor:
        return widen(self._linear("pos_embed").weight[self.arch.position_offset :])

    def _linear(self, module: str) -> Linear:
        weight = self.tensor(module, "weight")
        if weight is None:
            raise LookupError(f"it has no {module}")
        return Linear(weight, self._bias(module))

    def _norm(self, module: str) -> Norm:
        if not self.has(module):
            return Norm()
        gain = self.tensor(module, "weight")
        gain = None if gain is None else widen(gain) + self.arch.gain_offset
        return Norm(self.arch.norm, gain, self._bias(module), self.arch.eps)

    def _bias(self, module: str) -> Tensor | None:
        # TransformerLens fills in zeros where a checkpoint has no bias: treat both alike.
        bias = self.tensor(module, "bias")
        return widen(bias) if bias is not None and bias.any() else None


def fingerprint(name: str, parts: Parts) -> str:
    """A hash of every weight's float32 value: the same from a loaded model and from its files."""
    digest = xxhash.xxh3_128()
    for index, part in enumerate(parts.each()):
        for label, value in named_values(part):
            if not isinstance(value, Tensor) or "rotary" in label:
                continue
            # GPT-2 stores matrices transposed, and both sources keep that for all but q, k, v.
            split = label.endswith(("q.weight", "k.weight", "v.weight"))
            transposed = value.ndim == 2 and value.stride(0) == 1 and not split
            digest.update(f"{index} {label} {tuple(value.shape)} {transposed}".encode())
            for rows in (value.T if transposed else value).split(1024):
                rows = rows.to("cpu", torch.float32).contiguous()
                if not rows.sum().isfinite():
                    inside = 0 < index <= parts.arch.n_layers
                    where = f"layer {index - 1}" if inside else type(part).__name__.lower()
                    raise InputError(
                        f"{name} has NaN or infinite weights ({where}, {label}). The checkpoint "
                        "is damaged or its training diverged: download it again, or use another."
                    )
                digest.update(rows.numpy().data)
    return digest.hexdigest()


def plain_rotaries(arch: Architecture, config: Config) -> Rotaries:
    """From a config that scales no frequency."""
    if arch.positions != "rotary":
        return (None,) * arch.n_layers
    rope = rope_settings(config)
    width = int(arch.d_head * rope["partial_rotary_factor"])
    if interleaved := arch.family == "gptj":
        width = config.get("rotary_dim") or arch.d_head
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    return (Rotary(frequencies, interleaved=interleaved),) * arch.n_layers


def module_rotaries(arch: Architecture, config: Config, module: Any) -> Rotaries:
    """From transformers' own rotary module, where there is one, so with any scaling that it has."""
    if module is None:
        return plain_rotaries(arch, config)

    def of_layer(layer: int) -> Rotary | None:
        turns = config.get("no_rope_layers")  # despite its name, 1 for a layer that has them
        if turns and not turns[layer]:
            return None
        kind = "" if hasattr(module, "inv_freq") else f"{config['layer_types'][layer]}_"
        # A long run may have left other frequencies in `inv_freq`.
        name = f"{kind}original_inv_freq" if arch.rope_switches else f"{kind}inv_freq"
        magnitude = float(getattr(module, f"{kind}attention_scaling"))
        return Rotary(getattr(module, name).float().clone(), magnitude)

    return tuple(map(of_layer, range(arch.n_layers)))
