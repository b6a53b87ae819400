"""Time and memory of explaining GPT-2's heads, beside a forward pass; and how well the sums close.

python -m benchmarks.explain [text] [tasks] [patching] [sums] [suppression]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import circuits
from benchmarks.measuring import extra_memory, seconds
from circuits.engine.folding import fold
from circuits.engine.weights import soft_cap
from circuits.explain.tokens import Tables, own_ranks
from circuits.models.model import Model
from circuits.tasks.builtin.prose import TASK
from tests.support.observed import observe

GPT2 = "openai-community/gpt2"
OTHERS = ("EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOKENS = 128


def load(name: str) -> tuple[Model, Any, list[int]]:
    """Our model, Hugging Face's, and 128 tokens of prose."""
    model = circuits.load(name, device="cpu")
    twin = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )
    return model, twin, model.vocabulary.encode(" ".join(TASK))[:TOKENS]


def report(name: str, work: Callable[[], object], unit: float, repeats: int = 1) -> None:
    start = time.perf_counter()
    memory = extra_memory(work)
    taken = time.perf_counter() - start if repeats == 1 else seconds(work, repeats, warm_ups=0)
    print(
        f"{name:<42} {taken:6.2f} s {taken / unit:6.1f} passes {memory / 1e6:6.0f} MB", flush=True
    )


def forward_pass(twin: Any, task: circuits.Task) -> Callable[[], object]:
    """Hugging Face's, on the clean prompts as one padded batch."""
    rows = [torch.tensor(ids) for ids in task.clean]
    return partial(twin, pad_sequence(rows, batch_first=True), use_cache=False)


def costs(model: Model, twin: Any, ids: list[int]) -> None:
    unit = seconds(partial(twin, torch.tensor([ids])))
    circuits.attention(model, ids[:4])  # imports the verbs
    print(f"Hugging Face's forward pass on {len(ids)} tokens: {unit:.2f} s")

    for layer in (5, 11):  # the cost is the same for a layer's heads
        report(
            f"decompose L{layer}H5", partial(circuits.decompose, model, f"L{layer}H5", ids), unit, 3
        )
    report("logit attribution", partial(circuits.attribute_logits, model, ids), unit, 3)
    jobs = {
        "OV circuit of L11H3": partial(circuits.weight_circuit, model, "L11H3"),
        "full circuit of L4H11:L5H1:K": partial(circuits.weight_circuit, model, "L4H11:L5H1:K"),
        "channels of L4H11:L5H1:K": partial(circuits.edge_channels, model, "L4H11:L5H1:K"),
        "paths into L11H5": partial(circuits.rank_paths, model, "L11H5"),
        "head roles": partial(circuits.head_roles, model),
        "each head ablated, on 51 tokens": partial(circuits.ablate_heads, model),
    }
    for name, work in jobs.items():
        report(name, work, unit)


def task_costs(model: Model, twin: Any, ids: list[int]) -> None:
    """Each job includes its table and intervals. The jobs take turns with the forward pass."""
    for name in ("ioi-abc", "capitals", "induction"):
        task = circuits.make_task(model, name)
        verbs = {
            "attention, clean and corrupt": partial(circuits.attention, model, task),
            "attribution to the metric": partial(circuits.attribute_logits, model, task),
        }
        if name == "ioi-abc":
            verbs["what L9H9 writes"] = partial(circuits.head_writes, model, "L9H9", task)
            verbs["decompose L9H9"] = partial(circuits.decompose, model, "L9H9", task, query="END")
        jobs: dict[str, Callable[[], object]] = {"forward pass": forward_pass(twin, task)}
        jobs |= {job: partial(lambda verb: verb()._shown(), verb) for job, verb in verbs.items()}
        memory = [extra_memory(work) / 1e6 for work in jobs.values()]
        times = np.median([[seconds(work, 1, 0) for work in jobs.values()] for _ in range(3)], 0)
        for job, taken, size in zip(jobs, times, memory, strict=True):
            print(f"{name}: {job:<30} {taken:6.2f} s {taken / times[0]:5.1f} passes {size:6.0f} MB")


def patching_costs(model: Model, twin: Any, ids: list[int]) -> None:
    task = circuits.make_task(model, "ioi-abc", n_prompts=8)
    unit, patch = (
        seconds(forward_pass(twin, task), 3),
        partial(circuits.patch_activations, model, task),
    )
    print(f"Hugging Face's forward pass on 8 prompts of ioi-abc: {unit:.2f} s")
    movers = ["L9H9:Q", "L9H6:Q", "L10H0:Q"]
    jobs = {
        "one edge, by position": partial(patch, edge="L8H6:L9H9:Q"),
        "each head into 3 queries, at END": partial(patch, into=movers, positions="END"),
        "each head ablated at END": partial(
            circuits.ablate_heads, model, task=task, position="END"
        ),
        "residual, by layer and position": patch,
        "each head, at all positions": partial(patch, by="head"),
    }
    for name, work in jobs.items():
        report(name, work, unit)


def suppression(model: Model, twin: Any, ids: list[int]) -> None:
    """L10H7's circuits under our embedding, and under that of McDougall et al. (2023).

    Theirs also adds layer 0's heads, as if each token attended to itself, before the first MLP.
    """
    first, embedding = model.network.blocks[0], model.embedding().of_tokens(slice(None))
    start, head = fold(first.attention), fold(model.attention(10))
    both = start.v.flatten(0, 1).T @ start.o.flatten(0, 1)
    attended = embedding + embedding / first.attention.norm.scale(embedding) @ both
    assert first.mlp is not None
    promoted, predicted = (Tables(model).logits(rows[7]) for rows in (head.o, head.q))
    for name, stream in (("ours", embedding), ("theirs", attended)):
        stream = stream + torch.cat([first.mlp(rows) for rows in stream.split(2048)])
        factors = {
            "OV, from the bottom": (-stream @ head.v[7].T, promoted),
            "QK, from the top": (predicted, stream @ head.k[7].T),
        }
        for label, (left, right) in factors.items():
            ranks = own_ranks(left, right, 10)
            shares = ", ".join(f"within {n}: {(ranks < n).double().mean():.2%}" for n in (1, 5, 10))
            print(f"{name} embedding, {label}: {shares}", flush=True)


def sums(model: Model, twin: Any, ids: list[int]) -> None:
    """The most by which the parts miss Hugging Face's own numbers, relative to the largest."""
    own, misses = observe(twin, ids), []
    for layer in range(0, model.arch.n_layers, 1 + model.arch.n_layers // 16):
        head = layer % model.arch.n_heads
        result = circuits.decompose(model, f"L{layer}H{head}", ids)
        total = soft_cap(result.total(), result.cap)
        misses.append(_miss(total[result.visible], own.scores[layer][head][result.visible]))
    logits = own.logits[range(len(ids) - 1), ids[1:]]
    miss = _miss(circuits.attribute_logits(model, ids).shares.sum(0), logits)
    print(f"{model.name}: scores {max(misses):.1e} over {len(misses)} heads, logits {miss:.1e}")


def _miss(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).abs().max() / theirs.abs().max())


@torch.no_grad()
def main() -> None:
    parts = {"text": costs, "tasks": task_costs, "patching": patching_costs}
    parts |= {"suppression": suppression, "sums": sums}
    chosen, gpt2 = sys.argv[1:] or list(parts), load(GPT2)
    for name in chosen:
        parts[name](*gpt2)
    for name in OTHERS if "sums" in chosen else ():
        sums(*load(name))


if __name__ == "__main__":
    main()
