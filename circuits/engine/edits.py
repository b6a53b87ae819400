"""The one place where a node's output, or what an edge carries, is changed.

Ablation, patching, interchange and steering are all `x ← x + weight · P (to − x)` or
`x ← x + weight · add`. Edits of one part are made one after another, in the order given.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Edge, Node, writer_of
from circuits.engine.attention import (
    QKV,
    HeadStates,
    Positions,
    Resid,
    project_all,
    project_each,
    put_heads,
    rewrite,
    write,
)
from circuits.engine.layouts import Layout
from circuits.engine.loop import Capture, Pass, Source
from circuits.engine.outputs import Outputs, Rows, Values, rows_of
from circuits.engine.weights import MLP, Attention, Block, FeedForward

Site = Node | Edge


class PlacedEdit(NamedTuple):
    """An edit as tensors, laid out as one run's tokens are. With no `to` or `add`, `to` is zero."""

    site: Site
    weight: Float[Tensor, "... token"]  # a further axis in front makes a run of each of its rows
    to: Outputs | Resid | None = None
    add: Resid | None = None
    along: Float[Tensor, "rank d_model"] | None = None  # orthonormal
    neurons: Float[Tensor, "neuron"] | None = None  # of an MLP: 1 for each that is set to `to`

    @property
    def of_values(self) -> bool:
        """Whether it moves the writer's own values, and so needs no product with its rows."""
        return self.add is None and self.along is None and not isinstance(self.to, Tensor)


class Output(NamedTuple):
    """One node's output: `values @ rows + offset`."""

    values: Values
    rows: Rows | None = None
    offset: Resid | None = None  # what edits added outside the span of its rows

    def in_stream(self) -> Resid:
        product = self.values if self.rows is None else self.values @ self.rows
        return product if self.offset is None else product + self.offset

    def direction(self, edit: PlacedEdit) -> Resid:
        """What the edit adds at a weight of 1."""
        if edit.add is not None:
            return edit.add
        if isinstance(edit.to, Tensor):
            way = edit.to - self.in_stream()
        else:  # values are subtracted first, so that equal ones cancel exactly
            away = self._replace(values=self.values - self._target(edit))
            way = -away.in_stream()
        return way if edit.along is None else way @ edit.along.T @ edit.along

    def edited(self, edit: PlacedEdit) -> "Output":
        weight = edit.weight[..., None]
        if edit.of_values and self.offset is None:
            return self._replace(values=torch.lerp(self.values, self._target(edit), weight))
        change = weight * self.direction(edit)
        if self.rows is None:
            return self._replace(values=self.values + change)
        return self._replace(offset=change if self.offset is None else self.offset + change)

    def _target(self, edit: PlacedEdit) -> Values:
        if isinstance(edit.to, Outputs):
            return edit.to.of(writer_of(edit.site))
        return self.values.new_zeros(()).expand_as(self.values)


class Editor:
    """One run's edits. Each writer that it `touches` goes through `write`, before any `read`."""

    def __init__(self, edits: Sequence[PlacedEdit], watched: Collection[Node] = ()) -> None:
        self._edits: dict[Site, list[PlacedEdit]] = defaultdict(list)
        self._edges: dict[Node, list[Edge]] = defaultdict(list)
        self.in_bulk: dict[Site, list[PlacedEdit]] = defaultdict(list)
        """By MLP: its edits of thousands of neurons at once."""
        for edit in edits:
            if isinstance(edit.site, Edge) and edit.site not in self._edits:
                self._edges[edit.site.writer].append(edit.site)
            (self._edits if edit.neurons is None else self.in_bulk)[edit.site].append(edit)
        self._watched = frozenset(watched)
        self.touches = {*map(writer_of, self._edits), *watched}
        self.inputs: dict[tuple[Node, str], list[tuple[Tensor, Resid]]] = {
            (edge.reader, edge.kind): [] for edges in self._edges.values() for edge in edges
        }
        """For each input with an edited edge: the weight and the direction of each change."""
        self.outputs: dict[Node, Resid] = {}
        """Of the watched nodes, after any edit."""
        self._latest: tuple[list[Tensor], Resid] = [], torch.empty(0)

    def write(self, node: Node, output: Output) -> Output:
        """The node's output after its own edits. Those of its edges are kept for their readers."""
        for edit in self._edits.get(node, ()):
            output = output.edited(edit)
        if node in self._watched:
            self.outputs[node] = output.in_stream()
        shared: dict[int, Resid] = {}  # by the run that the values come from
        for edge in self._edges.get(node, ()):
            first, *later = self._edits[edge]
            if first.of_values and id(first.to) not in shared:
                shared[id(first.to)] = output.direction(first)
            way = shared[id(first.to)] if first.of_values else output.direction(first)
            changes, carried, last = [(first.weight, way)], output, first
            for edit in later:
                carried, last = carried.edited(last), edit
                changes.append((edit.weight, carried.direction(edit)))
            self.inputs[edge.reader, edge.kind] += changes
        return output

    def write_from(self, source: Source, earlier: Outputs, nodes: Collection[Node]) -> None:
        """For nodes that are not run again."""
        for node in sorted(nodes):
            self.write(node, Output(earlier.of(node), rows_of(source, node)))

    def read(self, reader: Node, kind: str, resid: Resid) -> Resid:
        """The residual stream as one input of one reader sees it."""
        changes = self.inputs.get((reader, kind), ())
        given = [resid, *(tensor for change in changes for tensor in change)]
        # Under an arrow, all of a layer's heads get the same hundred changes.
        if [*map(id, given)] != [*map(id, self._latest[0])]:
            for weight, direction in changes:
                resid = torch.addcmul(resid, weight[..., None], direction)
            self._latest = given, resid
        return self._latest[1]

    def project(
        self, attention: Attention, head: Node, kind: str, resid: Resid, positions: Positions
    ) -> Float[Tensor, "... token d_head"]:
        """One head's q, k or v, from an input of its own."""
        index, own = torch.tensor([head.index], device=resid.device), self.read(head, kind, resid)
        return project_each(attention, kind, index, own.unsqueeze(-3), positions).squeeze(-3)

    def activate(self, mlp: MLP, neuron: Node, resid: Resid) -> Float[Tensor, "... token"]:
        """One neuron's hidden value, from an input of its own: its MLP's, with its own edges."""
        own = self.read(neuron, INTO, self.read(Node.mlp(neuron.layer), INTO, resid))
        return mlp.hidden(own, slice(neuron.index, neuron.index + 1))[..., 0]

    def edits_output_of(self, node: Node) -> bool:
        return node in self._edits


def first_layer(site: Site, n_layers: int) -> int:
    """Where a run first differs if this is edited."""
    node = site.reader if isinstance(site, Edge) else site
    return min(max(node.layer, 0), n_layers)


class EditedPass(Pass):
    """A run with edits. A node's is seen by everything downstream, and an edge's by one input.

    Unless told to `start` earlier, it starts at the first layer that changes, and takes the rest
    from `clean`. Runs that go side by side share all that comes before they differ.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        clean: Outputs,
        edits: Sequence[PlacedEdit],
        start: int | None = None,
        stop: int | None = None,
        capture: Capture | None = None,
        watched: Collection[Node] = (),
    ) -> None:
        depth = source.n_layers
        if start is None:
            start = min((first_layer(edit.site, depth) for edit in edits), default=depth)
        super().__init__(clean.resids[start], layout, start, stop, capture)
        self.editor = editor = Editor(edits, watched)
        self._inside: dict[int, list[Node]] = defaultdict(list)  # heads and neurons, by layer
        for node in sorted(editor.touches | {reader for reader, _ in editor.inputs}):
            self._inside[node.layer].append(node)
        if start == 0:
            self.resid = self._whole(EMBED, self.resid)
        else:
            editor.write_from(source, clean, [x for x in editor.touches if x.layer < start])
        self.resid = self._whole(Node.resid(start), self.resid)

    def advance(self, layer: int, block: Block) -> None:
        super().advance(layer, block)
        self.resid = self._whole(Node.resid(layer + 1), self.resid)

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        nodes = [node for node in self._inside.get(layer, ()) if node.is_head]
        shared = zip(KINDS, project_all(attention, resid, self.layout.positions), strict=True)
        qkv = QKV(*(self._own_inputs(attention, nodes, kind, resid, x) for kind, x in shared))
        states = write(attention, qkv, self.layout.attend(attention, layer, qkv))
        if not (writers := [node for node in nodes if node in self.editor.touches]):
            return states
        rows, written = attention.output_weights(), states.written
        own = {x: Output(written[..., x.index, :, :], rows[x.index]) for x in writers}
        if not (edited := self._edited(own)):
            return states
        values = _stack([output.values for output in edited.values()], -3)
        states = rewrite(attention, states, self._indices(edited), values)
        return replace(states, added=_with_offsets(states.added, edited.values()))

    def mlp(self, layer: int, mlp: FeedForward, resid: Resid) -> Resid:
        node = Node.mlp(layer)
        read = self.editor.read(node, INTO, resid)
        neurons = [each for each in self._inside.get(layer, ()) if each.is_neuron]
        if not neurons and node not in self.editor.in_bulk:
            return self._whole(node, mlp(read))
        assert isinstance(mlp, MLP)
        hidden = mlp.hidden(read)
        if readers := [each for each in neurons if (each, INTO) in self.editor.inputs]:
            new = _stack([self.editor.activate(mlp, each, resid) for each in readers], -1)
            hidden = hidden.expand(*new.shape[:-1], -1).index_copy(-1, self._indices(readers), new)
        added, written = mlp.write(hidden)
        for edit in self.editor.in_bulk.get(node, ()):
            assert isinstance(edit.to, Outputs) and edit.neurons is not None
            at = edit.weight.nonzero(as_tuple=True)
            way = edit.to.neurons[layer].expand_as(written)[at] - written[at]
            change = mlp.project(way * edit.neurons * edit.weight[at][:, None], slice(None))
            added = added.index_put(at, change, accumulate=True)
        writers = [each for each in neurons if each in self.editor.touches]
        rows = mlp.output_weights([each.index for each in writers]).to(resid.device)
        pairs = zip(writers, rows[:, None], strict=True)
        own = {each: Output(written[..., each.index, None], row) for each, row in pairs}
        if edited := self._edited(own):
            moved = _stack([new.values - own[each].values for each, new in edited.items()], -1)
            added = added + moved[..., 0, :] @ torch.cat([rows for _, rows, _ in edited.values()])  # type: ignore[misc]
        return self._whole(node, _with_offsets(added, edited.values()))

    def final(self) -> Resid:
        return self.editor.read(LOGITS, INTO, self.resid)

    def _whole(self, node: Node, output: Resid) -> Resid:
        """The output of a node that writes straight into the stream, after its edits."""
        touched = node in self.editor.touches
        return self.editor.write(node, Output(output)).values if touched else output

    def _edited(self, outputs: dict[Node, Output]) -> dict[Node, Output]:
        written = {node: self.editor.write(node, output) for node, output in outputs.items()}
        return {node: new for node, new in written.items() if self.editor.edits_output_of(node)}

    def _own_inputs(
        self, attention: Attention, nodes: list[Node], kind: str, resid: Resid, shared: Tensor
    ) -> Tensor:
        """The layer's q, k or v, where the readers of edited edges have inputs of their own."""
        if not (readers := [node for node in nodes if (node, kind) in self.editor.inputs]):
            return shared
        positions = self.layout.positions
        own = [self.editor.project(attention, node, kind, resid, positions) for node in readers]
        return put_heads(shared, self._indices(readers), _stack(own, -3))

    def _indices(self, nodes: Collection[Node]) -> Tensor:
        return torch.tensor([node.index for node in nodes], device=self.resid.device)


def _with_offsets(added: Resid, outputs: Collection[Output]) -> Resid:
    return sum((each.offset for each in outputs if each.offset is not None), added)


def _stack(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*tensors), axis)
