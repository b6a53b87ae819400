"""How much of a reader's scores, or of its output, comes in through one edge."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import analysis_mode
from circuits.core.parts import Edge, EdgeLike
from circuits.core.statistics import resampled_means
from circuits.engine.attention import combine
from circuits.engine.loop import layer_state
from circuits.engine.plan import Plan
from circuits.explain.lifts import Lifting
from circuits.explain.pooling import without_answers
from circuits.explain.stream import split_inputs
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.make_task import TaskLike, make_task


class Share(NamedTuple):
    value: float
    low: float  # of its 95% interval, and NaN for a single prompt
    high: float
    n: int


@analysis_mode()
def edge_share(model: ModelLike, edge: EdgeLike, task: TaskLike = "induction") -> Share:
    """The share of the reader's scores, or for a V edge of its output, that comes from the writer.

    For Q or K: the lift of the terms that have the writer as their query part (Q) or key part (K),
    over the lift of the whole score. For V: `⟨o_w, o⟩ / ‖o‖²`, where `o` is the reader's output
    and `o_w` the part of it that the writer's part of the values gives. Both leave out the first
    token, the attention sink. Numerator and denominator are each averaged over a prompt's tokens
    and then over the prompts, with the pattern and the norms' scales held at their true values.

    The shares of all of an input's parts add up to 1, but one share may be negative or above 1.
    It is 0 for a reader that attends evenly (Q, K) or writes nothing (V).
    """
    model = load(model)
    edge, task = model.arch.edge(edge), make_task(model, task)
    terms = torch.zeros(2, len(task), dtype=torch.float64)  # the writer's part, and the whole
    if edge.kind == "V":
        work = partial(_output_terms, model, edge)
        for batch, found in map_batches(model, without_answers(task), work):
            terms[:, batch.rows] = found.to(terms)
    else:
        for batch, (parts, lifts, _) in Lifting(model, edge.reader).map(task):
            own = lifts.select("QK".index(edge.kind), parts.index(str(edge.writer)))
            terms[:, batch.rows] = torch.stack([own.sum(0), lifts.sum((0, 1))]).cpu()
    low, high = np.quantile(_ratio(*resampled_means(terms.numpy())), [0.025, 0.975]).tolist()
    low, high = (low, high) if len(task) > 1 else (np.nan, np.nan)
    return Share(float(_ratio(*terms.mean(-1).numpy())), low, high, len(task))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.inf)


def _output_terms(model: Model, edge: Edge, batch: Batch, _: Plan) -> Float[Tensor, "2 prompt"]:
    attention, head = model.attention(edge.reader.layer), edge.reader.index
    (parts,), resid = split_inputs(model.network, batch.tokens, edge.reader, "V")
    state = layer_state(model.network, edge.reader.layer, resid)
    values = torch.stack([parts[str(edge.writer)], state.heads.qkv.v[:, head]])
    z = state.pattern()[:, head, :, 1:] @ values[:, :, 1:]
    if (scale := combine(attention, state.heads.z)[1]) is not None:
        z = z / scale[:, 0]
    outputs = z @ attention.output_weights()[head]
    return ((outputs * outputs[1]).sum(-1) * batch.after_first).sum(-1) / batch.after_first.sum(-1)
