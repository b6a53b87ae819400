"""Every verb on large tasks, under a memory setting: `python -m benchmarks.memory [VERB …]`.

The model has two narrow layers of random weights, GPT-2's vocabulary and the longest context that
is allowed. Each run has a process of its own, whose address space is capped. Linux only.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch

import circuits
from benchmarks.measuring import extra_memory

SETTING_GB, CAP_GB = 1, 4
SIZES = {"256 × 50": (256, 50), "1 × 8,192": (1, 8192)}
EDGE, HEAD = "L0H0:L1H1:K", "L1H1"
CIRCUIT = ["embed:L0H0:V", EDGE, "L1H1:logits"]
SEARCH: dict[str, Any] = {"edges": 20, "steps": 2, "cache": False}
VERBS: dict[str, Callable[..., Any]] = {
    "check_task": circuits.check_task,
    "score": lambda model, task: circuits.score(model, "responsive", text=task, cache=False),
    "ablate": partial(circuits.ablate, remove=[EDGE, "MLP0"]),
    "verify": partial(circuits.verify, edge=EDGE),
    "sweep": partial(circuits.sweep, exact=2, cache=False),
    "activations": partial(circuits.activations, names=["logits"]),
    "attention": circuits.attention,
    "decompose": partial(circuits.decompose, head=HEAD),
    "attribute_logits": circuits.attribute_logits,
    "head_writes": partial(circuits.head_writes, head=HEAD),
    "ablate_heads": partial(circuits.ablate_heads, heads=[HEAD]),
    "patch_activations": partial(circuits.patch_activations, edge=EDGE, positions=True),
    "evaluate_circuit": partial(circuits.evaluate_circuit, circuit=CIRCUIT),
    "discover": partial(circuits.discover, baselines=False, **SEARCH),
    "report": partial(circuits.report, **SEARCH),
}


def save_model(folder: str) -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_head=4, n_embd=32, n_positions=8192, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)


def attempt(folder: str, verb: str, size: str) -> None:
    warnings.simplefilter("ignore")
    os.environ["CIRCUITS_MEMORY_GB"] = str(SETTING_GB)
    model, process = circuits.load(folder, device="cpu"), psutil.Process()
    pairs = torch.randint(50_000, (2, *SIZES[size]), generator=torch.Generator().manual_seed(0))
    rows = [{"clean": a, "corrupt": b} for a, b in zip(*pairs.tolist(), strict=True)]
    if verb == "report" and len(rows) == 1:  # it needs three
        rows += [{"clean": rows[0]["clean"][n:], "corrupt": rows[0]["corrupt"][n:]} for n in (1, 2)]
    task = circuits.make_task(model, rows)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + CAP_GB * 10**9,) * 2)
    start = time.perf_counter()
    try:
        outcome = f"{extra_memory(partial(VERBS[verb], model, task=task)) / 1e9:.2f} GB"
    except circuits.InputError as error:
        outcome = f"refused: {error}"
    print(f"{verb}, {size} tokens, {time.perf_counter() - start:.0f} s: {outcome}", flush=True)


if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["circuits.models.twin", "circuits.reporting.verbs"])
    with tempfile.TemporaryDirectory() as saved:
        save_model(saved)
        for name in sys.argv[1:] or VERBS:
            for each in SIZES:
                (run := context.Process(target=attempt, args=(saved, name, each))).start()
                run.join()
