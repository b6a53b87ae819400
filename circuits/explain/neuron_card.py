"""A neuron's card: when it fires on a task, what it writes, and who feeds and reads it."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.errors import check_count
from circuits.core.parts import Node, Part
from circuits.core.results import Chart
from circuits.engine.outputs import to_stream
from circuits.explain import pooling
from circuits.explain.pooling import TaskResult
from circuits.explain.tokens import Tables
from circuits.models.model import Model
from circuits.scores.neurons import NeuronScores, score_neurons
from circuits.tasks.task import Task

_LISTED = 10  # tokens at each end
_CONTEXT_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class NeuronCard(TaskResult):
    """An activation is the neuron's value after its activation function and any gate."""

    neuron: Node
    position: str
    keys: tuple[str, ...]
    places: Int[Tensor, "pos prompt"]  # each token's index in `keys`, or -1
    activations: Float[Tensor, "pos prompt"]  # NaN past a prompt's end
    writes: pd.DataFrame  # the tokens most raised and lowered by a positive activation
    scores: NeuronScores  # with the heads that feed it and read it

    def __repr__(self) -> str:
        return f"<{self.neuron} in {self.model}, on {self.source}>"

    def frame(self) -> pd.DataFrame:
        """For each named position: the mean `activation` over `n` prompts, with its interval."""
        values = torch.stack([self._at(key) for key in self.keys])
        return pooling.means(values, "activation", position=self.keys)

    def by_label(self, label: str) -> pd.DataFrame:
        """The same at the card's position, for each value of one of the task's labels."""
        name, groups = pooling.label_groups(self.task, label)
        values = self._at(self.position)
        tables = [
            pooling.means(values[rows], "activation", value=[value])
            for value, rows in groups.items()
        ]
        return pd.concat(tables, ignore_index=True).assign(label=name)

    def top_texts(self, count: int = 10) -> pd.DataFrame:
        """The prompts that excite it most, each with its strongest token and those before that."""
        check_count("count", count)
        values = self.activations.nan_to_num(-torch.inf)
        values[0] = -torch.inf if self.task.start_token else values[0]  # the same in every prompt
        peaks, places = values.max(0)
        table = self._by_prompt(position=places.numpy(), activation=peaks.numpy())
        table = pooling.ranked(table, "activation").drop_duplicates("prompt").head(count)
        cells = zip(table["row"], table["position"], strict=True)
        seen = [list(self.task.clean[row][: at + 1][-_CONTEXT_SHOWN:]) for row, at in cells]
        contexts = [self.vocabulary.decode(ids[:-1]) for ids in seen]
        tokens = self.vocabulary.pieces([ids[-1] for ids in seen])
        return table.assign(context=contexts, token=tokens).reset_index(drop=True)

    def chart(self, label: str | None = None) -> Chart:
        """Its activation by position, or by the values of a label."""
        from circuits.charts.intervals import mean_points

        if label is None:
            return mean_points(self.frame(), "position", "activation", repr(self)[1:-1])
        table, caption = self.by_label(label), f"{self.neuron} at {self.position}, on {self.source}"
        return mean_points(table, "value", "activation", caption, title=table["label"][0])

    def _at(self, key: str) -> Float[Tensor, "prompt"]:
        return self.activations.where(self.places == self.keys.index(key), torch.nan).nanmean(0)


def make_cards(
    model: Model,
    task: Task,
    parts: list[Part],
    places: Int[Tensor, "pos prompt"],
    activations: Float[Tensor, "part pos prompt"],
) -> dict[str, NeuronCard]:
    """By the name of each part, which is a neuron at a position."""
    keys, cards = tuple(pooling.key_names(task)), {}
    scores = score_neurons(model, [part.writer for part in parts])
    for part, values in zip(parts, activations, strict=True):
        found = places, values, _written_tokens(model, part.writer), scores[part.writer]
        origin = pooling.origin(model, task)
        cards[str(part)] = NeuronCard(*origin, part.writer, str(part.at), keys, *found)
    return cards


def _written_tokens(model: Model, neuron: Node) -> pd.DataFrame:
    """`weight` is what an activation of 1 adds to a logit, before any norm's scale divides it."""
    row = to_stream(model.network, neuron, torch.ones(1, 1, device=model.device))
    weights = Tables(model).logits(row)[:, 0].cpu()
    order = weights.argsort(descending=True)
    ids = torch.cat([order[:_LISTED], order[_LISTED:][-_LISTED:]])
    tokens = model.vocabulary.pieces(ids.tolist())
    return pd.DataFrame({"id": ids.numpy(), "token": tokens, "weight": weights[ids].numpy()})
