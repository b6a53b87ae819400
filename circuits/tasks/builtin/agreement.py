"""Subject-verb agreement across another noun (Linzen, Dupoux and Goldberg 2016).

The prompt stops before the verb, whose number is the subject's and not that of the nearer noun,
the attractor. The corruption changes the subject's number and nothing else.

The variables are the subject's `number`, and two that should not matter: the subject's `noun`, and
the number of the `attractor`.
"""

import random

from circuits.models.model import Model
from circuits.tasks.builtin.sentences import (
    Case,
    Sentence,
    another,
    check_reads_english,
    distinct_draws,
    donor_rng,
    task_of_cases,
)
from circuits.tasks.task import Task

TEMPLATES = (
    "The {subject} near the {attractor} probably",
    "The {subject} behind the old {attractor} over there",
    "The young {subject} next to the {attractor} also",
    "I think the {subject} beside the {attractor} really",
    "We heard that the {subject} in front of the {attractor} today",
    "Everyone knows that the new {subject} from the {attractor} downtown",
    "According to the report, the {subject} at the {attractor} in town",
    "The {subject} who visited the {attractor} last week",
    "It seems that the {subject} who waited outside the {attractor} yesterday",
    "The {subject} standing by the {attractor} certainly",
    "She said that the tall {subject} across from the {attractor} apparently",
    "As far as I know, the {subject} inside the {attractor} right now",
)
SUBJECTS = """actor artist author banker boy captain chef dancer doctor driver engineer farmer girl
    guard judge lawyer manager nurse officer painter pilot player singer soldier student teacher
    tourist worker writer""".split()  # noqa: SIM905
ATTRACTORS = """bank bridge building cabin farm garden gate hospital hotel house market museum
    office restaurant school shop station store temple tower""".split()  # noqa: SIM905
VERBS = (("is", "are"), ("was", "were"), ("has", "have"))
NUMBERS = ("singular", "plural")


def agreement(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    """Half of the subjects are plural, and half of the attractors have the other number."""
    check_reads_english(model, "agreement")
    rng, nouns = random.Random(seed), donor_rng(seed)
    draws = distinct_draws(rng, (TEMPLATES, SUBJECTS, ATTRACTORS), n_prompts)
    cases = []
    for number, (template, subject, attractor) in enumerate(draws):
        plural, plural_attractor = number.bit_count() % 2, number // 2 % 2
        words = {"subject": subject + "s" * plural, "attractor": attractor + "s" * plural_attractor}
        verbs = rng.choice(VERBS)
        clean = Sentence(template, words, verbs[plural])
        corrupt = clean.changed(verbs[1 - plural], subject=subject + "s" * (1 - plural))
        donors = {
            "number": corrupt,
            "noun": clean.changed(subject=another(nouns, SUBJECTS, subject) + "s" * plural),
            "attractor": clean.changed(attractor=attractor + "s" * (1 - plural_attractor)),
        }
        labels = {"number": NUMBERS[plural], "noun": subject}
        labels |= {"attractor": NUMBERS[plural_attractor], "template": template}
        cases.append(Case(clean, corrupt, corrupt.answer, donors, labels))
    return task_of_cases(model, "agreement", cases, ("subject", "attractor"), seed, bos)
