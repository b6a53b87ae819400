"""Why a circuit's heads look where they do: the parts that lift each one's query and its keys.

A part's *lift* is its share of the head's scores, less each row's mean, averaged under the head's
own pattern. The first token is left out, since heads rest on it whatever their inputs say. With the
norms' scales held, the lift is linear in the stream, so one gradient gives every part's share.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.parts import Part
from circuits.discovery.evidence import estimate
from circuits.engine.attention import pattern, project_all, raw_scores, visible
from circuits.engine.outputs import to_stream
from circuits.engine.weights import Attention, Norm
from circuits.graph.build import Record
from circuits.tasks.batching import Columns

MOST_PROMPTS = 16
LISTED = 3


class _HeldNorm(Norm):
    """No gradient passes through its scale."""

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.amplify(self.centre(x) / self.scale(x).detach())
        return normed if self.bias is None else normed + self.bias


def leading_parts(experiment: Experiment, roles: Sequence[Part]) -> dict[Part, Record]:
    """For each head at a position: the parts with the greatest lift, as `query` and as `key`."""
    model, task = experiment.model, experiment.task
    writers, by_layer = model.full_graph.writers, defaultdict(list)
    for role in roles:
        by_layer[role.writer.layer].append(role)

    def work(run: BatchRun) -> Columns:
        n = len(run.batch)
        slopes: dict[Part, Tensor] = {}
        for layer, own in by_layer.items():
            attention, resid = model.attention(layer), run.clean.resids[layer][:n]
            queries = [(run.batch.at(role.at) & run.batch.after_first)[:n] for role in own]
            heads = [role.writer.index for role in own]
            slopes |= dict(zip(own, _slopes(attention, resid, heads, queries), strict=True))
        stacked, lifts = torch.stack([slopes[role] for role in roles]), []
        for writer in writers:
            output = to_stream(model.network, writer, run.clean.of(writer)[:n])
            lifts.append(torch.einsum("rspx,px->rsp", stacked.flatten(-2), output.flatten(1)))
        return {"lifts": torch.stack(lifts, 2)}

    sample = experiment.on(task.take(range(len(task))[:MOST_PROMPTS]))
    found, records = sample.measure(work, writers)["lifts"], {}
    for role, sides in zip(roles, found, strict=True):
        seen = len(model.full_graph.sources(role.writer, "Q"))
        records[role] = {"lift_prompts": int((~sides[0, 0].isnan()).sum())}
        for side, lifts in zip(("query", "key"), sides[:, :seen], strict=True):
            means = lifts.nanmean(-1).nan_to_num()
            best = [index for index in means.argsort(descending=True)[:LISTED] if means[index] > 0]
            records[role][side] = [{"part": str(writers[i])} | estimate(lifts[i]) for i in best]  # type: ignore[assignment]
    return records


def _slopes(
    attention: Attention,
    resid: Float[Tensor, "prompt pos d_model"],
    heads: list[int],
    queries: list[Bool[Tensor, "prompt pos"]],
) -> list[Float[Tensor, "2 prompt pos d_model"]]:
    """For each head and its queries: the lift's gradient at the stream, through q and through k."""
    norms: dict[str, Any] = {
        name: _HeldNorm(**vars(getattr(attention, name))) for name in ("norm", "q_norm", "k_norm")
    }
    length, slopes = resid.shape[1], []
    with torch.enable_grad():
        stream = resid.detach().requires_grad_()
        qkv = project_all(
            replace(attention, **norms), stream, torch.arange(length, device=resid.device)
        )
        for head, rows in zip(heads, queries, strict=True):
            q, k = qkv.q[:, head], qkv.k[:, head]
            paid, even = (
                pattern(attention, q.detach(), k.detach()),
                visible(attention, length, q.device),
            )
            weights = (_after_first(paid) - _after_first(even.float())) * rows[..., None]
            sides = (q, k.detach()), (q.detach(), k)
            lifts = [(raw_scores(attention, *side) * weights).sum() for side in sides]
            found = [torch.autograd.grad(lift, stream, retain_graph=True)[0] for lift in lifts]
            slopes.append(torch.stack(found) / rows.sum(1)[:, None, None])  # NaN with no such row
    return slopes


def _after_first(weights: Float[Tensor, "... query key"]) -> Float[Tensor, "... query key"]:
    weights = weights * (torch.arange(weights.shape[-1], device=weights.device) > 0)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
