"""Runs a circuit of nodes: a gate on each node at each position, and the gradient of each gate.

The residual stream is that of a recorded run in which every node is ablated, plus each node's
change times its gate. All readers share it, so a layer costs the same at any depth. A node is
computed only at the positions where its gate is open.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circuits.core.computation_graph import Circuit, NodeGraph, Stage
from circuits.core.parts import KINDS, Node
from circuits.engine.attention import (
    QKV,
    Heads,
    HeadStates,
    PerHead,
    Resid,
    project,
    project_each,
    some_heads,
    split_heads,
    write,
)
from circuits.engine.fully_ablated import FullyAblatedRun
from circuits.engine.gates import EdgeValues, runs_again
from circuits.engine.loop import Network, Pass, run
from circuits.engine.products import product
from circuits.engine.weights import MLP, Attention, FeedForward

Tokens = Int[Tensor, "_chosen"]


@dataclass(frozen=True)
class NodeStep:
    """The part of a stage that has to be computed."""

    stage: Stage
    nodes: Heads  # those that are open at some position
    positions: frozenset[int]  # those at which some node is open


class NodeRoute:
    """What to compute for any gates that are zero outside `support`."""

    def __init__(self, full_graph: NodeGraph, support: Circuit, device: torch.device) -> None:
        self.device, self.steps = device, dict[Node, NodeStep]()
        self.of_neurons = full_graph.unit == "neuron"
        self.exists, kept = full_graph.edges.to(device), (support & full_graph.edges)[:, 0]
        for stage in full_graph.stages:
            if (own := kept[:, stage.writers]).any():
                positions = frozenset(own.any(1).nonzero()[:, 0].tolist())
                nodes = own.any(0).nonzero()[:, 0].to(device)
                self.steps[stage.node] = NodeStep(stage, nodes, positions)


class NodePass(Pass):
    """One run of a circuit of nodes. Under `torch.enable_grad()` it keeps what `gradient` needs."""

    def __init__(
        self, network: Network, route: NodeRoute, gates: Tensor, empty: FullyAblatedRun
    ) -> None:
        super().__init__(empty.embed, empty.window)
        self._network, self._route, self._empty = network, route, empty
        self._gates = gates.to(empty.embed, copy=True).requires_grad_(torch.is_grad_enabled())
        self._change = self._before_heads = empty.embed_change
        self._changed = empty.changed  # the positions at which the stream may not be the recording
        run(network, [self])

    def heads(self, layer: int, attention: Attention, resid: Resid) -> HeadStates:
        self._before_heads = self._change
        if step := self._route.steps.get(Node.head(layer, 0)):
            self._add(self._heads_change, step, attention, resid + self._change)
        return self._empty.captured[layer][0]

    def mlp(self, layer: int, mlp: FeedForward, resid: Resid) -> Resid:
        if step := self._route.steps.get(Node.mlp(layer)):
            change = self._before_heads if mlp.parallel else self._change
            own = partial(self._neurons_change, resid)
            self._add(
                own if self._route.of_neurons else self._mlp_change, step, mlp, resid + change
            )
        return self._empty.captured[layer][1]

    def final(self) -> Resid:
        return self.resid + self._change

    def gradient(self, objective: Tensor, against: None = None) -> EdgeValues:
        """Of each gate that is computed. It stays on the model's device."""
        if not objective.requires_grad:  # no gate is open at any of these prompts' positions
            return torch.zeros_like(self._gates)
        return (
            torch.autograd.grad(objective, self._gates, retain_graph=True)[0] * self._route.exists
        )

    def _add(
        self,
        change: Callable[..., Tensor],
        step: NodeStep,
        weights: Attention | FeedForward,
        x: Resid,
    ) -> None:
        tokens, labels = self._empty.tokens_at(step.positions)
        if not len(tokens):
            return
        gates = self._gates[:, 0, step.stage.writers].index_select(0, labels)
        given = step, x, gates, tokens, self._empty.tokens_at(self._changed)[0]
        if torch.is_grad_enabled() and runs_again(self._network, weights, x.dtype):
            written = checkpoint(change, *given, use_reentrant=False, preserve_rng_state=False)
        else:
            written = change(*given)
        self._change = self._change.index_add(0, tokens, written)
        self._changed |= step.positions

    def _mlp_change(
        self,
        step: NodeStep,
        x: Resid,
        gates: Float[Tensor, "chosen node"],
        tokens: Tokens,
        _: Tokens,
    ) -> Float[Tensor, "chosen d_model"]:
        layer = step.stage.node.layer
        mlp, recorded = self._network.block(layer).mlp, self._empty.captured[layer][1]
        assert mlp is not None
        return (mlp(x.index_select(0, tokens)) - recorded[tokens]) * gates

    def _neurons_change(
        self,
        recorded: Resid,
        step: NodeStep,
        x: Resid,
        gates: Float[Tensor, "chosen node"],
        tokens: Tokens,
        _: Tokens,
    ) -> Float[Tensor, "chosen d_model"]:
        """No neuron's value is recorded. It follows from the recorded stream, or is a constant."""
        layer, empty = step.stage.node.layer, self._empty
        mlp = self._network.block(layer).mlp
        assert isinstance(mlp, MLP)
        some = None if len(step.nodes) == mlp.n_neurons else step.nodes.cpu()
        columns = slice(None) if some is None else some
        with torch.no_grad():
            before = mlp.values(recorded[tokens], some)
            if empty.neurons is not None:
                by_name, names = empty.neurons
                constant = by_name[layer][:, columns][names[tokens]]
                before = torch.where(empty.where[tokens], constant, before)
        change = (mlp.values(x.index_select(0, tokens), some) - before) * gates[:, columns]
        return mlp.project(change, columns)

    def _heads_change(
        self,
        step: NodeStep,
        x: Resid,
        gates: Float[Tensor, "chosen node"],
        tokens: Tokens,
        changed: Tokens,
    ) -> Float[Tensor, "chosen d_model"]:
        """Queries are computed at `tokens`, and keys and values wherever the stream has changed."""
        layer, coupled = step.stage.node.layer, step.stage.coupled
        attention, recorded = self._network.block(layer).attention, self._empty.captured[layer][0]
        heads = torch.arange(attention.n_heads, device=x.device) if coupled else step.nodes
        qkv = [some_heads(states, heads) for states in recorded.qkv]
        for index, at in enumerate((tokens, changed, changed)):
            if len(at):
                new = self._project(attention, KINDS[index], heads, x, at)
                qkv[index] = qkv[index].index_copy(1, at, new)
        z = self.layout.attend(attention, layer, QKV(*qkv), heads)
        if coupled:
            z = some_heads(write(attention, recorded.qkv, z).written, step.nodes)
        change = (z - some_heads(recorded.written, step.nodes)).index_select(1, tokens)
        change = change.transpose(0, 1) * gates.index_select(1, step.nodes)[..., None]
        weights = some_heads(attention.output_weights(), step.nodes).flatten(0, 1)
        return product(change.flatten(1), weights, attention.o.fast)

    def _project(
        self, attention: Attention, kind: str, heads: Heads, x: Resid, tokens: Tokens
    ) -> PerHead:
        x, positions = x.index_select(0, tokens), self.layout.positions[tokens]
        gain = attention.inner_norm(kind).gain
        shared = len(attention.projection(kind).weight) <= len(heads) * attention.d_head
        if shared or (gain is not None and len(gain) != attention.d_head):
            projected = project(attention, kind, attention.norm(x), positions)
            return some_heads(split_heads(attention, kind, projected, positions), heads)
        return project_each(attention, kind, heads, x, positions)
