"""What the built-in tasks made of sentences share: their words' tokens, and distinct draws."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.marks import covered, fill
from circuits.tasks.task import Task
from circuits.tasks.token_ids import (
    Ids,
    as_answer,
    opens_with_space,
    single_tokens,
    tokens_within_text,
)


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


class Case(NamedTuple):
    """One prompt of a built-in task, before it is tokenised."""

    template: str
    words: dict[str, str]  # each slot's value
    changed: dict[str, str]  # the values that the corrupt prompt has instead
    answer: str
    wrong: str


def task_of_cases(
    model: Model, name: str, cases: Iterable[Case], named: Sequence[str], seed: int, bos: bool
) -> Task:
    """A task judged by the logit difference. The slots in `named` become its positions."""
    vocabulary, rows = model.vocabulary, []
    for case in cases:
        text, marks = fill(case.template, case.words)
        clean, offsets = vocabulary.locate(text, bos)
        corrupt = vocabulary.encode(fill(case.template, case.words | case.changed)[0], bos)
        marks = [mark for slot in named for mark in marks if mark.name == slot]
        spans = covered(offsets, len(clean), marks)
        words = [_answer(vocabulary, word) for word in (case.answer, case.wrong)]
        space = words[0][:1] if all(opens_with_space(vocabulary, ids) for ids in words) else ()
        answers = ((as_answer(ids[len(space) :]),) for ids in words)
        rows.append(((*clean, *space), (*corrupt, *space), *answers, spans))
    cleans, corrupts, right, wrong, positions = zip(*rows, strict=True)
    return Task(
        name,
        cleans,
        corrupts,
        right,
        wrong,
        "logit-difference",
        start_token=bool(vocabulary.start(bos)),
        seed=seed,
        positions=positions,
    )


def _answer(vocabulary: Vocabulary, word: str) -> Ids:
    ids = tokens_within_text(vocabulary, f" {word}")
    if not ids:
        raise InputError(f"{word!r} is not in this model's vocabulary. Use another task.")
    return tuple(ids)
