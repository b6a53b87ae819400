"""From the last layer's output to each prompt's metric, and its KL from the model's prediction."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circuits.core.errors import InputError
from circuits.engine.weights import Unembedding
from circuits.tasks.batching import Batch

Final = Float[Tensor, "... row d_model"]
"""What the unembedding reads, at `batch.read`. Any axes in front are runs."""
PerPrompt = Float[Tensor, "... prompt"]

_ROWS = 256  # unembedded at once, or fewer of a large vocabulary
_LOGITS = 2**24


class Readings(NamedTuple):
    """By prompt. All but the first are empty unless they were asked for."""

    metric: Tensor
    kl: Tensor  # KL(model ‖ this run), the mean over a prompt's scored positions
    agreement: Tensor  # the share of those at which both have the same top token
    accuracy: Tensor  # whether a right answer is the run's own choice; or of next tokens, the share


class Readout:
    """Measures runs of one batch. The metric and the KL are differentiable."""

    def __init__(self, batch: Batch, unembedding: Unembedding, clean: Final) -> None:
        self.batch, self.unembedding, self.clean = batch, unembedding, clean
        reading, device = batch.reading, batch.device
        self._pick_rows = [row for row, _, _ in reading.picks]
        self._picks = torch.tensor(reading.picks, dtype=torch.long, device=device).view(-1, 3).T
        self._scored, self._scored_prompts = torch.tensor(reading.scored, device=device).T
        self._counts = self._scored_prompts.bincount()
        self._slots = _slot_table(reading.slots, len(batch)).to(device)
        self._kept: Tensor | None = None

    def keep_clean(self) -> None:
        """Holds the model's own log-probabilities, for a search that will compare many runs."""
        self._kept = self._log_probs(self.clean)

    def metric(self, final: Final) -> PerPrompt:
        return self.measure(final).metric

    def measure(
        self, final: Final, kl: bool = False, agreement: bool = False, clean_first: bool = False
    ) -> Readings:
        """`agreement` gives the accuracy too. `clean_first` says that the first run is clean."""
        task = self.batch.task
        kl = kl or task.metric == "kl"
        spans = list(self._spans(final))
        chunk = partial(self._chunk, kl=kl, agreement=agreement, clean_first=clean_first)
        if (
            final.requires_grad and len(spans) > 1
        ):  # recompute the logits, rather than keep them all
            chunk = partial(checkpoint, chunk, use_reentrant=False)
        counts = len(self._pick_rows), final.shape[-2]
        sizes = counts[0], counts[1] * kl, counts[1] * agreement, counts[0] * agreement
        picked, kls, same, chosen = _joined(final, sizes, chunk, spans)
        divergence = self._prompt_means(kls) if kl else kls
        if task.function is not None:
            metric = self._by_function(final)
        else:
            metric = -divergence if task.metric == "kl" else self._by_name(picked)
        if not agreement:
            return Readings(metric, divergence, same, chosen)
        return Readings(metric, divergence, self._prompt_means(same), self._accuracy(chosen))

    def answer_log_probabilities(self, final: Final) -> Float[Tensor, "... 2 prompt"]:
        """Of any of each prompt's right answers, and of any of its wrong ones: −∞ for none."""
        chunk = partial(self._chunk, kl=False, agreement=False)
        return self._by_side(_joined(final, [len(self._pick_rows)], chunk, self._spans(final))[0])

    def gradient(self) -> tuple[PerPrompt, Final]:
        """The clean metric, and the gradient from which `estimate` foretells a change in it."""
        with torch.enable_grad():
            final = self.clean.detach().requires_grad_()
            metric = self.metric(final)
            if self.batch.task.metric != "kl":
                return metric.detach(), torch.autograd.grad(total_of(metric), final)[0]
        return metric.detach(), self._kl_probe()

    def estimate(self, first_order: Float[Tensor, "... sequence"]) -> PerPrompt:
        """The change in the metric, from the gradient's inner product with a change in the run."""
        change = self.batch.by_prompt(first_order)
        return change.square() / -2 if self.batch.task.metric == "kl" else change

    def _kl_probe(self) -> Final:
        """The KL is least on the clean run, so it has no gradient there. It is half the expected
        square of a change along a random direction whose covariance is the Fisher information.
        """
        batch, weights = self.batch, self.clean[:, 0] * 0
        # Drawn from what each prompt holds, so that neither its row nor its batch matters.
        owners, seeds = batch.owners.tolist(), batch.whole.own_seeds
        seeds = [(seeds[batch.rows[owners[i]]] + at) % 2**64 for i, at in batch.reading.cells]
        weights[self._scored] = self._counts[self._scored_prompts].to(weights).rsqrt()
        gradient = torch.empty_like(self.clean)
        for span in self._spans(self.clean):
            with torch.enable_grad():
                final = self.clean[span].detach().requires_grad_()
                log_probs = self.unembedding(final).log_softmax(-1)
            generators = (torch.Generator().manual_seed(seed) for seed in seeds[span])
            draws = [torch.randint(2, log_probs.shape[1:], generator=x) for x in generators]
            signs = torch.stack(draws).to(final) * 2 - 1
            direction = (log_probs.detach() / 2).exp() * signs * weights[span, None]
            gradient[span] = torch.autograd.grad(log_probs, final, direction)[0]
        return gradient

    def _spans(self, final: Final) -> Iterator[slice]:
        rows = min(_ROWS, _LOGITS // len(self.unembedding.linear.weight)) * (1 + 7 * final.is_cuda)
        step = max(1, rows // final[..., 0, 0].numel())
        return (slice(first, first + step) for first in range(0, final.shape[-2], step))

    def _chunk(
        self, final: Tensor, span: slice, kl: bool, agreement: bool, clean_first: bool = False
    ) -> tuple[Tensor, ...]:
        picks = slice(*(bisect_left(self._pick_rows, end) for end in (span.start, span.stop)))
        rows, tokens, _ = self._picks[:, picks]
        kls = same = chosen = nothing = final[..., :0, 0]
        if not (kl or agreement or len(rows)):
            return nothing, nothing, nothing, nothing
        if final.requires_grad and final.ndim == 2 and not (kl or agreement):
            return _Picked.apply(self.unembedding(final), rows - span.start, tokens), *[nothing] * 3
        log_probs = self._log_probs(final)
        if kl or agreement:
            own = log_probs[0] if clean_first else self._own(span)
            kls = (own.exp() * (own - log_probs)).sum(-1) if kl else nothing
        if agreement:
            top = log_probs.argmax(-1)
            same = (own.argmax(-1) == top).to(final)
            chosen = (top[..., rows - span.start] == tokens).to(final)
        return log_probs[..., rows - span.start, tokens], kls, same, chosen

    def _own(self, span: slice) -> Float[Tensor, "row vocab"]:
        if self._kept is not None:
            return self._kept[span]
        return self._log_probs(self.clean[span])

    def _log_probs(self, final: Final) -> Float[Tensor, "... row vocab"]:
        logits = self.unembedding(final)
        in_place = logits.is_cpu and not logits.requires_grad  # where fresh memory is dear
        return torch.log_softmax(logits, -1, out=logits if in_place else None)

    def _accuracy(self, chosen: Float[Tensor, "... pick"]) -> PerPrompt:
        """NaN for a task that has neither answers nor next tokens to be right about."""
        task = self.batch.task
        if task.answers is not None:
            return (self._by_side(chosen.log())[..., 0, :] > -torch.inf).to(chosen)
        hits = self._by_side(chosen)[..., 0, :]
        return hits / self._counts if task.metric == "next-token" else hits * torch.nan

    def _prompt_means(self, by_row: Float[Tensor, "... row"]) -> PerPrompt:
        sums = by_row.new_zeros(*by_row.shape[:-1], len(self.batch))
        return sums.index_add(-1, self._scored_prompts, by_row[..., self._scored]) / self._counts

    def _by_side(self, picked: Float[Tensor, "... pick"]) -> Float[Tensor, "... 2 prompt"]:
        sums = picked.new_zeros(*picked.shape[:-1], len(self.batch.reading.slots) + 1)
        sums = sums.index_add(-1, self._picks[2], picked)
        return sums[..., self._slots].masked_fill(self._slots < 0, -torch.inf).logsumexp(-1)

    def _by_name(self, picked: Float[Tensor, "... pick"]) -> PerPrompt:
        metric, (right, wrong) = self.batch.task.metric, self._by_side(picked).unbind(-2)
        if metric in ("next-token", "log-probability"):
            return right / self._counts if metric == "next-token" else right
        return right - wrong if metric == "logit-difference" else right.exp() - wrong.exp()

    def _by_function(self, final: Final) -> PerPrompt:
        """The user's function sees prompts of one length at a time, and so never any padding."""
        if final.ndim > 2:
            return torch.stack([self._by_function(run) for run in final])
        batch, by_length = self.batch, defaultdict(list)
        for prompt, ids in enumerate(batch.task.clean):
            by_length[len(ids)].append(prompt)
        values = final.new_zeros(len(batch))
        for length, prompts in by_length.items():
            rows = batch.reading.rows([(prompt, at) for prompt in prompts for at in range(length)])
            logits = self.unembedding(final[rows]).unflatten(0, (-1, length))
            values[prompts] = _call(batch, prompts, logits).to(values)
        return values


class _Picked(torch.autograd.Function):
    """Some log-probabilities, and once their gradient, all in the logits' own memory.

    Autograd would take three more arrays of that size.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        log_probs = torch.log_softmax(logits, -1, out=logits.detach() if logits.is_cpu else None)
        ctx.save_for_backward(log_probs, rows, tokens)
        return log_probs[rows, tokens]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        log_probs, rows, tokens = ctx.saved_tensors
        totals = gradient.new_zeros(len(log_probs)).index_add_(0, rows, gradient)
        at_logits = log_probs.exp_().mul_(-totals[:, None])
        return at_logits.index_put_((rows, tokens), gradient, accumulate=True), None, None


def _joined(
    final: Final,
    sizes: Sequence[int],
    chunk: Callable[[Tensor, slice], Sequence[Tensor]],
    spans: Iterable[slice],
) -> list[Tensor]:
    """Each of `chunk`'s results over all spans, end to end.

    Their room is taken first. Kept apart, they would lie in the gaps that the logits leave on the
    heap, and the process would grow by every span's logits.
    """
    columns = [final.new_empty(*final.shape[:-2], size) for size in sizes]
    ends = [0] * len(sizes)
    for span in spans:
        for index, found in enumerate(chunk(final[..., span, :], span)[: len(sizes)]):
            start, ends[index] = ends[index], ends[index] + found.shape[-1]
            columns[index][..., start : ends[index]] = found
    return columns


def total_of(metric: PerPrompt) -> Float[Tensor, ""]:
    """A metric summed over prompts, for its gradient."""
    if not metric.requires_grad:
        raise InputError(
            "The metric's function has no gradient, and estimates and searches need one. Compute "
            "it from the logits with torch, or use verify or ablate, which need none."
        )
    return metric.sum()


def _call(
    batch: Batch, prompts: list[int], logits: Float[Tensor, "prompt pos vocab"]
) -> Float[Tensor, "prompt"]:
    task = batch.whole
    # Without its answers, a batch holds the prompts alone.
    seen = Batch(replace(batch.task, answers=None, wrong=None), prompts, batch.device)
    part = batch.task.take(prompts)
    seen.rows = [batch.rows[prompt] for prompt in prompts]
    seen.task, seen.answers, seen.wrong = part, part.answers, part.wrong
    assert task.function is not None
    values = task.function(logits, seen)
    if not isinstance(values, Tensor) or values.shape != (len(prompts),):
        given = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"The metric's function gave {given} for logits of shape {tuple(logits.shape)}, which "
            "are (prompt, position, token). Return a tensor with one number for each prompt."
        )
    if not values.isfinite().all():
        raise InputError("The metric's function gave NaN or infinity. Return finite numbers.")
    return values if values.is_floating_point() else values.to(logits)


def _slot_table(slots: list[tuple[int, int]], n_prompts: int) -> Int[Tensor, "2 prompt answer"]:
    """The slots of each prompt's right answers and of its wrong ones, filled out with -1."""
    table: list[list[int]] = [[] for _ in range(2 * n_prompts)]
    for slot, (prompt, side) in enumerate(slots):
        table[side * n_prompts + prompt].append(slot)
    width = max(1, *map(len, table))
    return torch.tensor([row + [-1] * (width - len(row)) for row in table]).view(2, n_prompts, -1)
