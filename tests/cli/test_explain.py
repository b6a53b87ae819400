from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest

import circuits
from circuits.cli import main


def test_heads_writes_every_heads_scores_and_label(small, small_folder, tmp_path):
    assert main(["heads", str(small_folder("gpt2")), "--seed", "3", "-o", f"{tmp_path}/h.csv"]) == 0

    table = pd.read_csv(tmp_path / "h.csv")
    assert list(table)[:4] == ["head", "previous_token", "duplicate_token", "induction"]
    assert list(table)[-1] == "label"
    expected = circuits.head_roles(small("gpt2"), seed=3).frame()
    assert table["induction"].tolist() == pytest.approx(expected["induction"].tolist())


def test_decompose_writes_every_pair(small, small_folder, tmp_path):
    command = ["decompose", str(small_folder("gpt2")), "--head", "1.2", "--text", "ab ab"]
    assert main([*command, "--no-bos", "-o", f"{tmp_path}/d.csv"]) == 0

    table = pd.read_csv(tmp_path / "d.csv")
    assert list(table) == ["query_part", "key_part", "std", "lift"]
    assert len(table) == 8 * 8
    expected = circuits.decompose(small("gpt2"), "L1H2", "ab ab", bos=False).frame()
    assert table["lift"].tolist() == pytest.approx(expected["lift"].tolist())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["heads"], "of 12 heads have a label"), (["decompose", "--head", "L1H0"], "as the key part")],
)
def test_without_a_file_a_summary_is_printed(small_folder, capsys, arguments, words):
    assert main([*arguments, str(small_folder("llama"))]) == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("head", "text", "words"),
    [("L1H0", "", "is empty"), ("L1H9", "ab", "no head L1H9"), ("five", "ab", "not a head")],
)
def test_a_mistake_exits_2_with_one_message(small_folder, capsys, head, text, words):
    assert main(["decompose", str(small_folder("gpt2")), "--head", head, "--text", text]) == 2
    assert words in capsys.readouterr().err


PAIRS = "clean,corrupt,answer,wrong,@word\nab: cat c,ab: do c,a,o,cat\nred r,tan r,e,a,red\n"
ON_A_TASK = {
    "attention --head L1H0 --query word": lambda m, t: circuits.attention(m, t, query="word").frame(
        "L1H0"
    ),
    "decompose --head L1H0 --key word": lambda m, t: circuits.decompose(
        m, "L1H0", t, key="word"
    ).frame(),
    "attribute --heads-only": lambda m, t: circuits.attribute_logits(m, t).frame(True),
    "attribute --neurons 3": lambda m, t: circuits.attribute_logits(m, t, neurons=3).frame(),
    "channels --edge MLP0:L1H0:K": lambda m, t: circuits.edge_channels(
        m, "MLP0:L1H0:K", task=t
    ).frame(),
    "writes --head L1H0 --position 2": lambda m, t: circuits.head_writes(
        m, "L1H0", t, position=2
    ).frame(),
    "ablate-heads --heads L0H0 L1H1 --heads L2H0 --reference text": lambda m, t: (
        circuits.ablate_heads(m, [["L0H0", "L1H1"], ["L2H0"]], t, reference="text").frame()
    ),
    "lens --part L1N3@word MLP": lambda m, t: circuits.lens(m, ["L1N3@word", "MLP"], t).frame(),
    "patch --by V --direction corrupt --positions": lambda m, t: circuits.patch_activations(
        m, t, by="V", direction="corrupt", positions=True
    ).frame(),
    "patch --into L2H0:Q logits": lambda m, t: circuits.patch_activations(
        m, t, into=["L2H0:Q", "logits"]
    ).frame(),
}
FROM_WEIGHTS = {
    "weights --head L1H0 L1H1": lambda m: circuits.weight_circuit(m, ["L1H0", "L1H1"]),
    "weights --head L1H0 --circuit QK --query unembedding": lambda m: circuits.weight_circuit(
        m, "L1H0", "QK", query="unembedding"
    ),
    "weights --head L1H0 --circuit position": lambda m: circuits.weight_circuit(
        m, "L1H0", "position"
    ),
    "channels --edge L0H0:L1H0:K": lambda m: circuits.edge_channels(m, "L0H0:L1H0:K"),
    "paths --reader L2H0 --writer L0H1": lambda m: circuits.rank_paths(m, "L2H0", "L0H1"),
    "scores --part L1H1": lambda m: SimpleNamespace(
        frame=partial(circuits.score(m, part="L1H1").frame, 100)
    ),
    "erasers": circuits.find_erasers,
}


@pytest.fixture
def run(small, small_folder, tmp_path, monkeypatch, capsys):
    """Runs a command on the small GPT-2, and gives what it prints and the table that it writes."""
    monkeypatch.setattr("circuits.cli.common.load_model", lambda *_: small("gpt2"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text(PAIRS)

    def run(line):
        name, *flags = line.split()
        command = [name, str(small_folder("gpt2")), *flags]
        assert main([*command, "-o", "out.csv"]) == main(command) == 0
        return capsys.readouterr(), pd.read_csv("out.csv")

    return run


def assert_same_numbers(table, expected):
    assert list(table) == list(expected)
    numbers = list(expected.select_dtypes("number"))
    pd.testing.assert_frame_equal(table[numbers], expected[numbers], check_dtype=False)


@pytest.mark.parametrize("line", ON_A_TASK)
def test_a_command_on_a_task_writes_its_verbs_table(run, small, line):
    printed, table = run(f"{line} --task pairs.csv")

    task = circuits.make_task(small("gpt2"), "pairs.csv")
    assert_same_numbers(table, ON_A_TASK[line](small("gpt2"), task))
    assert "2 prompts" in printed.out and "pairs.csv" in printed.out


@pytest.mark.parametrize("line", FROM_WEIGHTS)
def test_a_command_on_weights_writes_its_verbs_table(run, small, line):
    assert_same_numbers(run(line)[1], FROM_WEIGHTS[line](small("gpt2")).frame())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("attention --text abab --head L0H0", "key_token"),
        ("attribute --text abab", "probability"),
        ("ablate-heads --text abab --heads L0H0", "leaks"),
        ("decompose --text abab --head L1H0 --no-first-token", "the first left out"),
        ("weights --edge L0H0:L1H0:V --token a", "bottom"),
        ("channels --edge L0H0:L1H0:K --ablate 1 --prompts 2", "whole edge"),
    ],
)
def test_a_commands_summary_says_what_was_found(run, line, words):
    assert words in "".join(run(line)[0])


@pytest.mark.parametrize("flags", [["--text", "ab", "--task", "ioi"], ["--only-correct"]])
def test_flags_that_would_be_ignored_are_refused(capsys, flags):
    assert main(["attention", "toy", *flags]) == 2
    assert "--task" in capsys.readouterr().err


def test_a_verified_graph_is_listed_by_effect_with_its_roles(toy_cache, capsys):
    assert main(["graph", "toy", "--roles", "--verify"]) == 0

    header, *rows = capsys.readouterr().out.splitlines()[2:]
    end = header.index("effect") + len("effect")
    sizes = [abs(float(row[:end].split()[-1])) for row in rows]
    assert sizes == sorted(sizes, reverse=True)
    assert rows[0].split()[2:5] == ["K", "previous-token", "induction"]
