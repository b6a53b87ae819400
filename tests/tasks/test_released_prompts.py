"""Saved verdicts are matched by a task's digest, so every task keeps that of release 08b3010."""

import json
from pathlib import Path

import pytest

import circuits

FIXTURES = Path(__file__).parents[1] / "fixtures"
GIVING = {
    "templates": ["{S} met {IO} at the {place}, and {S} waved to", "{IO} saw {S}, so {S} called"],
    "values": {
        "S": ["Ann", "Bob", "Ann", "Eve", "Bob"],
        "IO": ["Bob", "Eve", "Eve", "Kim", "Ann"],
        "place": ["mill", "mill", "pier", "pier", "inn"],
    },
    "answer": "IO",
}
BUILT_IN = ["induction", "ioi", "ioi-abc", "greater-than", "capitals", "agreement", "text"]
FILES = ["capitals.csv", "facts.json", "ioi_variables.jsonl", "wrapped_positions.json"]


def digests(model):
    tasks = {name: name for name in BUILT_IN} | {"templates": GIVING}
    tasks |= {name: FIXTURES / "tasks" / name for name in FILES}
    found = {}
    for name, task in tasks.items():
        for options in ({}, {"seed": 3, "n_prompts": 5, "bos": False}):
            try:
                found.setdefault(name, []).append(circuits.make_task(model, task, **options).digest)
            except circuits.InputError:
                found[name].append(None)
    return found


@pytest.mark.real
def test_every_task_has_the_released_digest(real, smol):
    released = json.loads((FIXTURES / "tasks" / "digests-08b3010.json").read_text())
    assert {"gpt2": digests(real("distilgpt2")), "smol": digests(smol)} == released
