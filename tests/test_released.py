"""The first promise: a program written against a release keeps working, with the same numbers."""

import inspect
import json
from pathlib import Path

import numpy as np

import circuits
from circuits.cli import build_parser
from tests.support.released_outputs import numbers, sample, verbs

FIXTURES = Path(__file__).parent / "fixtures"
OUTPUTS = json.loads((FIXTURES / "outputs-0.1.0.json").read_text())
INTERFACE = json.loads((FIXTURES / "interface-0.1.0.json").read_text())


def test_every_verb_gives_its_released_numbers(family, small):
    for name, verb in verbs(small(family)).items():
        found = sample(numbers(verb(), OUTPUTS["columns"][name])[0])
        expected = np.array(OUTPUTS[family][name], dtype=float)
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=5e-5, err_msg=name)


def test_every_released_name_takes_its_released_arguments():
    for name, (in_order, by_keyword) in INTERFACE["names"].items():
        assert name in circuits.__all__
        if in_order:
            parameters = inspect.signature(getattr(circuits, name)).parameters
            assert list(parameters)[: len(in_order)] == in_order, name
            assert set(by_keyword) <= set(parameters), name


def test_every_released_command_takes_its_released_flags():
    commands = build_parser()._subparsers._group_actions[0].choices
    for name, flags in INTERFACE["commands"].items():
        assert set(flags) <= set(commands[name]._option_string_actions), name
