"""Runs a circuit: a gate on every edge, and the gradient of each gate.

The residual stream is that of a recorded run in which every node is ablated. A reader's input is
that stream, plus each writer's *change* (its output in this run minus the recorded one) times the
gate between them. Nodes that cannot affect the logits are skipped. The backward pass is written out
stage by stage: autograd would copy all writers' changes at every stage.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circuits.core.parts import KINDS, LOGITS, Node
from circuits.core.wiring import Circuit, Stage, Wiring
from circuits.engine.attention import (
    QKV,
    Heads,
    HeadStates,
    Resid,
    project_each,
    put_heads,
    rewrite,
    some_heads,
    write,
)
from circuits.engine.layouts import Window
from circuits.engine.loop import Pass, Source, run
from circuits.engine.replacement import Outputs
from circuits.engine.weights import MLP, Attention

Streams = Float[Tensor, "_node token d_model"]
EdgeValues = Float[Tensor, "... reader writer"]
"""With an axis in front, there is a value for each of the window's groups of tokens."""


class EmptyCircuit(Pass):
    """The run in which every node writes its replacement, recorded for circuits to start from."""

    def __init__(
        self,
        source: Source,
        window: Window,
        embed: Float[Tensor, "token d_model"],
        replacement: Outputs,
        where: Bool[Tensor, "token"],
    ) -> None:
        """`embed` is the clean embedding. Outside `where`, nodes write what they compute."""
        self.window, self._where, self._everywhere = window, where[:, None], bool(where.all())
        self._replacement = replacement
        self.embed = torch.where(self._where, replacement.resids[0], embed)
        self.embed_change = embed - self.embed
        super().__init__(self.embed, window, capture=lambda state: (state.heads, state.mlp_out))
        run(source, [self])
        del self._replacement

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        states = super().heads(layer, attention, resid)
        written = torch.where(self._where, self._replacement.heads[layer], states.written)
        states = rewrite(attention, states, None, written)
        # Only a norm after the sum of heads reads `z` again.
        return replace(states, z=written) if attention.post_norm.kind == "none" else states

    def mlp(self, layer: int, mlp: MLP, resid: Resid) -> Resid:
        value = self._replacement.mlps[layer].expand_as(resid)
        return value if self._everywhere else torch.where(self._where, value, mlp(resid))


@dataclass(frozen=True)
class Step:
    """The part of a stage that has to be computed."""

    stage: Stage
    computed: Heads  # the stage's nodes that are run
    gated: tuple[Heads, ...]  # for each kind of input: which of those have an open edge into it
    read: Heads  # the nodes with an open edge out of them
    readers: slice  # these three count only the live readers and writers
    sees: int
    writers: slice


class Route:
    """What to compute for any gates that are zero outside `support`."""

    def __init__(
        self, wiring: Wiring, support: Circuit, self_consistent: bool, device: torch.device
    ) -> None:
        live = wiring.effective(support, self_consistent)
        readers, writers = live.any(1), live.any(0)
        readers[-1] = writers[0] = True  # the logits and the embedding
        self.shape, self.device = support.shape, device
        self.cells = readers.nonzero(), writers.nonzero()[:, 0]
        self.exists = wiring.edges[self.cells]
        self.steps: dict[Node, Step] = {}
        before_reader = [0, *readers.cumsum(0).tolist()]
        before_writer = [0, *writers.cumsum(0).tolist()]
        for stage in wiring.stages:
            read = readers[-1:] if stage.node == LOGITS else writers[stage.writers]
            if read.any():
                gated = readers[stage.readers].view(-1, len(read))
                computed = gated.any(0) if stage.coupled else read
                self.steps[stage.node] = Step(
                    stage,
                    self._indices(computed),
                    tuple(self._indices(kind[computed]) for kind in gated),
                    self._indices(read),
                    slice(before_reader[stage.readers.start], before_reader[stage.readers.stop]),
                    before_writer[stage.sees],
                    slice(before_writer[stage.writers.start], before_writer[stage.writers.stop]),
                )

    def pack(self, gates: Tensor) -> Tensor:
        return gates.view(-1, *self.shape)[:, *self.cells].to(self.device)

    def unpack(self, packed: Tensor) -> Tensor:
        values = torch.zeros(len(packed), *self.shape, dtype=packed.dtype)
        values[:, *self.cells] = packed.cpu() * self.exists
        return values

    def _indices(self, flags: Bool[Tensor, "node"]) -> Heads:
        return flags.nonzero()[:, 0].to(self.device)


class CircuitPass(Pass):
    """One run of a circuit. Under `torch.enable_grad()` it keeps what `gradient` needs."""

    def __init__(self, route: Route, gates: Tensor, empty: EmptyCircuit, share: float = 1) -> None:
        """`share` is how far the embedding has moved from the ablated one to the clean one."""
        super().__init__(empty.embed, empty.window)
        self._route, self._empty, self._shape = route, empty, gates.shape
        self._gates = route.pack(gates).to(empty.embed.dtype)
        groups = empty.window.groups if gates.ndim == 3 else [slice(None)]
        self._groups = [(index, at) for index, at in enumerate(groups) if len(empty.embed[at])]
        self.changes = empty.embed.new_empty(self._gates.shape[-1], *empty.embed.shape)
        self.changes[0] = empty.embed_change * share
        self._graph: list[tuple[Step, Tensor, Tensor]] = []

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        recorded = self._empty.captured[layer][0]
        if step := self._route.steps.get(Node(layer, 0)):
            change = partial(self._heads_change, layer, attention, recorded, step)
            if torch.is_grad_enabled() and attention.q.weight.dtype != resid.dtype:
                # Otherwise autograd would keep the widened weights, and undo bfloat16's saving.
                change = partial(checkpoint, change, use_reentrant=False)
            self._compute(step, resid, change)
        return recorded

    def mlp(self, layer: int, mlp: MLP, resid: Resid) -> Resid:
        recorded = self._empty.captured[layer][1]
        if step := self._route.steps.get(Node.mlp(layer)):
            self._compute(step, resid, lambda x: mlp(x if len(x) else resid[None]) - recorded)
        return recorded

    def final(self) -> Resid:
        return self._compute(self._route.steps[LOGITS], self.resid, lambda inputs: inputs)[0]

    def gradient(self, objective: Tensor, against: Tensor | None = None) -> EdgeValues:
        """For each edge between computed nodes, the gradient at its reader's input dotted with
        its writer's change. That is the gate's gradient, unless `against` gives other changes.
        """
        changes = self.changes if against is None else against
        packed = torch.zeros_like(self._gates)
        for step, at_inputs in self._backward(objective):
            for group, at in self._groups:
                products = at_inputs[:, at].flatten(1) @ changes[: step.sees, at].flatten(1).T
                packed[group, step.readers, : step.sees] = products
        return self._route.unpack(packed).view(self._shape)

    def _compute(self, step: Step, resid: Resid, change: Callable[[Tensor], Tensor]) -> Tensor:
        gates = self._gates[:, step.readers, : step.sees]
        inputs = resid.repeat(gates.shape[1], 1, 1)
        self._add_products(inputs, gates, self.changes[: step.sees])
        output = change(inputs.requires_grad_(torch.is_grad_enabled()))
        if step.stage.node != LOGITS:
            self.changes[step.writers] = output.detach()
        if inputs.requires_grad and len(inputs):
            self._graph.append((step, inputs, output))
        return output

    def _add_products(self, total: Streams, gates: Tensor, streams: Streams) -> None:
        for group, at in self._groups:
            total[:, at].flatten(1).addmm_(gates[group], streams[:, at].flatten(1))

    def _backward(self, objective: Tensor) -> Iterator[tuple[Step, Tensor]]:
        at_writers = torch.zeros_like(self.changes)
        for step, inputs, output in reversed(self._graph):
            last = step.stage.node == LOGITS
            source, seed = (objective, None) if last else (output, at_writers[step.writers])
            at_inputs = torch.autograd.grad(source, inputs, seed, retain_graph=True)[0]
            gates = self._gates[:, step.readers, : step.sees]
            self._add_products(at_writers[: step.sees], gates.mT, at_inputs)
            yield step, at_inputs

    def _heads_change(
        self, layer: int, attention: Attention, recorded: HeadStates, step: Step, inputs: Streams
    ) -> Streams:
        """How the read heads' outputs differ from the recording's, given the gated inputs."""
        qkv = [some_heads(x, step.computed) for x in recorded.qkv]
        own = inputs.split([len(gated) for gated in step.gated])
        for index, (kind, gated) in enumerate(zip(KINDS, step.gated, strict=True)):
            if len(gated):
                heads, positions = step.computed[gated], self.layout.positions
                new = project_each(attention, kind, heads, own[index], positions)
                qkv[index] = put_heads(qkv[index], gated, new)
        written = qkv[0]  # of no heads, if none is computed
        if len(step.computed):
            written = self.layout.attend(attention, layer, QKV(*qkv), step.computed)
        if step.stage.coupled:
            z = put_heads(recorded.z, step.computed, written)
            written = some_heads(write(attention, recorded.qkv, z).written, step.read)
        change = written - some_heads(recorded.written, step.read)
        return change @ some_heads(attention.output_weights(), step.read)
