"""Default reports on real models: `python -m benchmarks.reports [CASE[:SEED] …]`.

Each run has a process of its own, and saves its report and figure in the current folder. Two more
cases are `release`, which is the IOI report of an earlier commit, and `depth`, which times a search
on generated weights. The default seeds are ones that the search was not tuned on.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import circuits
from benchmarks.measuring import peak_memory

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "ioi-abc": "gpt2",
    "induction": SMOL,
    "opposites": SMOL,
    "greater-than": "gpt2",
    "capitals": "gpt2",
    "agreement": "pythia-160m",
}
SEEDS = {"ioi-abc": ["8", "9", "10"]}
TESTED = 0.799  # of a report's progress: after that, it finds what the figure's parts carry
POSITIONS = {"previous token": "S1+1", "duplicate token": "S2", "induction": "S2"}  # else END
OPPOSITES = """hot cold big small up down fast slow happy sad good bad old new high low rich poor
    strong weak hard soft long short wet dry open closed early late full empty clean dirty thick
    thin loud quiet left right true false black white day night love hate win lose push pull buy
    sell north south east west inside outside heavy light wide narrow deep shallow safe dangerous
    sweet sour first last top bottom start end war peace male female positive negative smooth
    rough cheap expensive easy difficult near far alive dead""".split()  # noqa: SIM905


def opposites(model: circuits.Model, seed: int) -> circuits.Task:
    """A chat: each pair asks about another word."""
    rng, question = random.Random(seed), "What is the opposite of {}?"
    known = {word: OPPOSITES[number ^ 1] for number, word in enumerate(OPPOSITES)}
    rows = []
    for word, answer in known.items():
        other = rng.choice([each for each in known if each not in (word, answer)])
        prompts = {"clean": question.format(word), "corrupt": question.format(other)}
        rows.append(prompts | {"answer": answer, "wrong": known[other]})
    return circuits.make_task(model, rows, chat=True, reply="The opposite of that is")


def run(case: str, seed: int) -> None:
    start, used = time.perf_counter(), time.process_time()

    def elapsed() -> str:
        return f"{time.perf_counter() - start:.0f} s ({time.process_time() - used:.0f} s of CPU)"

    def on_draft(_: object) -> None:
        print(f"{case}, seed {seed}: first figure at {elapsed()}", flush=True)

    def progress(label: str, done: float) -> None:
        if done > TESTED and not tested and hasattr(circuits, "interchange"):
            tested.append(label)
            print(f"tested figure at {elapsed()}, process peak {peak_memory() / 1e9:.2f} GB")

    tested: list[str] = []
    model = circuits.load(CASES[case], device="cpu")
    task = opposites(model, seed) if case == "opposites" else case
    report = circuits.report(
        model, task, seed=seed, cache=False, on_draft=on_draft, progress=progress
    )
    print(f"done at {elapsed()}, process peak {peak_memory() / 1e9:.2f} GB")
    print(report, report.summary().to_string(index=False), sep="\n", flush=True)
    if "arrows" in (about := report.graph.graph):
        print(f"{about['size']} nodes:", "; ".join(group["name"] for group in about["groups"]))
        for ending in ("json", "html", "png"):
            report.save(f"{case}-{seed}.{ending}")
        if case == "ioi-abc":
            compare(about["groups"])


def compare(groups: list[dict[str, Any]]) -> None:
    """A published head counts only at the position that the paper gives its class."""
    from benchmarks.discovery import IOI_CLASSES

    for name, heads in IOI_CLASSES.items():
        there = [group for group in groups if group["at"] == POSITIONS.get(name, "END")]
        boxes = {head: group["name"] for group in there for head in group["members"]}
        print(f"{name}:", {head: boxes.get(head) for head in heads.split()})


def depth() -> None:
    """A short search for a figure, with 12 heads a layer and a width of 192."""
    from benchmarks.large import VOCABULARY, write_checkpoint

    rng = random.Random(0)
    prompts = [rng.sample(range(VOCABULARY), 12) for _ in range(32)]
    rows = [{"clean": ids[:10], "corrupt": [*ids[:4], *ids[10:], *ids[6:10]]} for ids in prompts]
    for layers in (12, 24, 48):
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), layers, 12, 192)
            model, start = circuits.load(folder, device="cpu"), time.process_time()
            circuits.report(model, rows, steps=14, cache=False)
            print(f"{layers} layers: {(time.process_time() - start) / layers:.2f} s of CPU a layer")


def in_a_process(case: str, seed: str, root: Path) -> None:
    command = [sys.executable, "-P", __file__, "--one", case, seed]
    path = os.pathsep.join([str(root), str(Path(__file__).parents[1])])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def main(names: list[str]) -> None:
    from benchmarks.release import RELEASE

    for case, _, seed in (name.partition(":") for name in names):
        if case == "depth":
            depth()
        elif case == "release":
            with tempfile.TemporaryDirectory() as old:
                archive = subprocess.check_output(["git", "archive", RELEASE])
                subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
                in_a_process("ioi-abc", seed or "8", Path(old))
        else:
            for each in [seed] if seed else SEEDS.get(case, ["5", "6", "7"]):
                in_a_process(case, each, Path(__file__).parents[1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run(sys.argv[2], int(sys.argv[3]))
    else:
        main(sys.argv[1:] or ["release", *CASES, "depth"])
