"""Each (query part, key part) term's lift and spread, without ever holding the terms.

All the terms of GPT-2's last layer on 128 tokens would take 1.4 GB. Sums run in float64, since a
spread is a small difference of large squares: Pythia's terms reach 100,000.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.devices import wide
from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.core.progress import portion, report_progress
from circuits.engine.attention import Resid, project_all, raw_scores, softmax, visible
from circuits.engine.plan import Plan
from circuits.engine.weights import Attention
from circuits.explain import pooling
from circuits.explain.pooling import Position
from circuits.explain.stream import HeadInput, SplitScores, split_scores
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.task import Task

Split = Float[Tensor, "part pos d_head"]
Pairs = Float[Tensor, "query_part key_part"]
Seen = Bool[Tensor, "query key"]

_WIDENED = 32  # parts or queries, copied to float64 at once
_BLOCK = 8  # queries that share one Gram matrix of keys; √d_head balances the two costs
MAX_NUMBERS = 160_000_000  # parts × tokens × d_head
_BYTES_A_NUMBER, _BYTES_A_CELL = 40, 52  # at the peak: for each of those, and each (query, key)


class Lifts(NamedTuple):
    parts: tuple[str, ...]
    values: Float[Tensor, "query_part key_part prompt"]
    terms: dict[str, Any]  # what is kept of a text, for every pair of tokens


@dataclass(frozen=True)
class Lifting:
    """A head, and the cells that count. None is any query after the first, or any key."""

    model: Model
    head: Node
    query: Position | None = None
    key: Position | None = None
    first_token: bool = False
    neurons: Sequence[Node] = ()  # that are parts of their own

    def measure(self, task: Task, whole: bool) -> Lifts:
        """With `whole`, the task is one prompt, whose terms are kept too."""
        values = None
        for batch, found in self.map(task, whole):
            if values is None:
                values = pooling.empty_values(task, *found.values.shape[:2])
            values[..., batch.rows] = found.values.to(values)
        assert values is not None
        return found._replace(values=values)

    def map(self, task: Task, whole: bool = False) -> Iterator[tuple[Batch, Lifts]]:
        self._check_size(max(map(len, task.clean)))
        attention = self.model.attention(self.head.layer)

        def lift(batch: Batch, _: Plan) -> Lifts:
            with portion(0, 0.6):
                split = split_scores(self.model.network, batch.tokens, self.head, self.neurons)
            report_progress("Measuring every pair of parts", 0.6)
            weights = self._weights(attention, batch, split.scores)
            prompts = zip(split.q.unbind(1), split.k.unbind(1), weights, strict=True)
            values = torch.stack([_weighted(*each) for each in prompts], -1)
            terms = self._whole(attention, split, values[..., 0]) if whole else {}
            return Lifts(split.parts, values, terms)

        return map_batches(self.model, pooling.without_answers(task), lift, plain=True)

    def directions(self, batch: Batch, resid: Resid) -> Float[Tensor, "2 prompt pos d_model"]:
        """Along which a part's output gives its lift in the query, and its lift in the key."""
        attention, head = self.model.attention(self.head.layer), self.head.index
        whole = project_all(attention, resid, torch.arange(resid.shape[1], device=resid.device))
        q, k = whole.q[:, head], whole.k[:, head]
        scores = raw_scores(attention, q, k)
        weights = torch.zeros_like(scores)
        for own, (rows, cells) in zip(
            weights, self._weights(attention, batch, scores), strict=True
        ):
            own[rows] = (cells / len(cells)).to(own)
        slopes = {"Q": weights @ k, "K": weights.mT @ q}
        return torch.stack(
            [HeadInput.of(attention, head, kind).direction(slopes[kind], resid) for kind in "QK"]
        )

    def _weights(
        self, attention: Attention, batch: Batch, scores: Float[Tensor, "prompt query key"]
    ) -> Iterator[tuple[Bool[Tensor, "query"], Float[Tensor, "row key"]]]:
        """For each prompt: the queries that count, and each of their cells' weight in a lift.

        That is the head's pattern over the chosen keys, less an even one over all that count.
        """
        counted: Seen = visible(attention, batch.tokens.shape[1], batch.device)
        counted[:, 0] &= self.first_token
        queries = batch.after_first if self.query is None else batch.at(self.query)
        for own, asking, keys in zip(scores, queries, batch.at(self.key), strict=True):
            rows = asking & (counted & keys).any(-1)
            pattern = wide(softmax(attention, own[rows], counted[rows] & keys))
            even = wide(counted[rows])
            weights = pattern / pattern.sum(-1, keepdim=True) - even / even.sum(-1, keepdim=True)
            yield rows, attention.scale * weights

    def _whole(self, attention: Attention, split: SplitScores, lift: Pairs) -> dict[str, Any]:
        q, k, scores = split.q[:, 0], split.k[:, 0], split.scores[0]
        seen, kept = visible(attention, len(scores), q.device), slice(1 - self.first_token, None)
        std, centred = (
            attention.scale * x for x in _spreads(q[:, kept], k[:, kept], seen[kept, kept])
        )
        pattern = softmax(attention, scores.clone(), seen)
        tensors = {"q": q, "k": k, "scores": scores, "pattern": pattern, "visible": seen}
        statistics = {"std": std.cpu(), "lift": lift.cpu(), "centred_std": centred.cpu()}
        others = {"scale": attention.scale, "cap": attention.cap, "statistics": statistics}
        return {name: x.cpu() for name, x in tensors.items()} | others

    def _check_size(self, length: int) -> None:
        model, head = self.model, self.head
        n_parts = 3 + head.layer * (model.arch.n_heads + 1) + len(self.neurons)
        most = MAX_NUMBERS // (n_parts * model.arch.d_head)
        if length > most:
            raise InputError(
                f"{head} reads about {n_parts:,} parts, which can be kept for at most {most:,} "
                f"tokens, and the text has {length:,}. Shorten it."
            )
        needed = _BYTES_A_NUMBER * n_parts * model.arch.d_head * length + _BYTES_A_CELL * length**2
        what = f"Decomposing the scores of {head} on {length:,} tokens"
        check_memory(needed, model.device, what, "Use a shorter text.")


def _weighted(
    q: Split, k: Split, cells: tuple[Bool[Tensor, "query"], Float[Tensor, "row key"]]
) -> Pairs:
    """Each term under these weights, averaged over the queries. It is NaN if there are none."""
    rows, weights = cells
    read = weights.new_empty(len(k), len(weights), k.shape[-1])
    for some, out in zip(k.split(_WIDENED), read.split(_WIDENED), strict=True):
        torch.matmul(weights, wide(some), out=out)
    total = torch.cat([wide(x[:, rows]).flatten(1) @ read.flatten(1).T for x in q.split(_WIDENED)])
    return total / len(weights)


def _spreads(q: Split, k: Split, seen: Seen) -> tuple[Pairs, Pairs]:
    """The standard deviation over visible cells: of the term, and of the row-centred term."""
    k = wide(k)
    seen = seen.to(k.device)
    total, between_rows = _row_sums(q, k, seen)
    squares, cells = _sum_of_squares(q, k, seen), seen.sum()
    variances = torch.stack([squares - total.square() / cells, squares - between_rows]) / cells
    plain, centred = variances.clamp(min=0).sqrt()
    return plain, centred


def _row_sums(q: Split, k: Split, seen: Seen) -> tuple[Pairs, Pairs]:
    """Over the queries: each row's sum, and its square over the row's count."""
    total, squares = k.new_zeros(2, len(q), len(k))
    for block, rows in zip(q.split(_WIDENED, 1), seen.split(_WIDENED), strict=True):
        key_sums = rows.to(k.dtype) @ k
        for query, keys, row in zip(wide(block).unbind(1), key_sums.unbind(1), rows, strict=True):
            row_sum = query @ keys.T
            total += row_sum
            squares += row_sum.square() / row.sum()
    return total, squares


def _sum_of_squares(q: Split, k: Split, seen: Seen) -> Pairs:
    """Σ (q·k)² over visible cells, in time linear in the length.

    Over the keys that a whole block of queries sees, it is the inner product of the queries' and
    the keys' Gram matrices. Only the few keys at the mask's edges are multiplied out.
    """
    squares = k.new_zeros(len(q), len(k))
    gram = k.new_zeros(len(k), k.shape[-1], k.shape[-1])
    held = torch.zeros_like(seen[0])
    for block, rows in zip(map(wide, q.split(_BLOCK, 1)), seen.split(_BLOCK), strict=True):
        shared = rows.all(0)
        entering, leaving = k[:, shared & ~held], k[:, held & ~shared]
        gram.baddbmm_(entering.mT, entering).baddbmm_(leaving.mT, leaving, alpha=-1)
        held = shared
        squares.addmm_((block.mT @ block).flatten(1), gram.flatten(1).T)
        for query, row in zip(block.unbind(1), rows, strict=True):
            squares += torch.einsum("am,bjm->jab", query, k[:, row & ~shared]).square().sum(0)
    return squares
