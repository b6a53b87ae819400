"""Controls for a verification: the same ablation of each head that the reader could read."""

from collections import defaultdict

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation import exact
from circuits.ablation.edge import PerPrompt, Scope, local_effects
from circuits.ablation.runs import CPU_BUDGET, CleanRun, clean_runs
from circuits.core.devices import memory_budget, shrinking
from circuits.core.parts import Edge, all_heads
from circuits.core.progress import Progress, track
from circuits.core.verdicts import Ablation
from circuits.engine.sweep import backward
from circuits.models.model import Model
from circuits.tasks.task import Task


def other_writers(
    model: Model, edge: Edge, task: Task, ablation: Ablation, scope: Scope, progress: Progress
) -> pd.DataFrame:
    """A row for each earlier head: the reader's exact change, and its behaviour afterwards.

    Edge ablations also get `effect_estimate`, the sweep's estimate of the task effect.
    """
    layer = edge.reader.layer

    def work(budget: int) -> dict[str, Tensor]:
        parts = defaultdict(list)
        for run, share in clean_runs(model, task, ablation, layer, budget, progress):
            for name, values in _each_writer(run, edge, scope, share).items():
                parts[name].append(values.cpu().double())
        return {name: torch.cat(values, -1) for name, values in parts.items()}

    table = pd.DataFrame({"writer": [str(head) for head in all_heads(layer, model.arch.n_heads)]})
    for name, values in shrinking(work, memory_budget(model.device, CPU_BUDGET)).items():
        table[name] = values.mean(-1).numpy()
        table[f"{name}_stderr"] = pd.DataFrame(values.numpy()).sem(axis="columns")
    return table


def _each_writer(
    run: CleanRun, edge: Edge, scope: Scope, progress: Progress
) -> dict[str, Float[Tensor, "writer batch"]]:
    layer, head = edge.reader
    readers = exact.readers_at(run, layer)
    if scope == "edge":
        for _, _, at_z in backward(run.model.network, run.trace, run.gradient()[1], stop=layer):
            gradient = at_z[:, head]
    rows: list[PerPrompt] = []
    writers = all_heads(layer, run.model.arch.n_heads)
    for writer in track(writers, progress, "Ablating each earlier head"):
        estimate = {}
        if scope == "head":
            response = exact.head_response(readers, exact.without_head(run, writer, layer))
        else:
            response = exact.edge_response(readers, edge, exact.writer_change(run, writer))
            estimate["effect_estimate"] = (response.z[:, head, :, 0] * gradient).sum((-2, -1))
        local, _ = local_effects(run, readers, response, head)
        after = {k.removesuffix("_ablated"): v for k, v in local.items() if "_clean" not in k}
        rows.append(estimate | after)
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
