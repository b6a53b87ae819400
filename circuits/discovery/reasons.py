"""Why a circuit's heads look where they do: the parts that lift each one's query and its keys.

A part's *lift* is its share of the head's scores, less each row's mean, averaged under the head's
own pattern. The first token is left out, since heads rest on it whatever their inputs say. With the
norms' scales held, the lift is linear in the stream, so one gradient gives every part's share.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.parts import Part
from circuits.discovery.metrics import estimate
from circuits.discovery.prompts import distinct_sample
from circuits.engine.attention import pattern, project_each, raw_scores, visible
from circuits.engine.outputs import to_stream
from circuits.engine.weights import Attention, Norm
from circuits.graph.build import Record
from circuits.tasks.batching import Columns

MOST_PROMPTS, MOST_TOKENS = 16, 400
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
        stacked = torch.stack([slopes.pop(role).transpose(0, 1) for role in roles], 1).flatten(-2)
        lifts = []
        for _, own_writers in groupby(writers, key=lambda node: node.layer):
            outputs = [to_stream(model.network, x, run.clean.of(x)[:n]) for x in own_writers]
            stream = torch.stack(outputs, 1).flatten(-2)
            lifts.append(torch.einsum("prsx,pwx->rswp", stacked, stream))
        return {"lifts": torch.cat(lifts, 2)}

    count = max(4, min(MOST_PROMPTS, MOST_TOKENS // task.longest))
    sample = Experiment(model, distinct_sample(task, count), "zero")  # which needs no second run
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
    held, length = replace(attention, **norms), resid.shape[1]
    positions, slopes = torch.arange(length, device=resid.device), []
    even = _after_first(visible(attention, length, resid.device).float())
    for head, rows in zip(heads, queries, strict=True):
        one = torch.tensor([head], device=resid.device)
        with torch.enable_grad():
            streams = [resid[:, None].detach().requires_grad_() for _ in "QK"]
            q, k = (
                project_each(held, kind, one, x, positions)[:, 0]
                for kind, x in zip("QK", streams, strict=True)
            )
            paid = _after_first(pattern(attention, q.detach(), k.detach()))
            lift = (raw_scores(attention, q, k) * (paid - even) * rows[..., None]).sum()
            found = torch.stack(torch.autograd.grad(lift, streams))[:, :, 0]
        slopes.append(found / rows.sum(1)[:, None, None])  # NaN with no such row
    return slopes


def _after_first(weights: Float[Tensor, "... query key"]) -> Float[Tensor, "... query key"]:
    weights = weights * (torch.arange(weights.shape[-1], device=weights.device) > 0)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
