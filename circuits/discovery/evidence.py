"""The tests of a circuit, on prompts that the search never saw. Each gives a graph's record."""

import random
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.readers import final_gradient
from circuits.ablation.workers import on_workers
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import Node, Part
from circuits.core.progress import track
from circuits.core.statistics import interval
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import CircuitMetrics, finite
from circuits.discovery.options import Options
from circuits.discovery.profiles import Profiles, direct_effects, with_gradient
from circuits.discovery.ranking import random_circuit
from circuits.discovery.search import search
from circuits.graph.build import Record
from circuits.tasks.batching import Columns

RANDOM_CIRCUITS = 5
MOST_IN_THE_MODEL = 32  # prompts: each removal there runs every node
LEAST_RISE = 0.01  # of the direct effect that was removed, for a head to count as having risen


def estimate(values: ArrayLike) -> Record:
    """A mean over prompts, with its 95% interval."""
    array = np.asarray(values, dtype=float)
    low, high = (finite(end) for end in interval(array))
    return {"mean": float(np.nanmean(array)), "interval": None if low is None else [low, high]}


def necessary(judge: Evaluator, circuit: Circuit) -> Record:
    """The model with the circuit ablated, and everything else kept."""
    return judge.judge(judge.full_graph.edges & ~circuit).record()


def specific(judge: Evaluator, circuit: Circuit, seed: int) -> list[Record]:
    """Random circuits of at least its size, each connected from the embedding to the logits."""
    records = []
    for number in track(range(RANDOM_CIRCUITS), "Running random circuits"):
        drawn = random_circuit(
            judge.full_graph, int(circuit.sum()), seed * RANDOM_CIRCUITS + number
        )
        records.append(judge.judge(drawn).record() | {"size": int(drawn.sum())})
    return records


def minimal(
    judge: Evaluator, circuit: Circuit, removals: dict[str, list[Part]]
) -> dict[str, Record]:
    """What the circuit loses without each set of nodes."""
    whole = judge.judge(circuit)
    return {
        name: _change(whole, judge.judge(circuit & ~judge.full_graph.circuit(parts)))
        for name, parts in track(removals.items(), "Removing each group and head")
    }


def _change(before: CircuitMetrics, after: CircuitMetrics) -> Record:
    return {
        name: {
            "mean": after.means[name] - before.means[name],
            "interval": before.interval(after.samples[name] - before.samples[name]),
        }
        for name in ("kl_recovered", "metric")
    }


def in_the_model(experiment: Experiment, removals: dict[str, list[Part]]) -> dict[str, Record]:
    """The change in the metric when each set of nodes is removed from the whole model."""

    def work(run: BatchRun) -> Columns:
        ablated = run.ablate_each([run.sites(parts) for parts in removals.values()])
        return {"effects": ablated - run.readout.metric(run.readout.clean)}

    writers = [part.writer for parts in removals.values() for part in parts]
    sample = experiment.on(experiment.task.take(range(len(experiment.task))[:MOST_IN_THE_MODEL]))
    effects = sample.measure(work, writers, window=True)["effects"]
    return dict(zip(removals, map(estimate, effects), strict=True))


def stable(
    searched: Evaluator, options: Options, size: int, repeats: int, workers: Executor | None
) -> list[Circuit]:
    """The circuits of this size from further searches, each on the search prompts resampled."""
    rng, experiment, count = random.Random(options.seed), searched.experiment, len(searched.task)
    samples = [rng.choices(range(count), k=count) for _ in range(repeats)]
    jobs = [partial(search_again, rows, searched.full_graph, options, size) for rows in samples]
    if workers is not None:
        return list(on_workers(workers, experiment, jobs))
    return [job(experiment) for job in track(jobs)]


def search_again(
    rows: Sequence[int],
    full_graph: ComputationGraph,
    options: Options,
    size: int,
    experiment: Experiment,
) -> Circuit:
    """One whole search, on these of the experiment's prompts."""
    evaluator = Evaluator(experiment.on(experiment.task.take(rows)), full_graph)
    return search(evaluator, options).circuit(size)[1]


def members_of(group: Record) -> list[Part]:
    return [Part(Node.parse(name), group["at"]) for name in group["members"]]


def strongest_writer(groups: Sequence[Record], profiles: Profiles) -> Record | None:
    """The group of heads that adds most to the metric through the logits, if any adds to it."""

    def direct(group: Record) -> float:
        heads = [part.writer for part in members_of(group) if part.writer.is_head]
        return sum(float(profiles.direct[profiles.cell(h, group["at"])].nanmean()) for h in heads)

    writers = [group for group in groups if group.get("writes") and direct(group) > 0]
    return max(writers, key=direct, default=None)


def backed_up(experiment: Experiment, group: Record) -> Record:
    """Removes a group from the whole model, and finds whose direct effect on the metric rises.

    A head that rises is a backup, unless it opposed the answer by more than it now favours it: then
    it mostly has less to suppress.
    """
    experiment, removed = with_gradient(experiment), members_of(group)
    heads = experiment.model.arch.heads

    def work(run: BatchRun) -> Columns:
        clean, gradient = final_gradient(run)
        done = run.ablate(
            run.sites(removed), capture=lambda state: (state.layer, state.heads.written)
        )
        runs = run.clean.heads, run.clean.heads | dict(done.captured)
        direct = torch.stack([direct_effects(run, each, gradient).sum(-1) for each in runs])
        metrics = {"metric_clean": clean, "metric_removed": run.metric(done.final())}
        return metrics | {"direct": run.batch.by_prompt(direct)}

    found = experiment.measure(work, heads)
    before, after = found.pop("direct")
    gone = [heads.index(part.writer) for part in removed]
    lost, rose = (before - after)[gone].sum(0), []
    for index in (after - before).mean(-1).argsort(descending=True).tolist():
        head, rise = heads[index], estimate(after[index] - before[index])
        sure = rise["interval"] is None or rise["interval"][0] > 0
        if index in gone or not sure or rise["mean"] < LEAST_RISE * abs(float(lost.mean())):
            continue
        suppresses = (before[index] + after[index]).mean() < 0
        ends = {"before": estimate(before[index]), "after": estimate(after[index]), "rise": rise}
        rose.append({"head": str(head), "suppresses": bool(suppresses)} | ends)
    record: dict[str, Any] = {name: estimate(values) for name, values in found.items()}
    about = {"group": group["id"], "metric": experiment.task.metric, "direct_lost": estimate(lost)}
    return record | about | {"rose": rose}
