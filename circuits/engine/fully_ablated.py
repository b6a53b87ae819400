"""The run that every circuit starts from: one in which each node writes its replacement."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.engine.attention import HeadStates, Resid, rewrite
from circuits.engine.layouts import Window
from circuits.engine.loop import Pass, Source, run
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
    ) -> None:
        """`embed` is the clean embedding. Outside `where`, nodes write what they compute.

        With `as_it_is` they do so everywhere: that is the same, if the replacements are the outputs
        of a run on their own embedding.
        """
        self.window, self.where, self._everywhere = window, where[:, None], bool(where.all())
        self.neurons = neurons
        self._replacement, self._as_it_is = replacement, as_it_is
        self.embed = torch.where(self.where, replacement.resids[0], embed)
        self.embed_change = embed - self.embed
        super().__init__(self.embed, window, capture=lambda state: (state.heads, state.mlp_out))
        run(source, [self])
        del self._replacement
        self._spans: dict[frozenset[int], Tensor] = {}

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
