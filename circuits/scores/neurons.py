"""Composition scores between heads and neurons, for one chosen head or a few chosen neurons.

A neuron writes one direction and reads one, or two with a gate. Its score with a head is the usual
`‖AB‖ / (‖A‖ ‖B‖)`, with those directions as the matrix on its side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError, check_count
from circuits.core.parts import INTO, KINDS, Node
from circuits.core.progress import track
from circuits.core.results import Result
from circuits.engine.composition import BASELINE_READERS, BASELINE_SEED, BASELINE_WRITERS
from circuits.engine.factors import product
from circuits.engine.folding import fold
from circuits.engine.products import linear
from circuits.engine.weights import MLP
from circuits.models.model import Model

Factors = Float[Tensor, "*head d_head d_model"]
Directions = Float[Tensor, "neuron rank d_model"]

_LABEL = "Scoring heads against neurons"


@dataclass(frozen=True, eq=False, repr=False)
class NeuronScores(Result):
    """One head's edges with every neuron, or one neuron's with every head."""

    model: str
    part: Node
    edges: pd.DataFrame  # the other end's `layer` and `index`, and `kind`, `score` and `baseline`

    def __repr__(self) -> str:
        others = "neurons" if self.part.is_head else "heads"
        return (
            f"<Scores of {self.model}: {len(self.edges):,} edges between {self.part} and {others}>"
        )

    def frame(self, top: int | None = 10) -> pd.DataFrame:
        """For each kind of input, the `top` edges by `excess` over the baseline. None keeps all.

        The kind is `in` from a head into a neuron, and `Q`, `K` or `V` from a neuron into a head.
        """
        table = self.edges.assign(excess=self.edges["score"] - self.edges["baseline"])
        table = table.sort_values("excess", ascending=False, kind="stable", ignore_index=True)
        if top is not None:
            check_count("top", top)
            table = table.groupby("kind").head(top).reset_index(drop=True)
        node = Node.neuron if self.part.is_head else Node.head
        others = [str(node(*at)) for at in zip(table.pop("layer"), table.pop("index"), strict=True)]
        writes = (table["kind"] == INTO) == self.part.is_head
        table.insert(0, "writer", np.where(writes, str(self.part), others))
        table.insert(1, "reader", np.where(writes, others, str(self.part)))
        return table.assign(edge=table["writer"] + ":" + table["reader"] + ":" + table["kind"])


def score_part(model: Model, part: Node, distance: int = 0) -> NeuronScores:
    if not (part.is_head or part.is_neuron):
        raise InputError(f"{part} is neither a head nor a neuron. Give one, as in L9H1 or L10N7.")
    model.check_part(part)
    if part.is_neuron:
        return score_neurons(model, [part], distance)[part]
    if not any(node.is_mlp for node in model.full_graph.writers):
        raise InputError(f"{model.name} has no MLPs, and so no neurons. Leave the part out.")
    factors, tables = _factors(model, part.layer, distance)[:, part.index], []
    for layer in track(range(model.arch.n_layers), _LABEL):
        reads, writes = _directions(model, layer, slice(None))
        for kind, directions, factor in _meetings(model, part.layer, layer, factors, reads, writes):
            tables.append(_table(model, layer, kind, _passed(factor, directions), directions))
    return NeuronScores(model.name, part, pd.concat(tables, ignore_index=True))


def score_neurons(
    model: Model, neurons: Sequence[Node], distance: int = 0
) -> dict[Node, NeuronScores]:
    """Each layer's heads are factored once for all of them."""
    ends = {node: _directions(model, node.layer, [node.index]) for node in sorted(neurons)}
    tables: dict[Node, list[pd.DataFrame]] = {node: [] for node in ends}
    for layer in track(range(model.arch.n_layers if ends else 0), _LABEL):
        factors = _factors(model, layer, distance)
        for node, both in ends.items():
            for kind, directions, factor in _meetings(model, layer, node.layer, factors, *both):
                scores = _passed(factor, directions)[0]
                tables[node].append(_table(model, layer, kind, scores, directions))
    return {
        node: NeuronScores(model.name, node, pd.concat(found, ignore_index=True))
        for node, found in tables.items()
    }


def _meetings(
    model: Model, heads: int, mlp: int, factors: Tensor, reads: Directions, writes: Directions
) -> list[tuple[str, Directions, Factors]]:
    """The kinds of edge between these two layers, each with its neurons' and its heads' side."""
    if mlp < heads:
        return [(kind, writes, factor) for kind, factor in zip(KINDS, factors[1:], strict=True)]
    return [] if mlp == heads and model.arch.parallel else [(INTO, reads, factors[0])]


def _factors(model: Model, layer: int, distance: int) -> Float[Tensor, "input head d_head d_model"]:
    """At unit norm: what each head writes, and what its Q, K and V read."""
    heads = fold(model.attention(layer), distance)
    qk, ov = product(heads.q, heads.k), product(heads.v, heads.o)
    return torch.stack([ov.side_b(), qk.side_a(), qk.side_b(), ov.side_a()])


def _directions(
    model: Model, layer: int, neurons: list[int] | slice
) -> tuple[Directions, Directions]:
    """What these neurons read and what they write, with the norms folded in as for heads."""
    model.n_neurons(layer)  # it refuses a mixture of experts
    mlp = model.network.block(layer).mlp
    assert isinstance(mlp, MLP)
    reads = [mlp.norm.fold(each.weight[neurons]) for each in (mlp.up, mlp.gate) if each]
    writes = mlp.norm.centre(mlp.output_weights(neurons))
    return torch.stack(reads, 1).to(model.device), writes[:, None].to(model.device)


def _passed(factors: Factors, directions: Directions) -> Float[Tensor, "neuron *head"]:
    """The share of the directions' norm that each factor passes. It is 0 for a zero direction."""
    through = linear(directions, factors.flatten(0, -2)).square().sum(1)
    sizes = directions.square().sum((1, 2))[:, None]
    shares = torch.where(sizes > 0, through / sizes, 0.0)
    return shares.unflatten(-1, factors.shape[:-1]).sum(-1).sqrt()


def _table(
    model: Model, layer: int, kind: str, scores: Float[Tensor, "other"], directions: Directions
) -> pd.DataFrame:
    baseline = _baseline(model.arch.d_model, model.arch.d_head, directions.shape[1])
    columns = {"layer": layer, "index": range(len(scores)), "kind": kind}
    return pd.DataFrame(columns | {"score": scores.cpu().double().numpy(), "baseline": baseline})


@cache
def _baseline(d_model: int, d_head: int, rank: int) -> float:
    """The mean score of random heads with random neurons: always the same, as drawn on the CPU."""
    generator = torch.Generator().manual_seed(BASELINE_SEED)
    heads = torch.randn(2, BASELINE_WRITERS, d_head, d_model, generator=generator)
    neurons = torch.randn(10 * BASELINE_READERS, rank, d_model, generator=generator)
    return float(_passed(product(*heads).side_a(), neurons).double().mean())
