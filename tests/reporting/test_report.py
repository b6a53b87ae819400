"""The report, on a circuit that was planted by hand."""

import json
import random
import re
import shlex
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

import circuits
from circuits import InputError, Task
from circuits.ablation.experiment import Experiment
from circuits.cli import main
from circuits.cli.outputs import _holds_findings
from circuits.graph.circuit_graphs import circuit_parts
from circuits.graph.figure import Figure
from circuits.reporting.claims import Repeats, box_claims
from circuits.reporting.rerunning import arguments_of
from circuits.reporting.sentences import number
from circuits.tasks.token_ids import Variable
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
    task = Task(HOSTILE, *columns, metric="logit-difference", positions=positions)

    def donors(name):
        """One token differs from the prompt's: the first, or that at a named position."""
        for clean, corrupt, names in zip(task.clean, task.corrupt, positions, strict=True):
            (at,) = dict(names).get(name, (0,))
            yield (
                *clean[:at],
                corrupt[dict(names)["key"][0] + (name == "value")],
                *clean[at + 1 :],
            )

    variables = {name: Variable(tuple(donors(name))) for name in ("key", "value", "filler")}
    labels = {"template": tuple(f"{len(clean) % 2} over" for clean in task.clean)}
    return replace(task, variables=variables, labels=labels)


@pytest.fixture(scope="module")
def planted():
    return circuits.load(planted_model(), device="cpu")


@pytest.fixture(scope="module")
def drafts():
    return []


@pytest.fixture(scope="module")
def report(planted, drafts):
    options = {"steps": 12, "stability": 2, "cache": False, "on_draft": drafts.append}
    return circuits.report(planted, lookup_task(32), **options)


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
    assert (about["n_search"], about["n_choice"], about["n_held_out"]) == (16, 8, 8)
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
    assert all(re.match("data:image/svg|#G[1-4]$|#variables$", address) for address in addresses)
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
    del graph.graph["groups"][0]
    with pytest.raises(InputError, match="figure is damaged"):
        circuits.Report(graph)
    with pytest.raises(InputError, match="no group"):
        report.rename({"G9": "x"})


def box_of(report, part):
    return next(x["id"] for x in report.graph.graph["groups"] if part in report.parts(x["id"]))


def test_each_arrow_carries_its_planted_variable_and_the_account_says_so(report):
    carried = {x["source"]: set(x["carries"]) for x in report.graph.graph["arrows"]}
    planted = {"embed@key": {"key"}, "L0H0@value": {"key"}, "embed@value": {"value"}}
    planted["L1H0@END"] = {"key", "value"}
    assert carried == {box_of(report, part): names for part, names in planted.items()}
    table = report.frame("variables")
    assert len(table) == 12 and table.loc[table["variable"] == "filler", "kl"].max() < 1e-4
    first, previous, copying, last = report.account()
    assert (
        "carries key, and feeds the keys of" in previous
        and "raises the attended token's logit" in copying
    )
    assert "input at key" in first and "recovers 1.00" in last


def test_an_edit_has_the_numbers_of_running_it_and_keeps_the_users_words(report, planted):
    previous, copying = box_of(report, "L0H0@value"), box_of(report, "L1H0@END")
    named = report.rename({copying: "Mine"}, title="A title").also(lookup_task(4))
    cut = named.edit(f"drop {previous}:{copying}")
    alone = circuits.evaluate_circuit(
        planted, report.graph, report.held_out(), remove=["L0H0:L1H0:K@value"]
    )
    assert cut.graph.graph["drawn"]["kl_recovered"] == pytest.approx(alone.kl_recovered, abs=1e-4)
    assert alone.kl_recovered < 0.5 and "only part of the mechanism" in cut.notes[0]
    assert cut.title == "A title" and cut.frame("also").empty and len(cut.frame("arrows")) == 3
    again = circuits.Report(cut.graph).edit(
        f"add {previous}:Mine:K", model=planted, task=lookup_task(32)
    )
    assert again.graph.graph["kl_recovered"] == pytest.approx(1, abs=1e-3) and not again.notes
    assert sorted(again.frame("arrows")["carries"]) == sorted(report.frame("arrows")["carries"])
    with pytest.raises(InputError, match="other prompts"):
        report.edit(task=lookup_task(20))
    with pytest.raises(InputError, match="no head L7H7"):
        report.edit(f"add L7H7 {copying}")


def test_the_figure_is_run_on_other_tasks_and_on_each_template(report, planted):
    other = replace(lookup_task(30), name="wrong pairs")
    other = replace(
        other,
        corrupt=tuple((*x[:-1], y[-3]) for x, y in zip(other.corrupt, other.clean, strict=True)),
    )
    table = report.also(other, replace(lookup_task(4), name="bare", positions=None)).frame("also")
    rows = table[table["task"] == "wrong pairs"].set_index("template")
    odd = other.take([row for row, clean in enumerate(other.clean) if len(clean) % 2])
    for template, task in (("", other), ("1 over", odd)):
        alone = circuits.evaluate_circuit(planted, report.graph, task)
        assert rows.loc[template, "kl_recovered"] == pytest.approx(alone.kl_recovered, abs=1e-4)
        assert rows.loc[template, "n"] == len(task) and alone.kl_recovered < 0.9
    assert table["kl_recovered"][0] == pytest.approx(1, abs=1e-3)  # its own test prompts
    assert "no position" in table["problem"].iloc[-1]


def test_another_task_whose_effects_cancel_says_so(report):
    task = lookup_task(30)
    half = task.answers[:15] + task.wrong[15:], task.wrong[:15] + task.answers[15:]
    found = report.also(replace(task, name="idle", answers=half[0], wrong=half[1]))
    problems = found.frame("also").query("template == ''").set_index("task")["problem"]
    assert "does not clearly change" in problems["idle"] and not problems.iloc[0]
    assert f"On idle: {problems['idle']}" in found.html()


def test_too_few_prompts_are_refused(planted):
    with pytest.raises(InputError, match="at least three different prompts"):
        circuits.report(planted, lookup_task(2))


@pytest.mark.parametrize("more", ["--seed 3", "--ablation mean --max-prompts 8"])
def test_each_claims_command_and_python_give_its_numbers(
    more, toy_cache, tmp_path, monkeypatch, capsys
):
    def run(command, output):
        assert main([*shlex.split(command)[1:], "-o", output]) == 0
        return (
            pd.read_csv(output) if output.endswith("csv") else json.loads(Path(output).read_text())
        )

    monkeypatch.chdir(tmp_path)
    typed = f"circuits report toy --prompts 10 --steps 4 --boxes 3 {more}"
    about = run(typed, "report.json")["graph"]
    assert about["version"] == 2 and about["repeat"] == [f"{typed} -o report.json"]
    assert "A first figure" in capsys.readouterr().err
    found, model = circuits.Report(circuits.load_graph("report.json")), circuits.load("toy")
    task = circuits.make_task(model, "induction", n_prompts=10, seed=about["seed"])
    claims, box = {claim["name"]: claim for claim in found.claims()}, about["groups"][0]
    dropped, removed, carried = box_claims(found.graph, box)
    near = partial(pytest.approx, abs=1e-4)

    def python(claim):
        return eval(
            claim["python"], {"circuits": circuits, "model": model, "task": task, "found": found}
        )

    assert run(claims["Sufficient"]["command"], "out.json")["kl"] == near(about["kl"])
    assert python(claims["Sufficient"]).kl_recovered == near(about["kl_recovered"])
    metric = about["evidence"]["backed_up"]["metric_removed"]["mean"]
    assert run(claims["Backed up"]["command"], "out.csv")["metric_ablated"].mean() == near(metric)
    assert python(removed).effect == near(box["removed"]["metric_in_model"]["mean"])
    without = run(dropped["command"], "out.csv")[["kl", "metric_ablated"]].mean()
    assert f"{number(without['kl'])} and its metric {number(without.iloc[1])}." in dropped["text"]
    kl = run(carried["command"], "out.csv").set_index("variable")["kl"].to_dict()
    assert kl == near({name: own["kl"]["mean"] for name, own in box["variables"].items()})
    if "seed" in more:
        assert python(claims["Necessary"]) == found.claims()
        words = arguments_of(Experiment(model, task), task, None, 3, True)["task"]
        assert sorted(words) == sorted(about["arguments"]["task"])  # as made in Python
    else:
        again = run(claims["Stable"]["command"].replace("stability 5", "stability 1"), "again.json")
        assert again["graph"]["kl"] == near(about["kl"]) and again["graph"]["evidence"]["stable"]
        arrow = about["arrows"][0]
        command = Repeats(about).edit(f"drop {arrow['source']}:{arrow['target']}")["command"]
        change = run(command, "edited.json")["graph"]["kl_recovered"] - about["kl_recovered"]
        assert change == near(arrow["removed"]["kl_recovered"]["mean"])


def test_a_report_with_the_users_words_is_backed_up_and_bad_flags_are_refused(
    report, tmp_path, capsys
):
    saved = str(tmp_path / "mine.json")
    for mine in (report.rename({"G1": "Mover"}), report.rename(title="Mine")):
        mine.save(saved)
        assert _holds_findings(Path(saved))
    report.rename({"G1": "Mover"}).rename({"Mover": report.frame()["name"][0]}).save(saved)
    assert not _holds_findings(Path(saved))
    for flags in (["-o", "toy.doc"], ["--edit", "drop G1"], ["--from", saved, "--boxes=3"]):
        assert main(["report", "no-such-model", *flags]) == 2
        assert "no-such-model" not in capsys.readouterr().err
