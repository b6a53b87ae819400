"""Sweeps and edits on workers. tests/training/test_cluster.py runs one on a real Dask cluster."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

import circuits
from tests.support.small_models import small_model


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as executor:
        yield executor


@pytest.mark.parametrize("options", [{}, {"ablation": "mean"}, {"metric": "kl"}], ids=str)
def test_workers_give_the_same_sweep(small, pool, options):
    model = small("gpt_neox")
    task = circuits.make_task(model, n_prompts=25, metric=options.get("metric"))
    here, there = (
        circuits.sweep(
            model, task, ablation=options.get("ablation"), exact=3, cache=False, executor=x
        )
        for x in (None, pool)
    )
    pd.testing.assert_frame_equal(here.frame(), there.frame(), check_exact=True)


def test_workers_make_the_same_edits(small, monkeypatch):
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "0.001")
    model, vectors = small("gpt_neox"), torch.linspace(-1, 1, 8 * 32).view(8, 32)
    edits = [circuits.Edit("L0H1", to="mean"), circuits.Edit("resid2@END", add=vectors)]

    class Pickling(ThreadPoolExecutor):
        def submit(self, *job):
            return super().submit(*pickle.loads(pickle.dumps(job)))

    with Pickling(2) as workers:
        here, there = (circuits.intervene(model, edits, executor=x) for x in (None, workers))
    pd.testing.assert_frame_equal(here.frame(), there.frame(), check_exact=True)


def test_a_worker_with_other_weights_or_none_is_named(small_folder, pool, tmp_path):
    folder = shutil.copytree(small_folder("llama"), tmp_path / "model")
    model = circuits.load(folder)
    small_model("llama", seed=1).save_pretrained(folder)
    for given, cause in ((model, "other weights"), (small_model("llama"), "as an object")):
        with pytest.raises(circuits.InputError, match=cause):
            circuits.sweep(given, cache=False, executor=pool)
