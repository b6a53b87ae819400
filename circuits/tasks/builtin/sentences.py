"""What the built-in tasks made of sentences share: their words, their draws and their tokens."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.marks import covered, fill
from circuits.tasks.task import Task
from circuits.tasks.token_ids import (
    Answers,
    Ids,
    Label,
    Variable,
    as_answer,
    opens_with_space,
    single_tokens,
    tokens_within_text,
)

T = TypeVar("T")


def aligned_words(vocabulary: Vocabulary, words: Sequence[str]) -> list[str]:
    """The words that are one token after a space, so that prompts line up; failing that, all."""
    single = single_tokens(vocabulary, (f" {word}" for word in words))
    return [word.strip() for word in single] if 2 * len(single) >= len(words) else list(words)


def check_reads_english(model: Model, task: str) -> None:
    if model.vocabulary.tokenizer is None:
        reason = "has no tokenizer"
    elif model.own_text or not tokens_within_text(model.vocabulary, " ended"):
        reason = "has no English words in its vocabulary"
    else:
        return
    raise InputError(
        f"The {task} task is made of English sentences, and {model.name} {reason}. "
        "Use the induction task, or prompts of your own."
    )


def distinct_draws(
    rng: random.Random, slots: Sequence[Sequence[Any]], count: int
) -> list[list[Any]]:
    """`count` different ways to choose one value for each slot."""
    ways = math.prod(map(len, slots))
    if count > ways:
        raise InputError(
            f"This tokenizer allows only {ways:,} different prompts for the task. Ask for fewer."
        )
    draws = []
    for number in rng.sample(range(ways), count):
        draw = []
        for slot in slots:
            number, index = divmod(number, len(slot))
            draw.append(slot[index])
        draws.append(draw)
    return draws


class Sentence(NamedTuple):
    """One prompt of a built-in task, before it is tokenised."""

    template: str
    words: dict[str, str]  # each slot's value
    answer: str

    @property
    def text(self) -> str:
        return fill(self.template, self.words)[0]

    def changed(self, answer: str | None = None, **words: str) -> "Sentence":
        return Sentence(self.template, self.words | words, answer or self.answer)


class Case(NamedTuple):
    """A row of a built-in task."""

    clean: Sentence
    corrupt: Sentence
    wrong: str
    donors: dict[str, Sentence]  # by variable
    labels: dict[str, Label]


def donor_rng(seed: int) -> random.Random:
    """Donors are drawn apart from the prompts, so that a new variable changes no prompt."""
    return random.Random(f"donors {seed}")


def another(rng: random.Random, values: Iterable[T], *taken: T) -> T:
    return rng.choice([value for value in values if value not in taken])


def by_name(rows: Sequence[Mapping[str, T]]) -> dict[str, tuple[T, ...]]:
    return {name: tuple(row[name] for row in rows) for name in rows[0]}


def variables_of(rows: Sequence[Mapping[str, tuple[Ids, Answers | None]]]) -> dict[str, Variable]:
    return {name: Variable.of(column) for name, column in by_name(rows).items()}


def task_of_cases(
    model: Model, name: str, cases: Sequence[Case], named: Sequence[str], seed: int, bos: bool
) -> Task:
    """A task judged by the logit difference. The slots in `named` become its positions."""
    vocabulary, rows = model.vocabulary, []
    spelled = cache(partial(_answer, vocabulary))

    def encoded(sentence: Sentence, space: Ids) -> tuple[Ids, Answers]:
        answer = spelled(sentence.answer)
        space = space if answer[: len(space)] == space else ()
        return (*vocabulary.encode(sentence.text, bos), *space), (as_answer(answer[len(space) :]),)

    for case in cases:
        text, marks = fill(case.clean.template, case.clean.words)
        clean, offsets = vocabulary.locate(text, bos)
        marks = [mark for slot in named for mark in marks if mark.name == slot]
        spans = covered(offsets, len(clean), marks) if named else ()
        words = [spelled(word) for word in (case.clean.answer, case.wrong)]
        space = words[0][:1] if all(opens_with_space(vocabulary, ids) for ids in words) else ()
        answers = ((as_answer(ids[len(space) :]),) for ids in words)
        corrupt = (*vocabulary.encode(case.corrupt.text, bos), *space)
        donors = {variable: encoded(donor, space) for variable, donor in case.donors.items()}
        rows.append(((*clean, *space), corrupt, *answers, spans, donors))
    cleans, corrupts, right, wrong, positions, donated = zip(*rows, strict=True)
    return Task(
        name,
        cleans,
        corrupts,
        right,
        wrong,
        "logit-difference",
        start_token=bool(vocabulary.start(bos)),
        seed=seed,
        positions=positions if named else None,
        variables=variables_of(donated),
        labels=by_name([case.labels for case in cases]),
    )


def _answer(vocabulary: Vocabulary, word: str) -> Ids:
    ids = tokens_within_text(vocabulary, f" {word}")
    if not ids:
        raise InputError(f"{word!r} is not in this model's vocabulary. Use another task.")
    return tuple(ids)
