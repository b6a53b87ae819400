"""Circuits of neurons by size: `python -m benchmarks.neurons [MODEL:TASK:SEED …]`."""

import sys
import time

import circuits
from benchmarks.discovery import GREATER_THAN

CASES = [f"gpt2:greater-than:{seed}" for seed in range(3)]
CASES += ["gpt2:capitals:0", "pythia-160m:agreement:0"]
PUBLISHED = {*GREATER_THAN["late heads"].split(), *GREATER_THAN["early heads"].split()}


def main(name: str, task: str, seed: str) -> None:
    model, start = circuits.load(name), time.perf_counter()
    found = circuits.discover(model, task, unit="neuron", nodes=200, seed=int(seed), cache=False)
    print(f"\n{name} on {task}, seed {seed}: {time.perf_counter() - start:.0f} s")
    curve = found.frame().pivot(index="method", columns="size", values="kl_recovered")
    print(curve.dropna(axis="columns").to_string(float_format="{:.3f}".format), flush=True)
    for size in (100, 200) if task == "greater-than" else ():
        print(f"published heads among {size}: {len(PUBLISHED & set(found.graphs[size]))} of 10")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        main(*case.split(":"))
