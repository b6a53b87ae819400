"""Unembeds parts of the stream, and keeps of each prompt's logits only what the lens shows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.parts import Part
from circuits.engine.loop import LayerState, forward
from circuits.engine.outputs import Outputs, to_stream
from circuits.engine.plan import Plan
from circuits.engine.products import linear
from circuits.engine.weights import MLP, soft_cap
from circuits.explain import pooling
from circuits.models.model import Model
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.positions import OTHER, token_names
from circuits.tasks.task import Answers, Ids, Task, tokens_of

ANSWERS = ("answer", "wrong", "donor")
Words = dict[str, Sequence[Ids]]
"""By name: for each prompt, the tokens that count as that word. There may be none."""

_ENDS = 10  # tokens kept at each end
_MOST_OUTPUTS = 128
_LOGITS = 2**24  # at once


def own_words(model: Model, task: Task, variable: str | None) -> tuple[Words, tuple[str, ...]]:
    """Each prompt's words, and a note wherever the model's own choice stands for an answer."""
    words, notes = Words(), []
    if task.answers is None:
        notes.append("The task has no answers, so the model's top token stands in.")
    words["answer"] = _firsts(task.answers) if task.answers else _top_tokens(model, task)
    if task.wrong is not None:
        words["wrong"] = _firsts(task.wrong)
    if variable is not None and (answers := task.donor_answers(variable)):
        words["donor"] = _firsts(answers)
    elif variable is not None:
        notes.append(
            f"The donors of {variable!r} have no answers, so the model's top token stands in."
        )
        donors = task.with_donor(variable).corrupt or ()
        words["donor"] = _top_tokens(model, Task(task.name, donors))
    named = [
        dict(zip(token_names(task, row)[::-1], ids[::-1], strict=True))  # the first of each name
        for row, ids in enumerate(task.clean)
    ]
    for name in pooling.key_names(task):
        if name not in (OTHER, pooling.FIRST_TOKEN):
            words[f"@{name}"] = [(tokens[name],) if name in tokens else () for tokens in named]
    return words, tuple(notes)


def possible_outputs(model: Model, task: Task) -> tuple[int, ...]:
    """The commonest first tokens of the task's answers: by value if they are all numbers."""
    rows = [ids for column in (task.answers, task.wrong) for ids in _firsts(column or ())]
    counts = Counter(token for ids in rows for token in ids)
    kept = sorted(counts, key=lambda token: (-counts[token], token))[:_MOST_OUTPUTS]
    with suppress(ValueError):
        return tuple(sorted(kept, key=lambda token: float(model.vocabulary.piece(token))))
    return tuple(sorted(kept, key=model.vocabulary.piece))


@dataclass(frozen=True)
class Reading:
    """Each part has a position. A name's tokens are averaged."""

    model: Model
    parts: list[Part]
    words: Words
    outputs: tuple[int, ...]

    @property
    def neurons(self) -> list[Part]:
        return [part for part in self.parts if part.writer.is_neuron]

    def measure(self, task: Task) -> Columns:
        """The fields of a `Lens`; and at every token, its `places` and the `neurons`' values."""
        keys, length = pooling.key_names(task), max(map(len, task.clean))
        numbers = 4 * len(self.words) + 6 * _ENDS + len(self.outputs)
        pooling.check_room(task, len(self.parts) * numbers + (2 + len(self.neurons)) * length)

        def read(batch: Batch, _: Plan) -> Columns:
            normed, neurons = self._run(batch)
            step = max(1, _LOGITS // self.model.arch.d_vocab // len(batch))
            found = [
                self._reduce(batch, self._logits(normed, slice(first, first + step)))
                for first in range(0, len(normed), step)
            ]
            columns = {name: torch.cat([x[name] for x in found]).mT for name in found[0]}
            padding = 0, length - batch.tokens.shape[1]
            places = torch.nn.functional.pad(pooling.key_indices(batch, keys), padding, value=-1)
            neurons = torch.nn.functional.pad(neurons, padding).masked_fill(places < 0, torch.nan)
            return columns | {"places": places.T, "neurons": neurons.mT}

        return by_prompt(map_batches(self.model, pooling.without_answers(task), read, plain=True))

    def _run(
        self, batch: Batch
    ) -> tuple[Float[Tensor, "part prompt d_model"], Float[Tensor, "neuron prompt pos"]]:
        """Each part as the final norm passes it on, and the neurons' values."""
        network, masks = self.model.network, {at: batch.at(at) for _, at in self.parts}
        written, norm = dict[Part, Tensor](), network.unembedding.norm
        neurons = torch.zeros(len(self.neurons), *batch.tokens.shape, device=batch.device)

        def capture(state: LayerState) -> None:
            here = [part for part in self.parts if max(part.writer.layer, 0) == state.layer]
            outputs = Outputs({state.layer: state.resid})
            outputs.add(state, [part.writer for part in here], None)
            for part in here:
                written[part] = to_stream(
                    network, part.writer, outputs.of(part.writer)[masks[part.at]]
                )
                if part.writer.is_neuron:
                    assert isinstance(mlp := state.block.mlp, MLP) and state.mlp_in is not None
                    one = slice(part.writer.index, part.writer.index + 1)
                    values = mlp.hidden(state.mlp_in, one)[..., 0]
                    neurons[self.neurons.index(part)] = values

        final, means = forward(network, batch.tokens, capture).resid, []
        for part in self.parts:
            mask = masks[part.at]
            x = written.get(part, final[mask])  # no layer reads the last point of the stream
            if part.writer.is_resid:
                x = norm(x)
            else:
                x = norm.amplify(norm.centre(x)) / norm.scale(final[mask])
            sums = x.new_zeros(len(batch), x.shape[-1]).index_add(0, mask.nonzero()[:, 0], x)
            means.append(sums / mask.sum(1, keepdim=True))
        return torch.stack(means), neurons

    def _logits(
        self, normed: Float[Tensor, "part prompt d_model"], some: slice
    ) -> Float[Tensor, "some prompt vocab"]:
        """Only the stream gets the unembedding's bias and any soft cap."""
        end = self.model.network.unembedding
        logits = linear(normed[some], end.linear.weight)
        for part, own in zip(self.parts[some], logits, strict=True):
            if part.writer.is_resid:
                bias = 0 if end.linear.bias is None else end.linear.bias
                own.copy_(soft_cap(own + bias, end.cap))
        logits = logits[..., : self.model.vocabulary.size]
        return logits.sub_(logits.mean(-1, keepdim=True))

    def _reduce(self, batch: Batch, logits: Float[Tensor, "part prompt vocab"]) -> Columns:
        means, ranks, best = [], [], []
        for column in self.words.values():
            rows = [column[row] for row in batch.rows]
            width = max(1, *map(len, rows))
            ids = torch.tensor([[*x, *[-1] * (width - len(x))] for x in rows], device=batch.device)
            ids = ids.expand(len(logits), -1, -1)
            own = logits.gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, torch.nan)
            top, which = own.nan_to_num(-torch.inf).max(-1, keepdim=True)
            means.append(own.nanmean(-1))
            ranks.append((1.0 + (logits > top).sum(-1)).where(top[..., 0].isfinite(), torch.nan))
            best.append(ids.gather(-1, which)[..., 0].clamp(min=0))
        count = min(_ENDS, logits.shape[-1])
        lowest = logits.topk(count, largest=False).indices.flip(-1)
        ends = torch.cat([logits.topk(count).indices, lowest], -1)
        by_word = {"logits": means, "ranks": ranks, "best": best}
        return {name: torch.stack(each, -1) for name, each in by_word.items()} | {
            "end_ids": ends,
            "end_logits": logits.gather(-1, ends),
            "output_logits": logits[..., list(self.outputs)],
        }


def _firsts(column: Sequence[Answers]) -> list[Ids]:
    return [tuple(dict.fromkeys(tokens_of(answer)[0] for answer in row)) for row in column]


def _top_tokens(model: Model, task: Task) -> list[Ids]:
    def top(batch: Batch, _: Plan) -> Columns:
        final = forward(model.network, batch.tokens).resid[batch.cells(batch.last_tokens)]
        return {"top": model.network.unembedding(final)[:, : model.vocabulary.size].argmax(-1)}

    found = by_prompt(map_batches(model, pooling.without_answers(task), top, plain=True))
    return [(token,) for token in found["top"].tolist()]
