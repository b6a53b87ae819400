"""The sweep and `ablate` on GPT-2: `python -m benchmarks.sweep [speed|ablate|induction|ioi]`."""

import random
import sys
import time
from collections.abc import Callable
from functools import partial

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


def speed(model: Model) -> None:
    bridge = TransformerBridge.boot_transformers(model.name, device="cpu")
    with torch.no_grad():
        forward = seconds(partial(bridge, torch.tensor(circuits.make_task(model).clean)))
    print(f"TransformerLens's forward pass on the 8 prompts: {forward:.2f} s")
    for prompts in (8, 8, 8, 80):
        task, start = circuits.make_task(model, n_prompts=prompts), time.perf_counter()
        memory = extra_memory(partial(circuits.sweep, model, task, exact=0, cache=False))
        elapsed = time.perf_counter() - start
        print(
            f"{prompts} prompts: {elapsed:.1f} s, or {elapsed / forward:.1f} of those; "
            f"{memory / 1e6:.0f} MB"
        )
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


@analysis_mode()
def plain_eap(model: Model, task: Task, edges: list[Edge]) -> list[float]:
    """Edge attribution patching, with the sign of an effect: a helpful edge's is negative."""
    scores = attribute(Evaluator(Experiment(model, task)), EAP, with_kl=False).metric
    return [-float(scores[model.wiring.locate(edge)]) for edge in edges]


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
    "ablate": ablation,
    **{name: partial(accuracy, name=name) for name in ("induction", "ioi")},
}

if __name__ == "__main__":
    gpt2, parts = circuits.load("gpt2", device="cpu"), sys.argv[1:] or [*PARTS]
    for part in parts:
        PARTS[part](gpt2)
