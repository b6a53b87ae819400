"""Splits what the logits say among the parts of the final residual stream, a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.parts import Node
from circuits.engine.loop import LayerState, forward
from circuits.engine.plan import Plan
from circuits.explain import pooling, stream
from circuits.explain.direct import Probe, centred_logit, mean_logit, metric_slope
from circuits.explain.stream import LayerOutputs, Parts
from circuits.models.model import Model
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.task import Task

METRIC, PREDICTION, TOKENS = "metric", "prediction", "tokens"
TOP_TOKENS = 10


@dataclass(frozen=True)
class Target:
    """What is split: a task's metric, a logit after each prompt, or those of a text's tokens."""

    model: Model
    name: str
    token: int | None = None  # for a prediction, in place of the top token
    neurons: Sequence[Node] = ()  # that are parts of their own

    def prompts(self, task: Task) -> Task:
        return pooling.without_answers(task) if self.name == PREDICTION else task

    def cells(self, batch: Batch) -> stream.Index:
        """Where it is read."""
        if self.name == TOKENS:  # as a slice, so that nothing is copied
            return 0, slice(-1)
        return batch.cells(batch.last_tokens) if self.name == PREDICTION else batch.read

    def known(self, batch: Batch) -> dict[str, Probe]:
        """The probes that need no run: a text's own tokens, and what is common to all tokens."""
        if self.name != TOKENS:
            return {}
        own = centred_logit(self.model, batch.tokens[0, 1:])
        return {"centred": own, "common": mean_logit(self.model)}

    def read(
        self, batch: Batch, final: Float[Tensor, "sequence pos d_model"]
    ) -> tuple[dict[str, Probe], Columns]:
        """The probes whose sum is split, and what the model itself says."""
        unembedding, size = self.model.network.unembedding, self.model.vocabulary.size
        probabilities = unembedding(final[batch.cells(batch.last_tokens)]).softmax(-1)[:, :size]
        top, ids = probabilities.topk(min(TOP_TOKENS, size))
        tokens = ids[:, 0] if self.token is None else torch.full_like(ids[:, 0], self.token)
        found = {"top_ids": ids.T, "top_probabilities": top.T, "tokens": tokens}
        normed = unembedding.norm(final[self.cells(batch)])
        if self.name == METRIC:
            metric, slope = metric_slope(unembedding, batch, normed)
            return {"centred": slope}, found | {"explained": metric}
        probes = self.known(batch) or {"centred": centred_logit(self.model, tokens)}
        logits = torch.stack([probe(normed) for probe in probes.values()]).sum(0)
        return probes, found | {"explained": self.gather(batch, logits)}

    def directions(
        self, batch: Batch, final: Float[Tensor, "sequence pos d_model"]
    ) -> Float[Tensor, "1 sequence pos d_model"]:
        """Along which a part's output gives its centred share."""
        norm, cells = self.model.network.unembedding.norm, self.cells(batch)
        along = self.read(batch, final)[0]["centred"].direction(norm) / norm.scale(final[cells])
        everywhere = torch.zeros_like(final)
        everywhere[cells] = along
        return everywhere[None]

    def gather(
        self, batch: Batch, values: Float[Tensor, "... cell"]
    ) -> Float[Tensor, "... prompt"]:
        """Sums over each prompt's cells. A text's are kept apart."""
        if self.name == TOKENS:
            return values[..., None]
        sums = values.new_zeros(*values.shape[:-1], len(batch))
        return sums.index_add(-1, batch.owners[self.cells(batch)[0]], values)


def split_target(target: Target, task: Task) -> tuple[tuple[str, ...], Columns]:
    """The parts' names; and by prompt, each probe's shares and all that `Target.read` finds."""
    names: list[str] = []

    def split(batch: Batch, _: Plan) -> Columns:
        parts, found = _split_batch(target, batch)
        names[:] = stream.in_order(parts["centred"])
        for probe, shares in parts.items():
            found[probe] = target.gather(batch, torch.stack([shares[name] for name in names]))
        return found

    found = by_prompt(map_batches(target.model, target.prompts(task), split, plain=True))
    return tuple(names), found


def _split_batch(target: Target, batch: Batch) -> tuple[dict[str, Parts], Columns]:
    network, cells = target.model.network, target.cells(batch)
    norm, directions, parts = network.unembedding.norm, dict[str, Tensor](), dict[str, Parts]()

    def begin(probes: dict[str, Probe]) -> None:
        for name in probes.keys() - directions.keys():
            directions[name] = probes[name].direction(norm)
            read = stream.along(directions[name])
            parts[name] = stream.embedding_parts(network, batch.tokens, read, cells)

    def add(outputs: LayerOutputs) -> None:
        for name, direction in directions.items():
            outputs.add_effects(parts[name], network.block(outputs.layer).attention, direction)

    def capture(state: LayerState) -> LayerOutputs | None:
        """A layer's outputs are kept only if the probes have to wait for the end of the run."""
        outputs = LayerOutputs.of(state, cells, target.neurons)
        add(outputs)
        return None if directions else outputs

    begin(target.known(batch))
    done = forward(network, batch.tokens, capture, label="Splitting the stream")
    probes, found = target.read(batch, done.resid)
    begin(probes)
    for outputs in filter(None, done.captured):
        add(outputs)
    scale = norm.scale(done.resid[cells])[:, 0]
    for name, probe in probes.items():
        parts[name] = {part: effect / scale for part, effect in parts[name].items()}
        if norm.bias is not None or network.unembedding.linear.bias is not None:
            stream.add_part(parts[name], stream.BIAS, probe.constant(norm))
    return parts, found
