"""What a verb explains: one text, kept token by token, or the prompts of a task."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from circuits.core.errors import InputError, check_count
from circuits.models.model import Model
from circuits.tasks.builtin.induction import induction
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.registry import built_in_name
from circuits.tasks.task import Task

TextLike = str | Sequence[int] | None
"""A string, token ids to use exactly as given, or None for random tokens given twice."""


@dataclass(frozen=True)
class Text:
    ids: tuple[int, ...]
    pieces: tuple[str, ...]  # each token as it reads
    start_token: bool  # whether one was added

    def __len__(self) -> int:
        return len(self.ids)

    def tensor(self, device: torch.device) -> Int[Tensor, "1 pos"]:
        return torch.tensor([self.ids], device=device)

    def as_task(self) -> Task:
        return Task("the text", (self.ids,), start_token=self.start_token)

    def check_position(self, what: str, position: int) -> None:
        check_count(what, position, 0, len(self) - 1)

    def check_cell(self, query: int, key: int) -> None:
        self.check_position("The query's position", query)
        self.check_position("The key's position", key)
        if key > query:
            raise InputError(
                f"Token {query} cannot attend to token {key}, which comes after it. "
                "Choose a key at or before the query."
            )


def read_text_or_task(
    model: Model, text: TaskLike, task: TaskLike, seed: int, bos: bool, pooled: bool = False
) -> Text | Task:
    """Whichever a verb was given. With `pooled`, a text counts as a task of one prompt.

    A string in place of `text` is always a text, even if a task has that name.
    """
    if text is not None and task is not None:
        raise InputError("Both a text and a task were given. Give one of them.")
    if isinstance(text, str) and (built_in_name(text) or os.path.isfile(text)):  # noqa: PTH113 (it never raises)
        message = f"{text!r} is read as a text. For the task of that name, write task={text!r}."
        warnings.warn(message, stacklevel=4)
    rows = isinstance(text, list | tuple) and any(isinstance(x, str | Mapping) for x in text)
    if rows or isinstance(text, Task | os.PathLike | Mapping | pd.DataFrame):
        task = text
    if task is not None:
        return make_task(model, task, seed=seed, bos=bos)
    tokens = read_text(model, text, bos, seed)
    return tokens.as_task() if pooled else tokens


def read_text(model: Model, text: TextLike, bos: bool = True, seed: int = 0) -> Text:
    """Also admits the text's length, so the network may be run on it."""
    start = model.vocabulary.start(bos)
    if text is None:
        ids = list(induction(model, seed, bos, n_prompts=1).clean[0])
    elif isinstance(text, str):
        ids = model.vocabulary.encode(text, bos)
    else:
        start, ids = [], _given_ids(model, text)
    if len(ids) - len(start) < 2:
        problem = "is only one token" if len(ids) > len(start) else "is empty"
        raise InputError(
            f"The text {problem}, so there is no earlier token to attend to or predict from. "
            "Give at least two tokens."
        )
    model.certify_length(len(ids))
    return Text(tuple(ids), tuple(model.vocabulary.pieces(ids)), bool(start))


def _given_ids(model: Model, given: object) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple):
        raise InputError(
            f"The text must be a string or a list of token ids, or a task, not {given!r}."
        )
    for token in ids:
        check_count("A token id", token, 0, model.arch.d_vocab - 1)
    return [int(token) for token in ids]
