"""All of a model's scores beside TransformerLens's: `python -m benchmarks.scores [MODEL ...]`."""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
from transformer_lens.model_bridge import TransformerBridge

import circuits
from benchmarks.measuring import extra_memory, matmul_rate, score_operations, seconds
from circuits.models.model import Model
from circuits.scores.result import Scores

FIRST_CALL = """
import sys, time, circuits
model, start = circuits.load(sys.argv[1], device="cpu"), time.perf_counter()
circuits.score(model, cache=False)
print(time.perf_counter() - start)
"""


def peer(model: Model, ours: Scores) -> tuple[float, float, float]:
    """Seconds, bytes, and the largest difference from ours. Folding is not timed."""
    if model.arch.family == "native":  # the toy has no norms to fold
        bridge = model.certify.args[1].args[0]  # type: ignore[union-attr]
    else:
        bridge = TransformerBridge.boot_transformers(model.name, device="cpu")
        bridge.enable_compatibility_mode(disable_warnings=True)
    found: list[torch.Tensor] = []
    start = time.perf_counter()
    with torch.no_grad():
        memory = extra_memory(
            lambda: found.extend(bridge.all_composition_scores(k).scores for k in "QKV")
        )
    elapsed = time.perf_counter() - start
    theirs = torch.stack(found, -1).view_as(ours.values)
    return elapsed, memory, float((theirs - ours.values).nan_to_num().abs().max())


def run(name: str, with_peer: bool, rate: float) -> None:
    """The machine's speed drifts, so ours is timed both before and after the peer.

    Not between its calls: a pause lets a virtual machine give back the gigabytes that they reuse.
    """
    model = circuits.load(name, device="cpu")
    arch, work = model.arch, partial(circuits.score, model, cache=False)
    firsts, warm = list[float](), list[float]()

    def sample() -> None:
        """A first call, in a fresh process, includes the imports that only `score` needs."""
        for _ in range(5):
            firsts.append(float(subprocess.check_output([sys.executable, "-c", FIRST_CALL, name])))
            warm.append(seconds(work, 1, 0))

    scores, memory = work(), extra_memory(work)
    sample()
    theirs = peer(model, scores) if with_peer else None
    sample()
    first, elapsed = statistics.median(firsts), statistics.median(warm)
    share = (
        score_operations(arch.n_layers, arch.n_heads, arch.d_model, arch.d_head) / elapsed / rate
    )
    print(
        f"{name}: {arch.n_edges:,} edges in {elapsed:.3f} s and {memory / 1e6:.0f} MB, "
        f"at {share:.0%} of that rate; the first call took {first:.3f} s "
        f"({min(firsts):.3f} to {max(firsts):.3f})"
    )
    if theirs is not None:
        their_time, their_memory, difference = theirs
        print(
            f"  TransformerLens: {their_time:.3f} s and {their_memory / 1e6:.0f} MB, so "
            f"{their_time / elapsed:.0f} times as long ({their_time / first:.0f} for the first "
            f"call); scores differ by at most {difference:.1e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt2"])
    parser.add_argument("--no-peer", action="store_true", help="it needs 10 GB on GPT-2")
    args = parser.parse_args()
    rate = matmul_rate(torch.device("cpu"))
    print(
        f"{torch.get_num_threads()} threads multiply float32 matrices at {rate / 1e9:.0f} GFLOP/s"
    )
    for name in args.models:
        run(name, not args.no_peer, rate)
