"""Ablation: a node's output, or what one edge carries, is replaced by something else."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Edge, Node
from circuits.engine.attention import (
    QKV,
    HeadStates,
    Resid,
    project_all,
    project_each,
    put_heads,
    rewrite,
    some_heads,
    write,
)
from circuits.engine.layouts import Layout
from circuits.engine.loop import Capture, LayerState, Pass, Source
from circuits.engine.weights import Attention, Block, FeedForward


@dataclass
class Outputs:
    """What nodes wrote, and the residual stream, by layer. Only what is needed is kept."""

    resids: dict[int, Tensor] = field(default_factory=dict)  # layer 0's is the embedding
    heads: dict[int, Tensor] = field(default_factory=dict)  # see `HeadStates.written`
    mlps: dict[int, Tensor] = field(default_factory=dict)

    def add(self, state: LayerState, writers: Collection[Node], layout: Layout | None) -> None:
        """Keeps what `writers` wrote in this layer. With `layout`, a whole run is cut to it."""
        layer, written = state.layer, state.heads.written
        if any(Node.head(layer, head) in writers for head in range(state.block.attention.n_heads)):
            self.heads[layer] = written if layout is None else layout.select_heads(written)
        if state.mlp_out is not None and Node.mlp(layer) in writers:
            self.mlps[layer] = state.mlp_out if layout is None else layout.select(state.mlp_out)

    def of(self, node: Node) -> Float[Tensor, "... token width"]:
        """A head's is `d_head` wide: see `to_stream`."""
        if node.is_head:
            return self.heads[node.layer][..., node.index, :, :]
        return self.resids[0] if node == EMBED else self.mlps[node.layer]

    def map(
        self, streams: Callable[[Tensor], Tensor], heads: Callable[[Tensor], Tensor]
    ) -> "Outputs":
        changes = (self.resids, streams), (self.heads, heads), (self.mlps, streams)
        return Outputs(*({at: f(x) for at, x in part.items()} for part, f in changes))


def to_stream(source: Source, node: Node, output: Float[Tensor, "... token width"]) -> Resid:
    """A node's output, or a change in it, as it is added to the residual stream."""
    if not node.is_head:
        return output
    return output @ source.block(node.layer).attention.output_weights()[node.index]


class Input(NamedTuple):
    """All that one head reads for its q, k or v. Replacing it replaces every edge into it."""

    reader: Node
    kind: str


class Residual(NamedTuple):
    """The whole residual stream as it enters a layer."""

    layer: int


Site = Node | Edge | Input | Residual


def first_layer(site: Site, n_layers: int) -> int:
    """Where a run first differs if this is replaced."""
    node = site.reader if isinstance(site, Edge | Input) else site
    return min(max(node.layer, 0), n_layers)


class AblatedPass(Pass):
    """A run in which each of `sites` takes its value from `replacement`, at its mask's tokens.

    A node's output is replaced for everything downstream, and an edge's in its reader's one input.
    A mask with a further axis in front makes a run of each of its rows, and they share all that
    comes before. The run starts at the first layer that changes, and takes the rest from `clean`.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        clean: Outputs,
        replacement: Outputs,
        sites: Mapping[Site, Tensor],
        stop: int | None = None,
        capture: Capture | None = None,
    ) -> None:
        start = min((first_layer(site, source.n_layers) for site in sites), default=source.n_layers)
        super().__init__(clean.resids[start], layout, start, stop, capture)
        self._replacement, self._sites = replacement, sites
        self._writers = {site.writer for site in sites if isinstance(site, Edge)}
        self._into: dict[tuple[Node, str], list[Edge | Input]] = defaultdict(list)
        for site in sites:
            if isinstance(site, Edge | Input):
                self._into[site.reader, site.kind].append(site)
        self.resid = self._replace(EMBED, self.resid)
        self._changes: dict[Node, Tensor] = {}
        """For the writer of each edge: its replacement minus its output in this run."""
        for writer in self._writers:
            if writer.layer < start:
                output = self._replace(writer, clean.of(writer))
                self._changes[writer] = to_stream(source, writer, replacement.of(writer) - output)

    def advance(self, layer: int, block: Block) -> None:
        if (where := self._sites.get(Residual(layer))) is not None:
            self.resid = torch.where(where[..., None], self._replacement.resids[layer], self.resid)
        super().advance(layer, block)

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        nodes = [Node.head(layer, head) for head in range(attention.n_heads)]
        shared = project_all(attention, resid, self.layout.positions)
        by_kind = zip(KINDS, shared, strict=True)
        qkv = QKV(*(self._own_inputs(attention, nodes, kind, resid, x) for kind, x in by_kind))
        states = write(attention, qkv, self.layout.attend(attention, layer, qkv))
        if removed := [node for node in nodes if node in self._sites]:
            heads = self._indices(removed)
            where = _stack([self._sites[node][..., None] for node in removed])
            values = some_heads(self._replacement.heads[layer], heads)
            written = torch.where(where, values, some_heads(states.written, heads))
            states = rewrite(attention, states, heads, written)
        for node in self._writers.intersection(nodes):
            change = self._replacement.of(node) - states.written[..., node.index, :, :]
            self._changes[node] = change @ attention.output_weights()[node.index]
        return states

    def mlp(self, layer: int, mlp: FeedForward, resid: Resid) -> Resid:
        node = Node.mlp(layer)
        output = self._replace(node, mlp(self._input(node, INTO, resid)))
        if node in self._writers:
            self._changes[node] = self._replacement.of(node) - output
        return output

    def final(self) -> Resid:
        return self._input(LOGITS, INTO, self.resid)

    def _replace(self, node: Node, output: Tensor) -> Tensor:
        if node not in self._sites:
            return output
        return torch.where(self._sites[node][..., None], self._replacement.of(node), output)

    def _input(self, reader: Node, kind: str, resid: Resid) -> Resid:
        """The residual stream as one input of one reader sees it."""
        for site in self._into.get((reader, kind), ()):
            where = self._sites[site][..., None]
            if isinstance(site, Edge):
                resid = torch.addcmul(resid, self._changes[site.writer], where)
            else:
                resid = torch.where(where, self._replacement.resids[reader.layer], resid)
        return resid

    def _own_inputs(
        self, attention: Attention, nodes: list[Node], kind: str, resid: Resid, shared: Tensor
    ) -> Tensor:
        """The layer's q, k or v, where the readers of ablated edges have inputs of their own."""
        if not (readers := [node for node in nodes if (node, kind) in self._into]):
            return shared
        heads, positions = self._indices(readers), self.layout.positions
        own = [
            project_each(
                attention, kind, head, self._input(node, kind, resid).unsqueeze(-3), positions
            )
            for node, head in zip(readers, heads.split(1), strict=True)
        ]
        return put_heads(shared, heads, _stack([x.squeeze(-3) for x in own]))

    def _indices(self, nodes: list[Node]) -> Tensor:
        return torch.tensor([node.index for node in nodes], device=self.resid.device)


def _stack(by_head: list[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*by_head), -3)
