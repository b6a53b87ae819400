"""Time and memory of explaining GPT-2's heads, beside a forward pass; and how well the sums close.

python -m benchmarks.explain
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import circuits
from benchmarks.measuring import extra_memory, seconds
from circuits.engine.weights import soft_cap
from circuits.models.model import Model
from circuits.tasks.paragraphs import TASK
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


def costs(model: Model, twin: Any, ids: list[int]) -> None:
    unit = seconds(partial(twin, torch.tensor([ids])))
    circuits.attention(model, ids[:4])  # imports the verbs
    print(f"Hugging Face's forward pass on {len(ids)} tokens: {unit:.2f} s")

    def report(name: str, work: Callable[[], object], repeats: int = 1) -> None:
        memory, time = extra_memory(work), seconds(work, repeats, warm_ups=0)
        print(f"{name:<34} {time:6.2f} s {time / unit:6.1f} passes {memory / 1e6:6.0f} MB")

    for layer in range(model.arch.n_layers):  # the cost is the same for a layer's heads
        report(f"decompose L{layer}H5", partial(circuits.decompose, model, f"L{layer}H5", ids), 3)
    report("OV circuit of L11H3", partial(circuits.weight_circuit, model, "L11H3"))
    report("token QK circuit of L0H5", partial(circuits.weight_circuit, model, "L0H5", "QK"))
    report("full circuit of L4H11:L5H1:K", partial(circuits.weight_circuit, model, "L4H11:L5H1:K"))
    report("channels of L4H11:L5H1:K", partial(circuits.edge_channels, model, "L4H11:L5H1:K"))
    report("paths into L11H5", partial(circuits.rank_paths, model, "L11H5"))
    report("logit attribution", partial(circuits.attribute_logits, model, ids))
    report("head roles", partial(circuits.head_roles, model))
    report("each head ablated, on 51 tokens", partial(circuits.ablate_heads, model))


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
    gpt2 = load(GPT2)
    costs(*gpt2)
    sums(*gpt2)
    for name in OTHERS:
        sums(*load(name))


if __name__ == "__main__":
    main()
