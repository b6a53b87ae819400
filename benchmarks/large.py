"""Commands on a large checkpoint of generated weights, which are random numbers.

`python -m benchmarks.large FOLDER [JOB …]` writes its 13 GB to an empty folder.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

import circuits
from benchmarks.kernels import SHAPES, dense_score
from benchmarks.measuring import matmul_rate, peak_memory, score_operations
from circuits.models.loading import open_weights

VOCABULARY = 32_000


def write_checkpoint(folder: Path, n_layers: int, n_heads: int, d: int) -> None:
    """In Llama-2's layout and proportions, a shard for each layer."""
    hidden = d * 43 // 16
    filler = torch.randn(VOCABULARY, d).div_(50).bfloat16()  # drawing them all would take minutes

    def gain() -> torch.Tensor:
        return (1 + 0.1 * torch.randn(d)).bfloat16()

    def shard(index: int) -> dict[str, torch.Tensor]:
        if index == n_layers:
            return {
                "model.embed_tokens.weight": filler,
                "model.norm.weight": gain(),
                "lm_head.weight": -filler,
            }
        tensors = {f"self_attn.{x}_proj": torch.randn(d, d).div_(50).bfloat16() for x in "qkvo"}
        tensors |= {f"mlp.{x}_proj": filler[:hidden].clone() for x in ("gate", "up")}
        tensors["mlp.down_proj"] = filler[:hidden].clone().view(d, hidden)
        tensors |= {"input_layernorm": gain(), "post_attention_layernorm": gain()}
        return {f"model.layers.{index}.{name}.weight": x for name, x in tensors.items()}

    files: dict[str, str] = {}
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(n_layers + 1):
        tensors, name = shard(index), f"model-{index:05}.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
    config = {"model_type": "llama", "num_hidden_layers": n_layers, "num_attention_heads": n_heads}
    config |= {"hidden_size": d, "intermediate_size": hidden, "vocab_size": VOCABULARY}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    (folder / "config.json").write_text(json.dumps(config))


def time_scores(folder: Path) -> None:
    """Times the whole command in a process of its own, then checks what it cached."""
    rate, start = matmul_rate(torch.device("cpu")), time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "circuits", "scores", folder, "--device", "cpu"], check=True
    )
    elapsed = time.perf_counter() - start
    peak = peak_memory(of_children=True)
    weights, start = open_weights(folder, device="cpu"), time.perf_counter()
    scores, arch = circuits.score(weights).values, weights.arch
    print(f"again, from the cache: {time.perf_counter() - start:.1f} s")
    share = (
        score_operations(arch.n_layers, arch.n_heads, arch.d_model, arch.d_head) / elapsed / rate
    )
    print(f"{elapsed:.0f} s and {peak / 1e9:.2f} GB, at {share:.0%} of {rate / 1e9:.0f} GFLOP/s")
    errors, n, last = [], arch.n_heads, arch.n_layers - 1
    for index, (writer, reader) in enumerate([(0, 1), (2, last), (last - 1, last)]):
        dense = dense_score(
            weights.attention(writer), weights.attention(reader), 3, 5, "QKV"[index]
        )
        errors.append(abs(float(scores[writer * n + 3, reader * n + 5, index]) - dense))
    print(f"a sample is within {max(errors):.1e} of the dense float64 definition")


def time_streamed(verb: str, folder: Path, *flags: str) -> None:
    """One command on a pair of prompts of 12 tokens, streamed, in a process of its own."""
    clean, corrupt = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
    with TemporaryDirectory() as scratch:
        task = Path(scratch, "task.jsonl")
        task.write_text(json.dumps({"clean": clean.tolist(), "corrupt": corrupt.tolist()}))
        command = [sys.executable, "-m", "circuits", verb, str(folder), "--task", str(task), *flags]
        start = time.perf_counter()
        subprocess.run([*command, "--stream", "--device", "cpu"], check=True)
    elapsed, peak = time.perf_counter() - start, peak_memory(of_children=True)
    print(f"{verb}: {elapsed:.0f} s; the largest command so far took {peak / 1e9:.2f} GB")


JOBS: dict[str, Callable[[Path], None]] = {
    "verify": lambda folder: time_streamed("verify", folder, "--edge", "L0H3:L1H5:K"),
    "sweep": lambda folder: time_streamed("sweep", folder, "--no-cache"),
    "nodes": lambda folder: time_streamed(
        "discover", folder, "--unit", "node", "--nodes", "100", "--steps", "2", "--no-cache"
    ),
    "neurons": lambda folder: time_streamed(
        "discover", folder, "--unit", "neuron", "--nodes", "100", "--steps", "0", "--no-cache"
    ),
    "scores": time_scores,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    args = parser.parse_args()
    if not any(args.folder.glob("*")):
        write_checkpoint(args.folder, *SHAPES[args.shape])
    for name in args.jobs or JOBS:
        JOBS[name](args.folder)
