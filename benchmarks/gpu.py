"""The table of GPU times: `python -m benchmarks.gpu [ROW …]`. It needs about 60 GB on one card.

`--count` runs on the CPU instead, and counts the operations, and where the host would wait.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import circuits
from benchmarks.measuring import seconds
from circuits.core.devices import choose_device, describe_device
from circuits.engine.loop import Network
from circuits.engine.weights import MLP, Attention, Block, Embedding, Linear, Norm, Unembedding
from circuits.models.architecture import read_architecture
from circuits.models.assembly import plain_rotaries
from circuits.models.model import Model

SHAPES = {  # layers, heads, heads of keys and values, width, neurons, tokens
    "7b": (32, 32, 32, 4096, 11_008, 32_000),
    "llama-3-8b": (32, 32, 8, 4096, 14_336, 128_256),
    "small": (4, 8, 4, 512, 1024, 50_257),
}
_WAITS = "item tolist cpu numpy __bool__ __int__ __float__ __index__ nonzero bincount unique"


@cache
def gpt2() -> Model:
    return circuits.load("gpt2")


def generated(shape: str) -> Model:
    """A Llama of random bfloat16 weights, made on the device, with GPT-2's tokenizer."""
    layers, heads, groups, d, hidden, tokens = SHAPES[shape]
    config = {"model_type": "llama", "hidden_act": "silu", "hidden_size": d, "vocab_size": tokens}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    arch = read_architecture(shape, config | {"num_key_value_heads": groups})
    device, shared = gpt2().device, groups * arch.d_head
    rotaries = plain_rotaries(arch, config)
    rotary = rotaries[0] and replace(rotaries[0], frequencies=rotaries[0].frequencies.to(device))

    def linear(rows: int, columns: int) -> Linear:
        return Linear(torch.randn(rows, columns, device=device).div_(columns**0.5).bfloat16())

    def block() -> Block:
        norm = Norm("rms", 1 + 0.1 * torch.randn(d, device=device))
        q, k, v, o = (linear(rows, d) for rows in (d, shared, shared, d))
        mlp = MLP(norm, linear(hidden, d), linear(d, hidden), "silu", linear(hidden, d))
        return Block(Attention(norm, q, k, v, o, heads, arch.scales[0], rotary=rotary), mlp)

    ends = (
        Embedding(linear(tokens, d).weight, scale=d**0.5),
        Unembedding(Norm("rms"), linear(tokens, d)),
    )
    network = Network(ends[0], tuple(block() for _ in range(layers)), ends[1])
    vocabulary = type(gpt2().vocabulary)(gpt2().vocabulary.tokenizer, tokens)
    return Model(shape, arch, gpt2().placement, shape, vocabulary, network, rotaries)


def scores(model: Model) -> str:
    return f"largest {circuits.score(model, cache=False).values.nan_to_num().max():.4f}"


def sweep(model: Model) -> str:
    found = circuits.sweep(model, exact=0, cache=False)
    return f"largest effect {found.effect.nan_to_num().abs().max():.3f}"


def verified_graph(model: Model) -> str:
    graph = circuits.build_graph(circuits.score(model, cache=False))
    edges = circuits.verify_graph(model, graph, cache=False).edges(data="verifications")
    return f"{sum(own[-1]['verdict'] == 'confirmed' for *_, own in edges)} confirmed"


def report(model: Model) -> str:
    found = circuits.report(model, "ioi-abc", stability=0, cache=False)
    return f"KL recovered {found.graph.graph['kl_recovered']:.3f}"


def search(model: Model) -> str:
    task = circuits.make_task(model, "ioi", n_prompts=64)
    circuits.discover(model, task, unit="node", baselines=False, cache=False)
    return ""


ROWS: dict[str, tuple[str | None, Callable[[Model], str]]] = {  # without a shape, real GPT-2
    "gpt2-scores": (None, scores),
    "gpt2-graph": (None, verified_graph),
    "gpt2-report": (None, report),
    "large-scores": ("llama-3-8b", scores),
    "large-sweep": ("llama-3-8b", sweep),
    "large-search": ("llama-3-8b", search),
}


def row(name: str, shape: str | None) -> str:
    """Each cell has a time, and a number to compare between the columns."""
    usual, job = ROWS[name]
    model = gpt2() if usual is None else generated(shape or usual)

    def cell(model: Model) -> str:
        found: list[str] = []
        elapsed = seconds(lambda: found.append(job(model)), 1, int(job is scores))
        return f"{elapsed:.3g} s; {found[-1]}".removesuffix("; ")

    beside = usual is None and model.device.type != "cpu"
    cells = [cell(circuits.load("gpt2", device="cpu")) if beside else ""]
    cells += [cell(circuits.load(model, precision=each)) for each in ("float32", "fast")]
    return f"| `{name}` | {' | '.join(cells)} |"


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not call.is_view
        return call(*args, **kwargs or {})


class _Waits(TorchFunctionMode):
    """It cannot tell which tensors would be on the host anyway, so it counts too many."""

    def __init__(self) -> None:
        self.places = Counter[str]()

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", "") in _WAITS.split():
            caller = sys._getframe(1)
            self.places[f"{caller.f_globals['__name__']}:{caller.f_lineno}"] += 1
        return call(*args, **kwargs or {})


def count() -> None:
    """With the batches, chunks and route that a GPU gets."""
    from unittest.mock import patch

    from circuits.discovery import gates
    from circuits.engine import plan, sweep

    jobs = {
        "sweep": partial(circuits.sweep, gpt2(), exact=0, cache=False),
        "sweep with 20 exact runs": partial(circuits.sweep, gpt2(), cache=False),
        **{
            f"discover, {steps} steps": partial(
                circuits.discover, gpt2(), "ioi", steps=steps, baselines=False, cache=False
            )
            for steps in (1, 11)
        },
    }
    for name, job in jobs.items():
        with (
            patch.object(plan, "_CPU_TOKENS", plan._GPU_TOKENS),
            patch.object(sweep, "_CPU_CHUNK_BYTES", 2**40),
            patch.object(gates, "fixed_route", gates.whole_route),
            patch.dict("os.environ", CIRCUITS_MEMORY_GB="10"),
            _Operations() as operations,
            _Waits() as waits,
        ):
            job()
        most = ", ".join(f"{n} at {place}" for place, n in waits.places.most_common(6))
        print(f"{name}: {operations.count:,} operations, {waits.places.total():,} waits ({most})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--shape", choices=SHAPES, help="in place of the large ones")
    parser.add_argument("--count", action="store_true")
    args = parser.parse_args()
    if args.count:
        count()
    else:
        print(f"| {describe_device(choose_device())} | on the CPU | float32 | `fast` |")
        print("|---|---|---|---|")
        for name in args.rows or ROWS:
            print(row(name, args.shape), flush=True)
