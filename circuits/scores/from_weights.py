"""The measures that need only weights."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.cache import Entry
from circuits.core.devices import GB, shrinking, wide
from circuits.core.errors import InputError
from circuits.core.progress import report_progress
from circuits.engine import pairs
from circuits.engine.composition import Rule, compose, null_scores, z_scores
from circuits.engine.folding import FoldedHeads, fold
from circuits.engine.moments import Moments
from circuits.models.memory import check_memory, memory_budget
from circuits.models.model import Weights
from circuits.scores.measures import Measure

CPU_BUDGET = 4 * GB
_TABLES = 4  # the scores and their z, and the copy of each that is written to the cache
_RANGE_CUTOFF = 1e-10  # of the largest variance: what lies below it is rounding


def score_weights(weights: Weights, measure: Measure, distance: int) -> Entry:
    """`values`, `z` and `null`, as `Scores` holds them."""
    arch = weights.arch
    fast = weights.precision == "fast"
    rule = Rule(getattr(pairs, measure.comparison), fast=fast)
    if measure.comparison == "overlap":
        rule = rule._replace(prepare=pairs.flatten_spectrum)
    rebase, width = _whitening(weights) if measure.whitened else (lambda x: x, arch.d_model)
    work = partial(
        compose,
        lambda layer: rebase(fold(weights.attention(layer), distance)),
        arch.n_layers,
        rule,
        report=partial(report_progress, "Scoring every pair of heads"),
    )
    composition = shrinking(work, room_for_factors(weights))
    return {
        "values": composition.scores.cpu(),
        "z": z_scores(composition, width).cpu() if measure.comparison == "frobenius" else None,
        "null": null_scores(rule, width, arch.d_head),
    }


def room_for_factors(weights: Weights) -> int:
    """What the memory setting leaves beside the tables of scores, which must fit in it whole."""
    heads = weights.arch.n_layers * weights.arch.n_heads
    table, what = 4 * 3 * heads**2, f"Scoring every pair of {heads:,} heads"
    check_memory(_TABLES * table, weights.device, what, "Use a smaller model.", CPU_BUDGET)
    budget = memory_budget(weights.device, CPU_BUDGET)
    return max(budget - _TABLES * table, budget // 4)


def row_covariance(
    rows: Callable[[slice], Float[Tensor, "token d_model"]], count: int
) -> Float[Tensor, "d_model d_model"]:
    """Over the first `count` rows of a table of tokens, so without its spare rows."""
    moments = Moments()
    for start in range(0, count, 2048):
        moments.add(rows(slice(start, min(start + 2048, count))))
    return moments.covariance()


def _whitening(weights: Weights) -> tuple[Callable[[FoldedHeads], FoldedHeads], int]:
    """The change to the basis in which the embeddings' covariance is the identity, on its range."""
    embedding, centre = weights.embedding(), weights.attention(0).norm.centre
    size = weights.vocabulary.size
    covariance = row_covariance(lambda ids: centre(wide(embedding.of_tokens(ids))), size)
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > _RANGE_CUTOFF * variances[-1]
    if not kept.any():
        raise InputError("All token embeddings are equal, so none can be whitened. Use frobenius.")
    axes, deviations = axes[:, kept], variances[kept].sqrt()
    reading, writing = ((axes * s).float().to(weights.device) for s in (deviations, 1 / deviations))

    def rebase(heads: FoldedHeads) -> FoldedHeads:
        return FoldedHeads(
            heads.q @ reading, heads.k @ reading, heads.v @ reading, heads.o @ writing
        )

    return rebase, len(deviations)
