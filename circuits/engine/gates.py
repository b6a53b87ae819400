"""Runs a circuit: a gate on every edge, and the gradient of each gate.

The residual stream is that of a recorded run in which every node is ablated. A reader's input is
that stream, plus each writer's *change* (its output in this run minus the recorded one) times the
gate between them. Nodes that cannot affect the logits are skipped. The backward pass is written out
stage by stage: autograd would copy all writers' changes at every stage.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.computation_graph import Circuit, ComputationGraph, Stage
from circuits.core.parts import KINDS, LOGITS, Node
from circuits.engine.attention import (
    QKV,
    Heads,
    HeadStates,
    Resid,
    project_each,
    put_heads,
    some_heads,
    write,
)
from circuits.engine.fully_ablated import FullyAblatedRun
from circuits.engine.loop import Fetched, Network, Pass, run
from circuits.engine.products import product
from circuits.engine.weights import Attention, FeedForward

EdgeValues = Float[Tensor, "... reader writer"]
"""With an axis in front, there is a value for each named position."""
Weights = Attention | FeedForward | None  # of one stage; the logits' stage has none


@dataclass(frozen=True)
class Rows:
    """What one stage computes at one position. The slices count its live readers and writers."""

    position: int
    gated: tuple[Heads, ...]  # for each kind of input: the nodes with an open edge into it
    read: Heads  # the nodes with an open edge out of them
    readers: slice
    sees: int
    writers: slice


@dataclass(frozen=True)
class Step:
    """The part of a stage that has to be computed."""

    stage: Stage
    computed: Heads  # its nodes that are run
    rows: list[Rows]


class Route:
    """What to compute for any gates that are zero outside `support`."""

    def __init__(
        self,
        full_graph: ComputationGraph,
        support: Circuit,
        self_consistent: bool,
        device: torch.device,
    ) -> None:
        live = full_graph.effective(support, self_consistent)
        readers, writers = live.any(2), live.any(1)
        readers[:, -1] = writers[:, 0] = True  # the logits and the embedding
        if full_graph.positions is not None:
            _add_queries(full_graph, readers, writers)
        self.shape, self.device, self._exists = support.shape, device, full_graph.edges
        self._cells = [
            (r.nonzero(), w.nonzero()[:, 0]) for r, w in zip(readers, writers, strict=True)
        ]
        self._before = [F.pad(each.cumsum(1), (1, 0)).tolist() for each in (readers, writers)]
        self.steps: dict[Node, Step] = {}
        for stage in full_graph.stages:
            read = readers[:, -1:] if stage.node == LOGITS else writers[:, stage.writers]
            if read.any():
                gated = readers[:, stage.readers].unflatten(1, (-1, read.shape[1]))
                computed = gated.any(1).any(0) if stage.coupled else read.any(0)
                used = (read.any(1) | gated.flatten(1).any(1)).nonzero()[:, 0].tolist()
                rows = [self._rows(stage, at, gated[at], read[at]) for at in used]
                self.steps[stage.node] = Step(stage, self._indices(computed), rows)

    def pack(self, gates: Tensor) -> list[Tensor]:
        """By position: the gates between its live readers and writers, on the model's device."""
        stacked = gates.view(-1, *self.shape[-2:])
        cells = self._cells if gates.is_cpu else self._on_device[0]
        return [each[own].to(self.device) for each, own in zip(stacked, cells, strict=True)]

    def unpack(self, packed: list[Tensor]) -> Tensor:
        cells, exists = self._on_device
        values = packed[0].new_zeros(len(packed), *self.shape[-2:])
        for each, own, found in zip(values, cells, packed, strict=True):
            each[own] = found
        return values.view(self.shape).mul_(exists)

    @cached_property
    def _on_device(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        cells = [(r.to(self.device), w.to(self.device)) for r, w in self._cells]
        return cells, self._exists.to(self.device)

    def _rows(self, stage: Stage, at: int, gated: Tensor, read: Tensor) -> Rows:
        readers, writers = (before[at] for before in self._before)
        return Rows(
            at,
            tuple(map(self._indices, gated)),
            self._indices(read),
            slice(readers[stage.readers.start], readers[stage.readers.stop]),
            writers[stage.sees],
            slice(writers[stage.writers.start], writers[stage.writers.stop]),
        )

    def _indices(self, flags: Bool[Tensor, "node"]) -> Heads:
        return flags.nonzero()[:, 0].to(self.device)


def _add_queries(
    full_graph: ComputationGraph,
    readers: Bool[Tensor, "position reader"],
    writers: Bool[Tensor, "position writer"],
) -> None:
    """By position few queries are used, so none is recorded, and a run computes all it needs."""
    for stage in (stage for stage in full_graph.stages if stage.node.is_head):
        read = writers[:, stage.writers]
        inputs = readers[:, stage.readers].unflatten(1, (len(KINDS), -1))
        if stage.coupled:
            read = read.any(1, True) & (read | inputs.any(1)).any(0)
        inputs[:, 0] |= read


@dataclass(frozen=True)
class _Computed:
    """One step of a run, kept for its gradient."""

    step: Step
    resid: Resid
    inputs: list[Tensor]  # of the gated readers, at each position
    outputs: Sequence[Tensor] | None  # the read nodes' changes, unless they must be run again


def runs_again(network: Network, weights: Weights, dtype: torch.dtype) -> bool:
    """Where autograd would hold every fetched layer, or a widened copy of every head."""
    if isinstance(weights, Attention) and weights.q.weight.dtype != dtype:
        return True
    return weights is not None and isinstance(network.blocks, Fetched)


class CircuitPass(Pass):
    """One run of a circuit. Under `torch.enable_grad()` it keeps what `gradient` needs.

    By position, a node reads and writes only at the tokens where the circuit has it do so.
    """

    def __init__(
        self,
        network: Network,
        route: Route,
        gates: Tensor,
        empty: FullyAblatedRun,
        alpha: float = 1.0,
    ) -> None:
        """`alpha` is how far the embedding has moved from the ablated one to the clean one."""
        super().__init__(empty.embed, empty.window)
        self._network, self._route, self._empty = network, route, empty
        self._gates = [each.to(empty.embed.dtype) for each in route.pack(gates)]
        self._tokens = [empty.window.group(at) for at in range(len(self._gates))]
        self.changes = self._start(alpha)
        """By position: a (live writer, token, d_model) tensor."""
        self._graph: list[_Computed] = []
        run(network, [self])

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        if step := self._route.steps.get(Node.head(layer, 0)):
            self._compute(step, resid, attention)
        return self._empty.captured[layer][0]

    def mlp(self, layer: int, mlp: FeedForward, resid: Resid) -> Resid:
        if step := self._route.steps.get(Node.mlp(layer)):
            self._compute(step, resid, mlp)
        return self._empty.captured[layer][1]

    def final(self) -> Resid:
        read = self._compute(self._route.steps[LOGITS], self.resid, None)
        return torch.cat([*read], 1)[0]

    def gradient(self, objective: Tensor, against: list[Tensor] | None = None) -> EdgeValues:
        """For each edge between computed nodes, the gradient at its reader's input dotted with
        its writer's change. That is the gate's gradient, unless `against` gives other changes.
        It stays on the model's device.
        """
        changes = self.changes if against is None else against
        packed = [torch.zeros_like(gates) for gates in self._gates]
        for rows, at_inputs in self._backward(objective):
            seen = changes[rows.position][: rows.sees].flatten(1)
            packed[rows.position][rows.readers, : rows.sees] = at_inputs @ seen.T
        return self._route.unpack(packed)

    def _start(self, alpha: float) -> list[Tensor]:
        changes = []
        for gates, tokens in zip(self._gates, self._tokens, strict=True):
            embed = self._empty.embed_change[tokens]
            changes.append(embed.new_empty(gates.shape[1], *embed.shape))
            changes[-1][0] = embed * alpha
        return changes

    def _compute(self, step: Step, resid: Resid, weights: Weights) -> Sequence[Tensor]:
        inputs = []
        for rows in step.rows:
            base, seen = (
                resid[self._tokens[rows.position]],
                self.changes[rows.position][: rows.sees],
            )
            read = torch.addmm(base.flatten(), self._open(rows), seen.flatten(1))
            inputs.append(read.view(len(read), *base.shape).requires_grad_(torch.is_grad_enabled()))
        keep = torch.is_grad_enabled() and not runs_again(self._network, weights, resid.dtype)
        with torch.set_grad_enabled(keep):
            outputs = self._change(step, resid, weights, inputs)
        for rows, output in zip(step.rows, outputs, strict=True):
            if step.stage.node != LOGITS:
                self.changes[rows.position][rows.writers] = output.detach()
        if torch.is_grad_enabled():
            self._graph.append(_Computed(step, resid, inputs, outputs if keep else None))
        return outputs

    def _outputs(self, done: _Computed) -> Sequence[Tensor]:
        if done.outputs is not None:
            return done.outputs
        node = done.step.stage.node
        block = self._network.block(node.layer)
        with torch.enable_grad():
            weights = block.mlp if node.is_mlp else block.attention
            return self._change(done.step, done.resid, weights, done.inputs)

    def _open(self, rows: Rows) -> Float[Tensor, "reader writer"]:
        return self._gates[rows.position][rows.readers, : rows.sees]

    def _backward(self, objective: Tensor) -> Iterator[tuple[Rows, Tensor]]:
        at_writers = [torch.zeros_like(changes) for changes in self.changes]
        for done in reversed(self._graph):
            step, inputs, outputs = done.step, done.inputs, self._outputs(done)
            seeds = [at_writers[rows.position][rows.writers] for rows in step.rows]
            sources = [(x, seed) for x, seed in zip(outputs, seeds, strict=True) if x.requires_grad]
            if step.stage.node == LOGITS:
                sources = [(objective, torch.ones_like(objective))]
            if not sources:
                continue
            ends, slopes = zip(*sources, strict=True)
            found = torch.autograd.grad(ends, inputs, slopes, retain_graph=True, allow_unused=True)
            del outputs, sources, ends  # and with them a layer that was run again
            for rows, at_inputs in zip(step.rows, found, strict=True):
                if at_inputs is not None:
                    earlier = at_writers[rows.position][: rows.sees].flatten(1)
                    earlier.addmm_(self._open(rows).T, at_inputs.flatten(1))
                    yield rows, at_inputs.flatten(1)

    def _change(
        self, step: Step, resid: Resid, weights: Weights, inputs: list[Tensor]
    ) -> Sequence[Tensor]:
        """How the read nodes' outputs differ from the recording's, given the gated inputs."""
        if weights is None:
            return inputs
        if isinstance(weights, Attention):
            return self._heads_change(step, weights, inputs)
        recorded = self._empty.captured[step.stage.node.layer][1]
        spans = [self._tokens[rows.position] for rows in step.rows]
        read = [x[0] if len(x) else resid[at] for x, at in zip(inputs, spans, strict=True)]
        outputs = weights(torch.cat(read)).split([len(x) for x in read])
        return [(x - recorded[at])[None] for x, at in zip(outputs, spans, strict=True)]

    def _states(self, step: Step) -> list[Tensor]:
        """The computed heads' q, k and v where no open edge enters them, to be written over."""
        recorded = self._empty.captured[step.stage.node.layer][0]
        return [x.index_select(0, step.computed) for x in recorded.qkv]

    def _heads_change(self, step: Step, attention: Attention, inputs: list[Tensor]) -> list[Tensor]:
        layer = step.stage.node.layer
        recorded, qkv = self._empty.captured[layer][0], self._states(step)
        for rows, read in zip(step.rows, inputs, strict=True):
            at, own = self._tokens[rows.position], read.split([len(each) for each in rows.gated])
            for kind, heads, x, states in zip(KINDS, rows.gated, own, qkv, strict=True):
                if len(heads):
                    new = project_each(attention, kind, heads, x, self.layout.positions[at])
                    states[torch.searchsorted(step.computed, heads), at] = new
        z, held = qkv[0], step.computed  # of no heads, if none is computed
        if len(step.computed):
            z = self.layout.attend(attention, layer, QKV(*qkv), step.computed)
        if step.stage.coupled:
            z = write(attention, recorded.qkv, put_heads(recorded.z, step.computed, z)).written
            held = torch.arange(len(z), device=z.device)
        change, weights = z - some_heads(recorded.written, held), attention.output_weights()
        return [
            product(
                change[torch.searchsorted(held, rows.read), self._tokens[rows.position]],
                some_heads(weights, rows.read),
                attention.o.fast,
            )
            for rows in step.rows
        ]
