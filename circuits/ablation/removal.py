"""`ablate` and `generate`: the model with some parts removed, or with only a circuit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch, full_graph_of, map_circuit_batches, route
from circuits.ablation.experiment import BatchRun, Experiment
from circuits.ablation.leaks import warn_of_leak
from circuits.core.devices import verb
from circuits.core.errors import check_count
from circuits.core.parts import Part, parse_parts
from circuits.core.progress import Progress, silent, track
from circuits.core.results import Chart, Result
from circuits.engine.layouts import Layout
from circuits.graph.build import check_same_model
from circuits.graph.circuit_graphs import CircuitLike, as_graph, circuit_parts
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.batching import Columns, by_prompt
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.metrics import summarise
from circuits.tasks.readout import Readout
from circuits.tasks.task import Task

MAX_GENERATED = 256

Measure = Callable[[Readout, Layout, Tensor, Tensor], Columns]
"""Takes a batch's readout and layout, and the last layer's output in its clean and ablated runs."""


@dataclass(frozen=True, eq=False, repr=False)
class Ablated(Result):
    """What an ablation did to each prompt. The properties are means over prompts."""

    model: str
    fingerprint: str
    removed: tuple[str, ...]
    kept: int | None  # the size of the circuit that was kept, if one was
    settings: dict[str, Any]  # the task and the ablation
    per_prompt: pd.DataFrame
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        parts = [] if self.kept is None else [f"all but {self.kept:,} edges"]
        parts += [*self.removed[:4], *["…"] * (len(self.removed) > 4)]
        how = "{ablation} ablation of {parts} on {task}, {n_prompts:,} prompts"
        change = f"{self.metric_clean:.3f} to {self.metric_ablated:.3f}, KL {self.kl:.3f}"
        named = how.format(parts=", ".join(parts) or "nothing", **self.settings)
        return f"<Ablated {self.model}: {named}; {self.settings['metric']} {change}>"

    @property
    def metric_clean(self) -> float:
        return float(self.per_prompt["metric_clean"].mean())

    @property
    def metric_ablated(self) -> float:
        return float(self.per_prompt["metric_ablated"].mean())

    @property
    def effect(self) -> float:
        """Ablated minus clean, so it is negative where the removed parts helped."""
        return self.metric_ablated - self.metric_clean

    @property
    def kl(self) -> float:
        """KL(model ‖ ablated), in nats."""
        return float(self.per_prompt["kl"].mean())

    @property
    def agreement(self) -> float:
        """The share of scored positions at which the model's top token stays on top."""
        return float(self.per_prompt["agreement"].mean())

    def frame(self) -> pd.DataFrame:
        """A row for each prompt. The top tokens are ids, predicted after its last token."""
        return self.per_prompt.drop(columns="agreement")

    def summary(self) -> pd.DataFrame:
        """Each quantity's mean over `n` prompts, with its 95% bootstrap interval."""
        table = self.per_prompt.assign(effect=lambda t: t["metric_ablated"] - t["metric_clean"])
        names = ["metric_clean", "metric_ablated", "effect", "kl", "agreement"]
        return pd.DataFrame({"quantity": names}).join(summarise(table[names].T))

    def chart(self) -> Chart:
        from circuits.charts.ablation import before_and_after

        return before_and_after(self.per_prompt, self.settings["metric"])

    def _shown(self) -> pd.DataFrame:
        return self.summary()


@verb
def ablate(
    model: ModelLike,
    remove: Any = (),
    task: TaskLike = "induction",
    *,
    keep: CircuitLike = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Ablated:
    """Runs a task with some nodes and edges removed together, or with only a circuit kept.

    A node's output is replaced for everything downstream, and an edge's in that one input. Path
    patching is the removal of the edges from a writer to each of its readers.

    Args:
        model: A loaded model, or anything that `load` takes.
        remove: Nodes (`L9H9`, `MLP0`, `embed`) and edges (`L8H6:L9H9:Q`, `L9H9:logits`). Each may
            end in `@POSITION`, the name of the position at which the writer's output is replaced.
        task: A task, or anything that `make_task` takes.
        keep: A circuit: a graph or its file, the result of `discover`, or a list of edges. Every
            other edge is ablated, and so is anything in `remove`.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces a part, in place of the task's own.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    removed = parse_parts(() if remove is None else remove)
    model = load(model)
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    removed, kept = [experiment.check(part) for part in removed], _kept(experiment, keep)
    columns = measure_removal(experiment, removed, kept, _compare)
    table = pd.DataFrame({"prompt": prompt_texts(model, experiment.task)})
    for name, values in columns.items():
        table[name] = (values.double() if values.is_floating_point() else values).numpy()
    names, size = tuple(map(str, removed)), None if kept is None else len(kept)
    notes = warn_of_leak(experiment)
    return Ablated(model.name, model.fingerprint, names, size, experiment.record(), table, notes)


@verb
def generate(
    model: ModelLike,
    prompt: TaskLike,
    *,
    remove: Any = (),
    keep: CircuitLike = None,
    tokens: int = 20,
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> str | list[str]:
    """The text that follows a prompt, top token by top token, with parts removed or a circuit kept.

    It gives the new text alone: a string for a string, and otherwise one for each prompt. New
    tokens are at the position `END`, and a corrupt pair is followed by the same ones.

    Args:
        model: A loaded model, or anything that `load` takes.
        prompt: A text, a task, or anything else that `make_task` takes.
        remove: Nodes and edges, as for `ablate`.
        keep: A circuit, as for `ablate`.
        tokens: The most new tokens, up to 256. A text also ends at the tokenizer's end token.
        ablation: `resample` where there are pairs, `mean` with a reference, and otherwise `zero`:
            the mean of a single prompt would carry much of what it is meant to remove.
        reference: The prompts whose mean replaces a part.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    check_count("The number of new tokens", tokens, 1, MAX_GENERATED)
    removed = parse_parts(() if remove is None else remove)
    model = load(model)
    task = make_task(model, [prompt] if isinstance(prompt, str) else prompt, seed=seed, bos=bos)
    if ablation is None and reference is None and task.corrupt is None:
        ablation = "zero"
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    removed, kept = [experiment.check(part) for part in removed], _kept(experiment, keep)
    _continued(task, [[0] * (tokens - 1)] * len(task)).check_fits(model)
    end = getattr(model.vocabulary.tokenizer, "eos_token_id", None)
    written: list[list[int]] = [[] for _ in task.clean]
    for _ in track(range(tokens), "Generating"):
        experiment.task = _continued(task, written)
        found = measure_removal(experiment, removed, kept, _next_token)["token"].tolist()
        written = [[*ids, token] for ids, token in zip(written, found, strict=True)]
        if all(end in ids for ids in written):
            break
    texts = [
        _new_text(model.vocabulary.decode, before, ids[: ids.index(end)] if end in ids else ids)
        for before, ids in zip(task.clean, written, strict=True)
    ]
    return texts[0] if isinstance(prompt, str) else texts


def measure_removal(
    experiment: Experiment, removed: Sequence[Part], kept: Sequence[Part] | None, measure: Measure
) -> Columns:
    if kept is None:

        def work(run: BatchRun) -> Columns:
            clean = run.clean.resids[run.model.arch.n_layers]
            return measure(run.readout, run.layout, clean, run.ablate(run.sites(removed)).final())

        return experiment.measure(work, [part.writer for part in removed], window=True)
    full_graph = full_graph_of(experiment, any(part.at for part in (*kept, *removed)), last=True)
    circuit = full_graph.circuit(kept) & ~full_graph.circuit(removed)
    steps = route(experiment, full_graph, circuit)

    def run_circuit(each: CircuitBatch) -> Columns:
        return measure(each.readout, each.window, each.clean, each.run(steps, circuit).final())

    return by_prompt(map_circuit_batches(experiment, run_circuit, full_graph.positions, True))


def prompt_texts(model: Model, task: Task) -> list[str]:
    """Without the start token that was added."""
    start = tuple(model.vocabulary.start(task.start_token))
    return [model.vocabulary.decode(list(ids[ids[:1] == start :])) for ids in task.clean]


def _kept(experiment: Experiment, keep: CircuitLike) -> list[Part] | None:
    if keep is None:
        return None
    graph = as_graph(keep)
    check_same_model(graph, experiment.model.name, experiment.model.fingerprint)
    return [experiment.check(part) for part in circuit_parts(graph)]


def _compare(readout: Readout, layout: Layout, clean: Tensor, ablated: Tensor) -> Columns:
    batch = readout.batch
    both = torch.stack([readout.clean, layout.read(ablated, batch.read)])
    found = readout.measure(both, kl=True, agreement=True, clean_first=True)
    last = torch.stack([layout.read(x, batch.cells(batch.last_tokens)) for x in (clean, ablated)])
    top = readout.unembedding(last).argmax(-1)
    return {
        "metric_clean": found.metric[0],
        "metric_ablated": found.metric[1],
        "kl": found.kl[1],
        "top_clean": top[0],
        "top_ablated": top[1],
        "agreement": found.agreement[1],
    }


def _continued(task: Task, written: list[list[int]]) -> Task:
    """The text so far stands as the start of an answer, whose last token is yet to be chosen."""
    answers = tuple(((*ids, 0),) for ids in written)
    return replace(task, answers=answers, wrong=None, metric="log-probability", function=None)


def _next_token(readout: Readout, layout: Layout, _: Tensor, ablated: Tensor) -> Columns:
    batch = readout.batch
    ends = torch.arange(len(batch), device=batch.device), batch.lengths - 1
    return {"token": readout.unembedding(layout.read(ablated, ends)).argmax(-1)}


def _new_text(decode: Callable[[list[int]], str], prompt: Sequence[int], new: list[int]) -> str:
    """Decoded after its prompt, since some tokenizers drop the space that begins a text."""
    whole, before = decode([*prompt, *new]), decode(list(prompt))
    return whole.removeprefix(before) if whole.startswith(before) else decode(new)
