"""Pairs the tensors that a config implies with those that a checkpoint or a module holds.

It never guesses: every tensor must be wanted, and of the right shape.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from circuits.models.architecture import Architecture, Config, setting
from circuits.models.assembly import Parts, Rotaries
from circuits.models.families import LAYOUTS

_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(transformer\.|gpt_neox\.|model\.|decoder\.)?")
_NO_WEIGHT = re.compile(
    r"(\.attn|\.attention)\.(masked_)?bias$|inv_freq$|^(vision_tower|multi_modal_projector)\."
)


class UnrecognisedError(Exception):
    """Only the model's own library can be trusted with these tensors."""


def bare_key(key: str) -> str:
    """A tensor's name without the prefix that only some checkpoints of a family have."""
    return _PREFIX.sub("", key)


def is_weight(key: str) -> bool:
    """False for the masks and frequencies that older checkpoints store, and for an image model."""
    return not _NO_WEIGHT.search(bare_key(key))


class _Piece(NamedTuple):
    """Where a module's tensor is, since several may be stored as one."""

    key: str
    expert: int | None = None
    transposed: bool = False
    groups: int = 1  # each of which has every share in turn
    shares: tuple[int, ...] = (1,)
    which: int = 0

    def cut(self, stored: Tensor) -> Tensor:
        tensor = stored if self.expert is None else stored[self.expert]
        tensor = tensor.T if self.transposed and tensor.ndim == 2 else tensor
        if len(self.shares) == 1:
            return tensor
        first = sum(self.shares[: self.which])
        by_share = tensor.unflatten(0, (self.groups, sum(self.shares), -1))
        return by_share[:, first : first + self.shares[self.which]].flatten(0, 2)


class TensorNames:
    def __init__(
        self, arch: Architecture, config: Config, shapes: Mapping[str, Sequence[int]]
    ) -> None:
        """`shapes` has every stored tensor, by its key."""
        self.arch, self._config, self._layout = arch, config, LAYOUTS[arch.family]
        self._found = {bare_key(key): key for key in shapes if is_weight(key)}
        wanted = dict(self._wanted())
        if {piece.key for piece in wanted.values()} != set(self._found):
            raise UnrecognisedError
        self._pieces = {name: x._replace(key=self._found[x.key]) for name, x in wanted.items()}
        self.keys = frozenset(self._found.values())
        self._check_shapes(shapes)

    def parts(self, read: Callable[[str], Tensor], rotaries: Rotaries) -> Parts:
        """`read` gives a stored tensor from its key."""

        def tensor(module: str, kind: str) -> Tensor | None:
            piece = self._pieces.get((module, kind))
            return None if piece is None else piece.cut(read(piece.key))

        return Parts(self.arch, lambda module: (module, "weight") in self._pieces, tensor, rotaries)

    def _wanted(self) -> Iterator[tuple[tuple[str, str], _Piece]]:
        config, layout = self._config, self._layout
        biased = set(layout.biased)
        biased |= {f"attn.{letter}" for letter in "qkvo" if config.get("attention_bias")}
        biased |= {f"mlp.{name}" for name in ("gate", "in", "out") if config.get("mlp_bias")}

        def both(module: str, name: str, piece: _Piece) -> Iterator[tuple[tuple[str, str], _Piece]]:
            for kind in ("weight", "bias") if name in biased else ("weight",):
                yield (module, kind), piece._replace(key=f"{piece.key}.{kind}")

        for name, stored in layout.ends.items():
            yield from both(name, name, _Piece(stored))
        tied = config.get("tie_word_embeddings", layout.tied)
        if "lm_head.weight" in self._found:
            yield ("unembed", "weight"), _Piece("lm_head.weight")
        elif tied and f"{layout.ends['unembed']}.weight" not in self._found:
            yield ("unembed", "weight"), _Piece(f"{layout.ends['embed']}.weight")
        for layer in range(self.arch.n_layers):
            mixture = dict(self._mixture(layer))
            yield from (((f"blocks.{layer}.mlp.{x}", "weight"), y) for x, y in mixture.items())
            for name in layout.block:
                if not (mixture and name.startswith("mlp.")):
                    yield from both(f"blocks.{layer}.{name}", name, self._in_block(layer, name))

    def _in_block(self, layer: int, name: str) -> _Piece:
        arch, layout = self.arch, self._layout
        stored = layout.block[name]
        piece = _Piece(f"{layout.layers}.{layer}.{stored}", transposed=layout.transposed)
        sharing = [other for other, its in layout.block.items() if its == stored]
        piece = piece._replace(shares=(1,) * len(sharing), which=sharing.index(name))
        if len(sharing) < 3:
            return piece
        if layout.fused == "by head":
            return piece._replace(groups=arch.n_heads)
        return piece._replace(shares=(arch.n_heads, arch.n_kv_heads, arch.n_kv_heads))

    def _mixture(self, layer: int) -> Iterator[tuple[str, _Piece]]:
        """Files mostly hold each expert apart. In memory, transformers stacks them."""
        config, layout = self._config, self._layout
        dense = layer in setting(config, "mlp_only_layers", default=())
        if not layout.experts or dense or (layer + 1) % config.get("decoder_sparse_step", 1):
            return
        block, (own, *matrices) = f"{layout.layers}.{layer}", layout.experts
        home = f"{block}.{own if f'{block}.{own}.gate.weight' in self._found else 'mlp'}"
        yield "router", _Piece(f"{home}.gate.weight")
        for expert in range(self._n_experts):
            pieces = [_Piece(f"{home}.experts.{expert}.{name}.weight") for name in matrices]
            if (stacked := f"{home}.experts.gate_up_proj") in self._found:
                pieces = [_Piece(stacked, expert, shares=(1, 1), which=half) for half in (0, 1)]
                pieces.append(_Piece(f"{home}.experts.down_proj", expert))
            for name, piece in zip(("gate", "in", "out"), pieces, strict=True):
                yield f"experts.{expert}.{name}", piece

    @property
    def _n_experts(self) -> int:
        return setting(self._config, "num_local_experts", "num_experts", default=0)

    def _check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        arch, nothing = self.arch, torch.empty(())
        d, queries, keys = arch.d_model, arch.n_heads * arch.d_head, arch.n_kv_heads * arch.d_head
        dense = setting(self._config, "intermediate_size", "n_inner", "ffn_dim", default=4 * d)
        expert = setting(self._config, "moe_intermediate_size", default=dense)
        fixed = {"q": [queries, d], "k": [keys, d], "v": [keys, d], "o": [d, queries]}
        fixed |= {"embed": [arch.d_vocab, d], "unembed": [arch.d_vocab, d]}
        fixed["pos_embed"] = [arch.n_ctx + arch.position_offset, d]
        fixed["router"] = [self._n_experts, d]
        across_heads = arch.family.startswith("olmo")
        fixed["q_norm"] = [queries if across_heads else arch.d_head]
        fixed["k_norm"] = [keys if across_heads else arch.d_head]
        for (module, kind), piece in self._pieces.items():
            name, hidden = module.rpartition(".")[2], expert if ".experts." in module else dense
            mlp = {"gate": [hidden, d], "in": [hidden, d], "out": [d, hidden]}
            expected = fixed.get(name) or mlp.get(name, [d])
            try:
                shape = list(piece.cut(nothing.expand(shapes[piece.key])).shape)
            except (RuntimeError, IndexError):
                raise UnrecognisedError from None
            if shape != (expected if kind == "weight" else expected[:1]):
                raise UnrecognisedError
