import pandas as pd

from circuits.cli import main

HEADER = "step,loss,in_context,previous_token,induction,k_composition,k_max,baseline"


def test_train_then_timeline(tmp_path, capsys):
    run, table = str(tmp_path / "my run"), tmp_path / "timeline.csv"
    assert main(["train", "-o", run, "--steps", "3", "--width", "8", "--data", "repeats"]) == 0
    out, err = capsys.readouterr()
    assert "4 checkpoints" in out and "Step 2: loss" in err
    assert main(["scores", f"{run}/step-2"]) == 0

    (tmp_path / "my run" / "step-1" / "model.safetensors").write_bytes(b"")
    assert main(["timeline", run, "-o", str(table)]) == 0
    assert capsys.readouterr().err.count("Step 1 is left out") == 1
    assert table.read_text().splitlines()[0] == HEADER
    assert pd.read_csv(table)["step"].tolist() == [0, 2, 3]

    assert main(["timeline", run, "--edge", "L0H1:L1H2:Q", "--measure", "tight"]) == 0
    out = capsys.readouterr().out
    assert "No phase change" in out and "edge_effect" in out


def test_mistakes_exit_2(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    for arguments, message in [
        (["train"], "-o FOLDER"),
        (["train", "-o", str(tmp_path)], "other files"),
        (["train", "-o", str(tmp_path / "run"), "--heads", "5"], "multiple of 5"),
        (["timeline", str(tmp_path)], "no numbered checkpoints"),
    ]:
        assert main(arguments) == 2
        assert message in capsys.readouterr().err
