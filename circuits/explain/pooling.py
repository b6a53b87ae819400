"""What the explanations of a task share: its named positions, and means over its prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from circuits.core.errors import InputError, check_count
from circuits.core.parts import is_head
from circuits.core.results import Result
from circuits.explain.text import Text
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.batching import Batch
from circuits.tasks.metrics import summarise
from circuits.tasks.positions import END, OTHER, find_position, token_names
from circuits.tasks.task import Task

Position = str | int
"""A position's name, or a token's index."""

FIRST_TOKEN = "first token"
_ROWS, _NUMBERS = 4096, 2**24  # the most that are bootstrapped at once
_MOST_VALUES = 128
_NO_LABELS = "It has none. Give each prompt one, in a column label:NAME."


class NotATextError(InputError, AttributeError):
    """A task's result was asked for what only a text's has."""


@dataclass(frozen=True, eq=False, repr=False)
class TaskResult(Result):
    """A result that keeps a value for each of a task's prompts.

    A text is a task of one prompt. Its result is `on_text`, and keeps values for each token too.
    """

    model: str
    task: Task
    vocabulary: Vocabulary
    on_text: bool

    @cached_property
    def text(self) -> Text:
        if not self.on_text:
            raise NotATextError(
                f"Only a text is kept token by token, and this is a result on {self.source}. Give "
                "one of its prompts as the text."
            )
        (ids,) = self.task.clean
        return Text(ids, tuple(self.vocabulary.pieces(list(ids))), self.task.start_token)

    @property
    def source(self) -> str:
        """The prompts that were used, for a caption."""
        return describe_task(self.task)

    def _each_prompt(self, columns: Float[Tensor, "... column"]) -> Float[Tensor, "... prompt"]:
        """A text's columns are its tokens, and their mean stands for the prompt."""
        return columns.mean(-1, keepdim=True) if self.on_text else columns

    def _by_prompt(self, corrupt: bool = False, **columns: ArrayLike) -> pd.DataFrame:
        """A row for each prompt. `row` is its index in the task."""
        prompts = self.task.corrupt if corrupt and self.task.corrupt else self.task.clean
        start = tuple(self.vocabulary.start(self.task.start_token))
        texts = [self.vocabulary.decode(list(ids[ids[:1] == start :])) for ids in prompts]
        return pd.DataFrame({"row": range(len(prompts)), "prompt": texts} | columns)


def origin(model: Model, task: Task, on_text: bool = False) -> tuple[str, Task, Vocabulary, bool]:
    """The fields that every `TaskResult` begins with."""
    return model.name, task, model.vocabulary, on_text


def without_answers(task: Task) -> Task:
    """Its prompts alone, so that `END` is one token."""
    return replace(task, answers=None, wrong=None, metric="kl", function=None)


def check_position(task: Task, position: Position) -> Position:
    """A name as the task spells it, or an index that some prompt has."""
    if isinstance(position, str):
        return find_position(task, position)
    check_count("A position's index", position, 0, max(map(len, task.clean)) - 1)
    return int(position)


def describe_task(task: Task) -> str:
    return f"{task.name}, {len(task):,} prompt{'s' * (len(task) > 1)}"


def describe(position: Position) -> str:
    return f"token {position}" if isinstance(position, Integral) else str(position)


def key_names(task: Task) -> list[str]:
    """The task's positions, in the order in which they stand on average.

    An unnamed position 0 is set apart from `other`, since heads rest their attention there.
    """
    places: dict[str, list[float]] = {}
    for row in range(len(task)):
        names = token_names(task, row)
        for at, name in enumerate(names):
            shown = FIRST_TOKEN if at == 0 and name == OTHER else name
            places.setdefault(shown, []).append(at / len(names))
    return sorted(places, key=lambda name: (name == OTHER, name == END, np.mean(places[name])))


def key_indices(batch: Batch, names: Sequence[str]) -> Int[Tensor, "sequence pos"]:
    """For each token, its index in `key_names`. Padding has -1."""
    indices = batch.name_indices(names)
    if FIRST_TOKEN in names:
        indices[batch.at(OTHER)[:, 0], 0] = names.index(FIRST_TOKEN)
    return indices


def check_room(task: Task, numbers: int) -> None:
    what = f"Keeping {numbers:,} numbers for each of {len(task):,} prompts"
    check_memory(4 * numbers * len(task), torch.device("cpu"), what, "Use fewer prompts.")


def empty_values(task: Task, *shape: int) -> Tensor:
    """NaNs of this shape for each prompt, with the prompts' axis last."""
    check_room(task, math.prod(shape))
    return torch.full([*shape, len(task)], torch.nan)


def label_groups(task: Task, label: str) -> tuple[str, dict[Any, list[int]]]:
    """The label as the task spells it, and the rows that have each of its values, in order.

    If there are too many values to draw, numbers are put in even bins, each named by its middle.
    """
    names = {name.casefold(): name for name in task.labels}
    if (name := names.get(str(label).strip().casefold())) is None:
        known = f"Its labels are: {', '.join(task.labels)}." if names else _NO_LABELS
        raise InputError(f"The task {task.name} has no label {label!r}. {known}")
    values = pd.Series(task.labels[name])
    if values.nunique() > _MOST_VALUES:
        if not pd.api.types.is_numeric_dtype(values):
            raise InputError(
                f"The label {name} has {values.nunique():,} values, and at most {_MOST_VALUES} can "
                "be set side by side. Choose another label, or fewer prompts."
            )
        values = pd.cut(values, _MOST_VALUES // 2).map(lambda span: span.mid).astype(float)
    return name, {value: rows.index.tolist() for value, rows in values.groupby(values)}


def means(values: Tensor, name: str, **axes: Sequence) -> pd.DataFrame:
    """A row for each cell of `values`, whose last axis is the prompts' and whose others are `axes`.

    It holds the mean as `name`, its `stderr`, its 95% interval from `low` to `high`, and `n`.
    """
    labels = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    count = values.shape[-1]
    chunks = values.reshape(-1, count).split(min(_ROWS, 1 + _NUMBERS // count))
    return labels.join(pd.concat([summarise(x.numpy(), name) for x in chunks], ignore_index=True))


def ranked(table: pd.DataFrame, column: str, ascending: bool = False) -> pd.DataFrame:
    return table.sort_values(column, ascending=ascending, kind="stable", ignore_index=True)


def only_heads(table: pd.DataFrame, wanted: bool = True) -> pd.DataFrame:
    return table[table["part"].map(is_head)].reset_index(drop=True) if wanted else table
