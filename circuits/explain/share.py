"""How much of a reader's scores, or of its output, comes in through one edge."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.parts import Edge
from circuits.engine.replay import attend, combine, visible
from circuits.explain.spread import lifts
from circuits.explain.stream import split_inputs
from circuits.models.model import Model
from circuits.tasks.task import Task

PROMPTS = 4


def share_of_reader(model: Model, edge: Edge, task: Task) -> float:
    first = task.take(range(min(PROMPTS, len(task))))
    prompts = [batch.tokens for batch in first.batches(model, max_tokens=1)]  # so, unpadded
    part, whole = torch.stack([_part_and_whole(model, edge, tokens) for tokens in prompts]).sum(0)
    return float(part / whole) if whole > 0 else 0.0


def _part_and_whole(model: Model, edge: Edge, tokens: Int[Tensor, "1 pos"]) -> Float[Tensor, "2"]:
    attention, head = model.attention(edge.reader.layer), edge.reader.head
    (parts,), resid = split_inputs(model.network, tokens, edge.reader, edge.kind)
    states, part = attend(attention, resid), parts[str(edge.writer)]
    q, k, pattern = states.q[0, head], states.k[0, head], states.pattern[0, head]
    if edge.kind == "V":
        z = torch.stack([pattern @ part, states.z[0, head]]) / combine(attention, states.z)[1][0]
        outputs = z[:, 1:] @ attention.output_weights()[head]
        return (outputs * outputs[1]).sum((1, 2))
    sides = (
        (torch.stack([part, q]), k[None]) if edge.kind == "Q" else (q[None], torch.stack([part, k]))
    )
    seen = visible(attention, len(pattern), pattern.device)
    return lifts(*sides, pattern, seen).flatten() * (len(pattern) - 1)
