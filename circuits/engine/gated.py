"""Runs a model with a gate on every edge, and finds the gradient of each gate.

A reader's input is its input in a recorded, fully ablated run, plus each writer's *change* (this
run's output minus the recorded one) times the gate between them. Nodes that cannot affect the
logits are skipped. The backward pass is written out stage by stage: autograd would copy all
writers' changes at every stage.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circuits.core.parts import KINDS
from circuits.engine.network import Network
from circuits.engine.recording import Heads, Recording, Stream
from circuits.engine.replay import combine
from circuits.engine.weights import Attention, widen
from circuits.engine.wiring import Circuit, Stage, Wiring

Indices = Int[Tensor, "n"]
Streams = Float[Tensor, "node token d_model"]
EdgeValues = Float[Tensor, "reader writer"]


@dataclass(frozen=True)
class Step:
    """The part of a stage that has to be computed."""

    stage: Stage
    fed: tuple[Indices, ...]  # for each kind of input: which of `run` get a changed one
    run: Indices  # the stage's nodes that are computed
    heard: Indices  # those whose output is read

    @classmethod
    def of(
        cls,
        stage: Stage,
        fed: Bool[Tensor, "kind node"],
        heard: Bool[Tensor, "node"],
        device: torch.device,
    ) -> "Step":
        run = fed.any(0) if stage.coupled else heard

        def where(flags: Tensor) -> Indices:
            return flags.nonzero()[:, 0].to(device)

        return cls(stage, tuple(where(kind[run]) for kind in fed), where(run), where(heard))

    @classmethod
    def single(cls, stage: Stage, reader: int, device: torch.device) -> "Step":
        """One reader's input changes, and every output that it moves is heard."""
        flags = torch.arange(stage.readers.start, stage.readers.stop) == reader
        fed = flags.view(-1, stage.writers.stop - stage.writers.start)
        return cls.of(stage, fed, fed.any(0) | stage.coupled, device)


class Route:
    """What to compute for any gates that are zero outside `support`."""

    def __init__(
        self, wiring: Wiring, support: Circuit, settled: bool, device: torch.device
    ) -> None:
        live = wiring.effective(support, settled)
        readers, writers = live.any(1), live.any(0)
        readers[-1] = writers[0] = True  # the logits and the embedding
        self.shape, self.device = support.shape, device
        self.cells = readers.nonzero(), writers.nonzero()[:, 0]
        self.exists = wiring.edges[self.cells]
        self.steps: list[tuple[Step, slice, int, slice]] = []
        """Each with its readers, the writers it sees, and its own, counted among the live ones."""
        before_reader = [0, *readers.cumsum(0).tolist()]
        before_writer = [0, *writers.cumsum(0).tolist()]
        for stage in wiring.stages:
            heard = readers[-1:] if stage.part == "logits" else writers[stage.writers]
            if heard.any():
                step = Step.of(stage, readers[stage.readers].view(-1, len(heard)), heard, device)
                rows = slice(before_reader[stage.readers.start], before_reader[stage.readers.stop])
                own = slice(before_writer[stage.writers.start], before_writer[stage.writers.stop])
                self.steps.append((step, rows, before_writer[stage.sees], own))

    def pack(self, gates: EdgeValues) -> Tensor:
        return gates[self.cells].to(self.device)

    def unpack(self, packed: Tensor) -> EdgeValues:
        values = torch.zeros(self.shape, dtype=packed.dtype)
        values[self.cells] = packed.cpu() * self.exists
        return values


class GatedRun:
    """One forward pass. `final` is the input to the unembedding, at the window's tokens.

    Under `torch.enable_grad()` it keeps what `gradient` needs.
    """

    def __init__(
        self, network: Network, route: Route, gates: EdgeValues, ablated: Recording, embed: Stream
    ) -> None:
        """`embed` is the embedding's change."""
        self.route, self.gates = route, route.pack(gates).to(embed.dtype)
        self.changes: Streams = embed.new_empty(self.gates.shape[1], *embed.shape)
        self.changes[0] = embed
        self._kept: list[tuple[Tensor, Tensor]] = []
        flat = self.changes.flatten(1)
        for step, rows, sees, own in route.steps:
            base = stage_input(ablated, step.stage)
            inputs = torch.addmm(base.flatten(), self.gates[rows, :sees], flat[:sees])
            inputs = inputs.view(len(inputs), *base.shape).requires_grad_(torch.is_grad_enabled())
            if step.stage.part == "logits":
                self.final: Stream = inputs[0]
                output = self.final
            else:
                output = stage_change(network, ablated, step, inputs)
                self.changes[own] = output.detach()
            if inputs.requires_grad:
                self._kept.append((inputs, output))

    def gradient(self, objective: Tensor, against: Streams | None = None) -> EdgeValues:
        """For each edge between computed nodes, the gradient at its reader's input dotted with
        its writer's change. That is the gate's gradient, unless `against` gives other changes.
        """
        changes = (self.changes if against is None else against).flatten(1)
        packed = torch.zeros_like(self.gates)
        for rows, sees, at_inputs in self._backward(objective):
            packed[rows, :sees] = at_inputs @ changes[:sees].T
        return self.route.unpack(packed)

    def _backward(self, objective: Tensor) -> Iterator[tuple[slice, int, Tensor]]:
        at_writers = torch.zeros_like(self.changes)
        stages = zip(self.route.steps, self._kept, strict=True)
        for (step, rows, sees, own), (inputs, output) in reversed(list(stages)):
            if len(inputs):
                last = step.stage.part == "logits"
                source, seed = (objective, None) if last else (output, at_writers[own])
                at_inputs = torch.autograd.grad(source, inputs, seed, retain_graph=True)[0]
                at_inputs = at_inputs.flatten(1)
                at_writers.flatten(1)[:sees].addmm_(self.gates[rows, :sees].T, at_inputs)
                yield rows, sees, at_inputs


def stage_input(recording: Recording, stage: Stage) -> Stream:
    mlp_in = recording.layers[stage.layer].mlp_in if stage.part == "mlp" else None
    return recording.resid(stage.layer) if mlp_in is None else mlp_in


def stage_change(network: Network, recording: Recording, step: Step, inputs: Streams) -> Streams:
    """How the heard nodes' outputs differ from the recording's, given the fed readers' inputs."""
    block, recorded = network.blocks[step.stage.layer], recording.layers[step.stage.layer]
    if step.stage.part == "mlp":
        assert block.mlp is not None and recorded.mlp_out is not None
        read = inputs if len(inputs) else stage_input(recording, step.stage)[None]
        return block.mlp(read) - recorded.mlp_out
    if inputs.requires_grad and block.attention.q.weight.dtype != inputs.dtype:
        # Otherwise autograd would keep the widened weights, and undo bfloat16's saving.
        arguments = block.attention, recording, step, inputs
        return checkpoint(_heads_change, *arguments, use_reentrant=False)
    return _heads_change(block.attention, recording, step, inputs)


def _heads_change(
    attention: Attention, recording: Recording, step: Step, inputs: Streams
) -> Streams:
    window, recorded = recording.window, recording.layers[step.stage.layer]
    keys, values = _some(recorded.keys, step.run), _some(recorded.values, step.run)
    states = [_some(recorded.q, step.run), keys[:, window.inside], values[:, window.inside]]
    normed = attention.norm(inputs).split([len(fed) for fed in step.fed])
    for index, (kind, fed) in enumerate(zip(KINDS, step.fed, strict=True)):
        if len(fed):
            new = _project(attention, kind, step.run[fed], normed[index], window.positions)
            states[index] = states[index].index_copy(0, fed, new)
    q, k, v = states
    written = window.attend(attention, q, k, v, keys, values)
    if step.stage.coupled:
        z = recorded.z.index_copy(0, step.run, written)
        written = _some(z / combine(attention, z)[1], step.heard)
    change = written - _some(recorded.written, step.heard)
    return change @ _some(attention.output_weights(), step.heard)


def _project(
    attention: Attention, kind: str, heads: Indices, normed: Streams, positions: Indices
) -> Heads:
    """Each head's q, k or v from an input of its own, also where heads share those weights."""
    if attention.positions is not None and kind != "V":
        normed = normed + attention.positions[positions]
    linear, norm, width = attention.projection(kind), attention.inner_norm(kind), attention.d_head
    groups = heads // (attention.n_heads * width // len(linear.weight))
    if norm.gain is not None and len(norm.gain) != width:  # its scale is taken over all heads
        everyone = norm(linear(normed)).unflatten(-1, (-1, width))
        x = everyone[torch.arange(len(heads), device=heads.device), :, groups]
    else:
        weight = linear.weight.unflatten(0, (-1, width))
        shared = len(weight) < attention.n_heads
        x = normed @ widen(weight[groups] if shared else _some(weight, heads)).mT
        if linear.bias is not None:
            x = x + linear.bias.view(-1, 1, width)[groups]
        x = norm(x)
    return x if attention.rotary is None or kind == "V" else attention.rotary(x, positions)


def _some(by_head: Tensor, heads: Indices) -> Tensor:
    """The rows of distinct, ascending heads. All of them need no copy."""
    return by_head if len(heads) == len(by_head) else by_head[heads]
