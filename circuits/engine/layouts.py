"""How the tokens of a run are laid out: whole prompts, or a window of each.

Before a prompt first differs from its pair, every run agrees. Later runs then compute only the rest
of each prompt, packed end to end, and take the earlier keys and values from the clean run.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from circuits.engine.attention import QKV, Heads, PerHead, Resid, attend, some_heads
from circuits.engine.weights import Attention

Cells = tuple[Int[Tensor, "cell"], Int[Tensor, "cell"]]
"""Some tokens of a batch: the prompt and the position of each."""


@dataclass(frozen=True)
class Whole:
    """Prompts padded on the right, where no real token can see the padding."""

    positions: Int[Tensor, "pos"]
    fused: bool = True

    @classmethod
    def of(cls, resid: Resid, fused: bool = True) -> "Whole":
        return cls(torch.arange(resid.shape[-2], device=resid.device), fused)

    def attend(
        self, attention: Attention, layer: int, qkv: QKV, heads: Heads | None = None
    ) -> PerHead:
        return attend(attention, qkv, None, self.fused)

    def select(self, x: Shaped[Tensor, "prompt pos ..."]) -> Tensor:
        """From padded prompts to this layout."""
        return x

    def select_heads(self, x: Shaped[Tensor, "prompt head pos d_head"]) -> Tensor:
        return x

    def read(self, resid: Resid, cells: Cells) -> Tensor:
        return resid[..., cells[0], cells[1], :]


class Window:
    """One unbroken span of positions in each prompt, packed with no padding.

    `groups` numbers the tokens, such as by the name of their position. They are packed in that
    order, so that each group is one slice.
    """

    def __init__(
        self,
        inside: Bool[Tensor, "prompt pos"],
        groups: Int[Tensor, "prompt pos"] | None = None,
    ) -> None:
        self.inside, self.grouped = inside, groups is not None
        labels = torch.zeros_like(inside, dtype=torch.long) if groups is None else groups
        order = labels[inside].argsort(stable=True)
        self.prompts, self.positions = inside.nonzero()[order].unbind(1)
        self._counts = labels[inside].bincount().tolist()
        self.n_groups = len(self._counts)
        self._index = torch.zeros_like(labels)
        self._index[self.prompts, self.positions] = torch.arange(len(order), device=order.device)
        starts, counts = inside.long().argmax(1, keepdim=True), inside.sum(1, keepdim=True)
        steps = torch.arange(int(counts.max()), device=inside.device)
        earlier = torch.arange(int(starts.max()), device=inside.device).expand(len(inside), -1)
        # Attention lays the tokens out by prompt again. A short row repeats its last token.
        queries = starts + steps.minimum(counts - 1)
        self._grid = self._index.gather(1, queries)
        self._slots = self.prompts * len(steps) + self.positions - starts[self.prompts, 0]
        keys = torch.cat([earlier.where(earlier < starts, inside.shape[1]), starts + steps], 1)
        self._places = queries.int(), keys.int()
        self._n_earlier = earlier.shape[1]
        self._earlier: dict[int, list[Tensor]] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def group(self, label: int) -> slice:
        return slice(sum(self._counts[:label]), sum(self._counts[: label + 1]))

    def remember(self, layer: int, whole: QKV) -> None:
        """Keeps the keys and values before the window, from a run of the whole prompts."""
        before = (x[:, :, : self._n_earlier].transpose(0, 1) for x in whole[1:])
        self._earlier[layer] = [x.clone(memory_format=torch.contiguous_format) for x in before]

    def attend(
        self, attention: Attention, layer: int, qkv: QKV, heads: Heads | None = None
    ) -> PerHead:
        """`heads` says which ones `qkv` holds, if not all."""
        grid = self._grid
        q, *new = (x.index_select(-2, grid.flatten()).unflatten(-2, grid.shape) for x in qkv)
        old = (
            some_heads(x.flatten(1, 2), heads).unflatten(1, x.shape[1:3])
            for x in self._earlier[layer]
        )
        k, v = (
            torch.cat([before.expand(*x.shape[:-2], -1, -1), x], -2)
            for before, x in zip(old, new, strict=True)
        )
        z = attend(attention, QKV(q, k, v), self._places)
        return z.flatten(-3, -2).index_select(-2, self._slots)

    def select(self, x: Shaped[Tensor, "prompt pos ..."]) -> Tensor:
        """From padded prompts to this layout."""
        return x[self.prompts, self.positions]

    def select_heads(self, x: Shaped[Tensor, "prompt head pos d_head"]) -> Tensor:
        return x.transpose(0, 1)[:, self.prompts, self.positions]

    def read(self, resid: Resid, cells: Cells) -> Tensor:
        return resid.index_select(-2, self.index_of(cells))

    def index_of(self, cells: Cells) -> Int[Tensor, "cell"]:
        """Where these tokens, which must be inside the window, are packed."""
        return self._index[cells]


KeptKeys = dict[tuple[int, bool], Tensor]
"""Keys and values of whole prompts: by layer, and by whether they are of all its heads."""


class Continuation(Window):
    """The newest tokens of prompts that grow. Their keys and values join those that were `kept`."""

    def __init__(
        self,
        inside: Bool[Tensor, "prompt pos"],
        groups: Int[Tensor, "prompt pos"] | None,
        kept: KeptKeys,
    ) -> None:
        super().__init__(inside, groups)
        self._kept, self._stop = kept, int(self.positions.max()) + 1
        keys = torch.arange(self._stop, dtype=torch.int32, device=inside.device)
        self._places = self._places[0], keys.expand(len(inside), -1)

    def attend(
        self, attention: Attention, layer: int, qkv: QKV, heads: Heads | None = None
    ) -> PerHead:
        # A circuit's run, on some heads, shares this layout with the run that it starts from.
        name, (q, k, v) = (layer, heads is None), qkv
        if name not in self._kept:
            self._kept[name] = q.new_zeros(2, len(q), *self.inside.shape, q.shape[-1])
        kept = self._kept[name]
        kept[:, :, self.prompts, self.positions] = torch.stack([k, v])
        q = q.index_select(-2, self._grid.flatten()).unflatten(-2, self._grid.shape)
        z = attend(attention, QKV(q, *kept[..., : self._stop, :]), self._places)
        return z.flatten(-3, -2).index_select(-2, self._slots)


Layout = Whole | Window
