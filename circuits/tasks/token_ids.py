"""Prompts, answers, donors and single words as token ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from circuits.core.errors import InputError

if TYPE_CHECKING:
    from circuits.models.vocabulary import Vocabulary

Ids = tuple[int, ...]
Answers = tuple[int | Ids, ...]
"""A prompt's alternatives. Each is one token, or a tuple of several that follow one another."""
Spans = tuple[tuple[str, Ids], ...]
"""A prompt's named positions, in the user's order: each name with the tokens that it covers."""
Label = str | int | float

_LEAD = "The year"  # words are encoded after this, since some tokenizers mark a text's start


@dataclass(frozen=True)
class Variable:
    """One thing about the prompts. A row's *donor* is its prompt with only that thing changed."""

    donors: tuple[Ids, ...]
    answers: tuple[Answers, ...] | None = None  # what is right after each donor, if that is known

    @classmethod
    def of(cls, rows: Iterable[tuple[Ids, Answers | None]]) -> "Variable":
        """From each row's donor and its answers, which are kept if every row has them."""
        donors, answers = zip(*rows, strict=True)
        return cls(donors, answers if all(answers) else None)

    def take(self, rows: Sequence[int]) -> "Variable":
        answers = self.answers and tuple(self.answers[row] for row in rows)
        return Variable(tuple(self.donors[row] for row in rows), answers)


def tokens_of(answer: int | Ids) -> Ids:
    return answer if isinstance(answer, tuple) else (answer,)


def as_answer(ids: Ids) -> int | Ids:
    return ids if len(ids) > 1 else ids[0]


def tokens_within_text(vocabulary: "Vocabulary", text: str) -> list[int]:
    """The ids of `text` in the middle of a sentence. Empty if the tokenizer cannot read it."""
    try:
        lead, whole = vocabulary.encode(_LEAD, False), vocabulary.encode(_LEAD + text, False)
    except InputError:
        return []
    return whole[len(lead) :] if whole[: len(lead)] == lead else []


def opens_with_space(vocabulary: "Vocabulary", ids: Ids) -> bool:
    """Some tokenizers make the space before a word a token of its own."""
    return len(ids) > 1 and vocabulary.piece(ids[0]) == " "


def single_tokens(vocabulary: "Vocabulary", texts: Iterable[str]) -> dict[str, int]:
    """Those of `texts` that are one token, with its id."""
    encoded = {text: tokens_within_text(vocabulary, text) for text in texts}
    return {text: ids[0] for text, ids in encoded.items() if len(ids) == 1}
