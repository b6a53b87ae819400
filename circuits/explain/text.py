"""What a verb is given: a text or a task, and heads alone or in sets."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node, parse_head
from circuits.models.model import Model
from circuits.tasks.builtin.induction import induction
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.registry import built_in_name
from circuits.tasks.task import Task

TextLike = str | Sequence[int] | None
"""A string, token ids to use exactly as given, or None for random tokens given twice."""
Heads = str | Node | Iterable[str | Node]


@dataclass(frozen=True)
class Text:
    ids: tuple[int, ...]
    pieces: tuple[str, ...]  # each token as it reads
    start_token: bool  # whether one was added

    def __len__(self) -> int:
        return len(self.ids)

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
) -> tuple[Task, bool]:
    """The task, and whether to show it token by token: a text is a task of one prompt, which is
    shown so unless it is `pooled`.

    A string in place of `text` is always a text, even if a task has that name.
    """
    if text is not None and task is not None:
        raise InputError("Both a text and a task were given. Give one of them.")
    if isinstance(text, str) and (built_in_name(text) or os.path.isfile(text)):  # noqa: PTH113 (it never raises)
        message = f"{text!r} is read as a text. For the task of that name, write task={text!r}."
        warnings.warn(message, stacklevel=5)
    rows = isinstance(text, list | tuple) and any(isinstance(x, str | Mapping) for x in text)
    if rows or isinstance(text, Task | os.PathLike | Mapping | pd.DataFrame):
        task = text
    if task is not None:
        return make_task(model, task, seed=seed, bos=bos), False
    return read_text(model, text, bos, seed).as_task(), not pooled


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


def head_set(model: Model, heads: Any) -> list[Node]:
    chosen = sorted({model.arch.head(name) for name in (heads if _several(heads) else [heads])})
    if not chosen:
        raise InputError("No head was given. Name at least one, as in 'L4H11'.")
    return chosen


def head_sets(model: Model, heads: Any) -> list[list[Node]]:
    """None stands for each head alone. A set that is given twice counts once."""
    if heads is None:
        return [[head] for head in model.arch.heads]
    listed = list(heads) if _several(heads) else [heads]
    sets = [head_set(model, each) for each in (listed if any(map(_several, listed)) else [listed])]
    return list({set_name(each): each for each in sets}.values())


def set_name(heads: Any) -> str:
    """Such as `L5H1+L5H5`, however the heads are listed and spelt."""
    names = heads.split("+") if isinstance(heads, str) else heads if _several(heads) else [heads]
    return "+".join(map(str, sorted(set(map(parse_head, names)))))


def _several(heads: Any) -> bool:
    return isinstance(heads, Iterable) and not isinstance(heads, str | Node)
