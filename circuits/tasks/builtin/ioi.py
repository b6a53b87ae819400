"""Indirect object identification (Wang et al. 2022, "Interpretability in the Wild").

Two people are named, one of them gives something, and the model should name the other.

In `ioi` the corruption makes a third person the giver, as Hanna, Pezzelle and Belinkov (2024) do,
and the templates have their names at the same word positions. In `ioi-abc` it replaces all three
names, as the paper does, and the templates differ in length and in where the names stand.

Both have the variables `IO` and `S` (who is to be named, and who gives), `order` (which of them is
mentioned first) and `place`, which should not matter.
"""

import itertools
import random
from collections.abc import Sequence

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.builtin.sentences import (
    Case,
    Sentence,
    aligned_words,
    another,
    check_reads_english,
    distinct_draws,
    donor_rng,
    task_of_cases,
)
from circuits.tasks.task import Task
from circuits.tasks.token_ids import single_tokens

TEMPLATES = (
    "When {first} and {second} got to the {place}, {S2} gave a {thing} to",
    "After {first} and {second} arrived at the {place}, {S2} handed a {thing} to",
    "While {first} and {second} waited at the {place}, {S2} passed a {thing} to",
    "Once {first} and {second} were inside the {place}, {S2} offered a {thing} to",
    "As {first} and {second} walked past the {place}, {S2} gave a {thing} to",
    "Before {first} and {second} left for the {place}, {S2} handed a {thing} to",
)
VARIED_TEMPLATES = (
    "When {first} and {second} got to the {place}, {S2} gave a {thing} to",
    "After {first} and {second} had lunch near the {place}, {S2} handed a {thing} to",
    "Yesterday {first} and {second} met at the {place}, and {S2} gave a {thing} to",
    "On Monday, {first} and {second} drove to the {place}. {S2} passed a {thing} to",
    "It was raining when {first} and {second} left the {place}, so {S2} offered a {thing} to",
    "While {first} and {second} waited outside the {place}, {S2} decided to give a {thing} to",
    "That evening {first} and {second} stayed late at the {place}. Later, {S2} gave the {thing} to",
    "As soon as {first} and {second} reached the {place}, {S2} handed the {thing} to",
    "Last week, {first} and {second} found a {thing} at the {place}. {S2} gave it to",
    "The day that {first} and {second} visited the {place}, {S2} offered a {thing} to",
    "Once {first} and {second} had finished their work at the {place}, {S2} sent a {thing} to",
    "In the morning {first} and {second} walked to the {place}, and there {S2} gave a {thing} to",
    "Because {first} and {second} were early, {S2} had time at the {place} to give a {thing} to",
    "Before {first} and {second} went home from the {place}, {S2} wanted to give a {thing} to",
)
NAMES = """Adam Alice Amy Andrew Anna Ben Brian Carl Chris Daniel David Emily Emma Eric Frank George
    Helen Henry Jack James Jane Jason John Kate Kevin Laura Lisa Lucy Martin Mary Michael Paul
    Peter Rachel Robert Ryan Sam Sarah Simon Susan Thomas Tom""".split()  # noqa: SIM905
PLACES = ("station", "library", "market", "museum", "office", "hotel", "school", "airport")
THINGS = ("ticket", "book", "letter", "key", "drink", "ring", "coin", "map", "ball", "gift")


def ioi(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    """The metric is the other name's logit minus the giver's. Half the givers are named first."""
    check_reads_english(model, "ioi")
    vocabulary = model.vocabulary
    names = [name.strip() for name in single_tokens(vocabulary, (f" {name}" for name in NAMES))]
    if len(names) < 3:
        raise InputError(
            f"The ioi task needs names that are one token each, and {model.name}'s tokenizer "
            "splits them. Use the induction task, or prompts of your own."
        )
    rng, donors = random.Random(seed), donor_rng(seed)
    places, things = aligned_words(vocabulary, PLACES), aligned_words(vocabulary, THINGS)
    slots = TEMPLATES, list(itertools.permutations(names, 2)), places, things
    cases = []
    for number, (template, pair, place, thing) in enumerate(distinct_draws(rng, slots, n_prompts)):
        # Thue-Morse order: both halves, and both the odd and the even prompts, are balanced.
        giver_first = not number.bit_count() % 2
        giver, other = pair if giver_first else pair[::-1]
        words = {"IO": other, "S1": giver, "S2": giver, "place": place, "thing": thing}
        changed = {"S2": another(rng, names, *pair)}
        cases.append(_case(template, giver_first, words, changed, names, places, donors))
    return task_of_cases(model, "ioi", cases, (), seed, bos)


def ioi_abc(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    """The positions are the paper's: `IO` is the answer, and `S1` and `S2` mention the giver."""
    check_reads_english(model, "ioi-abc")
    rng, donors = random.Random(seed), donor_rng(seed)
    names = aligned_words(model.vocabulary, NAMES)
    slots = VARIED_TEMPLATES, list(itertools.permutations(names, 2)), PLACES, THINGS
    places, cases = aligned_words(model.vocabulary, PLACES), []
    for number, (template, pair, place, thing) in enumerate(distinct_draws(rng, slots, n_prompts)):
        giver_first, (other, giver) = bool(number.bit_count() % 2), pair
        words = {"IO": other, "S1": giver, "S2": giver, "place": place, "thing": thing}
        fresh = rng.sample([name for name in names if name not in pair], 3)
        changed = dict(zip(("IO", "S1", "S2"), fresh, strict=True))
        cases.append(_case(template, giver_first, words, changed, names, places, donors))
    return task_of_cases(model, "ioi-abc", cases, ("IO", "S1", "S2"), seed, bos)


def _case(
    template: str,
    giver_first: bool,
    words: dict[str, str],
    changed: dict[str, str],
    names: Sequence[str],
    places: Sequence[str],
    rng: random.Random,
) -> Case:
    other, giver, place = words["IO"], words["S1"], words["place"]
    clean = Sentence(_ordered(template, giver_first), words, other)
    new_other, new_giver = (another(rng, names, other, giver) for _ in range(2))
    donors = {
        "IO": clean.changed(new_other, IO=new_other),
        "S": clean.changed(S1=new_giver, S2=new_giver),
        "order": clean._replace(template=_ordered(template, not giver_first)),
        "place": clean.changed(place=another(rng, places, place)),
    }
    order = "S first" if giver_first else "IO first"
    labels = {"IO": other, "S": giver, "order": order, "place": place, "template": template}
    return Case(clean, clean.changed(**changed), giver, donors, {**labels})


def _ordered(template: str, giver_first: bool) -> str:
    first, second = ("{S1}", "{IO}") if giver_first else ("{IO}", "{S1}")
    return template.replace("{first}", first).replace("{second}", second)
