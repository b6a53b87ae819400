"""Factual recall: a sentence names a country and leads up to its capital.

The corruption names another country, whose capital is the wrong answer. Countries and capitals may
be several tokens long. No capital has its country's name in it, so none can be copied.

The variables are `country`, and `detail`: one other word, which should not matter.
"""

import random

from circuits.models.model import Model
from circuits.tasks.builtin.sentences import (
    Case,
    Sentence,
    check_reads_english,
    distinct_draws,
    task_of_cases,
)
from circuits.tasks.task import Task

TEMPLATES = (
    "The {relation} of {country} is the city of",
    "The talks will be held in {country}, in the {relation},",
    "Crowds gathered on Sunday in the {relation} of {country},",
    "On our last day in {country} we took a train to the {relation},",
    "The ambassador to {country} lives in the {relation},",
    "Floods in {country} have cut the main road to the {relation},",
    "Most flights to {country} land in its {relation},",
    "My aunt moved to {country} and found work in the {relation},",
    "The government of {country} sits in the {relation},",
    "Rents are rising all over {country}, and above all in its {relation},",
    "Students across {country} went on strike and marched through the {relation},",
    "The band opened its tour of {country} with two nights in the {relation},",
    "Voters in {country} queued for hours in the {relation},",
    "A small earthquake shook {country} on Monday and was felt in the {relation} city of",
    "If you visit {country}, spend a few days in its {relation} city,",
    "The storm crossed {country} overnight and reached the {relation},",
)
# For each template, one of its words and another that could stand there.
DETAILS = """city/town talks/games Sunday/Friday train/bus lives/works main/old
    Most/Many aunt/uncle sits/meets rising/falling marched/walked two/three
    hours/days Monday/Friday days/weeks overnight/yesterday""".split()  # noqa: SIM905
CAPITALS = {
    **{"Afghanistan": "Kabul", "Argentina": "Buenos Aires", "Armenia": "Yerevan"},
    **{"Australia": "Canberra", "Austria": "Vienna", "Azerbaijan": "Baku"},
    **{"Bangladesh": "Dhaka", "Belarus": "Minsk", "Belgium": "Brussels", "Bulgaria": "Sofia"},
    **{"Cambodia": "Phnom Penh", "Canada": "Ottawa", "Chile": "Santiago", "China": "Beijing"},
    **{"Colombia": "Bogota", "Croatia": "Zagreb", "Cuba": "Havana", "Denmark": "Copenhagen"},
    **{"Ecuador": "Quito", "Egypt": "Cairo", "Ethiopia": "Addis Ababa", "Finland": "Helsinki"},
    **{"France": "Paris", "Germany": "Berlin", "Ghana": "Accra", "Greece": "Athens"},
    **{"Hungary": "Budapest", "Iceland": "Reykjavik", "India": "New Delhi", "Iran": "Tehran"},
    **{"Iraq": "Baghdad", "Ireland": "Dublin", "Italy": "Rome", "Japan": "Tokyo"},
    **{"Jordan": "Amman", "Kenya": "Nairobi", "Latvia": "Riga", "Lebanon": "Beirut"},
    **{"Libya": "Tripoli", "Malaysia": "Kuala Lumpur", "Nepal": "Kathmandu"},
    **{"New Zealand": "Wellington", "Nigeria": "Abuja", "North Korea": "Pyongyang"},
    **{"Norway": "Oslo", "Pakistan": "Islamabad", "Peru": "Lima", "Poland": "Warsaw"},
    **{"Portugal": "Lisbon", "Qatar": "Doha", "Romania": "Bucharest", "Russia": "Moscow"},
    **{"Saudi Arabia": "Riyadh", "Senegal": "Dakar", "Serbia": "Belgrade"},
    **{"Somalia": "Mogadishu", "South Korea": "Seoul", "Spain": "Madrid", "Sudan": "Khartoum"},
    **{"Sweden": "Stockholm", "Syria": "Damascus", "Thailand": "Bangkok", "Turkey": "Ankara"},
    **{"Uganda": "Kampala", "Venezuela": "Caracas", "Vietnam": "Hanoi", "Zimbabwe": "Harare"},
    **{"the Czech Republic": "Prague", "the Netherlands": "Amsterdam"},
    **{"the Philippines": "Manila", "the United Kingdom": "London"},
}


def capitals(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    """The positions are `country`, and `relation`, which is the word "capital"."""
    check_reads_english(model, "capitals")
    rng = random.Random(seed)
    cases = []
    for template, country in distinct_draws(rng, (TEMPLATES, list(CAPITALS)), n_prompts):
        right = CAPITALS[country]
        # With another initial, the two capitals differ from their first token.
        other = rng.choice([name for name, city in CAPITALS.items() if city[0] != right[0]])
        clean = Sentence(template, {"country": country, "relation": "capital"}, right)
        corrupt = clean.changed(CAPITALS[other], country=other)
        reworded = template.replace(*DETAILS[TEMPLATES.index(template)].split("/"))
        donors = {"country": corrupt, "detail": clean._replace(template=reworded)}
        labels = {"country": country, "capital": right, "template": template}
        cases.append(Case(clean, corrupt, corrupt.answer, donors, labels))
    return task_of_cases(model, "capitals", cases, ("country", "relation"), seed, bos)
