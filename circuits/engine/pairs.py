"""Scores between all writers' and all readers' factors. `AB` itself is never formed.

With unit factors `F` and `G` the Frobenius score is `‖F Gᵀ‖` (Elhage et al. 2021). That costs
`2dm²` an edge. Its square is also `⟨FᵀF, GᵀG⟩`, which costs `d²` an edge once those symmetric
matrices are built, tile by tile. The cheaper form is used.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.engine.factors import orthonormal, singular_values
from circuits.engine.products import inner_products, input_type, linear

Writers = Float[Tensor, "writer d_head d_model"]
Readers = Float[Tensor, "reader d_head d_model"]
Table = Float[Tensor, "writer reader"]
Couplings = Float[Tensor, "writer d_head reader d_head"]

_TILE_OVERHEAD = 1.3  # diagonal tiles are done whole, and small products run slower
_DEAD = 1e-3  # the tiled form leaves a dead edge at about 2.5e-5, so these are redone


class _Tuning(NamedTuple):
    height: int  # of a tile
    width: int
    readers: int  # whose tiles are built and used together
    parts: int  # that a long inner product is split into, to keep every core busy


_CPU = _Tuning(96, 288, 96, 1)  # tiles stay in cache between being built and used
_GPU = _Tuning(256, 256, 256, 32)


class Span(NamedTuple):
    """The readers from `start` to `stop` read the first `writers` writers."""

    start: int
    stop: int
    writers: int


class Job(NamedTuple):
    """Cells of the result outside the spans are unspecified."""

    writers: Writers
    readers: Readers
    spans: Sequence[Span]
    scratch: int  # bytes of working memory
    report: Callable[[float], None] = lambda done: None
    fast: bool = False


def frobenius(job: Job) -> Table:
    _, m, d = job.writers.shape
    edges = sum((span.stop - span.start) * span.writers for span in job.spans)
    tiled_cost = _TILE_OVERHEAD * d * d * (edges + m * (len(job.writers) + len(job.readers)))
    if 2 * d * m * m * edges <= tiled_cost:
        return direct(job, coupling_norms)
    squares = tiled_squares(job)
    scores = squares.clamp_(min=0).sqrt_()
    if not scores.is_meta:
        _redo_dead_edges(job, scores)
    return scores


def tight(job: Job) -> Table:
    """Over the most that heads with these spectra could score."""
    ceiling = singular_values(job.writers).square() @ singular_values(job.readers).square().T
    return _ratio(frobenius(job), ceiling.sqrt())


def spectral(job: Job) -> Table:
    norms = singular_values(job.writers)[:, -1:] * singular_values(job.readers)[:, -1]
    return _ratio(direct(job, _largest_singular_values), norms)


def overlap(job: Job) -> Table:
    """Takes `flatten_spectrum`'s factors, whose Σσ⁴ is one over their rank."""

    def ranks(factors: Writers) -> Float[Tensor, "head"]:
        fourth_powers = (factors @ factors.mT).square().sum((-2, -1))
        return _ratio(torch.ones_like(fourth_powers), fourth_powers).round()

    return frobenius(job).square() * ranks(job.writers)[:, None].maximum(ranks(job.readers))


def flatten_spectrum(factors: Writers) -> None:
    factors.copy_(orthonormal(factors))


def coupling_norms(couplings: Couplings) -> Table:
    return couplings.square_().sum((1, 3)).sqrt()


def direct(job: Job, reduce: Callable[[Couplings], Table]) -> Table:
    """Forms each edge's m×m matrix `F Gᵀ`, a block at a time, and reduces it to a number."""
    m = job.writers.shape[1]
    scores = job.writers.new_zeros(len(job.writers), len(job.readers))
    for index, (start, stop, count) in enumerate(job.spans):
        job.report(index / len(job.spans))
        readers = job.readers[start:stop].flatten(0, 1)
        room = job.scratch // 8 if scores.is_cuda else min(job.scratch // 8, 2**24)
        step = max(1, room // (4 * m * len(readers)))
        for first in range(0, count, step):
            block = slice(first, min(first + step, count))
            couplings = linear(job.writers[block].flatten(0, 1), readers, fast=job.fast)
            scores[block, start:stop] = reduce(couplings.view(-1, m, stop - start, m))
    return scores


def _largest_singular_values(couplings: Couplings) -> Table:
    """By squaring `M Mᵀ` until only its top eigenvector is left.

    That is all matrix products, which beat an eigensolver on thousands of small matrices. However
    close the top two values are, the relative error is under 1e-6 for each that is close.
    """
    matrices = couplings.transpose(1, 2)
    power = gram = matrices @ matrices.mT

    def at_unit_trace(x: Tensor) -> Tensor:
        return x / x.diagonal(dim1=-2, dim2=-1).sum(-1).clamp(min=1e-30)[..., None, None]

    for step in range(18):
        power = at_unit_trace(power) if step % 3 == 0 else power  # often enough not to underflow
        power = power @ power
    return (at_unit_trace(power) * gram).sum((-2, -1)).clamp(min=0).sqrt()


def tiled_squares(job: Job) -> Table:
    """Twice the inner product of the upper triangles, in which a diagonal block counts as half."""
    d, exact = job.writers.shape[-1], job.writers.dtype
    writers, readers = (x.to(input_type(x, d, job.fast)) for x in (job.writers, job.readers))
    height, width, together, parts = _GPU if writers.is_cuda else _CPU
    spans = _merge(job.spans, together)
    most = max(span.stop - span.start for span in spans)
    while height > 8 and 4 * height * width * (len(writers) + most) > job.scratch:
        height, width = height // 2, width // 2
    buffers = [writers.new_empty(count * height * width) for count in (len(writers), most)]
    parts = math.gcd(parts, height, d)
    squares = job.writers.new_zeros(len(writers), len(readers))
    corners = [(top, left) for top in range(0, d, height) for left in range(top, d, width)]
    for index, (top, left) in enumerate(corners):
        job.report(index / len(corners))
        cells = slice(top, top + height), slice(left, left + width)
        written = _tile(writers, *cells, buffers[0])
        if left == top:
            written[..., :height] /= 2
        for start, stop, count in spans:
            both = written[:count], _tile(readers[start:stop], *cells, buffers[1])
            ours, theirs = (x.view(len(x), parts, -1).transpose(0, 1) for x in both)
            squares[:count, start:stop] += inner_products(ours, theirs, exact)
    return squares.mul_(2)


def _tile(
    factors: Writers, rows: slice, columns: slice, buffer: Tensor
) -> Float[Tensor, "head row column"]:
    """One tile of each head's `FᵀF`."""
    left, right = factors[..., rows].mT, factors[..., columns]
    shape = len(factors), left.shape[-2], right.shape[-1]
    return torch.bmm(left, right, out=buffer[: math.prod(shape)].view(shape))


def _merge(spans: Sequence[Span], least: int) -> list[Span]:
    """A narrow matrix product is slow: better to do a few needless pairs in a wider one."""
    merged: list[Span] = []
    for span in reversed(spans):
        if merged and merged[-1].stop - merged[-1].start < least:
            span = merged.pop()._replace(start=span.start)
        merged.append(span)
    return merged


def _redo_dead_edges(job: Job, scores: Table) -> None:
    for start, stop, count in job.spans:
        block = scores[:count, start:stop]
        # Exactly 0 also comes from a zero head, but a rounded-down score needs the redo too.
        for writer in (block < _DEAD).any(1).nonzero().flatten().tolist():
            dead = (block[writer] < _DEAD).nonzero().flatten()
            couplings = job.readers[start + dead] @ job.writers[writer].T
            block[writer, dead] = torch.linalg.matrix_norm(couplings)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom > 0, top / bottom, 0.0)
