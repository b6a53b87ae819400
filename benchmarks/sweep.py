"""The sweep and `ablate`: `python -m benchmarks.sweep [PART …]`, with the parts in `PARTS`."""

import gc
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

import circuits
from benchmarks.measuring import extra_memory, seconds
from circuits.ablation.experiment import Experiment
from circuits.core.devices import analysis_mode
from circuits.core.parts import Edge
from circuits.discovery.attribution import EAP, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.models.model import Model
from circuits.scores.table import cell_of
from circuits.tasks.task import Task

FIRST_CALL = """
import sys, time, circuits
from benchmarks.measuring import extra_memory
model = circuits.load(sys.argv[1], device="cpu")
task, start = circuits.make_task(model, n_prompts=int(sys.argv[2])), time.perf_counter()
memory = extra_memory(lambda: circuits.sweep(model, task, exact=0, cache=False))
print(time.perf_counter() - start, memory)
"""


def speed(model: Model, prompts: int = 8, runs: int = 7) -> None:
    """Each sweep is the first of a fresh process, and the peer is timed just before and after."""
    bridge = TransformerBridge.boot_transformers(model.name, device="cpu")
    forward = torch.no_grad()(partial(bridge, torch.tensor(circuits.make_task(model).clean)))
    command = [sys.executable, "-c", FIRST_CALL, model.name, str(prompts)]
    before, passes = seconds(forward), []
    for _ in range(runs):
        elapsed, memory = map(float, subprocess.check_output(command).split())
        after = seconds(forward, warm_ups=0)
        unit, before = (before + after) / 2, after
        passes.append(elapsed / unit)
        print(
            f"{prompts} prompts: {elapsed:.1f} s and {memory / 1e6:.0f} MB, or "
            f"{passes[-1]:.1f} of TransformerLens's forward passes on 8 prompts ({unit:.2f} s)"
        )
    print(f"The median is {statistics.median(passes):.1f} passes.")


def exact_runs(model: Model) -> None:
    elapsed = seconds(partial(circuits.sweep, model, cache=False), 1, 0)
    print(f"8 prompts and 20 exact runs: {elapsed:.1f} s")


def ablation(model: Model) -> None:
    """`ablate` beside Hugging Face's forward pass on the same prompts."""
    task = circuits.make_task(model, "ioi")
    twin = AutoModelForCausalLM.from_pretrained(model.name)
    with torch.no_grad():
        forward = seconds(partial(twin, torch.tensor(task.clean)))
    print(f"Hugging Face's forward pass on 32 IOI prompts: {forward:.2f} s")
    for heads in (["L9H6", "L9H9", "L10H0"], ["L0H1", "L5H5", "L11H10"]):
        for how in ("resample", "mean", "zero"):
            elapsed = seconds(partial(circuits.ablate, model, heads, task, ablation=how), 3, 0)
            print(f"{' '.join(heads)}, {how}: {elapsed:.2f} s, or {elapsed / forward:.1f} of those")


def long_prompt(_: Model) -> None:
    model = circuits.load("pythia-160m", device="cpu")
    clean, corrupt = torch.randint(50_000, (2, 2048), generator=torch.Generator().manual_seed(0))
    task = circuits.make_task(model, [{"clean": clean.tolist(), "corrupt": corrupt.tolist()}])
    twin = AutoModelForCausalLM.from_pretrained(model.name, dtype="float32")
    with torch.no_grad():
        forward = seconds(partial(twin, clean[None]), 2)
    print(f"Hugging Face's forward pass of pythia-160m on 2,048 tokens: {forward:.1f} s")
    for how in ("resample", "mean", "zero"):
        work = partial(circuits.ablate, model, ["L0H1", "L5H5", "L11H10"], task, ablation=how)
        gc.collect()  # or what the loading left would be freed meanwhile, and hide the rise
        start, memory = time.perf_counter(), extra_memory(work)
        print(
            f"{how}: {(time.perf_counter() - start) / forward:.1f} of those, {memory / 1e6:.0f} MB"
        )


def streamed(_: Model) -> None:
    """SmolLM2, resident and then streamed."""
    models = [circuits.load("SmolLM2-135M-Instruct", device="cpu", stream=x) for x in (False, True)]
    task = circuits.make_task(models[0], "ioi", n_prompts=16)
    jobs: dict[str, Callable[[Model], Any]] = {
        "verify": partial(circuits.verify, edge="L10H0:L20H1:K", task=task),
        "ablate": partial(circuits.ablate, remove=["L3H1", "MLP20"], task=task),
        "roles": circuits.head_roles,
        "sweep": partial(circuits.sweep, task=task.take(range(4)), cache=False),
        "discover": partial(circuits.discover, task=task, edges=50, steps=8, cache=False),
    }
    for name, job in jobs.items():
        times, tables = [], []
        for model in models:
            start = time.perf_counter()
            tables.append(job(model).frame().select_dtypes("number"))
            times.append(time.perf_counter() - start)
        gap = (tables[0] - tables[1]).abs().max(axis=None)
        print(f"{name}: {times[0]:.1f} s, streamed {times[1]:.1f} s; they differ by {gap:.0e}")


@analysis_mode()
def plain_eap(model: Model, task: Task, edges: list[Edge]) -> list[float]:
    """Edge attribution patching, with the sign of an effect: a helpful edge's is negative."""
    scores = attribute(Evaluator(Experiment(model, task)), EAP, with_kl=False).metric
    return [-float(scores[model.full_graph.locate(edge)]) for edge in edges]


def accuracy(model: Model, name: str) -> None:
    task = circuits.make_task(model, name, n_prompts=8)
    estimated = circuits.sweep(model, task, exact=0)
    ranked = estimated.largest(model.arch.n_edges)
    groups = {"largest": ranked[:100], "random": random.Random(0).sample(ranked, 100)}
    for group, edges in groups.items():
        exact = circuits.sweep(model, task, exact=0, also=edges)
        cells = [cell_of(edge, model.arch.n_heads) for edge in edges]
        table = pd.DataFrame({"sweep": [float(estimated.effect[cell]) for cell in cells]})
        table["EAP"] = plain_eap(model, task, edges)
        truth = pd.Series([float(exact.effect[cell]) for cell in cells])
        for method, values in table.items():
            error = ((values - truth).abs() / truth.abs()).median()
            print(
                f"{name}, 100 {group}, {method}: "
                f"rank correlation {values.rank().corr(truth.rank()):.3f}, "
                f"median error {error:.1%}",
                flush=True,
            )


PARTS: dict[str, Callable[[Model], None]] = {
    "speed": speed,
    "exact": exact_runs,
    "more": partial(speed, prompts=80, runs=1),
    "long": long_prompt,
    "streamed": streamed,
    "ablate": ablation,
    **{name: partial(accuracy, name=name) for name in ("induction", "ioi")},
}

if __name__ == "__main__":
    gpt2, parts = circuits.load("gpt2", device="cpu"), sys.argv[1:] or [*PARTS]
    for part in parts:
        PARTS[part](gpt2)
