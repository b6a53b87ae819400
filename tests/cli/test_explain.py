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
