"""A batch's clean run with its ablation prepared: where every experiment on edges starts."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import GB
from circuits.core.progress import Progress, portion
from circuits.core.verdicts import Ablation
from circuits.engine.edges import Changes
from circuits.engine.network import Trace
from circuits.engine.replay import Resid
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.replacement import StandIns, stand_ins
from circuits.tasks.task import Task

CPU_BUDGET = 2 * GB
_CPU_TOKENS = 512  # larger batches fall out of cache, and are no faster


@dataclass(frozen=True)
class CleanRun:
    model: Model
    batch: Batch
    trace: Trace
    stand_ins: StandIns
    changes: Changes  # for every head that may be ablated, in order
    scratch: int  # bytes left for the experiment itself

    def metric(self, resid: Resid | None = None) -> Float[Tensor, "*run batch"]:
        """Of the clean run, or of other runs of this batch, stacked along the batch axis."""
        end = self.model.network.unembedding
        if resid is None:
            return self.batch.metric(end, self.trace.resid[-1])
        return self.batch.metric(end, resid.unflatten(0, (-1, len(self.batch.rows))))

    def gradient(self) -> tuple[Float[Tensor, "batch"], Resid]:
        """The clean metric, and its gradient at the last layer's output."""
        with torch.enable_grad():
            resid = self.trace.resid[-1].detach().requires_grad_()
            metric = self.metric(resid)[0]
            return metric.detach(), torch.autograd.grad(metric.sum(), resid)[0]

    @property
    def runs_at_once(self) -> int:
        tokens = self.scratch // _token_bytes(self.model, self.batch.tokens.shape[1], layers=1)
        return max(1, tokens // self.batch.tokens.numel())


def clean_runs(
    model: Model, task: Task, ablation: Ablation, stop: int, budget: int, progress: Progress
) -> Iterator[tuple[CleanRun, Progress]]:
    """One batch at a time, with its share of the progress. Writers are the layers before `stop`."""
    each = _token_bytes(model, task.longest, model.arch.n_layers)
    what = f"Ablating on a prompt of {task.longest:,} tokens"
    check_memory(each * task.longest, model.device, what, "Use shorter prompts.")
    tokens = budget // 2 // each
    batches = task.batches(
        model, tokens if model.device.type == "cuda" else min(tokens, _CPU_TOKENS)
    )
    prepare = stand_ins(model, batches, ablation, stop)
    rows = torch.cat([model.attention(layer).output_weights() for layer in range(stop)])
    for index, batch in enumerate(batches):
        share = portion(progress, index / len(batches), (index + 1) / len(batches))
        share("Running the prompts", 0.0)
        trace, ablated = model.trace(batch.tokens), prepare(batch)
        changes = Changes.of(ablated.changes(trace), rows, model.attention(stop).norm)
        yield CleanRun(model, batch, trace, ablated, changes, budget // 4), share


def _token_bytes(model: Model, length: int, layers: int) -> int:
    """Counts what is kept for each of `layers`, and the working arrays of one."""
    arch = model.arch
    kept = 2 * arch.d_model + 6 * arch.n_heads * arch.d_head
    working = 32 * arch.d_model + 4 * arch.n_heads * length
    return 4 * (layers * kept + working)


def mean_and_error(values: Float[Tensor, "prompt"]) -> tuple[float, float | None]:
    """The standard error is over prompts, and None for a single one."""
    values = values.cpu().double()
    error = float(values.std() / len(values) ** 0.5) if len(values) > 1 else None
    return float(values.mean()), error
