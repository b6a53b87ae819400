"""How much of a reader's scores, or of its output, comes in through one edge."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.parts import Edge
from circuits.engine.attention import combine, visible
from circuits.engine.loop import layer_state
from circuits.explain.spread import lifts
from circuits.explain.stream import split_inputs
from circuits.models.model import Model
from circuits.tasks.task import Task

PROMPTS = 4


def share_of_reader(model: Model, edge: Edge, task: Task) -> float:
    first = task.take(range(min(PROMPTS, len(task))))
    first.check_fits(model)
    prompts = [torch.tensor([ids], device=model.device) for ids in first.clean]
    part, whole = torch.stack([_part_and_whole(model, edge, tokens) for tokens in prompts]).sum(0)
    return float(part / whole) if whole > 0 else 0.0


def _part_and_whole(model: Model, edge: Edge, tokens: Int[Tensor, "1 pos"]) -> Float[Tensor, "2"]:
    attention, head = model.attention(edge.reader.layer), edge.reader.head
    (parts,), resid = split_inputs(model.network, tokens, edge.reader, edge.kind)
    state, part = layer_state(model.network, edge.reader.layer, resid), parts[str(edge.writer)]
    q, k, _ = (x[0, head] for x in state.heads.qkv)
    pattern = state.pattern()[0, head]
    if edge.kind == "V":
        z, scale = (
            torch.stack([pattern @ part, state.heads.z[0, head]]),
            combine(attention, state.heads.z)[1],
        )
        z = z if scale is None else z / scale[0]
        outputs = z[:, 1:] @ attention.output_weights()[head]
        return (outputs * outputs[1]).sum((1, 2))
    sides = (
        (torch.stack([part, q]), k[None]) if edge.kind == "Q" else (q[None], torch.stack([part, k]))
    )
    seen = visible(attention, len(pattern), pattern.device)
    return lifts(*sides, pattern, seen).flatten() * (len(pattern) - 1)
