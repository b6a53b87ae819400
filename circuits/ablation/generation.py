"""`generate`: the text that follows a prompt, with parts edited or only a circuit kept.

Each step runs only the newest tokens. Earlier keys and values are kept as the edits left them, and
so are those of any paired prompt, which is followed by the same new tokens.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.ablation.circuit import (
    KeptCircuit,
    check_can_run_circuits,
    fully_ablated,
    run_circuit,
)
from circuits.ablation.edits import Edit, parse_edits
from circuits.ablation.experiment import Experiment
from circuits.ablation.removal import kept_circuit
from circuits.ablation.replacements import run_pair
from circuits.core.devices import verb, wide
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node, parse_parts
from circuits.core.progress import Progress, portion, silent, track
from circuits.engine.edits import EditedPass
from circuits.engine.layouts import Continuation, KeptKeys
from circuits.engine.loop import run
from circuits.engine.outputs import Outputs
from circuits.engine.plan import Plan
from circuits.graph.circuit_graphs import CircuitLike
from circuits.models.loading import ModelLike, load
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.batching import Batch, by_prompt, map_batches
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.task import Task

MAX_GENERATED = 256

Step = Callable[[Batch, Continuation, Tensor, Callable[[str], Outputs]], Tensor]
"""From the newest tokens' embeddings, and what may replace a part, to the last layer's output."""


@verb
def generate(
    model: ModelLike,
    prompt: TaskLike,
    *,
    remove: Any = (),
    keep: CircuitLike = None,
    edits: Any = (),
    tokens: int = 20,
    temperature: float = 0.0,
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> str | list[str]:
    """The text that follows a prompt, with parts removed or edited, or with only a circuit.

    It gives the new text alone: a string for a string, and otherwise one for each prompt. New
    tokens are at the position `END`, and a corrupt pair or a donor is followed by the same ones.

    Args:
        model: A loaded model, or anything that `load` takes.
        prompt: A text, a task, or anything else that `make_task` takes.
        remove: Nodes and edges, as for `ablate`.
        keep: A circuit, as for `ablate`.
        edits: One `Edit` or several, as for `intervene`. They are made after any removal.
        tokens: The most new tokens, up to 256. A text also ends at any of the model's end tokens.
        temperature: 0 takes the top token each time. Above that, tokens are sampled.
        ablation: For `remove` and `keep`: `resample` where there are pairs, `mean` with a
            reference, and otherwise `zero`, since the mean of a single prompt would carry much of
            what it is meant to remove.
        reference: The prompts whose mean replaces a part.
        seed: Draws the sampled tokens, and a built-in task's prompts.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    check_count("The number of new tokens", tokens, 1, MAX_GENERATED)
    check_count("The seed", seed, 0)
    if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise InputError(f"The temperature must be a number of 0 or more, not {temperature!r}.")
    removed, edits = parse_parts(() if remove is None else remove), parse_edits(edits)
    if edits and keep is not None:
        raise InputError("Edits are made in the whole model. Leave out either keep or the edits.")
    model = load(model)
    task = make_task(model, [prompt] if isinstance(prompt, str) else prompt, seed=seed, bos=bos)
    if ablation is None and reference is None and task.corrupt is None:
        ablation = "zero"
    experiment = Experiment.of(model, task, ablation, reference, seed, bos)
    longer = experiment.on(_with_room(task, tokens))
    edits = longer.removal(removed) + [longer.check_edit(edit) for edit in edits]
    experiment.warn_of_leak(edits if keep is None else None)
    if keep is None:
        step: Step = partial(_edited_step, longer, edits)
        writers, names = frozenset(edit.part.writer for edit in edits), None
    else:
        kept = kept_circuit(experiment, keep, [edit.part for edit in edits])
        check_can_run_circuits(longer, model.plan(longer.task.longest).circuit_bytes * task.longest)
        step = partial(_circuit_step, longer, kept)
        writers, names = frozenset(model.full_graph.writers), kept.full_graph.positions
    choose = partial(_choose, task.row_seeds(seed) if temperature else [], temperature, tokens)

    def write(batch: Batch, _: Plan) -> dict[str, Tensor]:
        return {"new": _continue(longer, batch, tokens, step, writers, names, choose(batch)).T}

    def fit(plan: Plan) -> int:  # few tokens are run at once, so only memory limits a batch
        return plan.budget // 2 // (plan.token_bytes if keep is None else plan.circuit_bytes)

    written = by_prompt(map_batches(model, longer.task, write, tokens=fit, patterns=False))["new"]
    pairs = zip(task.clean, written.T.tolist(), strict=True)
    texts = [_new_text(model.vocabulary, before, new) for before, new in pairs]
    return texts[0] if isinstance(prompt, str) else texts


class _Sequences:
    """Prompts that grow by a token at each step."""

    def __init__(self, tokens: Int[Tensor, "prompt pos"], prompts: Sequence[Sequence[int]]) -> None:
        self.tokens, self._kept = tokens.clone(), KeptKeys()
        self._rows = torch.arange(len(tokens), device=tokens.device)
        self._ends = tokens.new_tensor([len(ids) for ids in prompts])
        self._starts = torch.zeros_like(self._ends)

    def newest(self, groups: Tensor | None = None) -> Continuation:
        at = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        inside = (at >= self._starts[:, None]) & (at < self._ends[:, None])
        return Continuation(inside, groups, self._kept)

    @property
    def last(self) -> tuple[Tensor, Tensor]:
        return self._rows, self._ends - 1

    def append(self, tokens: Int[Tensor, "prompt"]) -> None:
        self.tokens[self._rows, self._ends] = tokens
        self._starts, self._ends = self._ends, self._ends + 1


def _continue(
    experiment: Experiment,
    batch: Batch,
    count: int,
    step: Step,
    writers: frozenset[Node],
    names: Sequence[str] | None,
    choose: Callable[[int, Tensor], Tensor],
) -> Int[Tensor, "prompt step"]:
    model, network = experiment.model, experiment.model.network
    own, groups = _Sequences(batch.tokens, batch.task.clean), names and batch.name_indices(names)
    pairs: dict[str, tuple[Batch, _Sequences]] = {}

    def embed(sequences: _Sequences, layout: Continuation) -> Tensor:
        return network.embedding(layout.select(sequences.tokens), layout.positions)

    def values(layout: Continuation, source: str) -> Outputs:
        if source == "zero":
            return _zeros(experiment)
        if source == "mean":
            experiment.means.take(model, writers)
            return experiment.means.at(batch, layout)
        if source not in pairs:
            pair = batch.paired(experiment.pairs(source))
            pairs[source] = pair, _Sequences(pair.corrupt, pair.task.corrupt)  # type: ignore[arg-type]
        pair, sequences = pairs[source]
        theirs, lined = sequences.newest(), pair.lined_up
        at = layout.positions if lined is None else layout.select(lined)
        index = theirs.index_of((layout.prompts, at))
        outputs = run_pair(network, embed(sequences, theirs), theirs, writers)
        return outputs.map(lambda x: x[index], lambda x: x[:, index])

    ends = batch.tokens.new_tensor(sorted(model.vocabulary.end_tokens))
    new = batch.tokens.new_zeros(len(batch), count)
    for number in track(range(count), "Generating"):
        if number:
            for sequences in (own, *(each for _, each in pairs.values())):
                sequences.append(new[:, number - 1])
        layout = own.newest(groups)  # type: ignore[arg-type]
        with portion(0, 0):
            final = step(batch, layout, embed(own, layout), cache(partial(values, layout)))
        new[:, number] = choose(number, network.unembedding(layout.read(final, own.last)))
        if torch.isin(new[:, : number + 1], ends).any(1).all():
            break
    return new


def _edited_step(
    experiment: Experiment,
    edits: Sequence[Edit],
    batch: Batch,
    layout: Continuation,
    embed: Tensor,
    values: Callable[[str], Outputs],
) -> Tensor:
    network, placed = experiment.model.network, [x.placed(batch, layout, values) for x in edits]
    done = EditedPass(network, layout, Outputs({0: embed}), placed, start=0)
    run(network, [done])
    return done.final()


def _circuit_step(
    experiment: Experiment,
    kept: KeptCircuit,
    batch: Batch,
    layout: Continuation,
    embed: Tensor,
    values: Callable[[str], Outputs],
) -> Tensor:
    given = batch, layout, embed, values(experiment.ablation), kept.full_graph.unit
    empty = fully_ablated(experiment, *given)
    return run_circuit(experiment.model.network, kept.route, kept.circuit, empty).final()


def _zeros(experiment: Experiment) -> Outputs:
    """For every head and MLP, and the embedding, shaped as pooled means are."""
    arch = experiment.model.arch
    zero = torch.zeros((), device=experiment.model.device)
    stream, heads = zero.expand(1, arch.d_model), zero.expand(arch.n_heads, 1, arch.d_head)
    return Outputs({0: stream}, defaultdict(lambda: heads), defaultdict(lambda: stream))


def _choose(
    seeds: Sequence[int], temperature: float, count: int, batch: Batch
) -> Callable[[int, Float[Tensor, "prompt vocab"]], Int[Tensor, "prompt"]]:
    """Each prompt has draws of its own, whichever batch it is in and wherever in the task."""
    if not temperature:
        return lambda _, logits: logits.argmax(-1)
    generators = (torch.Generator().manual_seed(seeds[row]) for row in batch.rows)
    draws = torch.stack([torch.rand(count, generator=x, dtype=torch.float64) for x in generators])

    def sample(step: int, logits: Tensor) -> Tensor:
        scores = wide(logits - logits.amax(-1, keepdim=True))
        running = (scores / temperature).exp().cumsum(-1)
        cut = draws[:, step, None].to(running) * running[:, -1:]
        return torch.searchsorted(running, cut, right=True)[:, 0].to(logits.device)

    return sample


def _with_room(task: Task, count: int) -> Task:
    """The new tokens' places stand as an answer, so that they are named and lined up as one is."""
    answers = (((0,) * count,),) * len(task)
    return replace(task, answers=answers, wrong=None, metric="log-probability", function=None)


def _new_text(vocabulary: Vocabulary, prompt: Sequence[int], new: list[int]) -> str:
    """Decoded after its prompt, since some tokenizers drop the space that begins a text."""
    new = new[: next((i for i, token in enumerate(new) if token in vocabulary.end_tokens), None)]
    whole, before = vocabulary.decode([*prompt, *new]), vocabulary.decode(list(prompt))
    return whole.removeprefix(before) if whole.startswith(before) else vocabulary.decode(new)
