"""Greater-than (Hanna, Liu and Variengien 2023, "How does GPT-2 compute greater-than?").

A span starts in the year XXYY, and the prompt stops after the end year's XX. The metric is the
probability of the two-digit tokens above YY minus that of the rest. The corruption sets YY to 01.

The variables are `year`, which is YY, and `event`, which should not matter.
"""

import random

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.builtin.sentences import (
    aligned_words,
    another,
    by_name,
    check_reads_english,
    distinct_draws,
    donor_rng,
    variables_of,
)
from circuits.tasks.task import Task
from circuits.tasks.token_ids import Ids, single_tokens, tokens_within_text

TEMPLATES = (
    "The {event} lasted from the year {start} to the year {century}",
    "The {event} continued from the year {start} to the year {century}",
    "That {event} lasted from the year {start} until the year {century}",
    "This {event} ran from the year {start} to the year {century}",
)
EVENTS = """alliance blockade campaign conflict construction dispute drought dynasty expedition
    famine feud journey marriage migration occupation partnership plague rebellion reign
    rivalry siege treaty truce voyage war""".split()  # noqa: SIM905
CENTURIES = range(11, 18)


def greater_than(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    check_reads_english(model, "greater-than")
    vocabulary = model.vocabulary
    digits = two_digit_tokens(model)
    events, years = aligned_words(vocabulary, EVENTS), _years(model, digits)
    draws = distinct_draws(random.Random(seed), (TEMPLATES, events, years), n_prompts)

    def encoded(template: str, event: str, year: int) -> tuple[Ids, Ids]:
        text = template.format(event=event, start=year, century=year // 100)
        return tuple(vocabulary.encode(text, bos)), later_and_earlier(digits, year % 100)[0]

    rng, rows = donor_rng(seed), []
    for template, event, year in draws:
        century, last_two = divmod(year, 100)
        clean, corrupt = (encoded(template, event, at)[0] for at in (year, century * 100 + 1))
        same_century = [century * 100 + 1, *(each for each in years if each // 100 == century)]
        donors = {
            "year": encoded(template, event, another(rng, same_century, year)),
            "event": encoded(template, another(rng, events, event), year),
        }
        labels = {"year": last_two, "century": century, "event": event, "template": template}
        rows.append((clean, corrupt, *later_and_earlier(digits, last_two), donors, labels))
    cleans, corrupts, answers, wrong, donated, labelled = zip(*rows, strict=True)
    return Task(
        "greater-than",
        cleans,
        corrupts,
        answers,
        wrong,
        "probability-difference",
        start_token=bool(vocabulary.start(bos)),
        seed=seed,
        variables=variables_of(donated),
        labels=by_name(labelled),
    )


def two_digit_tokens(model: Model) -> Ids:
    """The ids of `00` to `99`, without a leading space."""
    tokens = single_tokens(model.vocabulary, (f"{number:02}" for number in range(100)))
    if len(tokens) < 100:
        raise _refusal(model, "splits years into digits")
    return tuple(tokens.values())


def later_and_earlier(digits: Ids, last_two: int) -> tuple[Ids, Ids]:
    """The right and the wrong answers after a start year that ends in `last_two`."""
    return digits[last_two + 1 :], digits[: last_two + 1]


def _years(model: Model, digits: Ids) -> list[int]:
    """The start years that, like their corruption, are a century's token and a two-digit token."""
    years = [
        100 * century + last_two
        for century in CENTURIES
        if _splits_in_two(model.vocabulary, digits, century, 1)
        for last_two in range(2, 99)
        if _splits_in_two(model.vocabulary, digits, century, last_two)
    ]
    if not years:
        raise _refusal(model, "does not split years after the century")
    return years


def _splits_in_two(vocabulary: Vocabulary, digits: Ids, century: int, last_two: int) -> bool:
    expected = [*tokens_within_text(vocabulary, f" {century}"), digits[last_two]]
    return tokens_within_text(vocabulary, f" {century}{last_two:02}") == expected


def _refusal(model: Model, reason: str) -> InputError:
    return InputError(
        "The greater-than task needs a year's last two digits to be one token, and "
        f"{model.name}'s tokenizer {reason}. Use another task, or a model such as gpt2."
    )
