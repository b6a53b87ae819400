"""A loaded model, and the smaller protocol that scores need from it."""

import html
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch

from circuits.core.computation_graph import ComputationGraph
from circuits.core.errors import InputError
from circuits.core.parts import EMBED, Edge, Node
from circuits.engine.loop import Network
from circuits.engine.plan import Plan
from circuits.engine.weights import MLP, Attention, Embedding
from circuits.models.architecture import Architecture
from circuits.models.assembly import Rotaries
from circuits.models.memory import memory_budget
from circuits.models.placement import Placement
from circuits.models.vocabulary import Vocabulary


class Weights(Protocol):
    """Weights read one layer at a time: from a `Model`, or from a `Checkpoint`'s files."""

    name: str
    arch: Architecture

    @property
    def device(self) -> torch.device: ...

    @property
    def precision(self) -> str: ...

    @property
    def rotaries(self) -> Rotaries: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    def attention(self, layer: int) -> Attention: ...

    def embedding(self) -> Embedding: ...


@dataclass(eq=False, repr=False)
class Model:
    """A decoder ready for analysis. It holds no state from a run, so threads can share it."""

    name: str
    arch: Architecture
    placement: Placement
    fingerprint: str
    vocabulary: Vocabulary
    network: Network
    rotaries: Rotaries
    certify: Callable[[int], None] | None = None
    """Compares `network` with the model itself at this length, where no twin has stood for it."""
    source: str | None = None  # the name by which another process can load it
    own_text: tuple[str, ...] = ()  # stands in for our prose, where a model cannot read English
    notes: tuple[str, ...] = ()  # what had to be assumed in order to load it
    _certified: int = 0
    _neurons: dict[int, int] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __repr__(self) -> str:
        shape = f"{self.arch.n_layers} layers of {self.arch.n_heads} heads"
        return f"<Model {self.name}: {shape}, on {self.placement}>"

    @property
    def context(self) -> int:
        return self.arch.context

    @property
    def device(self) -> torch.device:
        """Where its activations are: the first of its devices."""
        return self.placement.devices[0]

    @property
    def precision(self) -> str:
        return self.placement.precision

    @cached_property
    def rough_network(self) -> Network:
        """For a search's gradients. What it finds is then measured on `network`."""
        fast = self.precision == "fast"
        return self.network.in_fast_precision(heads=True) if fast else self.network

    def _repr_html_(self) -> str:
        arch = self.arch
        shape = f"{arch.n_layers} layers of {arch.n_heads} heads, {arch.d_model:,} wide"
        lines = [f"{self.name} ({arch.family}): {shape}, on {self.placement}", *self.notes]
        return "".join(f"<p>{html.escape(line)}</p>" for line in lines)

    @property
    def dtype(self) -> torch.dtype:
        """How its matrices are stored. The arithmetic is float32."""
        return self.placement.dtype

    @cached_property
    def full_graph(self) -> ComputationGraph:
        layers = [0] * self.arch.n_layers if self.placement.stream else range(self.arch.n_layers)
        mlps = [self.network.block(layer).mlp is not None for layer in layers]
        coupled = self.attention(0).post_norm.kind != "none"
        return ComputationGraph(self.arch.n_heads, mlps, self.arch.parallel, coupled)

    def check_part(self, site: Node | Edge) -> None:
        """Refuses a node or an edge that it lacks. A neuron has the edges of its MLP."""
        nodes = [site] if isinstance(site, Node) else [site.writer, site.reader]
        for node in nodes:
            if node.is_resid and node.layer > self.arch.n_layers:
                last = self.arch.n_layers
                raise InputError(f"This model's streams run from resid0 to resid{last}.")
            if node.is_neuron and node.index >= (count := self.n_neurons(node.layer)):
                ends = Node.neuron(node.layer, 0), Node.neuron(node.layer, count - 1)
                raise InputError("The neurons of this MLP run from {} to {}.".format(*ends))
        whole = [Node.mlp(x.layer) if x.is_neuron else EMBED if x.is_resid else x for x in nodes]
        self.full_graph.check(
            whole[0] if isinstance(site, Node) else Edge(whole[0], whole[1], site.kind)
        )

    def n_neurons(self, layer: int) -> int:
        """Refuses a layer whose MLP has no neurons of its own to name."""
        if layer not in self._neurons:
            self.full_graph.check(Node.mlp(layer))
            if not isinstance(mlp := self.network.block(layer).mlp, MLP):
                raise InputError(
                    f"MLP{layer} is a mixture of experts. Each token goes to other experts, so a "
                    f"neuron's number names no one unit. Use MLP{layer} as a whole."
                )
            self._neurons[layer] = mlp.n_neurons
        return self._neurons[layer]

    def plan(self, length: int, budget: int | None = None, patterns: bool = True) -> Plan:
        """For prompts of up to `length` tokens. The budget is by default the user's setting."""
        arch, budget = self.arch, memory_budget(self.device) if budget is None else budget
        shape = arch.n_layers, arch.n_heads, arch.d_model, arch.d_head
        return Plan(*shape, length, self.device, budget, patterns)

    def attention(self, layer: int) -> Attention:
        return self.network.blocks[layer].attention

    def embedding(self) -> Embedding:
        return self.network.embedding

    def certify_length(self, length: int) -> None:
        """Call before running `network` on prompts this long: checks that it may be trusted."""
        if length > self.context:
            raise InputError(
                f"The text is {length:,} tokens long, and {self.name} takes at most "
                f"{self.context:,}{self.arch.context_reason}. Shorten it."
            )
        if self.certify is None:
            return
        limits = [0, self.arch.rope_context, *self.arch.windows]
        with self._lock:  # certifying hooks the model, and hooks are not thread-safe
            if any(limit is not None and self._certified <= limit < length for limit in limits):
                self.certify(length)
                self._certified = length


def precision_record(weights: Weights) -> dict[str, str]:
    """What a result stores. One made in float32 stores nothing, as in earlier releases."""
    return {} if weights.precision == "float32" else {"precision": weights.precision}
