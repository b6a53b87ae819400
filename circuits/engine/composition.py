"""Every edge's score, from heads read one layer at a time, within a memory budget."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.engine import pairs
from circuits.engine.factors import product
from circuits.engine.folding import FoldedHeads

BASELINE_SEED = 0
BASELINE_WRITERS, BASELINE_READERS = 15, 20


class Rule(NamedTuple):
    """How a measure compares factors, and what it first does to them in place."""

    compare: Callable[[pairs.Job], pairs.Table]
    prepare: Callable[[pairs.Writers], None] = lambda factors: None
    fast: bool = False


class Composition(NamedTuple):
    scores: Float[Tensor, "writer reader kind"]  # Q, K, V; NaN where the reader is not later
    fourth_powers: Float[Tensor, "head 2"]  # Σσ⁴ of QK and of OV, at unit norm


def compose(
    read: Callable[[int], FoldedHeads],
    n_layers: int,
    rule: Rule,
    budget: int,
    report: Callable[[float], None] = lambda done: None,
) -> Composition:
    """Holds as many layers' factors as `budget` bytes allow, and reads layers again if it must."""
    unused = [read(0)]  # its shape is needed first, and it is freed once it is factored
    (n, m, d), like = unused[0].q.shape, unused[0].q.new_empty(0)
    scratch, layer_bytes = budget // 16, like.element_size() * n * m * d
    room = int((budget - scratch) / layer_bytes / (1.5 if rule.fast else 1))  # a rounded copy too
    writer_room = max(1, min(n_layers - 1, room * 3 // 5))
    # Early readers have few writers, so doing them first saves much memory for little work.
    reader_room = max(1, min(n_layers // 2, (room - writer_room) // 3))
    writers, readers = like.new_empty(writer_room, n, m, d), like.new_empty(reader_room, 3, n, m, d)
    scores = like.new_full((n_layers, n, n_layers, n, 3), torch.nan)
    fourth_powers = like.new_zeros(n_layers, n, 2)
    total, finished = n_layers * (n_layers - 1) // 2, 0

    for first in range(0, n_layers - 1, writer_room):
        last = min(first + writer_room, n_layers - 1)
        waiting: list[int] = []
        for layer in range(first, n_layers):
            fourth_powers[layer] = _factor(
                unused.pop() if unused else read(layer),
                rule,
                writers[layer - first] if layer < last else None,
                readers[len(waiting)] if layer > first else None,
            )
            if layer > first:
                waiting.append(layer)
            if not waiting or (n_layers - 1 - layer) % reader_room:
                continue
            counts = [min(reader, last) - first for reader in waiting]
            job = pairs.Job(
                writers[: counts[-1]].flatten(0, 1),
                readers[: len(waiting)].flatten(0, 2),
                [pairs.Span(3 * n * i, 3 * n * (i + 1), n * c) for i, c in enumerate(counts)],
                scratch,
                partial(_report_part, report, finished / total, sum(counts) / total),
                rule.fast,
            )
            table = rule.compare(job).unflatten(0, (-1, n)).unflatten(2, (-1, 3, n))
            for index, (reader, count) in enumerate(zip(waiting, counts, strict=True)):
                scores[first : first + count, :, reader] = table[:count, :, index].mT
            finished, waiting = finished + sum(counts), []
    return Composition(scores.view(n_layers * n, n_layers * n, 3), fourth_powers.flatten(0, 1))


def _factor(
    heads: FoldedHeads,
    rule: Rule,
    writers: pairs.Writers | None,
    readers: Float[Tensor, "kind head d_head d_model"] | None,
) -> Float[Tensor, "head 2"]:
    """Fills in those of one layer's factors that are wanted, and returns its Σσ⁴."""
    qk, ov = product(heads.q, heads.k), product(heads.v, heads.o)
    if writers is not None:
        rule.prepare(ov.side_b(writers))
    if readers is not None:
        for side, out in zip((qk.side_a, qk.side_b, ov.side_a), readers, strict=True):
            rule.prepare(side(out))
    return torch.stack([qk.fourth_powers(), ov.fourth_powers()], -1)


def _report_part(report: Callable[[float], None], start: float, share: float, done: float) -> None:
    report(start + share * done)


def null_scores(rule: Rule, d_model: int, d_head: int) -> Float[Tensor, "pair"]:
    """The scores of 300 pairs of random heads: always the same, since drawn on the CPU.

    They are all pairs of 15 writers and 20 readers. A random head has no favoured direction, so
    pairs that share one are still uncorrelated, at a seventeenth of the drawing.
    """
    generator = torch.Generator().manual_seed(BASELINE_SEED)
    drawn = torch.empty(2, BASELINE_WRITERS + BASELINE_READERS, d_head, d_model)
    torch.nn.init.kaiming_uniform_(drawn.view(-1, d_model), a=math.sqrt(5), generator=generator)
    factors = product(*drawn).side_a()
    rule.prepare(factors)
    writers, readers = factors.split([BASELINE_WRITERS, BASELINE_READERS])
    span = pairs.Span(0, BASELINE_READERS, BASELINE_WRITERS)
    return rule.compare(pairs.Job(writers, readers, [span], 2**28)).flatten()


def z_scores(composition: Composition, d: int) -> Float[Tensor, "writer reader kind"]:
    """How far a Frobenius score is from that of the same two heads, one turned at random.

    It is 0 where turning changes nothing: for a zero head, or a multiple of an orthogonal map.
    """
    spread = composition.fourth_powers - 1 / d
    spread = torch.where(spread > 1e-6 / d, spread, 0.0)
    variance = spread[:, None, 1:] * (spread[:, [0, 0, 1]] * (2 / max(1, (d - 1) * (d + 2))))
    deviation = composition.scores.square().sub_(1 / d)
    return deviation.mul_(variance.rsqrt_().nan_to_num_(posinf=0.0))
