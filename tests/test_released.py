"""The two promises: what was written against a release keeps working, and what it saved opens.

The fixtures were made by running each release, and never change.
"""

import json
import shutil
from pathlib import Path
from urllib.parse import parse_qsl, urlparse

import numpy as np
import pytest

import circuits
from circuits.cli import build_parser
from circuits.study import archive, catalogue
from tests.support import released_later
from tests.support.dashboard import Page
from tests.support.released_outputs import numbers, sample, verbs

FIXTURES = Path(__file__).parent / "fixtures"
LATER = FIXTURES / "release-08b3010"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


INTERFACES = {"0.1.0": read(FIXTURES / "interface-0.1.0.json")}
INTERFACES["08b3010"] = read(LATER / "interface.json")


def check_numbers(verbs, outputs, family, most):
    assert verbs.keys() == outputs[family].keys()
    for name, verb in verbs.items():
        found = sample(numbers(verb(), outputs["columns"][name])[0], most)
        expected = np.array(outputs[family][name], dtype=float)
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=5e-5, err_msg=name)


def test_every_verb_gives_its_released_numbers(family, small):
    check_numbers(verbs(small(family)), read(FIXTURES / "outputs-0.1.0.json"), family, 12)


@pytest.mark.filterwarnings("ignore:The mean that replaces")
@pytest.mark.parametrize("family", released_later.FAMILIES)
def test_every_later_verb_gives_its_released_numbers(family, small):
    check_numbers(released_later.verbs(small(family)), read(LATER / "outputs.json"), family, 16)


def check_arguments(name, now, released):
    assert now[0][: len(released[0])] == released[0], name
    assert set(released[1]) <= {*now[0], *now[1]}, name


@pytest.mark.parametrize("release", INTERFACES)
def test_every_released_name_takes_its_released_arguments(release):
    for name, released in INTERFACES[release]["names"].items():
        assert name in circuits.__all__
        if any(released):
            check_arguments(name, released_later.arguments(getattr(circuits, name)), released)


def test_every_released_result_has_its_released_attributes_and_methods():
    for kind, released in INTERFACES["08b3010"]["classes"].items():
        members = released_later.members(getattr(circuits, kind))
        assert released.keys() <= members.keys(), kind
        for name in filter(released.get, released):
            check_arguments(f"{kind}.{name}", members[name], released[name])


@pytest.mark.parametrize("release", INTERFACES)
def test_every_released_command_takes_its_released_flags(release):
    commands = build_parser()._subparsers._group_actions[0].choices
    for name, flags in INTERFACES[release]["commands"].items():
        assert set(flags) <= set(commands[name]._option_string_actions), name


def test_every_released_address_opens_its_page():
    for name, title in INTERFACES["08b3010"]["pages"].items():
        assert Page(name).app.title[0].value == title


def test_a_released_report_opens_whole_and_is_saved_as_it_was(tmp_path):
    saved = read(LATER / "report.json")
    report = circuits.Report(circuits.load_graph(LATER / "report.json"))

    assert list(report.frame()["name"]) == [group["name"] for group in saved["graph"]["groups"]]
    assert saved["graph"]["kl_recovered"] in list(report.summary()["value"])
    assert "Mine &lt;b&gt;1" in report.html() and "It reads the city" in report.html()
    report.save(tmp_path / "again.json")
    assert read(tmp_path / "again.json") == saved


@pytest.fixture(params=["in the cache folder", "as a file"])
def released_study(request, tmp_path, monkeypatch):
    """`released_study("report")` opens a link that the release wrote, on the study it made."""
    monkeypatch.chdir(LATER)  # the study's model is the folder `small-model`
    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path / "cache"))
    if request.param == "as a file":
        archive.install(archive.read_study("cities.study", (LATER / "cities.study").read_bytes()))
    else:
        shutil.copytree(LATER / "cache", tmp_path / "cache")
    assert [study.name for study in catalogue.studies()] == ["Cities & <co>"]

    def follow(link, **changes):
        parts = urlparse(read(LATER / "links.json")[link])
        page = Page(parts.path[1:], **dict(parse_qsl(parts.query)) | changes)
        assert page.said("error") == ""
        return page

    return follow


def test_a_released_study_opens_whole(released_study):
    def boxes(page):
        return {box.value for box in (*page.app.text_input, *page.app.text_area)}

    assert "own text 1" in released_study("typed").said("info", "warning", "success")
    task = released_study("file")
    assert "{ort} is in" in boxes(task) and "Skipped 1 of 9" in task.said("caption", "warning")
    assert "Check on prose; café" in boxes(released_study("graph"))
    verified = released_study("graph", edge="L0H1:L1H1:V")
    assert "orte.csv" in verified.said("info", "warning", "success")
    assert {"my writer", "Looks <b>back</b>"} <= boxes(released_study("named"))

    circuit = read(LATER / "circuit.json")
    edges, recovered = (float(metric.value) for metric in released_study("search").app.metric[:2])
    assert edges == len(circuit["edges"])
    assert recovered == pytest.approx(circuit["graph"]["kl_recovered"], abs=1e-3)
    assert {"Mine <b>1</b>", "It reads the city"} <= boxes(released_study("report", group="G1"))
