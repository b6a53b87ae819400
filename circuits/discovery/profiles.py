"""What every head does at each named position of a task, measured in the whole model."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.readers import final_gradient
from circuits.core.parts import Node
from circuits.engine.loop import LayerState, layer_state
from circuits.engine.weights import widen
from circuits.tasks.batching import Batch, Columns
from circuits.tasks.task import tokens_of

MOST_PROMPTS = 32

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

    @property
    def targets(self) -> tuple[str, ...]:
        """The named positions without the first token, and then the other places to look."""
        return (*self.positions, *RELATIONS, SINK, ANSWER)

    def cell(self, head: Node, position: str) -> tuple[int, int]:
        return head.layer * self.n_heads + head.index, self.positions.index(position)

    def looks(self, head: Node, position: str) -> dict[str, float]:
        means = self.attention[self.cell(head, position)].nanmean(-1).nan_to_num()
        return dict(zip(self.targets, means.tolist(), strict=True))


def measure_profiles(experiment: Experiment, positions: tuple[str, ...]) -> Profiles:
    """On the task's first `MOST_PROMPTS` prompts."""
    model, sample = experiment.model, with_gradient(experiment, MOST_PROMPTS)

    def work(run: BatchRun) -> Columns:
        batch, network = run.batch, model.network
        names = batch.name_indices(positions)[..., None] == torch.arange(
            len(positions), device=batch.device
        )
        names &= batch.after_first[..., None]
        queries = names / names.sum(1, keepdim=True)
        masks, readers = _target_masks(batch), _logit_readers(run)
        direct = direct_effects(run, run.clean.heads, final_gradient(run)[1])
        direct = batch.by_prompt(torch.einsum("hsq,sqn->hns", direct, names.float()))
        layers = []
        for layer in range(network.n_layers):
            state = layer_state(network, layer, run.clean.resids[layer])
            pattern = state.pattern()
            paid = [
                pattern @ names[:, None].float(),
                torch.einsum("shqk,sqkt->shqt", pattern, masks),
            ]
            logit = _attended_logit(state, pattern, readers)[..., None]
            layers.append(torch.einsum("shqt,sqn->hnts", torch.cat([*paid, logit], -1), queries))
        found = torch.cat(layers)[..., : len(batch)]
        return {"attention": found[:, :, :-1], "attended_logit": found[:, :, -1], "direct": direct}

    found = sample.measure(work, model.arch.heads)
    return Profiles(model.arch.n_heads, positions, **found)


def with_gradient(experiment: Experiment, most: int | None = None) -> Experiment:
    """The KL has no gradient on the clean run, so the answer's log-probability stands in for it."""
    task = experiment.task.take(range(len(experiment.task))[:most])
    if task.metric == "kl":
        task = replace(task, metric="next-token" if task.answers is None else "log-probability")
    return experiment.on(task)


def direct_effects(
    run: BatchRun, written: dict[int, Tensor], gradient: Float[Tensor, "sequence pos d_model"]
) -> Float[Tensor, "head sequence pos"]:
    """What each head's output, less its replacement, adds to the metric through the logits alone.

    The last norm and the metric are linearised about the clean run.
    """
    effects = []
    for layer in range(run.model.arch.n_layers):
        slope = torch.einsum("spd,hmd->shpm", gradient, run.model.attention(layer).output_weights())
        change = written[layer] - run.replacement.heads[layer]
        effects.append((change * slope).sum(-1).transpose(0, 1) * run.where)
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
    norm, weight = model.network.unembedding.norm, model.network.unembedding.linear.weight
    mean = weight[: model.vocabulary.size].mean(0, dtype=torch.float32)
    rows = norm.fold(widen(weight[run.batch.tokens]) - mean)
    return rows, norm.scale(run.clean.resids[model.arch.n_layers])


def _attended_logit(
    state: LayerState,
    pattern: Float[Tensor, "sequence head query key"],
    readers: tuple[Tensor, Tensor],
) -> Float[Tensor, "sequence head query"]:
    """The head's direct share of each key's own logit, averaged under its pattern after token 0."""
    rows, scale = readers
    by_key = torch.einsum("skd,hmd->shkm", rows[:, 1:], state.block.attention.output_weights())
    weights = pattern[..., 1:] / pattern[..., 1:].sum(-1, keepdim=True).clamp(min=1e-30)
    return (state.heads.written * (weights @ by_key)).sum(-1) / scale[:, None, :, 0]
