"""The run that every circuit starts from: one in which each node writes its replacement."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.engine.attention import QKV, HeadStates, Resid, rewrite
from circuits.engine.layouts import Window
from circuits.engine.loop import LayerState, Pass, Source, run
from circuits.engine.outputs import Outputs
from circuits.engine.weights import Attention, FeedForward

NeuronConstants = tuple[Mapping[int, Tensor], Tensor]
"""What replaces neurons, unless they are resampled: by layer, a row of values for each name of a
position; and each token's row."""


class FullyAblatedRun(Pass):
    """`captured` has each layer's heads and its MLP's output, and `resid` is the last output."""

    def __init__(
        self,
        source: Source,
        window: Window,
        embed: Float[Tensor, "token d_model"],
        replacement: Outputs,
        where: Bool[Tensor, "token"],
        as_it_is: bool = False,
        neurons: NeuronConstants | None = None,
        queries: bool = True,
    ) -> None:
        """`embed` is the clean embedding. Outside `where`, nodes write what they compute.

        With `as_it_is` they do so everywhere: that is the same, if the replacements are the outputs
        of a run on their own embedding. Without `queries`, zeros are recorded in their place.
        """
        self.window, self.where, self._everywhere = window, where[:, None], bool(where.all())
        self.neurons = neurons
        self._replacement, self._as_it_is = replacement, as_it_is
        self.embed = torch.where(self.where, replacement.resids[0], embed)
        self.embed_change = embed - self.embed
        self._queries, self._n_layers, self._room = queries, source.n_layers, embed.new_empty(0)
        super().__init__(self.embed, window, capture=self._record)
        run(source, [self])
        del self._replacement, self._capture
        self._spans: dict[frozenset[int], Tensor] = {}

    def _record(self, state: LayerState) -> tuple[HeadStates, Tensor | None]:
        """Into one block of memory. Lying among a run's passing arrays, the recordings would hold
        half as much again of the heap."""
        heads, (q, k, v) = state.heads, state.heads.qkv
        arrays = [k, v, heads.z, heads.written, heads.added, state.mlp_out, *[q] * self._queries]
        own = {id(x): x for x in arrays if x is not None}
        if len(self._room) < (size := sum(x.numel() for x in own.values())):
            self._room = q.new_empty(size * (self._n_layers - state.layer))
        for key, x in own.items():
            place, self._room = self._room[: x.numel()], self._room[x.numel() :]
            own[key] = place.view(x.shape).copy_(x)
        k, v, z, written, added = (own[id(x)] for x in arrays[:5] if x is not None)
        q = own[id(q)] if self._queries else q.new_zeros(()).expand_as(q)
        return HeadStates(QKV(q, k, v), z, written, added), own.get(id(state.mlp_out))

    @cached_property
    def changed(self) -> frozenset[int]:
        """The positions at which the embedding is not the ablated one."""
        differs, window = self.embed_change.any(1).cpu(), self.window
        return frozenset(at for at in range(window.n_groups) if differs[window.group(at)].any())

    def tokens_at(self, positions: frozenset[int]) -> Int[Tensor, "2 chosen"]:
        """The window's tokens at these positions, and the position of each."""
        if positions not in self._spans:
            every = range(len(self.window))
            found = [(i, at) for at in sorted(positions) for i in every[self.window.group(at)]]
            spans = torch.tensor(found, dtype=torch.long, device=self.embed.device)
            self._spans[positions] = spans.view(-1, 2).T.contiguous()
        return self._spans[positions]

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        states = super().heads(layer, attention, resid)
        if self._as_it_is:
            return states
        written = torch.where(self.where, self._replacement.heads[layer], states.written)
        states = rewrite(attention, states, None, written)
        # Only a norm after the sum of heads reads `z` again.
        return replace(states, z=written) if attention.post_norm.kind == "none" else states

    def mlp(self, layer: int, mlp: FeedForward, resid: Resid) -> Resid:
        if self._as_it_is:
            return mlp(resid)
        value = self._replacement.mlps[layer].expand_as(resid)
        return value if self._everywhere else torch.where(self.where, value, mlp(resid))
