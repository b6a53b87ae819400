"""What the nodes of a run wrote. Every node writes some values times some rows of a matrix."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from circuits.core.parts import EMBED, Node, NodeKind
from circuits.engine.attention import Resid
from circuits.engine.layouts import Layout
from circuits.engine.loop import LayerState, Source
from circuits.engine.weights import MLP, Block

Values = Float[Tensor, "... token width"]
"""A head's are `d_head` wide and a neuron's 1. Other nodes' are their output itself."""
Rows = Float[Tensor, "width d_model"]


@dataclass
class Outputs:
    """Nodes' values, and the residual stream, by layer. Only what is needed is kept."""

    resids: dict[int, Tensor] = field(default_factory=dict)  # layer 0's is the embedding
    heads: dict[int, Tensor] = field(default_factory=dict)  # see `HeadStates.written`
    mlps: dict[int, Tensor] = field(default_factory=dict)
    neurons: dict[int, Tensor] = field(default_factory=dict)  # see `MLP.write`

    def add(self, state: LayerState, writers: Collection[Node], layout: Layout | None) -> None:
        """Keeps what `writers` wrote in this layer. With `layout`, a whole run is cut to it."""
        layer, written = state.layer, state.heads.written
        kinds = {node.kind for node in writers if node.layer == layer}
        select = (lambda x: x) if layout is None else layout.select
        if NodeKind.HEAD in kinds:
            self.heads[layer] = written if layout is None else layout.select_heads(written)
        if NodeKind.NEURON in kinds:
            self.neurons[layer] = select(state.neurons)
        if NodeKind.MLP in kinds and state.mlp_out is not None:
            self.mlps[layer] = select(state.mlp_out)
        if Node.resid(layer + 1) in writers:
            self.resids[layer + 1] = select(state.resid_out)

    def of(self, node: Node) -> Values:
        if node.is_head:
            return self.heads[node.layer][..., node.index, :, :]
        if node.is_neuron:
            return self.neurons[node.layer][..., node.index, None]
        return self.mlps[node.layer] if node.is_mlp else self.resids[max(node.layer, 0)]

    def map(
        self, streams: Callable[[Tensor], Tensor], heads: Callable[[Tensor], Tensor]
    ) -> "Outputs":
        """Only the heads' values have an axis before their tokens'."""
        changes = (streams, heads, streams, streams)
        parts = zip(vars(self).values(), changes, strict=True)
        return Outputs(*({at: f(x) for at, x in part.items()} for part, f in parts))


def depth_needed(writers: Collection[Node]) -> int:
    """How many layers must run before all of these have written."""
    return max([0, *(node.layer + (not node.is_resid) for node in writers if node != EMBED)])


def rows_of(source: Source, node: Node) -> Rows | None:
    """What multiplies a node's values. None if they are in the residual stream's own basis."""
    if not (node.is_head or node.is_neuron):
        return None
    block: Block = source.block(node.layer)
    if node.is_head:
        return block.attention.output_weights()[node.index]
    assert isinstance(block.mlp, MLP)
    return block.mlp.output_weights([node.index]).to(block.attention.o.weight.device)


def to_stream(source: Source, node: Node, values: Values) -> Resid:
    """A node's values, or a change in them, as they are added to the residual stream."""
    rows = rows_of(source, node)
    return values if rows is None else values @ rows
