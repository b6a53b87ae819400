"""Ablations run in full: each starts at the layer it first changes, and they run side by side."""

from collections.abc import Sequence
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.runs import CleanRun
from circuits.core.parts import Edge, Node
from circuits.core.progress import Progress, track
from circuits.engine import replay
from circuits.engine.edges import Changes, Readers, Response
from circuits.engine.replay import PerHead, Resid


def readers_at(run: CleanRun, layer: int) -> Readers:
    attention, resid = run.model.attention(layer), run.trace.resid[layer]
    return Readers(attention, resid, replay.attend(attention, resid))


def writer_change(run: CleanRun, writer: Node) -> Changes:
    return run.changes[[writer.layer * run.model.arch.n_heads + writer.head]]


def edge_response(readers: Readers, edge: Edge, change: Changes) -> Response:
    return readers.respond(edge.kind, change, readers.scales(change))


def spliced(readers: Readers, reader: Node, response: Response) -> PerHead:
    """The layer's `z` with one head changed: its group's other heads do not see the ablation."""
    z = readers.states.z.clone()
    z[:, reader.head] += response.z[:, reader.head, :, 0]
    return z


def leave_layer(run: CleanRun, layer: int, z: PerHead) -> Resid:
    return replay.finish_layer(run.model.network.blocks[layer], run.trace.resid[layer], z)[0]


def edge_metrics(
    run: CleanRun, edges: Sequence[Edge], progress: Progress
) -> Float[Tensor, "edge batch"]:
    """Each prompt's metric with each edge ablated on its own."""
    order = sorted(range(len(edges)), key=lambda index: edges[index].reader.layer)
    size = run.runs_at_once
    groups = [order[start : start + size] for start in range(0, len(order), size)]
    metrics = torch.empty(len(edges), len(run.batch.rows), device=run.model.device)
    for group in track(groups, progress, "Running edges in full"):
        metrics[group] = run.metric(_run_together(run, [edges[index] for index in group]))
    return metrics


def _run_together(run: CleanRun, edges: list[Edge]) -> Resid:
    """Edges come in order of their reader's layer, where each joins the batch."""
    network, stack, reached = run.model.network, None, 0
    for layer, joining in groupby(edges, key=lambda edge: edge.reader.layer):
        readers = readers_at(run, layer)
        outputs = [] if stack is None else [network.resume(stack, reached, layer + 1)]
        for edge in joining:
            response = edge_response(readers, edge, writer_change(run, edge.writer))
            outputs.append(leave_layer(run, layer, spliced(readers, edge.reader, response)))
        stack, reached = torch.cat(outputs), layer + 1
    return network.resume(stack, reached)  # type: ignore[arg-type]


def without_head(run: CleanRun, writer: Node, stop: int) -> Resid:
    """The input of layer `stop`, with one head ablated for everything downstream."""
    rewrites = run.stand_ins.rewrites([writer])
    return run.model.network.resume(run.trace.resid[writer.layer], writer.layer, stop, rewrites)


def head_response(readers: Readers, resid: Resid) -> Response:
    """How a layer's heads differ when `resid` is their input, in the form of an edge's response."""
    clean, new = readers.states, replay.attend(readers.attention, resid)
    return Response((new.pattern - clean.pattern)[..., None, :], (new.z - clean.z)[..., None, :])
