"""What every head does at each named position of a task, measured in the whole model."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.parts import Node
from circuits.discovery.prompts import distinct_sample
from circuits.engine.attention import PerHead, pattern, project_all
from circuits.engine.weights import Attention
from circuits.explain.direct import centred_logit, direct_effect
from circuits.tasks.batching import Batch, Columns
from circuits.tasks.task import Task, tokens_of

MOST_PROMPTS, MOST_TOKENS = 32, 800
LEAST_PROMPTS = 8

SINK, ANSWER = "the first token", "the answer"
RELATIONS = (
    "itself",
    "the previous token",
    "an earlier copy of its token",
    "the token after an earlier copy",
)
"""Where a head may look, whatever that token's position is called."""


@dataclass(frozen=True)
class Profiles:
    """By head, position and prompt; NaN for a prompt that lacks the position."""

    n_heads: int
    positions: tuple[str, ...]
    attention: Float[Tensor, "head position target prompt"]  # the targets are `self.targets`
    attended_logit: Float[
        Tensor, "head position prompt"
    ]  # what it adds to the tokens it attends to
    direct: Float[Tensor, "head position prompt"]  # its effect on the metric, through the logits
    even: Float[Tensor, "position target prompt"]  # the attention of a head with no preference
    lies: Float[Tensor, "position relation position prompt"]  # where those tokens are, as shares

    @property
    def targets(self) -> tuple[str, ...]:
        """The named positions without the first token, and then the other places to look."""
        return (*self.positions, *RELATIONS, SINK, ANSWER)

    def cell(self, head: Node, position: str) -> tuple[int, int]:
        return head.layer * self.n_heads + head.index, self.positions.index(position)

    def looks(self, head: Node | None, position: str) -> dict[str, float]:
        """The mean attention to each target. With no head, that of even attention."""
        at = self.positions.index(position)
        paid = self.even[at] if head is None else self.attention[self.cell(head, position)]
        means = paid.nanmean(-1).nan_to_num()
        return dict(zip(self.targets, means.tolist(), strict=True))


def measure_profiles(experiment: Experiment, positions: tuple[str, ...]) -> Profiles:
    """On a sample of the prompts, which is smaller if they are long."""
    model, task = experiment.model, experiment.task
    count = max(LEAST_PROMPTS, min(MOST_PROMPTS, MOST_TOKENS // task.longest))
    sample = experiment.on(with_gradient(distinct_sample(task, count)))

    def work(run: BatchRun) -> Columns:
        batch = run.batch
        names = batch.name_indices(positions)[..., None]
        names = names == torch.arange(len(positions), device=batch.device)
        names = (names & batch.after_first[..., None]).float()
        queries = names / names.sum(1, keepdim=True)
        masks, readers = _target_masks(batch), _logit_readers(run)
        direct = direct_effects(run, run.clean.heads, run.readout.gradient()[1])
        owners = torch.eye(len(batch), device=batch.device)[batch.owners[batch.read[0]]]
        direct = torch.einsum("hr,rn,rp->hnp", direct, names[batch.read], owners)

        def by_position(paid: Tensor, *more: Tensor) -> Tensor:
            places = paid @ names[:, None], torch.einsum("shqk,sqkt->shqt", paid, masks)
            found = torch.einsum("shqt,sqn->hnts", torch.cat([*places, *more], -1), queries)
            return found[..., : len(batch)]

        layers = []
        for layer in range(model.arch.n_layers):
            attention = model.attention(layer)
            q, k, _ = project_all(attention, run.clean.resids[layer], run.layout.positions)
            paid = pattern(attention, q, k)
            logit = _attended_logit(attention, run.clean.heads[layer], paid, readers)
            layers.append(by_position(paid, logit[..., None]))
        found, seen = torch.cat(layers), torch.ones_like(masks[:, None, :, :, 0]).tril()
        related = torch.einsum("sqkt,skm->sqtm", masks[..., : len(RELATIONS)], names)
        lies = torch.einsum("sqtm,sqn->ntms", related, names)[..., : len(batch)]
        return {
            "attention": found[:, :, :-1],
            "attended_logit": found[:, :, -1],
            "direct": direct,
            "even": by_position(seen / seen.sum(-1, keepdim=True))[0],
            "lies": lies / lies.sum(2, keepdim=True),
        }

    return Profiles(model.arch.n_heads, positions, **sample.measure(work, model.arch.heads))


def with_gradient(task: Task) -> Task:
    """The KL has no gradient on the clean run, so the answer's log-probability stands in for it."""
    if task.metric != "kl":
        return task
    return replace(task, metric="next-token" if task.answers is None else "log-probability")


def direct_effects(
    run: BatchRun, written: dict[int, Tensor], gradient: Float[Tensor, "row d_model"]
) -> Float[Tensor, "head row"]:
    """What each head's output, less its replacement, adds to the metric through the logits alone.

    It is at the tokens that the metric reads, and is linearised about the clean run.
    """
    effects, cells = [], run.batch.read
    for layer in range(run.model.arch.n_layers):
        change = (written[layer] - run.replacement.heads[layer]).transpose(-2, -3)
        change = run.layout.read((change * run.where[..., None, None]).flatten(-2), cells)
        rows = run.model.attention(layer).output_weights()
        effects.append(direct_effect(change.unflatten(1, (len(rows), -1)), rows, gradient).T)
    return torch.cat(effects)


def _target_masks(batch: Batch) -> Float[Tensor, "sequence query key target"]:
    """For `RELATIONS`, the first token and the answer, in that order."""
    tokens, at = batch.tokens, torch.arange(batch.tokens.shape[1], device=batch.device)
    distance, later = at[:, None] - at, at > 0
    copies = (tokens[:, :, None] == tokens[:, None]) & (distance > 0)
    after_copies = copies.roll(1, -1) & (distance > 0)
    masks = distance == 0, distance == 1, copies, after_copies
    places = [*(mask & later for mask in masks), ~later, _answers(batch) & later]
    return torch.stack(torch.broadcast_tensors(*places), -1).float()


def _answers(batch: Batch) -> Bool[Tensor, "sequence query key"]:
    """The keys that begin a right answer, or without answers, that are the query's next token."""
    tokens = batch.tokens
    if batch.answers is None:
        return (tokens.roll(-1, 1)[:, :, None] == tokens[:, None]) & batch.real.roll(-1, 1)[
            ..., None
        ]
    firsts = [
        [tokens_of(answer)[0] for answer in batch.answers[row]] for row in batch.owners.tolist()
    ]
    rows = zip(tokens, firsts, strict=True)
    return torch.stack([torch.isin(ids, ids.new_tensor(first)) for ids, first in rows])[:, None]


def _logit_readers(run: BatchRun) -> tuple[Tensor, Tensor]:
    """Each token's row of the unembedding, less the mean row, and the last norm's scale."""
    model = run.model
    norm = model.network.unembedding.norm
    rows = centred_logit(model, run.batch.tokens).direction(norm)
    return rows, norm.scale(run.clean.resids[model.arch.n_layers])


def _attended_logit(
    attention: Attention,
    written: PerHead,
    paid: Float[Tensor, "sequence head query key"],
    readers: tuple[Tensor, Tensor],
) -> Float[Tensor, "sequence head query"]:
    """The head's direct share of each key's own logit, averaged under its pattern after token 0."""
    rows, scale = readers
    by_key = torch.einsum("skd,hmd->shkm", rows[:, 1:], attention.output_weights())
    weights = paid[..., 1:] / paid[..., 1:].sum(-1, keepdim=True).clamp(min=1e-30)
    return (written * (weights @ by_key)).sum(-1) / scale[:, None, :, 0]
