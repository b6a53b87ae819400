"""What a timeline records of one checkpoint besides its scores: loss, behaviour and rank."""

from contextlib import suppress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.cache import Entry
from circuits.core.devices import wide
from circuits.core.errors import InputError
from circuits.engine.folding import Rows, fold
from circuits.engine.loop import forward
from circuits.engine.patterns import INDUCTION_CIRCUIT
from circuits.engine.plan import Plan
from circuits.explain.roles import in_context_score, measure_behaviour, token_losses
from circuits.models.model import Model
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.builtin.induction import induction
from circuits.tasks.builtin.prose import CALIBRATION, TASK
from circuits.tasks.task import Task
from circuits.training import language

RANKS = ("ov_rank", "qk_rank")

_HELD_OUT = 256
_BATCH_TOKENS = 2048
_WINDOW, _LATE = 512, 500
# Windows start every 150 tokens round a ring of 1,200. Each token that is 500th in one window is
# then 50th in another, so the in-context score compares the same words with more and less context.
_RING, _STRIDE = 1200, 150


def read_metrics(model: Model, data: str | None, seed: int, bos: bool) -> Entry:
    """`data` names the training data of a run of ours. Other models are given text."""
    arch, task = model.arch, induction(model, seed, bos)
    repeated = torch.tensor(task.clean)
    behaviour, _ = measure_behaviour(model, task, INDUCTION_CIRCUIT)
    if data is None:
        tokens, text = _text(model, bos) or (repeated, "random tokens, repeated")
        counted = torch.ones_like(tokens, dtype=torch.bool)
    else:
        tokens, counted = (
            part[:, 0 if bos else 1 :] for part in language.held_out(data, _HELD_OUT, seed)
        )
        text = "held-out training data"
    losses = _losses(model, tokens).double()
    shifted = losses.unfold(-1, min(_LATE, losses.shape[-1]), 1)  # tokens 50 to 61, 500 to 511
    return {
        "fingerprint": model.fingerprint,
        "shape": (arch.n_layers, arch.n_heads, arch.d_model, arch.d_head),
        "loss": float(losses[counted[:, 1:]].mean()),
        "in_context": float(in_context_score(shifted).mean()),
        "text": text,
        "behaviour": behaviour,
        "ranks": torch.stack([_ranks(model, layer) for layer in range(arch.n_layers)], 1),
    }


def effective_rank(left: Rows, right: Rows) -> Float[Tensor, "head"]:
    """`(Σσ²)² / Σσ⁴` of each head's `left.mT @ right`: 1 for a rank-one map, 0 for a zero one."""
    left, right = wide(left), wide(right)
    small = (left @ left.mT) @ (right @ right.mT)  # its eigenvalues are the σ²
    squares, fourths = small.diagonal(0, -2, -1).sum(-1), (small * small.mT).sum((-2, -1))
    return torch.where(fourths > 0, squares**2 / fourths, 0.0).float().cpu()


def _ranks(model: Model, layer: int) -> Float[Tensor, "rank head"]:
    heads = fold(model.attention(layer))
    return torch.stack([effective_rank(heads.v, heads.o), effective_rank(heads.q, heads.k)])


def _text(model: Model, bos: bool) -> tuple[Int[Tensor, "batch pos"], str] | None:
    """None for a model that cannot read."""
    vocabulary = model.vocabulary
    with suppress(InputError):
        if model.own_text:
            return torch.tensor([vocabulary.encode(t, bos) for t in model.own_text]), "its own text"
        ring = vocabulary.encode("\n\n".join([*TASK, *CALIBRATION]), bos=False)[:_RING]
        start = vocabulary.start(bos)
        length = min(_WINDOW, model.context) - len(start)
        windows = [(ring * 2)[at : at + length] for at in range(0, len(ring), _STRIDE)]
        return torch.tensor([start + window for window in windows]), "the built-in prose"
    return None


def _losses(model: Model, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos-1"]:
    network, task = model.network, Task("the text", tuple(map(tuple, tokens.tolist())))

    def losses(batch: Batch, _: Plan) -> Columns:
        resid = forward(network, batch.tokens).resid
        return {"losses": token_losses(network.unembedding, resid, batch.tokens).T}

    found = map_batches(model, task, losses, tokens=lambda _: _BATCH_TOKENS, plain=True)
    return by_prompt(found)["losses"].T
