"""The study's folder and file: nothing is lost, and every loss or disagreement is told."""

import io
import json
import math
import shutil
import subprocess
import sys
import zipfile

import pytest

import circuits
from circuits.graph.build import new_graph
from circuits.graph.files import graph_bytes
from circuits.study import archive, catalogue, contents, findings, graph_files, reports, task_source
from circuits.study.study import Study
from circuits.study.task_source import TaskSource
from tests.support.dashboard import ROOT, Page

KEY = "L0H0", "L1H0", "K"
RECORD = {"task": "induction", "ablation": "zero", "verdict": "confirmed", "effect": -0.5}
RELEASED = ROOT / "tests/fixtures/dashboard-v1"
RUN = ROOT / "tests/fixtures/run-v1"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """`machine("b")` moves to another cache folder."""

    def move(name):
        monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path / name))
        return tmp_path / name

    move("a")
    return move


def restarted(study):
    return Study(study.folder.path)


def name_in(study):
    return findings.read(study, "weights").nodes["L0H0"]["name"]


def test_findings_survive_a_restart_and_an_estimate_replaces_no_exact_run():
    study = catalogue.latest()
    for record in (RECORD, RECORD | {"exact": False, "verdict": "local"}):
        findings.record_verifications(study, "weights", {KEY: record})
    findings.record_text(study, "weights", "L0H0", "name", "previous")

    found = findings.read(restarted(study), "weights")
    graph = findings.annotated(new_graph({}, [(KEY, {"excess": 0.1})]), found)

    assert graph.edges[KEY] == {"excess": 0.1, "verifications": [RECORD]}
    assert graph.nodes["L0H0"]["name"] == "previous"


def test_a_record_with_a_nan_is_refused_and_later_notes_are_saved():
    study, other = catalogue.latest(), ("L0H1", "L1H0", "K")
    with pytest.raises(circuits.InputError, match="L0H0:L1H0:K gave numbers that are not finite"):
        records = {KEY: RECORD | {"effect": math.nan}, other: RECORD}
        findings.record_verifications(study, "weights", records)
    findings.record_text(study, "weights", KEY, "note", "later")

    saved = findings.read(restarted(study), "weights")
    assert (saved.edges[KEY], saved.edges[other]) == (
        {"note": "later"},
        {"verifications": [RECORD]},
    )


def test_a_failed_save_is_shown_and_made_good_later(machine):
    machine("blocked").write_text("a file where the folder should be")
    page = Page("task")
    findings.record_text(page.study, "weights", "L0H0", "name", "kept")
    assert "The study is not saved" in page.run().said("error") and name_in(page.study) == "kept"

    machine("blocked").unlink()

    assert page.press("Save again").said("error") == ""
    assert name_in(restarted(page.study)) == "kept"


def test_a_damaged_file_is_set_aside_and_the_user_is_told():
    study = catalogue.latest()
    findings.record_text(study, "weights", "L0H0", "name", "x")
    (path,) = study.folder.path.glob("graphs/*")
    path.write_text("{")

    assert len(findings.read(study, "weights")) == 0
    assert [file.read_text() for file in path.parent.iterdir()] == ["{"]
    assert "is set aside as" in Page("task", study=study.id).said("warning")


@pytest.mark.parametrize(
    "source",
    [
        TaskSource("ioi", None, {"n_prompts": 5, "seed": 3, "bos": False}),
        TaskSource("typed", b"one\ntwo", {"chat": True, "a_later_option": ["x", 1]}),
        TaskSource("file", b"a.csv\0x,y", {"columns": {"clean": "x", "wrong": None}}),
    ],
)
def test_a_task_comes_back_from_its_choices_and_from_a_graph_file(source):
    study = catalogue.latest()
    assert TaskSource.of(restarted(study), source.choices(study)) == source
    if source.content:
        assert TaskSource.from_record(json.loads(json.dumps(source.record()))) == source


def filled_study():
    study = catalogue.create("Mine")
    study.keep_input(b"an abandoned draft")
    choices = TaskSource("typed", b"my prompt").choices(study)
    study.remember(choices | {"model": "toy"})
    findings.record_text(study, "weights", "L0H0", "name", "first")
    findings.record_verifications(study, "weights", {KEY: RECORD})
    return study


def test_a_study_opens_on_another_machine_with_its_prompts_and_no_old_drafts(machine):
    data = archive.study_bytes(filled_study())
    machine("b")

    study = restarted(archive.install(archive.read_study("mine.study", data)))

    assert (study.name, name_in(study)) == ("Mine", "first")
    assert TaskSource.of(study, study.index["choices"]).prompts == ["my prompt"]
    assert len(study.folder.names("inputs")) == 1


@pytest.mark.parametrize(
    ("answer", "names", "effect"),
    [
        ({"take_theirs": True}, ["first"], -0.5),
        ({"take_theirs": False}, ["second"], -0.9),
        ({"as_copy": True}, ["first", "second"], -0.9),
    ],
)
def test_the_user_settles_a_disagreement_and_the_rest_is_kept(answer, names, effect):
    study = filled_study()
    opened = archive.read_study("mine.study", archive.study_bytes(study))
    assert archive.disagreements(opened) == []
    findings.record_text(study, "weights", "L0H0", "name", "second")
    findings.record_text(study, "weights", "L0H0", "note", "only here")
    findings.record_verifications(study, "weights", {KEY: RECORD | {"effect": -0.9}})
    assert [row.about for row in archive.disagreements(opened)] == ["L0H0", "L0H0:L1H0:K"]

    archive.install(opened, **answer)

    found = findings.read(study, "weights")
    assert sorted(map(name_in, catalogue.studies())) == names
    assert found.nodes["L0H0"]["note"] == "only here"
    assert [record["effect"] for record in found.edges[KEY]["verifications"]] == [effect]


def rezipped(data, change=lambda name, content: content, folder=""):
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(packed, "w") as new:
        for name in old.namelist():
            new.writestr(folder + name, change(name, old.read(name)))
        new.writestr(f"{folder}../outside", "ignored")
    return packed.getvalue()


def test_a_study_that_was_unpacked_and_zipped_again_still_opens():
    data = archive.study_bytes(filled_study())
    again = archive.read_study("again.zip", rezipped(data, folder="Mine/"))
    assert again.files == archive.read_study("mine.study", data).files != {}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-30], "cut short"),
        (lambda data: b"{}", "not a study"),
        (
            lambda data: rezipped(data, lambda _, x: x.replace(b'"version": 1', b'"version": 2')),
            "Upgrade",
        ),
        (
            lambda data: rezipped(data, lambda _, x: x.replace(b'"Mine"', b"7")),
            "damaged: at .*name",
        ),
        (lambda data: rezipped(data, lambda _, x: x.replace(b"confirmed", b"sure")), "damaged"),
    ],
)
def test_a_bad_study_file_is_refused_with_its_cause(damage, message):
    with pytest.raises(circuits.InputError, match=message):
        archive.read_study("bad.study", damage(archive.study_bytes(filled_study())))


def test_a_study_over_the_limit_is_refused_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 100)
    with pytest.raises(circuits.InputError, match="over a study's limit"):
        archive.read_study("large.study", archive.study_bytes(filled_study()))


def test_a_deleted_study_is_not_brought_back_by_its_running_job():
    catalogue.delete(study := filled_study())
    findings.record_verifications(study, "weights", {KEY: RECORD})
    assert not study.folder.path.exists() and catalogue.find(study.id) is None


def test_a_graph_carries_prompts_only_when_asked_and_they_run_again_elsewhere(
    machine, small_folder
):
    model, effects = small_folder("gpt2"), []
    study = catalogue.create("Mine")
    for text in (b"a secret prompt", b"another secret"):
        page = Page(
            "verify",
            model=model,
            study=study.id,
            edge=":".join(KEY),
            **TaskSource("typed", text).choices(study),
        )
        effects.append(page.press("Verify").app.metric[0].value)
    graph = findings.read(study, circuits.load(model).fingerprint)
    records = graph.edges[KEY]["verifications"]
    assert [record["task"] for record in records] == ["own text 1", "own text 2"]
    assert b"secret" not in graph_bytes(graph)
    carrying = graph_files.with_prompts(study, graph)
    carried = carrying.graph["prompts"][records[0]["task_digest"]]
    again = circuits.verify(
        model, KEY, circuits.make_task(model, carried["prompts"], **carried["options"])
    )
    assert again.effect == pytest.approx(records[0]["effect"], abs=1e-6)

    machine("b")
    study = catalogue.create("Theirs")
    Page("graph", study=study.id, graph=graph_files.keep(study, "g.json", graph_bytes(carrying)))

    task = TaskSource.of(study, task_source.choices_behind(study, records[1]))
    assert task.make(circuits.load(model)).digest == records[1]["task_digest"]


def test_work_saved_by_the_first_release_opens_whole(machine):
    cache = shutil.copytree(RELEASED, machine("released"))
    (study,) = catalogue.studies()
    model = circuits.load(RUN)
    saved = [circuits.load_graph(path) for path in (RELEASED / "work").iterdir()]
    (theirs,) = [graph for graph in saved if graph.graph["fingerprint"] == model.fingerprint]
    assert graph_bytes(findings.read(study, model.fingerprint)) == graph_bytes(theirs)
    assert len(theirs.edges["L0H0", "L1H0", "Q"]["verifications"]) == 6

    links = {  # as that release wrote them
        "induction": {"ablation": "zero"},
        "own task (2": {"task": "typed", "task_typed": "bd83cc88965a629bde4e31cc"},
        "own task": {"task": "table", "task_table": "e36e896a9e3627315d69c9d2"},
        "mine.csv": {
            "task": "file",
            "task_file": "e0e1ec2a8232bf457e68bc5a",
            "column_clean": "satz",
        },
    }
    for name, link in links.items():
        page = Page("graph", model=RUN, study=study.id, edge="L0H0:L1H0:Q", **link)
        assert f"for these prompts only: {name}" in page.said("info", "warning", "success").replace(
            "` ", ""
        ).replace(" `", "")
        assert page.app.text_input[0].value == "Check this on prose"
    page = Page("graph", model=RUN, study=study.id, head="L0H0")
    assert [box.value for box in page.app.text_input] == ["my writer", "Looks one back; café <b>"]
    page = Page("graph", study=study.id, graph="940153f3a9266e57", head="L4H11")
    assert page.app.text_input[0].value == "previous"
    assert len(Page("task", model=RUN, study=study.id).app.selectbox("earlier_task").options) == 3

    catalogue.delete(study)
    catalogue._LOOKED_IN.clear()
    assert catalogue.studies() == [] and len(list((cache / "work").iterdir())) == 3


WRITER = """
import sys
from pathlib import Path
from circuits.study.study import Study

study = Study(Path(sys.argv[1]))
for number in range(40):
    study.keep_input(b"text", f"{sys.argv[2]} {number}")
"""


def test_two_processes_and_two_copies_lose_none_of_each_others_changes():
    study = filled_study()
    command = [sys.executable, "-c", WRITER, str(study.folder.path)]
    writers = [subprocess.Popen([*command, name], cwd=ROOT) for name in "ab"]
    copies = [study, restarted(study)]
    for number in range(20):
        findings.record_text(copies[number % 2], "weights", f"L1H{number}", "note", "x")
        copies[number % 2].keep_input(b"text", f"here {number}")

    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(study.index["latest"]) == 100
    assert sum(bool(x) for _, x in findings.read(study, "weights").nodes(data="note")) == 20


@pytest.mark.parametrize("member", ["study.json", "graphs/*"])
def test_what_a_newer_release_wrote_is_left_alone_and_opens_after_an_upgrade(member):
    study = filled_study()
    (path,) = study.folder.path.glob(member)
    path.write_bytes(
        newer := (ours := path.read_bytes()).replace(b'"version": 1', b'"version": 99')
    )

    with pytest.raises(circuits.InputError, match="Upgrade"):
        study.remember({})
        findings.record_text(study, "weights", "L0H0", "name", "x")
    told = "Upgrade" in Page("app.py").said("warning")

    assert path.read_bytes() == newer and told == (member == "study.json")
    path.write_bytes(ours)
    assert name_in(catalogue.find(study.id)) == "first"


def with_report():
    study = catalogue.create("Mine")
    data = (ROOT / "tests/fixtures/release-08b3010/report.json").read_bytes()
    return study, reports.keep_file(study, "report.json", data)


def rename(study, key, **names):
    reports.change(study, key, "rename", lambda report: report.rename(names))


def names_in(study, key):
    return list(reports.read(study, key).frame()["name"][:2])


def test_a_change_to_a_report_keeps_one_that_came_meanwhile_and_each_is_undone():
    study, key = with_report()
    first, seen = names_in(study, key), []

    def slow(report):
        seen.append(report)
        if len(seen) == 1:
            rename(restarted(study), key, G2="theirs")
        return report.rename({"G1": "mine"})

    reports.change(study, key, "rename", slow)
    assert names_in(restarted(study), key) == ["mine", "theirs"]

    reports.undo(study, key, step := reports.last_change(study, key))
    with pytest.raises(circuits.InputError, match="another tab"):
        reports.undo(study, key, step)
    assert names_in(study, key) == [first[0], "theirs"]
    reports.undo(study, key, reports.last_change(study, key))
    assert names_in(study, key) == first and reports.last_change(study, key) is None


def test_a_study_file_brings_its_vectors_and_a_report_that_differs_is_kept_both_ways(machine):
    study, key = with_report()
    vector = contents.keep_vector(study, "up.npy", b"numbers")
    rename(study, key, G1="in the file")
    opened = archive.read_study("mine.study", archive.study_bytes(study))
    rename(study, key, G1="here")

    archive.install(opened)
    assert [names_in(study, item.key)[0] for item in contents.listed(study, "report")] == [
        *("here", "in the file")
    ]
    machine("b")
    assert contents.vector_file(archive.install(opened), vector) == ("up.npy", b"numbers")


def test_everything_is_listed_renamed_and_opened_again(machine, monkeypatch):
    monkeypatch.chdir(released := ROOT / "tests/fixtures/release-08b3010")
    shutil.copytree(released / "cache", machine("released"))
    (study,) = catalogue.studies()
    items = contents.listed(study)
    assert [item.kind for item in items] == ["task", "task", "report", "circuit"]

    def first_page():
        return Page("app.py", study=study.id, positions=True, search_steps=7)

    for number, item in enumerate(items):
        page = first_page().set(f"name_{item.kind}_{item.key}", f"No. {number}")
        page.app.button(f"open_{item.kind}_{item.key}").click()
        assert page.run().app.title[0].value.lower().endswith(item.kind)
        assert not {"Find the circuit", "Make the report"} & set(page.buttons())
        assert page.said("error") == ""
    assert [item.name for item in contents.listed(study)] == [f"No. {n}" for n in range(4)]
    assert "already has" in first_page().set(f"name_task_{items[0].key}", "No. 1").said("error")
    compared = Page("compare", study=study.id)
    assert [box.value.partition(":")[0] for box in compared.app.main.selectbox] == [
        *("circuit", "report")
    ]
    assert compared.app.metric[0].label == "Edges in both"
