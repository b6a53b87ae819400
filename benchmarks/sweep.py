"""The sweep on GPT-2, in time and accuracy: `python -m benchmarks.sweep [speed|induction|ioi]`."""

import random
import sys
import time
from functools import partial

import pandas as pd
import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

import circuits
from benchmarks.measuring import extra_memory, seconds
from circuits.core.parts import Edge
from circuits.engine import replay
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


def plain_eap(model: Model, task: Task, edges: list[Edge]) -> list[float]:
    """Edge attribution patching: the writer's change, dotted with the gradient at the input."""
    (batch,) = task.batches(model)
    assert batch.corrupt is not None
    network, n = model.network, model.arch.n_heads
    clean, corrupt = model.trace(batch.tokens), model.trace(batch.corrupt)
    resid, offsets = clean.resid[0], []
    for block in network.blocks:
        attention = block.attention
        offset = torch.zeros(
            3, n, *resid.shape, requires_grad=True
        )  # one for each head's each input
        q, k, v = (
            _own_inputs(attention, kind, resid + x) for kind, x in zip("QKV", offset, strict=True)
        )
        seen = replay.visible(attention, resid.shape[1], resid.device)
        z = replay.softmax(attention, replay.raw_scores(attention, q, k), seen) @ v
        resid = replay.finish_layer(block, resid, z)[0]
        offsets.append(offset)
    gradients = torch.autograd.grad(batch.metric(network.unembedding, resid).mean(), offsets)
    estimates = []
    for (layer, head), reader, kind in edges:
        change = (corrupt.written[layer] - clean.written[layer])[:, head]
        change = change @ model.attention(layer).output_weights()[head]
        estimates.append(
            float((change * gradients[reader.layer]["QKV".index(kind), reader.head]).sum())
        )
    return estimates


def _own_inputs(attention: replay.Attention, kind: str, inputs: Tensor) -> Tensor:
    """GPT-2's q, k or v, where each head has an input of its own."""
    linear, n = attention.projection(kind), attention.n_heads
    projected = torch.einsum(
        "hbtd,hmd->bhtm", attention.norm(inputs), linear.weight.unflatten(0, (n, -1))
    )
    return projected if linear.bias is None else projected + linear.bias.view(n, 1, -1)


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


if __name__ == "__main__":
    gpt2, parts = circuits.load("gpt2", device="cpu"), sys.argv[1:] or ["speed", "induction", "ioi"]
    for part in parts:
        speed(gpt2) if part == "speed" else accuracy(gpt2, part)
