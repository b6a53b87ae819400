"""This code beside an earlier commit's, on GPT-2: `python -m benchmarks.release [COMMIT] [JOB …]`.

Each job gets a fresh process on each side, so that no earlier job has shaped its heap, and the two
run at once, on a core each. They use only the public API. Time, in processor seconds on one thread,
and memory are each the least of the runs, since noise only adds to them.
"""

import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import circuits

RELEASE = "08b3010"


def jobs(folder: str) -> dict[str, tuple[Callable[[], object], int]]:
    """Each with the number of times that it is run."""
    model = circuits.load("gpt2", device="cpu")
    ids = [token for prompt in circuits.make_task(model, "text").clean for token in prompt][:128]
    has_units = "unit" in inspect.signature(circuits.discover).parameters
    by_neuron: dict[str, Any] = {"unit": "neuron"} if has_units else {}  # or else by edge
    return {
        "scores": (partial(circuits.score, model, cache=False), 9),
        "calibrated": (partial(circuits.score, model, "calibrated", cache=False), 3),
        "sweep": (partial(circuits.sweep, model, exact=0, cache=False), 1),
        "exact": (partial(circuits.sweep, model, cache=False), 1),
        "verify": (partial(circuits.verify, model, "L4H11:L5H1:K"), 5),
        "decompose": (partial(circuits.decompose, model, "L11H5", ids), 9),
        "attribution": (partial(circuits.attribute_logits, model, ids), 9),
        "roles": (partial(circuits.head_roles, model), 5),
        "heads": (partial(circuits.ablate_heads, model), 1),
        "patching": (partial(circuits.patch_activations, model, "ioi"), 2),
        "discover": (partial(circuits.discover, model, "ioi"), 1),
        "neurons": (partial(circuits.discover, model, "greater-than", **by_neuron), 1),
        "ablate": (partial(circuits.ablate, model, ["L9H9@END", "L8H6:L10H0:Q"], "ioi-abc"), 5),
        "train": (lambda: circuits.train(tempfile.mkdtemp(dir=folder), steps=300), 5),
    }


def serve() -> None:
    """Says how often each job is run, and then runs each that standard input names, once."""
    from benchmarks.measuring import extra_memory

    with tempfile.TemporaryDirectory() as folder:
        os.environ["CIRCUITS_CACHE"] = folder
        known = jobs(folder)
        print(json.dumps([(name, runs) for name, (_, runs) in known.items()]), flush=True)
        for line in sys.stdin:
            start = time.process_time()
            memory = extra_memory(known[line.strip()][0])
            print(json.dumps([time.process_time() - start, memory]), flush=True)


@contextmanager
def _workers(old: str) -> Iterator[tuple[list[subprocess.Popen[str]], dict[str, int]]]:
    workers = [
        subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve"],
            env=os.environ | {"PYTHONPATH": root, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for root in (old, str(Path(__file__).parents[1]))
    ]
    yield workers, dict([_answer(worker) for worker in workers][0])
    for worker in workers:
        worker.communicate()


def compare(commit: str, names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit])
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        if not names:
            with _workers(old) as (_, known):
                names = list(known)
        for name in names:
            with _workers(old) as (workers, known):
                runs = [_run(workers, name) for _ in range(known[name])]
            (then, held), (now, holds) = np.min(runs, 0)
            memory = f"{held / 1e6:5.0f} MB to {holds / 1e6:5.0f} MB"
            print(f"{name:12}{then:7.2f} s to {now:7.2f} s   {memory}", flush=True)


def _run(workers: list[subprocess.Popen[str]], job: str) -> list[list]:
    for worker in workers:
        print(job, file=worker.stdin, flush=True)
    return [*map(_answer, workers)]


def _answer(worker: subprocess.Popen[str]) -> list:
    assert worker.stdout is not None
    return json.loads(worker.stdout.readline())


if __name__ == "__main__":
    first, *rest = sys.argv[1:] or [RELEASE]
    serve() if first == "--serve" else compare(first, rest)
