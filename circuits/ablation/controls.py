"""Controls for a verification: the same ablation of each writer that the reader could read."""

import pandas as pd
import torch

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.readers import Reader, sensitivities
from circuits.core.parts import Edge, Node
from circuits.core.progress import track
from circuits.tasks.batching import Columns


def other_writers(
    experiment: Experiment, edge: Edge, position: str | None, scope: str
) -> pd.DataFrame:
    """A row for each writer: the reader's exact change, and its behaviour afterwards.

    For an edge between heads the writers are the earlier heads, and otherwise all earlier nodes.
    Edge ablations also get `effect_estimate`, the sweep's estimate of the task effect.
    """
    whole = Node.mlp(edge.reader.layer) if edge.reader.is_neuron else edge.reader
    writers = experiment.model.full_graph.sources(whole, edge.kind)
    writers = [node for node in writers if node.is_head or not edge.between_heads]
    writers += [edge.writer] * (edge.writer not in writers)

    def each_writer(run: BatchRun) -> Columns:
        where, rows = run.mask(position), []
        slope = next(sensitivities(run, [edge.reader])) if scope == "edge" else None
        reader = Reader(run, edge.reader) if slope is None else slope.reader
        for writer in track(writers, "Ablating each earlier writer"):
            if slope is None:
                new, estimate = reader.after(run.ablations({writer: where}), False)[0], {}
            else:
                new = reader.respond(edge._replace(writer=writer), where)
                estimate = {"effect_estimate": slope.estimate(new)}
            rows.append(estimate | reader.changes(new) | reader.behaviours(new))
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    table = pd.DataFrame({"writer": [str(writer) for writer in writers]})
    for name, values in experiment.measure(each_writer, writers).items():
        by_prompt = pd.DataFrame(values.double().numpy())
        table[name], table[f"{name}_stderr"] = by_prompt.mean(axis=1), by_prompt.sem(axis=1)
    return table
