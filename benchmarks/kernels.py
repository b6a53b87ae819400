"""The kernels on generated weights. Needs only torch: `python -m benchmarks.kernels`."""

import argparse

import torch

from benchmarks.measuring import matmul_rate, score_operations, seconds
from circuits.core.devices import GB, analysis_mode, choose_device, describe_device
from circuits.engine import pairs, sweep
from circuits.engine.composition import Rule, compose
from circuits.engine.folding import fold
from circuits.engine.loop import Network, backward, forward
from circuits.engine.outputs import Outputs
from circuits.engine.responses import Changes
from circuits.engine.weights import MLP, Attention, Block, Embedding, Linear, Norm, Unembedding

SHAPES = {"gpt2": (12, 12, 768), "1b": (16, 32, 2048), "7b": (32, 32, 4096)}  # layers, heads, width


def generated(n_layers: int, n_heads: int, d: int, device: torch.device) -> Network:
    """Random bfloat16 weights, so that the scores are all near the baseline."""

    def linear(rows: int, columns: int) -> Linear:
        return Linear(torch.randn(rows, columns, device=device).div_(columns**0.5).bfloat16())

    def block() -> Block:
        norm = Norm("rms", 1 + 0.1 * torch.randn(d, device=device))
        q, k, v, o = (linear(d, d) for _ in "qkvo")
        attention = Attention(norm, q, k, v, o, n_heads, (d // n_heads) ** -0.5)
        return Block(attention, MLP(norm, linear(4 * d, d), linear(d, 4 * d), "gelu"))

    ends = Embedding(linear(1000, d).weight), Unembedding(Norm("rms"), linear(1000, d))
    return Network(ends[0], tuple(block() for _ in range(n_layers)), ends[1])


def dense_score(writer: Attention, reader: Attention, w: int, r: int, kind: str) -> float:
    """The definition, in float64."""
    heads, (near, far) = fold(writer), fold(reader).reading(kind)
    a, b = heads.v[w].double().T @ heads.o[w].double(), near[r].double().T @ far[r].double()
    return float((a @ b).norm() / (a.norm() * b.norm()))


def _budget(device: torch.device, on_the_cpu: int) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else on_the_cpu


def time_scores(network: Network, device: torch.device, rate: float) -> None:
    attentions = [block.attention for block in network.blocks]
    n, budget = attentions[0].n_heads, _budget(device, 4 * GB)

    def work() -> torch.Tensor:
        return compose(
            lambda i: fold(attentions[i]), len(attentions), Rule(pairs.frobenius), budget
        ).scores

    elapsed, scores = seconds(work, 3), work()
    d = attentions[0].q.weight.shape[1]
    share = score_operations(len(attentions), n, d, d // n) / elapsed / rate
    error = max(
        abs(
            float(scores[n + 1, -1, k]) - dense_score(attentions[1], attentions[-1], 1, n - 1, kind)
        )
        for k, kind in enumerate("QKV")
    )
    print(
        f"scores: {elapsed:.3f} s, at {share:.0%} of that rate; "
        f"a sample is within {error:.1e} of float64"
    )


def time_sweep(network: Network, device: torch.device) -> None:
    tokens = torch.randint(1000, (8, 51), device=device)
    counted = (torch.arange(51, device=device) > 0).expand(8, -1)
    n_heads, scratch = network.blocks[0].attention.n_heads, _budget(device, 2 * GB) // 4

    def work() -> None:
        done = forward(network, tokens, lambda state: (state.resid, state.heads.written))
        resids, written = (dict(enumerate(each)) for each in zip(*done.captured, strict=True))
        clean = Outputs(resids, written)
        zeros = clean.map(torch.zeros_like, torch.zeros_like)
        changes = Changes.of(network, clean, zeros, counted)
        for found in backward(network, resids, torch.ones_like(done.resid), stop=1):
            sweep.layer_effects(found, changes[: found.state.layer * n_heads], counted, scratch)

    print(f"sweep of 8 prompts of 51 tokens, zero ablation: {seconds(work, 1):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpt2")
    parser.add_argument("--device")
    args = parser.parse_args()
    chosen = choose_device(args.device)
    with analysis_mode():
        machine_rate = matmul_rate(chosen)
        print(f"{describe_device(chosen)}: float32 products at {machine_rate / 1e9:,.0f} GFLOP/s")
        model = generated(*SHAPES[args.shape], chosen)
        time_scores(model, chosen, machine_rate)
        time_sweep(model, chosen)
