"""Random tokens, repeated: only by looking back at the first block can the second be told.

The variables are the first block's `tokens`, their `order`, and `shift`, which puts one more token
in front and should not matter.
"""

import random

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.builtin.sentences import donor_rng
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Ids, Variable

PROMPTS = 8
BLOCK = 25


def induction(model: Model, seed: int = 0, bos: bool = True, n_prompts: int | None = None) -> Task:
    """The corruption redraws the first block. No token is drawn twice for one prompt."""
    start, ordinary = model.vocabulary.start(bos), model.vocabulary.ordinary
    n = min(BLOCK, (model.context - len(start)) // 2)
    if n < 2 or len(ordinary) < 2:
        raise InputError(f"{model.name} has too short a context or vocabulary to repeat tokens.")
    rng = random.Random(seed)
    clean, corrupt = [], []
    for _ in range(n_prompts or PROMPTS):
        enough = len(ordinary) >= 2 * n  # a tiny vocabulary has to repeat itself
        drawn = rng.sample(ordinary, 2 * n) if enough else rng.choices(ordinary, k=2 * n)
        block, other = drawn[:n], drawn[n:]
        clean.append((*start, *block, *block))
        corrupt.append((*start, *other, *block))
    donors, variables = donor_rng(seed), {"tokens": Variable(tuple(corrupt))}
    variables["order"] = Variable(tuple(_shuffled(ids, len(start), n, donors) for ids in clean))
    if len(start) + 2 * n < model.context:
        # The corrupt prompt's first token is not in the clean one.
        shifted = (
            b[: len(start) + 1] + a[len(start) :] for a, b in zip(clean, corrupt, strict=True)
        )
        variables["shift"] = Variable(tuple(shifted))
    return Task(
        "induction",
        tuple(clean),
        tuple(corrupt),
        first_scored=len(start) + n,
        period=n,
        start_token=bool(start),
        seed=seed,
        variables=variables,
    )


def _shuffled(prompt: Ids, first: int, n: int, rng: random.Random) -> Ids:
    """The first block in another order."""
    order = rng.sample(range(n), n)
    order = order[::-1] if order == sorted(order) else order
    return (*prompt[:first], *(prompt[first + at] for at in order), *prompt[first + n :])
