"""The tests of a circuit, on prompts that the search never saw. Each gives a graph's record."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from circuits.ablation.batch_run import BatchRun
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import KINDS, Node, Part
from circuits.core.progress import track
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import CircuitMetrics, estimate
from circuits.discovery.profiles import Profiles, direct_effects, with_gradient
from circuits.engine.plan import Plan
from circuits.graph.build import Record
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.readout import Readout

K = TypeVar("K")

RANDOM_CIRCUITS = 5
LEAST_RISE = 0.01  # of the direct effect that was removed, for a head to count as having risen


def necessary(judge: Evaluator, circuit: Circuit) -> Record:
    """The model with the circuit ablated, and everything else kept."""
    return judge.judge(judge.full_graph.edges & ~circuit).record()


def specific(judge: Evaluator, circuit: Circuit, heads: Sequence[Node], seed: int) -> list[Record]:
    """Circuits of the same shape and the same MLPs, with other heads of the same layers.

    `heads` are its own, the most important first.
    """
    rng, records = random.Random(int(seed)), []
    for _ in track(range(RANDOM_CIRCUITS), "Running it with other heads"):
        swaps = draw_swaps(judge.full_graph, heads, rng)
        about = {"size": int(circuit.sum()), "swapped": len({*swaps.values()} - {*heads})}
        records.append(judge.judge(swapped(judge.full_graph, circuit, swaps)).record() | about)
    return records


def draw_swaps(
    full_graph: ComputationGraph, heads: Sequence[Node], rng: random.Random
) -> dict[Node, Node]:
    """A stand-in for each head. Where a layer has too few others, its slightest heads serve too."""
    own, others = defaultdict(list), defaultdict(list)
    for head in heads:
        own[head.layer].append(head)
    for node in full_graph.writers:
        if node.is_head and node not in own[node.layer]:
            others[node.layer].append(node)
    swaps: dict[Node, Node] = {}
    for layer, kept in own.items():
        drawn = rng.sample(others[layer], len(others[layer]))
        swaps |= zip(kept, drawn + kept[::-1], strict=False)
    return swaps


def swapped(full_graph: ComputationGraph, circuit: Circuit, swaps: Mapping[Node, Node]) -> Circuit:
    readers, writers = torch.arange(len(full_graph.readers)), torch.arange(len(full_graph.writers))
    for old, new in swaps.items():
        writers[full_graph.writer_index[old]] = full_graph.writer_index[new]
        for kind in KINDS:
            readers[full_graph.reader_index[old, kind]] = full_graph.reader_index[new, kind]
    (at, reader, writer), other = circuit.nonzero().unbind(1), full_graph.nothing()
    other[at, readers[reader], writers[writer]] = True
    return other


def minimal(
    judge: Evaluator, circuit: Circuit, removals: Mapping[K, Callable[[], Circuit]], label: str
) -> dict[K, Record]:
    """What the circuit loses without each set of edges."""
    whole, smaller = judge.judge(circuit), judge.judge_without(circuit, removals.values(), label)
    return {name: _change(whole, each) for name, each in zip(removals, smaller, strict=True)}


def _change(before: CircuitMetrics, after: CircuitMetrics) -> Record:
    return {
        name: {
            "mean": after.means[name] - before.means[name],
            "interval": before.interval(after.samples[name] - before.samples[name]),
        }
        for name in ("kl_recovered", "metric")
    }


def in_the_model(
    experiment: Experiment, groups: Sequence[Record], writer: Record | None
) -> tuple[list[Record], Record | None]:
    """Removes each group from the whole model. It gives the change in the metric for each, and
    what backs up `writer`, which is one of them."""
    model, removals = experiment.model, [members_of(group) for group in groups]
    edits = {group["at"]: experiment.removal(members_of(group)) for group in groups}

    def work(batch: Batch, plan: Plan) -> Columns:
        runs = experiment.prepare_from(plan, batch, model.full_graph.writers, edits)
        found, reads = Columns(), []
        for group, parts in track([*zip(groups, removals, strict=True)], "Removing each box"):
            run = runs[group["at"]]
            done = run.ablate(run.sites(parts), capture=lambda x: (x.layer, x.heads.written))
            reads.append(run.read(done.final()))
            if group is writer:
                found = _direct_effects(run, dict(done.captured), done.final())
        metrics = run.readout.metric(torch.stack([run.readout.clean, *reads]))
        return found | {"effects": metrics[1:] - metrics[0]}

    found = by_prompt(map_batches(model, experiment.task, work, patterns=False))
    effects = [estimate(each, experiment.task) for each in found.pop("effects")]
    return effects, writer and _backed_up(experiment, writer, found)


def _direct_effects(run: BatchRun, written: dict[int, Tensor], final: Tensor) -> Columns:
    """Of every head, before a removal and after it, with the metric that they are effects on."""
    batch = Batch(with_gradient(run.batch.whole), run.batch.rows, run.batch.device)
    last = run.clean.resids[run.model.arch.n_layers]
    readout = Readout(batch, run.readout.unembedding, run.layout.read(last, batch.read))
    run, (clean, gradient) = replace(run, batch=batch, readout=readout), readout.gradient()
    each = (direct_effects(run, x, gradient) for x in (run.clean.heads, run.clean.heads | written))
    direct = torch.stack([*each])
    owners = batch.owners[batch.read[0]]
    direct = direct.new_zeros(*direct.shape[:-1], len(batch)).index_add(-1, owners, direct)
    return {"metric_clean": clean, "metric_removed": run.metric(final), "direct": direct}


def members_of(group: Record) -> list[Part]:
    return [Part(Node.parse(name), group["at"]) for name in group["members"]]


def strongest_writer(groups: Sequence[Record], profiles: Profiles) -> Record | None:
    """The group of heads that adds most to the metric through the logits, if any adds to it."""

    def direct(group: Record) -> float:
        heads = [part.writer for part in members_of(group) if part.writer.is_head]
        return sum(float(profiles.direct[profiles.cell(h, group["at"])].nanmean()) for h in heads)

    writers = [group for group in groups if group.get("writes") and direct(group) > 0]
    return max(writers, key=direct, default=None)


def _backed_up(experiment: Experiment, group: Record, found: Columns) -> Record:
    """Whose direct effect on the metric rises once a group is removed from the whole model.

    A head that rises is a backup, unless it opposed the answer by more than it now favours it: then
    it mostly has less to suppress.
    """
    task, removed = with_gradient(experiment.task), members_of(group)
    heads, mean = experiment.model.arch.heads, partial(estimate, task=task)
    before, after = found.pop("direct")
    gone = [heads.index(part.writer) for part in removed if part.writer.is_head]
    lost, rose = (before - after)[gone].sum(0), []
    for index in (after - before).mean(-1).argsort(descending=True).tolist():
        head, rise = heads[index], mean(after[index] - before[index])
        sure = rise["interval"] is None or rise["interval"][0] > 0
        if index in gone or not sure or rise["mean"] < LEAST_RISE * abs(float(lost.mean())):
            continue
        suppresses = (before[index] + after[index]).mean() < 0
        ends = {"before": mean(before[index]), "after": mean(after[index]), "rise": rise}
        rose.append({"head": str(head), "suppresses": bool(suppresses)} | ends)
    record: dict[str, Any] = {name: mean(values) for name, values in found.items()}
    about = {"group": group["id"], "metric": task.metric, "direct_lost": mean(lost)}
    return record | about | {"rose": rose}
