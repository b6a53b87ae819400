"""The rule for every output: nothing is lost, and mistakes are told before the work."""

import errno
import io
import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import circuits
from circuits.cli import build_parser, main, outputs
from circuits.core import files

NOTED = Path(__file__).parents[1] / "fixtures/graph-v1.json"
PROMPTS = b"clean\nThe cat sat on the mat\n"
COMMANDS = {
    name: parser
    for name, parser in build_parser()._subparsers._group_actions[0].choices.items()
    if getattr(parser._option_string_actions.get("-o"), "metavar", None) == "FILE"
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.json", "b.json"):
        shutil.copyfile(NOTED, name)
    Path("p.csv").write_bytes(PROMPTS)


def least_arguments(command):
    """With no model of that name, any work would end in another message."""
    needed = [action for action in COMMANDS[command]._actions if action.required]
    return [command, *(word for each in needed for word in [*each.option_strings[:1], "./none"])]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_an_unwritable_output_before_its_work(command, capsys):
    Path("a.json").chmod(0o444)
    causes = {"a.json": "read-only", "res/": "a folder", ".": "a folder", "no/x": "does not exist"}
    for path, cause in (causes | {"x" * 300: "too long"}).items():
        assert main([*least_arguments(command), "-o", path]) == 2
        assert cause in capsys.readouterr().err
    assert sorted(os.listdir()) == ["a.json", "b.json", "p.csv"]  # noqa: PTH208


@pytest.mark.parametrize(
    "command",
    [
        "task none --task p.csv -o p.csv",
        "sweep none --task ./p.csv -o link.csv",
        "sweep none --reference p.csv -o p.csv",
        "scores none --calibration p.csv -o p.csv",
        "ablate none --keep a.json -o a.json",
        "compare a.json b.json -o a.json",
        "compare a.json b.json --figure b.json",
        "export a.json -o a.json",
        "scores . -o config.json",
    ],
)
def test_no_command_writes_over_its_input(command, capsys):
    os.link("p.csv", "link.csv")
    Path("config.json").write_text("{}")
    assert main(command.split()) == 2
    assert "which this command reads" in capsys.readouterr().err
    assert (Path("p.csv").read_bytes(), Path("a.json").read_bytes()) == (
        PROMPTS,
        NOTED.read_bytes(),
    )


def test_two_outputs_cannot_be_one_file(capsys):
    assert main(["compare", "a.json", "b.json", "-o", "x.svg", "--figure", "./x.svg"]) == 2
    assert "Two outputs" in capsys.readouterr().err


def test_a_script_overwrites_its_own_output_and_its_mode_stays(small_folder):
    command = ["task", str(small_folder("llama")), "--task", "induction", "-o", "induction"]
    Path("induction").write_text("old")
    Path("induction").chmod(0o600)
    assert main(command) == 0
    assert Path("induction").read_text() != "old"
    assert stat.S_IMODE(Path("induction").stat().st_mode) == 0o600
    assert not list(Path().glob("*.bak*"))


def test_notes_and_verdicts_are_kept_as_a_backup_that_no_later_one_replaces(capsys):
    edited = NOTED.read_bytes().replace(b"copier", b"mine")
    for content, backup in [(NOTED.read_bytes(), "b.json.bak"), (edited, "b.json.bak1")] * 2:
        Path("b.json").write_bytes(content)
        assert main(["export", "a.json", "-o", "b.json"]) == 0
        assert f"It is kept as {backup}." in capsys.readouterr().err
        assert Path(backup).read_bytes() == content
    assert len(list(Path().glob("*.bak*"))) == 2


@pytest.mark.parametrize("source", ["a.json", "missing.json"])
def test_a_graph_that_does_not_change_gets_no_backup(source, capsys):
    main(["export", source, "--format", "head-circuits", "-o", "b.json"])
    assert "kept as" not in capsys.readouterr().err
    assert (Path("b.json").read_bytes(), list(Path().glob("*.bak*"))) == (NOTED.read_bytes(), [])


def test_a_result_that_cannot_be_written_is_saved_elsewhere(monkeypatch, capsys):
    Path("gone").mkdir()
    monkeypatch.setattr(outputs, "_holds_findings", lambda path: path.parent.rmdir())
    assert main(["export", "a.json", "--format", "head-circuits", "-o", "gone/g.json"]) == 2
    spare = capsys.readouterr().err.split("The result is saved as ")[1].removesuffix(" instead.\n")
    assert Path(spare).read_bytes() == NOTED.read_bytes()


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/{}"])
def test_a_log_that_is_open_for_appending_is_added_to(name):
    Path("log").write_text("earlier\n")
    usual = os.dup(1)
    with Path("log").open("ab") as log:
        os.dup2(log.fileno() if name == "/dev/stdout" else usual, 1)
        try:
            assert main(["compare", "a.json", "b.json", "-o", name.format(log.fileno())]) == 0
        finally:
            os.dup2(usual, 1)
            os.close(usual)
    assert Path("log").read_text().startswith("earlier\nwriter,reader,kind,found_in")


def test_a_name_that_promises_another_format_gets_a_warning(small_folder, capsys):
    assert main(["graph", str(small_folder("llama")), "-o", "g.graphml"]) == 0
    assert "g.graphml holds JSON" in capsys.readouterr().err
    assert main(["compare", "a.json", "b.json", "-o", "t.xlsx"]) == 0
    assert "t.xlsx holds CSV" in capsys.readouterr().err


def test_a_full_standard_output_gets_a_message(monkeypatch, capsys):
    class Full(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BufferedWriter(Full())))
    assert main(["compare", "a.json", "b.json"]) == 2
    assert "No space left" in capsys.readouterr().err and sys.stdout.closed


def test_a_summary_is_printed_through_a_windows_code_page(monkeypatch):
    shutil.copyfile(NOTED, "図.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["compare", "a.json", "図.json"]) == 0
    assert rb"only in \u56f3.json" in sys.stdout.buffer.getvalue()


def test_file_names_in_latin_1_work(small_folder):
    task, graph = os.fsdecode(b"caf\xe9.csv"), os.fsdecode(b"caf\xe9.json")
    Path(task).write_bytes(PROMPTS)
    flags = "--verify", "--edges", "2", "--task", task, "-o", graph
    assert main(["graph", str(small_folder("llama")), *flags]) == 0
    assert json.dumps("caf\ufffd.csv") in Path(graph).read_text()
    assert main(["compare", graph, "a.json", "--figure", "both.html"]) == 0


def test_what_a_killed_write_left_is_cleared(monkeypatch):
    with monkeypatch.context() as killed:
        for name in ("replace", "unlink"):
            killed.setattr(Path, name, lambda *_, **__: None)
        for name in ("same", "older", "under way"):
            before = set(Path().glob(".*.part"))
            files.write_file(name, b"half")
            (draft,) = set(Path().glob(".*.part")) - before
            if name == "older":
                os.utime(draft, (0, 0))
    Path(".mine.part").touch()
    os.utime(".mine.part", (0, 0))
    files.write_file("same", b"whole")
    assert set(Path().glob(".*.part")) == {draft, Path(".mine.part")}


def test_writers_of_one_file_at_the_same_time_all_succeed():
    contents = [bytes([number]) * 50_000 for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda data: files.write_file("shared", data), contents))
    assert Path("shared").read_bytes() in contents and not list(Path().glob(".*.part"))


def test_the_library_leaves_a_read_only_file_alone():
    Path("b.json").chmod(0o444)
    with pytest.raises(circuits.InputError, match="read-only"):
        circuits.export_graph("a.json", "b.json")
    assert Path("b.json").read_bytes() == NOTED.read_bytes()
