import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import circuits
from circuits import InputError
from circuits.core.progress import reporting_to
from circuits.models.loading import is_at_hand
from circuits.training import toy as toy_module
from circuits.training.recipe import Recipe

QUICK = Recipe(width=8, heads=2, steps=20)


@pytest.fixture
def quick_toy(tmp_path, monkeypatch):
    """An empty cache, and a toy that trains in a moment."""
    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path))
    monkeypatch.setattr(toy_module, "RECIPE", QUICK)
    toy_module._spare.cache_clear()


def steps_trained():
    """Loads the toy, and returns the shares of its training that were reported."""
    shares = []
    circuits.load("toy", progress=lambda label, done: "Training" in label and shares.append(done))
    return shares


def test_the_toy_learns_an_induction_circuit(toy):
    roles = circuits.head_roles(toy).frame().set_index("head")
    writer, reader = roles["previous_token"].idxmax(), roles["induction"].idxmax()
    assert roles.loc[writer, "previous_token"] >= 0.8
    assert roles.loc[reader, "induction"] >= 0.6

    keys = circuits.score(toy).frame().query("reader == @reader and kind == 'K'")
    assert keys.set_index("writer")["score"].idxmax() == writer
    result = circuits.verify(toy, f"{writer}:{reader}:K").frame().set_index("quantity")["mean"]
    assert result["induction_ablated"] < 0.25 * result["induction_clean"]
    assert circuits.head_roles("toy@0").labels() == {}


def test_the_toy_reads_its_own_words_only(toy):
    assert toy.name == "toy"
    assert toy.vocabulary.pieces(toy.vocabulary.encode("cat  dog")) == ["<start>", "cat", "dog"]
    assert {len(toy.vocabulary.encode(text)) for text in toy.own_text} == {toy.context}
    with pytest.raises(InputError, match="'Paris' is not in"):
        toy.vocabulary.encode("cat Paris")
    for task in ("ioi", "greater-than"):
        with pytest.raises(InputError, match="English"):
            circuits.make_task(toy, task)
    with pytest.raises(InputError, match="0, 1, 5"):
        circuits.load("toy@2")


def test_it_trains_once(quick_toy):
    assert not is_at_hand("toy")
    assert steps_trained()[-1] == 1
    assert is_at_hand("toy")
    assert steps_trained() == []


def test_an_interrupted_toy_resumes(quick_toy):
    def interrupt(label, done):
        if done >= 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        circuits.load("toy", progress=interrupt)
    assert not is_at_hand("toy")
    assert min(steps_trained()) > 0.5


@pytest.mark.parametrize("file", ["step-20/model.safetensors", "step-1/tokenizer.json", "run.json"])
def test_one_changed_bit_has_it_trained_again(quick_toy, file):
    fingerprint, path = circuits.load("toy").fingerprint, toy_module.ensure_toy() / file
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])

    assert not is_at_hand("toy")
    assert circuits.load("toy").fingerprint == fingerprint
    assert path.read_bytes() == data


def test_a_cache_that_cannot_be_written_still_gives_a_toy(quick_toy, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path / "file" / "cache"))
    assert steps_trained()
    assert steps_trained() == []


def test_threads_and_processes_that_ask_at_once_train_it_once(quick_toy):
    script = (
        "from circuits.training import toy; from circuits.training.recipe import Recipe\n"
        "from circuits.core.progress import reporting_to\n"
        f"toy.RECIPE = {QUICK}; print(flush=True)\n"
        "with reporting_to(print): toy.ensure_toy()"
    )
    labels = []

    def ask(_):
        with reporting_to(lambda label, done: labels.append(f"{label} {done}")):
            return toy_module.ensure_toy()

    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(3) as pool:
            assert len(set(pool.map(ask, range(3)))) == 1
        labels += other.stdout.read().splitlines()

    assert other.returncode == 0
    assert labels.count("Training the toy model, once 0.0") == 1
