import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import circuits
from circuits import InputError
from circuits.training import language
from circuits.training.learner import BATCH
from circuits.training.recipe import POSITIONS, Recipe

SMALL = {"width": 16, "heads": 2, "steps": 6, "device": "cpu"}
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "run-v1"


def stop_at(step):
    def watch(run):
        if run.step >= step:
            raise KeyboardInterrupt

    return watch


def contents(folder):
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("positions", POSITIONS)
def test_the_reported_loss_is_transformerlens_own_on_the_saved_checkpoint(tmp_path, positions):
    from transformer_lens.model_bridge import TransformerBridge

    run = circuits.train(tmp_path, positions=positions, data="repeats", init_scale=0.4, **SMALL)
    folder = run.checkpoints[6]
    bridge = TransformerBridge.boot_native(
        json.loads((folder / "config.json").read_text())["settings"]
    )
    zeros = {key: torch.zeros_like(value) for key, value in bridge.state_dict().items()}
    bridge.load_state_dict(zeros | load_file(folder / "model.safetensors"))
    tokens, counted = language.training_batch("repeats", 0, 6, BATCH)

    losses = F.cross_entropy(bridge(tokens)[:, :-1].mT, tokens[:, 1:], reduction="none")

    assert run.frame()["loss"].iloc[-1] == pytest.approx(losses[counted[:, 1:]].mean().item(), 1e-5)
    assert circuits.load(run).fingerprint == circuits.load(folder).fingerprint


def test_a_stopped_run_resumes_to_the_same_bytes(tmp_path):
    settings = {"steps": 45, "device": "cpu"}  # the default width, where torch uses threads
    whole = circuits.train(tmp_path / "whole", **settings)
    for step in (0, 1, 39):
        with pytest.raises(KeyboardInterrupt):
            circuits.train(tmp_path / "broken", watch=stop_at(step), **settings)
    seen = []
    resumed = circuits.train(
        tmp_path / "broken", watch=lambda run: seen.append(run.step), **settings
    )

    assert seen[0] == 40
    assert resumed.history == whole.history
    assert contents(resumed.folder) == contents(whole.folder)


def test_a_damaged_state_takes_the_same_steps_again(tmp_path):
    before = contents(circuits.train(tmp_path, **SMALL).folder)
    (tmp_path / "state.safetensors").write_bytes(b"half")
    assert contents(circuits.train(tmp_path, **SMALL).folder) == before


def test_nothing_is_overwritten(tmp_path):
    before = contents(circuits.train(tmp_path / "run", **SMALL).folder)
    with pytest.raises(InputError, match="another run, with seed 0, not 1"):
        circuits.train(tmp_path / "run", seed=1, **SMALL)
    assert circuits.train(tmp_path / "run", watch=stop_at(0), **SMALL).step == 6
    assert contents(tmp_path / "run") == before
    with pytest.raises(InputError, match="other files"):
        circuits.train(tmp_path, **SMALL)
    with pytest.raises(InputError, match="Cannot write"):
        circuits.train(tmp_path / "run" / "run.json", **SMALL)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_has_one_trainer_at_a_time(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    def intrude(run):
        with ThreadPoolExecutor() as pool:
            pool.submit(circuits.train, tmp_path, **SMALL).result()

    with pytest.raises(InputError, match="being trained elsewhere"):
        circuits.train(tmp_path, watch=intrude, **SMALL)


def test_divergence_is_reported_and_saves_no_broken_checkpoint(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        circuits.train(tmp_path, layers=12, init_scale=100, **SMALL)
    assert not list(tmp_path.glob("step-*"))


@pytest.mark.parametrize(
    "setting",
    [
        {"layers": 0},
        {"width": 10**6},
        {"width": 30},
        {"width": 12, "positions": "rotary"},
        {"learning_rate": float("nan")},
        {"init_scale": 0},
        {"steps": 1.5},
        {"seed": -1},
        {"data": "prose"},
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(tmp_path, setting):
    with pytest.raises(InputError):
        circuits.train(tmp_path / "run", **setting)
    assert not (tmp_path / "run").exists()


def test_checkpoints_are_denser_early():
    steps = Recipe().checkpoint_steps
    assert (steps[0], steps[-1]) == (0, Recipe.steps)
    assert (np.diff(steps, 2) >= 0).all()
    assert sum(step <= Recipe.steps / 4 for step in steps) > len(steps) / 2


def test_training_and_loading_leave_the_callers_random_state_alone(tmp_path):
    before = torch.get_rng_state()
    circuits.load(circuits.train(tmp_path, **SMALL))
    assert torch.equal(torch.get_rng_state(), before)


def test_chains_follow_their_own_successors_three_times_in_four():
    tokens, counted = language.training_batch("chains", 0, 0, 200)
    assert (tokens[:, 0] == language.TOKENS.index(language.START)).all() and counted[:, 1:].all()
    agreed = []
    for row in tokens[:, 1:].tolist():
        assert len(set(row)) <= 16
        followers = {}
        for word, follower in zip(row, row[1:], strict=False):
            followers.setdefault(word, []).append(follower)
        agreed += [seen[0] == seen[1] for seen in followers.values() if len(seen) > 1]
    assert np.mean(agreed) == pytest.approx(0.75**2 + (1 - 0.75**2) / 16, abs=0.06)


def test_repeats_count_only_words_that_an_earlier_copy_predicts():
    tokens, counted = language.training_batch("repeats", 0, 0, 50)
    distances = set()
    for row, mask in zip(tokens.tolist(), counted, strict=True):
        first, last = mask.nonzero()[[0, -1], 0].tolist()
        copy = row[first - 1 : last + 1]
        source = next(at for at in range(len(row)) if row[at : at + len(copy)] == copy)
        assert source + len(copy) <= first - 1
        distances.add(first - source)
    assert len(distances) > 10


def test_a_version_1_run_opens_and_resumes(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    timeline = circuits.timeline(folder)
    assert list(timeline.checkpoints) == [0, 1]
    assert circuits.load(folder).fingerprint == "27d73d680063ab32b4318e8ac5c6286e"
    assert circuits.load(folder).vocabulary.encode("cat dog") == [126, 0, 1]

    recipe = json.loads((folder / "run.json").read_text())["recipe"]
    resumed = circuits.train(folder, **recipe).frame()
    np.testing.assert_allclose(resumed, circuits.train(tmp_path / "new", **recipe).frame(), 1e-4)


@pytest.mark.parametrize("file", ["run.json", "step-1/config.json"])
def test_a_newer_format_is_refused(tmp_path, file):
    path = shutil.copytree(VERSION_1, tmp_path / "run") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="version 2.*Upgrade"):
        circuits.load(tmp_path / "run")


@pytest.mark.parametrize(
    "damaged",
    ["step-6/model.safetensors", "step-3/model.safetensors", "step-0/config.json", "step-6"],
)
def test_training_again_repairs_a_damaged_checkpoint(tmp_path, damaged):
    run = circuits.train(tmp_path, **SMALL)
    whole, path = contents(tmp_path), tmp_path / damaged
    shutil.rmtree(path) if path.is_dir() else path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="is repaired"):
        assert circuits.train(tmp_path, **SMALL) == run
    assert contents(tmp_path) == whole


def test_a_checkpoint_that_would_come_out_differently_is_not_replaced(tmp_path, monkeypatch):
    circuits.train(tmp_path, **SMALL)
    (tmp_path / "step-3/model.safetensors").write_bytes(b"cut")
    monkeypatch.setattr("circuits.training.learner.BETAS", (0.0, 0.1))
    with pytest.raises(InputError, match="does not give the same model"):
        circuits.train(tmp_path, **SMALL)
