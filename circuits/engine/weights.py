"""A decoder's weights, in one layout for every model family.

Matrices may be stored in bfloat16. They are widened where they are used, so all arithmetic is
done in the activations' type, float32.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuits.engine.products import linear


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    gelu = F.gelu if x.requires_grad else torch.ops.aten.gelu_
    return gelu(x, approximate=approximate)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda x: _gelu(x, "tanh")),
    "relu": lambda x: F.relu(x, inplace=not x.requires_grad),
    **dict.fromkeys(("silu", "swish"), lambda x: F.silu(x, inplace=not x.requires_grad)),
    **dict.fromkeys(("solu", "solu_ln"), lambda x: x * x.softmax(-1)),
}
"""They may overwrite their input, which is the largest array of a layer."""


@dataclass(frozen=True)
class Linear:
    weight: Float[Tensor, "out in"]
    bias: Float[Tensor, "out"] | None = None
    fast: bool = False

    def __call__(self, x: Float[Tensor, "... in"]) -> Float[Tensor, "... out"]:
        return linear(x, self.weight, self.bias, self.fast)

    def outputs(self, chosen: Tensor | slice) -> "Linear":
        """The map to only some of its outputs."""
        bias = None if self.bias is None else self.bias[chosen]
        return replace(self, weight=self.weight[chosen], bias=bias)


@dataclass(frozen=True)
class Norm:
    """`centre(x) / scale(x) * gain + bias`. The kind `none` passes its input through."""

    kind: Literal["layer", "rms", "none"] = "none"
    gain: Float[Tensor, "width"] | None = None
    bias: Float[Tensor, "width"] | None = None
    eps: float = 1e-5

    def centre(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        return x - x.mean(-1, keepdim=True) if self.kind == "layer" else x

    def scale(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... 1"]:
        return self.scale_from(self.centre(x).square().mean(-1, keepdim=True))

    def scale_from(self, mean_square: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        if self.kind == "none":
            return torch.ones_like(mean_square)
        return (mean_square + self.eps).sqrt()

    def amplify(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        return x if self.gain is None else x * self.gain

    def fold(self, weight: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        """The rows that read `x / scale(x)` as `weight`'s rows read the norm's output."""
        if self.kind != "layer" or self.gain is None:
            return self.centre(self.amplify(widen(weight)))
        rows = weight * self.gain
        return rows.sub_(rows.mean(-1, keepdim=True))  # a second copy would double the time

    def __call__(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        if self.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], self.gain, self.bias, self.eps)
        return x if self.kind == "none" else self.amplify(x / self.scale(x))


@dataclass(frozen=True)
class Rotary:
    """Turns the first `2 * len(frequencies)` dimensions of q and k by their position."""

    frequencies: Float[Tensor, "pair"]
    magnitude: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the two halves

    def __call__(
        self, x: Float[Tensor, "... d_head"], positions: Int[Tensor, "..."]
    ) -> Float[Tensor, "... d_head"]:
        """`positions` broadcasts against all but the last axis of `x`."""
        angles = positions[..., None].to(self.frequencies.dtype) * self.frequencies
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        pairs = len(self.frequencies)
        turned, kept = x[..., : 2 * pairs], x[..., 2 * pairs :]
        if self.interleaved:
            a, b = turned[..., 0::2], turned[..., 1::2]
            turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
            return torch.cat([turned, kept], -1)
        a, b = turned[..., :pairs], turned[..., pairs:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, kept], -1)


@dataclass(frozen=True)
class Attention:
    """One layer's heads. Under grouped queries `k` and `v` have fewer heads than `q`."""

    norm: Norm
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    n_heads: int
    scale: float  # multiplies q·k
    q_norm: Norm = Norm()  # over each head or over all of them, as its gain's width says
    k_norm: Norm = Norm()
    post_norm: Norm = Norm()  # an RMSNorm after the sum of heads
    rotary: Rotary | None = None
    positions: Float[Tensor, "context d_model"] | None = None  # shortformer: added to q and k only
    cap: float | None = None
    window: int | None = None  # a query sees this many tokens, itself included

    @property
    def d_head(self) -> int:
        return len(self.q.weight) // self.n_heads

    @property
    def n_kv_heads(self) -> int:
        return len(self.k.weight) // self.d_head

    def projection(self, kind: str) -> Linear:
        return {"Q": self.q, "K": self.k, "V": self.v}[kind]

    def inner_norm(self, kind: str) -> Norm:
        return {"Q": self.q_norm, "K": self.k_norm, "V": Norm()}[kind]

    def output_weights(self) -> Float[Tensor, "head d_head d_model"]:
        """`W_O` by head, with the gain of any norm after the sum of heads."""
        return self.post_norm.amplify(widen(self.o.weight).T).unflatten(0, (self.n_heads, -1))

    def in_fast_precision(self) -> "Attention":
        fast = {name: replace(getattr(self, name), fast=True) for name in "qkvo"}
        return replace(self, **fast)


@dataclass(frozen=True)
class MLP:
    norm: Norm
    up: Linear
    down: Linear
    activation: str
    gate: Linear | None = None
    hidden_norm: Norm = Norm()
    post_norm: Norm = Norm()
    parallel: bool = False  # reads the layer's input, so not the layer's own heads

    def __call__(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """What the MLP adds to the residual stream."""
        hidden = self._hidden(resid, self.up, self.gate)
        return self.post_norm(self.down(hidden)).to(resid.device)

    @property
    def n_neurons(self) -> int:
        return len(self.up.weight)

    def hidden(
        self, resid: Float[Tensor, "... d_model"], only: Tensor | slice | None = None
    ) -> Float[Tensor, "... neuron"]:
        """The neurons' values after the activation and any gate or norm: all, or `only` some."""
        chosen = slice(None) if only is None else only
        if only is None or self.activation.startswith("solu"):  # which ties the neurons together
            return self._hidden(resid, self.up, self.gate).to(resid.device)[..., chosen]
        up, gate = self.up.outputs(chosen), self.gate and self.gate.outputs(chosen)
        return self._hidden(resid, up, gate).to(resid.device)

    def write(
        self, hidden: Float[Tensor, "... neuron"]
    ) -> tuple[Float[Tensor, "... d_model"], Float[Tensor, "... neuron"]]:
        """The MLP's output, and the values that times `output_weights` are its neurons' outputs.

        Those are the hidden values, over the scale of any norm that follows the MLP.
        """
        total = self.down(hidden.to(self.down.weight.device))
        plain = self.post_norm.kind == "none"
        written = hidden if plain else hidden / self.post_norm.scale(total).to(hidden.device)
        return self.post_norm(total).to(hidden.device), written

    def values(
        self, resid: Float[Tensor, "... d_model"], only: Tensor | slice | None = None
    ) -> Float[Tensor, "... neuron"]:
        """Those that `write` gives, for all of the neurons or `only` some."""
        if self.post_norm.kind == "none":
            return self.hidden(resid, only)
        return self.write(self.hidden(resid))[1][..., slice(None) if only is None else only]

    def output_weights(
        self, neurons: list[int] | Tensor | slice
    ) -> Float[Tensor, "neuron d_model"]:
        """These rows of the output matrix, with the gain of any norm that follows the MLP."""
        return self.post_norm.amplify(widen(self.down.weight[:, neurons]).T)

    def project(
        self, values: Float[Tensor, "... neuron"], neurons: Tensor | slice
    ) -> Float[Tensor, "... d_model"]:
        """`values @ output_weights(neurons)`, without a float32 copy of the rows."""
        weight = self.down.weight[:, neurons]
        total = linear(values.to(weight.device), weight, None, self.down.fast)
        return self.post_norm.amplify(total).to(values.device)

    def _hidden(self, resid: Tensor, up: Linear, gate: Linear | None) -> Tensor:
        x, activate = self.norm(resid.to(up.weight.device)), ACTIVATIONS[self.activation]
        return self.hidden_norm(activate(up(x)) if gate is None else activate(gate(x)) * up(x))

    def in_fast_precision(self) -> "MLP":
        fast = {name: replace(x, fast=True) for name, x in vars(self).items() if type(x) is Linear}
        return replace(self, **fast)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Mixture:
    """Experts, and the router that picks some for each token. Together they are one MLP node."""

    norm: Norm
    router: Linear
    experts: tuple[MLP, ...]
    per_token: int
    normalised: bool  # the shares of a token's experts sum to 1
    parallel: bool = False

    def __call__(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        x = self.norm(resid.to(self.router.weight.device)).reshape(-1, resid.shape[-1])
        shares, chosen = self.router(x).softmax(-1).topk(self.per_token)
        if self.normalised:
            shares = shares / shares.sum(-1, keepdim=True)
        # Sorted by expert, so that the host waits for the device once, and not for each of them.
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        inputs = zip(self.experts, x[order // self.per_token].split(counts), strict=True)
        outputs = torch.cat([expert(rows) if len(rows) else rows for expert, rows in inputs])
        by_token = outputs[order.argsort()].view(*shares.shape, x.shape[-1])
        return (by_token * shares[..., None]).sum(1).view(resid.shape).to(resid.device)

    def in_fast_precision(self) -> "Mixture":
        return replace(self, experts=tuple(expert.in_fast_precision() for expert in self.experts))


FeedForward = MLP | Mixture
"""It runs on the device that holds its weights, which may not be the residual stream's."""


@dataclass(frozen=True)
class Block:
    attention: Attention
    mlp: FeedForward | None = None


@dataclass(frozen=True)
class Embedding:
    tokens: Float[Tensor, "vocab d_model"]
    positions: Float[Tensor, "context d_model"] | None = None  # those added to the residual stream
    scale: float = 1.0

    def of_tokens(self, ids: Tensor | slice) -> Float[Tensor, "... d_model"]:
        return widen(self.tokens[ids]) * self.scale

    def __call__(self, ids: Tensor, at: Tensor | None = None) -> Float[Tensor, "... pos d_model"]:
        """`at` gives the tokens' positions, if they do not count up from 0."""
        x, places = self.of_tokens(ids), slice(ids.shape[-1]) if at is None else at
        return x if self.positions is None else x + self.positions[places]


@dataclass(frozen=True)
class Unembedding:
    norm: Norm
    linear: Linear
    cap: float | None = None

    def __call__(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        return soft_cap(self.linear(self.norm(resid)), self.cap)


def soft_cap(x: Float[Tensor, "*shape"], cap: float | None) -> Float[Tensor, "*shape"]:
    return x if cap is None else (x / cap).tanh() * cap


def widen(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """At least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def named_values(part: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and setting inside a part, with its dotted name."""
    for name, value in enumerate(part) if isinstance(part, tuple) else vars(part).items():
        if dataclasses.is_dataclass(value) or isinstance(value, tuple):
            yield from named_values(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def map_tensors(part: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a part with `change` applied to each of its tensors."""
    if isinstance(part, Tensor):
        return change(part)
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map_tensors(value, change) for value in part)
    if not hasattr(part, "__dataclass_fields__"):
        return part
    return type(part)(**{name: map_tensors(value, change) for name, value in vars(part).items()})
