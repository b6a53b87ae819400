"""What an ablation changes in the reader of an edge: a head, an MLP or the logits."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun
from circuits.core.parts import KINDS, LOGITS, Edge, Node
from circuits.engine.attention import QKV, combine, pattern, project_each, some_heads
from circuits.engine.loop import LayerState, backward, layer_state
from circuits.engine.patterns import BEHAVIOURS, behaviour
from circuits.engine.replacement import to_stream
from circuits.tasks.batching import Columns


class Response(NamedTuple):
    """A head's `z` and pattern, an MLP's output, or the stream that the unembedding reads."""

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
            self.clean = self.response_in(self._state)

    def capture(self, state: LayerState) -> Response | None:
        return self.response_in(state) if state.layer == self.node.layer else None

    def response_in(self, state: LayerState) -> Response:
        """The node's own part of its layer's state."""
        if state.mlp_out is not None and self.node.is_mlp:
            return Response(state.mlp_out)
        q, k, _ = (x[:, self.node.index] for x in state.heads.qkv)
        return Response(state.heads.z[:, self.node.index], pattern(state.block.attention, q, k))

    def respond(self, edge: Edge, where: Tensor) -> Response:
        """With one edge into it ablated at these tokens. Nothing but this node is run."""
        run, writer = self.run, edge.writer
        change = (run.replacement.of(writer) - run.clean.of(writer)) * where[..., None]
        change = to_stream(self._network, writer, change)
        if self.node == LOGITS:
            return Response(self._final + change)
        state, attention = self._state, self._state.block.attention
        if state.block.mlp is not None and state.mlp_in is not None and self.node.is_mlp:
            return Response(state.block.mlp(state.mlp_in + change))
        head = torch.tensor([self.node.index], device=change.device)
        qkv = [some_heads(x, head) for x in state.heads.qkv]
        own, positions = (state.resid + change)[:, None], run.layout.positions
        qkv[KINDS.index(edge.kind)] = project_each(attention, edge.kind, head, own, positions)
        z = run.layout.attend(attention, self.node.layer, QKV(*qkv))
        return Response(z[:, 0], pattern(attention, qkv[0][:, 0], qkv[1][:, 0]))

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
        if self.node.is_mlp:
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
                at_output = found.at_output if node.is_mlp else found.at_z[:, node.index]
                yield Sensitivity(Reader(run, node, found.state), at_output)
