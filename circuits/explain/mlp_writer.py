"""An MLP as the writer of an edge. It has no one matrix, so its outputs on a task stand for it."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import Edge, EdgeLike
from circuits.engine.factors import psd_root
from circuits.engine.loop import LayerState, forward
from circuits.engine.moments import Moments
from circuits.engine.plan import Plan
from circuits.explain.pooling import without_answers
from circuits.explain.tokens import Tables
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.task import Task


class MLPOutputs(NamedTuple):
    """What an MLP writes on a task's prompts, less its mean.

    Position 0 is left out, since its activations are huge.
    """

    tokens: Int[Tensor, "token"]  # those in the prompts, in rising order
    means: Float[Tensor, "token d_model"]  # at each of them
    moments: Moments

    def root(self) -> Float[Tensor, "d_model d_model"]:
        """`root @ root.T` is the outputs' covariance, so `root.T` stands for a head's OV."""
        return psd_root(self.moments.covariance()[None])[0]


def open_edge(tables: Tables, name: EdgeLike) -> Edge:
    """An edge from a head or an MLP into a head, if the embedding can be extended as asked."""
    model, edge = tables.model, Edge.parse(name)
    if not edge.reader.is_head or not (edge.writer.is_head or edge.writer.is_mlp):
        raise InputError(
            f"{edge} is not an edge from a head or an MLP into a head. Give one, as in "
            "L4H11:L5H1:K or MLP0:L5H1:Q; the lens shows what any part writes."
        )
    model.check_part(edge)
    if tables.extended and edge.writer.is_mlp and edge.kind == "V":
        raise InputError(f"{edge} reads no embedding, so none can be extended. Leave that out.")
    tables.check_extends(edge.writer.layer if edge.kind == "V" else edge.reader.layer)
    return edge


def read_mlp(tables: Tables, edge: Edge, task: Task) -> MLPOutputs:
    """The writer's outputs, centred as the reader's norm centres them."""
    model, layer = tables.model, edge.writer.layer
    centre, moments = model.attention(edge.reader.layer).norm.centre, Moments()
    tokens = torch.tensor(sorted({token for ids in task.clean for token in ids[1:]}))
    tokens = tokens.to(model.device)
    sums = torch.zeros(len(tokens), model.arch.d_model, device=model.device)
    counts = sums.new_zeros(len(tokens), 1)

    def outputs(batch: Batch, _: Plan) -> Float[Tensor, "cell d_model"]:
        def capture(state: LayerState) -> Tensor | None:
            return state.mlp_out if state.layer == layer else None

        written = forward(model.network, batch.tokens, capture, layer + 1).captured[layer]
        return centre(written[batch.after_first])

    for batch, found in map_batches(model, without_answers(task), outputs, plain=True):
        rows = torch.searchsorted(tokens, batch.tokens[batch.after_first])
        sums.index_add_(0, rows, found)
        counts.index_add_(0, rows, torch.ones_like(found[:, :1]))
        moments.add(found)
    return MLPOutputs(tokens, sums / counts - sums.sum(0) / counts.sum(), moments)
