"""A real Dask cluster on loopback: a scheduler, and two workers in processes of their own."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import circuits
from circuits import InputError
from circuits.cli import main
from circuits.core import cluster as clusters
from circuits.core.cluster import as_finished

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's client, and the workers' processes by name."""
    options = ["--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--no-dashboard"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs=scheduler, **LOOPBACK) as local,
        Client(local, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "dask", "worker", local.scheduler_address, *options]
        workers = {
            name: subprocess.Popen([*command, f"--name={name}"], env=environment) for name in "ab"
        }
        try:
            client.wait_for_workers(2, timeout=120)
            client.run(exec, "import circuits.training.verbs, circuits.models.bridge")
            yield client, workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


def test_a_cluster_gives_the_serial_results_even_if_a_worker_is_killed(
    cluster, small, tmp_path, monkeypatch
):
    client, workers = cluster
    address, model = client.scheduler.address, small("llama")
    task = circuits.make_task(model, n_prompts=25)
    sweeps = (circuits.sweep(model, task, cache=False, scheduler=x) for x in (None, address))
    pd.testing.assert_frame_equal(*(each.frame() for each in sweeps), atol=1e-6)
    options = {"edges": 20, "steps": 2, "stability": 2, "cache": False}
    here, there = (
        circuits.report(model, task.take(range(6)), scheduler=x, **options).graph.graph["evidence"]
        for x in (None, address)
    )
    assert here["stable"] == there["stable"]

    run = circuits.train(tmp_path / "run", width=16, steps=11, init_scale=0.2)
    serial = circuits.timeline(run)

    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path / "both workers"))
    assert (
        main(["timeline", str(run.folder), "--scheduler", address, "-o", str(tmp_path / "t.csv")])
        == 0
    )
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "t.csv"), serial.frame(), atol=1e-6)

    def kill_a_busy_worker(label, done):
        while 0.2 < done < 0.6 and workers["a"].poll() is None:
            names = client.scheduler_info()["workers"]
            if any(jobs and names[at]["name"] == "a" for at, jobs in client.processing().items()):
                workers["a"].kill()
                workers["a"].wait()
            elif not any(client.processing().values()):
                return
            time.sleep(0.01)

    monkeypatch.setenv("CIRCUITS_CACHE", str(tmp_path / "one lost"))
    survived = circuits.timeline(run, scheduler=address, progress=kill_a_busy_worker)

    assert workers["a"].poll() is not None
    assert survived.warnings == ()
    for table in ("frame", "edge_frame", "head_frame"):
        expected = getattr(serial, table)()
        pd.testing.assert_frame_equal(getattr(survived, table)(), expected, atol=1e-6)


def test_a_scheduler_that_has_gone_is_one_clear_error(tmp_path, monkeypatch):
    with LocalCluster(
        n_workers=0, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **LOOPBACK
    ) as local:
        address = local.scheduler_address
    monkeypatch.setattr(clusters, "CONNECT_TIMEOUT", 0.2)
    with pytest.raises(InputError, match="No Dask scheduler answers"):
        circuits.timeline(circuits.train(tmp_path, width=8, steps=1), scheduler=address)


def test_workers_that_were_forked_from_under_cuda_are_named_as_the_cause():
    def job():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with …")

    with ThreadPoolExecutor(1) as pool, pytest.raises(circuits.InputError, match="get_context"):
        list(as_finished(pool, {0: job}))
