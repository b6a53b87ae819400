"""The report, on a circuit that was planted by hand."""

import json
import random
import re
from html.parser import HTMLParser

import pytest

import circuits
from circuits import InputError, Task
from circuits.cli import main
from circuits.graph.circuit_graphs import circuit_parts
from circuits.graph.figure import Figure
from tests.support.planted import planted_model

HOSTILE = '</script><img src=x onerror="alert(1)">\x0b&'


def lookup_task(count):
    """`… key value … key`, of many lengths. The pair has other tokens as its key and its value."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        key, value, other_key, other_value, *rest = rng.sample(range(64), 12)
        before, between = rest[: rng.randint(2, 4)], rest[4 : 4 + rng.randint(2, 4)]
        clean, corrupt = (
            (*before, *pair, *between, key) for pair in ((key, value), (other_key, other_value))
        )
        names = ("key", (len(before),)), ("value", (len(before) + 1,))
        rows.append((clean, corrupt, (value,), (other_value,), names))
    *columns, positions = zip(*rows, strict=True)
    return Task(HOSTILE, *columns, metric="logit-difference", positions=positions)


@pytest.fixture(scope="module")
def planted():
    return circuits.load(planted_model(), device="cpu")


@pytest.fixture(scope="module")
def drafts():
    return []


@pytest.fixture(scope="module")
def report(planted, drafts):
    options = {"steps": 12, "stability": 2, "cache": False, "on_draft": drafts.append}
    return circuits.report(planted, lookup_task(24), **options)


def test_the_positions_and_roles_are_the_planted_ones(report):
    assert sorted(map(str, circuit_parts(report.graph))) == [
        "L0H0:L1H0:K@value",
        "L1H0:logits:in@END",
        "embed:L0H0:V@key",
        "embed:L1H0:V@value",
    ]
    figure = Figure.of(report.graph.graph)
    boxes = {box.id: " ".join(map(str, box.parts)) for box in figure.boxes} | {"logits": "logits"}
    assert {(boxes[x.source], boxes[x.target], *x.kinds) for x in figure.arrows} == {
        ("embed@key", "L0H0@value", "V"),
        ("embed@value", "L1H0@END", "V"),
        ("L0H0@value", "L1H0@END", "K"),
        ("L1H0@END", "logits", "in"),
    }
    assert len(figure.boxes) == 4 and report.notes == ()
    roles = {
        name: [role["role"] for role in own]
        for name, own in report.graph.nodes(data="roles")
        if own
    }
    assert roles == {
        "L0H0": ["at value, attends to key (1), the previous token, and feeds the keys of L1H0"],
        "L1H0": ["at END, attends to value (1), the token after an earlier copy, and raises it"],
    }
    (role,) = report.graph.nodes["L1H0"]["roles"]
    assert (role["query"][0]["part"], role["key"][0]["part"]) == ("embed", "L0H0")
    assert role["attended_logit"]["mean"] == pytest.approx(10 * 63 / 64, abs=1e-3)


def test_the_evidence_is_that_of_a_whole_and_minimal_circuit(report, drafts):
    about = report.graph.graph
    assert (about["n_search"], about["n_choice"], about["n_held_out"]) == (12, 6, 6)
    assert (about["kl_recovered"], about["agreement"], about["accuracy"]) == pytest.approx(
        (1, 1, 1), abs=1e-3
    )
    assert about["evidence"]["necessary"]["kl_recovered"] == pytest.approx(0, abs=1e-3)
    assert all(each["kl_recovered"] < 0.6 for each in about["evidence"]["specific"])
    assert (report.frame()["high"] < -0.3).all() and report.backups == []
    assert about["evidence"]["stable"] == {"searches": 2, "heads": {"L0H0": 1, "L1H0": 1}}
    backed_up = about["evidence"]["backed_up"]
    lost = backed_up["metric_clean"]["mean"] - backed_up["metric_removed"]["mean"]
    assert backed_up["direct_lost"]["mean"] == pytest.approx(lost, abs=1e-3)
    assert report.graph.edges["L0H0", "L1H0", "K"]["composition"]["rank"] == 1
    assert "draft" in json.dumps(drafts[0].to_dict()) and len(drafts) == 1


def test_the_page_stands_alone_and_keeps_users_text_as_text(report):
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(report.rename({"G1": HOSTILE}, {"G2": HOSTILE}).html())
    assert "script" not in [tag for tag, _ in tags]
    addresses = [own[name] for _, own in tags for name in ("src", "href") if name in own]
    assert all(re.match("data:image/svg|#G[1-4]$", address) for address in addresses)
    assert {"#G1", "#G2"} <= set(addresses) and not any("onerror" in own for _, own in tags)
    assert "".join(texts).count('<img src=x onerror="alert(1)">') >= 4
    for claim in ("Sufficient", "Necessary", "Specific", "Minimal", "Stable", "Backed up"):
        assert claim in texts


def test_a_report_is_saved_in_each_form_and_opens_again_with_its_names(report, tmp_path):
    renamed = report.rename({"G1": "Mover"})
    for suffix, start in ((".svg", b"<svg"), (".pdf", b"%PDF"), (".json", b"{")):
        renamed.save(tmp_path / f"report{suffix}")
        assert (tmp_path / f"report{suffix}").read_bytes().startswith(start)
    assert ">Mover<" in (tmp_path / "report.svg").read_text() and "Mover" not in report.html()
    graph = circuits.load_graph(tmp_path / "report.json")
    assert circuits.Report(graph).html() == renamed.html()
    assert circuits.chart(graph).to_dict()["width"] == renamed.chart().to_dict()["width"]
    with pytest.raises(InputError, match="does not say what to write"):
        report.save(tmp_path / "report.txt")
    with pytest.raises(InputError, match="no group"):
        report.rename({"G9": "x"})


def test_too_few_prompts_are_refused(planted):
    with pytest.raises(InputError, match="at least three different prompts"):
        circuits.report(planted, lookup_task(2))


def test_the_command_writes_a_report_that_repeats_itself(toy_cache, tmp_path, capsys):
    typed = ["report", "toy", "--prompts", "8", "--steps", "8", "-o", str(tmp_path / "toy.json")]
    assert main(typed) == 0
    about = json.loads((tmp_path / "toy.json").read_text())["graph"]
    assert about["version"] == 2 and about["repeat"] == [" ".join(["circuits", *typed])]
    assert {"Previous token", "Induction, copying"} <= {group["name"] for group in about["groups"]}
    assert "A first figure" in capsys.readouterr().err
    assert main([*typed[:-1], str(tmp_path / "toy.doc")]) == 2
