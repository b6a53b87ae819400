"""What an ablation changes in the reader of an edge: a head, an MLP, a neuron or the logits."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun
from circuits.core.parts import INTO, KINDS, LOGITS, Edge, Node
from circuits.engine.attention import QKV, combine, pattern
from circuits.engine.edits import Editor, PlacedEdit, first_layer
from circuits.engine.loop import LayerGradients, LayerState, backward, layer_state
from circuits.engine.outputs import to_stream
from circuits.engine.patterns import BEHAVIOURS, behaviour
from circuits.engine.weights import MLP
from circuits.tasks.batching import Columns


class Response(NamedTuple):
    """A head's `z` and pattern, an MLP's output, a neuron's hidden value, or the last stream."""

    output: Tensor
    pattern: Tensor | None = None


class Reader:
    """One node on a clean batch of whole prompts, ready to be compared with ablated runs."""

    def __init__(self, run: BatchRun, node: Node, state: LayerState | None = None) -> None:
        """`state` is that of the node's layer, if it is at hand."""
        self.run, self.node, self._network = run, node, run.model.network
        self._final = run.clean.resids[self._network.n_layers]
        if node == LOGITS:
            self.clean = Response(self._final)
        else:
            self._state = state or layer_state(
                self._network, node.layer, run.clean.resids[node.layer]
            )
            self.clean = self._response_in(self._state, Editor([]))

    def after(self, edits: Sequence[PlacedEdit], whole: bool = True) -> tuple[Response, Tensor]:
        """Its response in an edited run, and that run's last output if it is run `whole`."""
        stop = None if whole or self.node == LOGITS else self.node.layer + 1
        start = min(
            first_layer(site, self._network.n_layers) for site in (self.node, edits[0].site)
        )
        layer = self.node.layer
        done = self.run.edit(edits, stop, lambda x: x if x.layer == layer else None, start=start)
        if self.node == LOGITS:
            return Response(done.final()), done.final()
        state = next(filter(None, done.captured))
        return self._response_in(state, done.editor), done.final() if whole else done.resid

    def respond(self, edge: Edge, where: Tensor) -> Response:
        """With one edge into it ablated at these tokens. Nothing but this node is run."""
        editor = Editor(self.run.ablations({edge: where}))
        editor.write_from(self._network, self.run.clean, [edge.writer])
        if self.node == LOGITS:
            return Response(editor.read(LOGITS, INTO, self._final))
        state, attention = self._state, self._state.block.attention
        if state.block.mlp is not None and state.mlp_in is not None and self.node.is_mlp:
            return Response(state.block.mlp(editor.read(self.node, INTO, state.mlp_in)))
        if self.node.is_neuron:
            return self._response_in(state, editor)
        layout, qkv = self.run.layout, [x[:, self.node.index] for x in state.heads.qkv]
        own = editor.project(attention, self.node, edge.kind, state.resid, layout.positions)
        qkv[KINDS.index(edge.kind)] = own
        z = layout.attend(attention, self.node.layer, QKV(*(x[:, None] for x in qkv)))
        return Response(z[:, 0], pattern(attention, qkv[0], qkv[1]))

    def _response_in(self, state: LayerState, editor: Editor) -> Response:
        """The node's own part of its layer's state."""
        mlp, node = state.block.mlp, self.node
        if state.mlp_out is not None and node.is_mlp:
            return Response(state.mlp_out)
        if isinstance(mlp, MLP) and state.mlp_in is not None and node.is_neuron:
            return Response(editor.activate(mlp, node, state.mlp_in)[..., None])
        q, k, _ = (x[:, node.index] for x in state.heads.qkv)
        return Response(state.heads.z[:, node.index], pattern(state.block.attention, q, k))

    def slope(self, found: LayerGradients) -> Tensor:
        """The metric's gradient at what its response holds."""
        if self.node.is_head:
            return found.at_z[:, self.node.index]
        mlp, read = found.state.block.mlp, found.state.mlp_in
        if not (self.node.is_neuron and isinstance(mlp, MLP) and read is not None):
            return found.at_output
        with torch.enable_grad():
            hidden = mlp.hidden(read).requires_grad_()
            total = (mlp.write(hidden)[0] * found.at_output).sum()
            return torch.autograd.grad(total, hidden)[0][..., self.node.index, None]

    def changes(self, new: Response) -> Columns:
        """`pattern_change` and `output_change`, over each prompt's positions after 0."""
        batch = self.run.batch
        counted = batch.after_first
        if self.node == LOGITS:
            counted = torch.zeros_like(counted)
            counted[batch.read] = True
        before, after = (self._as_written(each.output) for each in (self.clean, new))
        size, change = ((x * counted[..., None]).norm(dim=(1, 2)) for x in (before, after - before))
        # A reader that was silent and now is not has changed wholly.
        output = torch.where(size > 0, change / size, change.sign())
        moved = torch.zeros_like(output)
        if new.pattern is not None and self.clean.pattern is not None:
            rows = (new.pattern - self.clean.pattern).abs().sum(-1) / 2
            moved = (rows * counted).sum(-1) / counted.sum(-1)
        return {"pattern_change": moved[: len(batch)], "output_change": output[: len(batch)]}

    def behaviours(self, response: Response) -> Columns:
        """A head's behaviour scores on each prompt. Other nodes have none."""
        task, patterns = self.run.batch.task, response.pattern
        if patterns is None:
            return {}
        real = [patterns[row, : len(ids), : len(ids)] for row, ids in enumerate(task.clean)]
        return {
            name: torch.stack([behaviour(each, name, task.period or 0) for each in real])
            for name in (BEHAVIOURS if task.period else BEHAVIOURS[:3])  # two need a repeated block
        }

    def _as_written(self, output: Tensor) -> Float[Tensor, "sequence pos d_model"]:
        if self.node == LOGITS:
            norm = self._network.unembedding.norm
            return norm.centre(output) / norm.scale(output)
        if not self.node.is_head:
            return output
        attention = self._state.block.attention
        if attention.post_norm.kind != "none":  # held at its clean scale
            output = output / combine(attention, self._state.heads.z)[1][:, 0]  # type: ignore[index]
        return to_stream(self._network, self.node, output)


class Sensitivity(NamedTuple):
    """A reader, and the metric's gradient at its output."""

    reader: Reader
    gradient: Tensor

    def estimate(self, new: Response) -> Float[Tensor, "prompt"]:
        """The reader's change is exact, and only what follows it is linearised."""
        products = (new.output - self.reader.clean.output) * self.gradient
        return self.reader.run.readout.estimate(products.sum((1, 2)))


def final_gradient(run: BatchRun) -> tuple[Float[Tensor, "prompt"], Tensor]:
    """The clean metric, and its gradient at the last layer's output of whole prompts."""
    metric, gradient = run.readout.gradient()
    everywhere = torch.zeros_like(run.clean.resids[0])
    return metric, everywhere.index_put_(run.batch.read, gradient)


def sensitivities(run: BatchRun, nodes: Collection[Node]) -> Iterator[Sensitivity]:
    """For each of these readers, the last first, in one backward pass."""
    network, gradient = run.model.network, final_gradient(run)[1]
    if LOGITS in nodes:
        yield Sensitivity(Reader(run, LOGITS), gradient)
    for found in backward(network, run.clean.resids, gradient, min(nodes).layer):
        for node in nodes:
            if node.layer == found.state.layer:
                reader = Reader(run, node, found.state)
                yield Sensitivity(reader, reader.slope(found))
