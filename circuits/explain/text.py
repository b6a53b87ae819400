"""The text that a view explains: checked, tokenised, and kept token by token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from circuits.core.errors import InputError, check_count
from circuits.models.model import Model
from circuits.tasks.induction import induction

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
        raise InputError(f"The text must be a string or a list of token ids, not {given!r}.")
    for token in ids:
        check_count("A token id", token, 0, model.arch.d_vocab - 1)
    return [int(token) for token in ids]
