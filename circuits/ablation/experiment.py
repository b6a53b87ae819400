"""An experiment: a model, a task, and what replaces an ablated part. Every ablation starts here."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.ablation.batch_run import BatchRun
from circuits.ablation.edits import Edit
from circuits.ablation.replacements import Means, paired_outputs
from circuits.ablation.workers import on_workers
from circuits.core.errors import InputError, check_choice
from circuits.core.parts import Node, Part
from circuits.core.verdicts import ABLATIONS, Ablation, Cutoffs
from circuits.engine.layouts import Layout, Whole, Window
from circuits.engine.loop import LayerState, forward
from circuits.engine.outputs import Outputs
from circuits.engine.plan import Plan
from circuits.graph.experiments import ExperimentKey
from circuits.models.model import Model, precision_record
from circuits.scores.scoring import identity
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.positions import find_position
from circuits.tasks.readout import Readout
from circuits.tasks.task import CORRUPT, Task

K = TypeVar("K")
T = TypeVar("T")
Narrowing = bool | Sequence[Edit]
"""Whether to run only a window of tokens: those that the ablation can change, or these edits."""

_WORTH_A_WINDOW = 0.8  # of a batch's padded tokens
ENOUGH_PROMPTS = 8  # for no one prompt to be much of their mean


class LeakWarning(UserWarning):
    """The mean that replaces a part comes from one text, or from only a few prompts."""


def choose_ablation(task: Task, ablation: str | None, reference: object = None) -> Ablation:
    """The default is `resample` where the task has pairs and there is no reference, else `mean`."""
    if ablation is None:
        return "mean" if task.corrupt is None or reference is not None else "resample"
    check_choice("ablation", ablation, ABLATIONS)
    if ablation == "resample" and task.corrupt is None:
        raise InputError(
            f"The task {task.name} has no corrupt prompts to resample from. "
            "Give each prompt one, or use the ablation mean or zero."
        )
    if reference is not None and ablation != "mean":
        raise InputError(
            f"Reference prompts give the mean that replaces a part, so {ablation} ablation has no "
            "use for them. Use the ablation mean, or leave them out."
        )
    return cast(Ablation, ablation)


class Experiment:
    def __init__(
        self,
        model: Model,
        task: Task,
        ablation: str | None = None,
        reference: Task | None = None,
        means: Means | None = None,
    ) -> None:
        """`means` are those of a larger task that this one is part of."""
        self.model, self.task, self.reference = model, task, reference
        self.ablation = choose_ablation(task, ablation, reference)
        task.check_fits(model)
        self.means = means or Means(task, task if reference is None else reference)
        self._position = cache(partial(find_position, task))
        self._with_donor = cache(task.with_donor)

    @classmethod
    def of(
        cls,
        model: Model,
        task: TaskLike,
        ablation: str | None = None,
        reference: TaskLike = None,
        seed: int = 0,
        bos: bool = True,
    ) -> "Experiment":
        """From whatever names the task and the reference prompts."""
        made = make_task(model, task, seed=seed, bos=bos)
        if reference is not None:  # only its prompts are used
            reference = make_task(model, reference, seed=seed, bos=bos, metric="next-token")
        return cls(model, made, ablation, reference)

    @classmethod
    def for_edits(
        cls,
        model: Model,
        task: TaskLike,
        edits: Sequence[Edit],
        ablation: str | None = None,
        reference: TaskLike = None,
        seed: int = 0,
        bos: bool = True,
    ) -> "Experiment":
        """Unless one is named, its ablation is that which some edit needs, or else the cheapest."""
        sources = {str(edit.source).strip().lower() for edit in edits}
        if ablation is None and reference is not None and "mean" not in sources:
            raise InputError(
                "Reference prompts give the mean that replaces a part, and no part is set to its "
                "mean. Leave them out."
            )
        needed = next((name for name in ("mean", "resample") if name in sources), "zero")
        return cls.of(model, task, ablation or needed, reference, seed, bos)

    def on(self, task: Task) -> "Experiment":
        """The same ablation on some of its prompts. A mean is still that of all of them."""
        return Experiment(self.model, task, self.ablation, self.reference, self.means)

    def record(self) -> dict[str, Any]:
        """What a result stores, to say which experiment it came from."""
        record = self.task.record() | {"ablation": self.ablation} | precision_record(self.model)
        if self.reference is not None:
            record |= {"reference": self.reference.name, "reference_digest": self.reference.digest}
        return record

    def verdict_record(self, position: str | None, scope: str, cutoffs: Cutoffs) -> dict[str, Any]:
        at = {} if position is None else {"position": position}
        return self.record() | at | {"scope": scope, "cutoffs": asdict(cutoffs)}

    def cache_key(self, position: str | None = None) -> list[Any]:
        """All that its results depend on."""
        key = ExperimentKey.of(self.record() | {"position": position})
        averaged = self.means.prompts.digest if self.ablation == "mean" else None
        return ["ablation", identity(self.model), key, averaged]

    def check(self, part: Part) -> Part:
        """The part, if the model has it, with its position spelt as the task spells it."""
        self.model.check_part(part.what)
        return part if part.at is None else part._replace(at=self._position(part.at))

    def check_edit(self, edit: Edit) -> Edit:
        """The same for an edit, whose source the task must have, and whose tensors must fit."""
        source = edit.source
        if source is not None:
            source = self._source(edit.part, source)
        if source not in (None, "zero", "mean"):
            self.pairs(source).check_fits(self.model)
        sizes = self.model.arch.d_model, len(self.task)
        return edit.checked(self.check(edit.part), source, *sizes)

    def _source(self, part: Part, name: str) -> str:
        plain, variables = name.strip().lower(), self.task.variable_names
        if plain not in ABLATIONS:
            if plain not in (*map(str.lower, variables), CORRUPT):
                raise InputError(
                    f"{part} cannot be set to {name!r}, which is neither an ablation nor a "
                    f"variable of {self.task.name}. Give a tensor, or one of: "
                    f"{', '.join([*ABLATIONS, *variables])}."
                )
            return self.task.find_variable(name)
        if plain in map(str.lower, variables):
            raise InputError(f"{name!r} is both an ablation and a variable. Rename the variable.")
        return choose_ablation(self.task, plain)

    def warn_of_leak(self, edits: Sequence[Edit] | None = None) -> tuple[str, ...]:
        """A mean over the very prompts that it is tested on still holds what a part wrote on them.

        A verb calls this, for its ablation or for these edits, and puts the warning in its notes.
        """
        sources = [self.ablation] if edits is None else [edit.source for edit in edits]
        own_mean = "mean" in sources and self.reference is None
        if not own_mean or (count := len(set(self.means.prompts.clean))) >= ENOUGH_PROMPTS:
            return ()
        source = "this text alone" if count == 1 else f"only these {count} prompts"
        note = (
            f"The mean that replaces a part comes from {source}, so it leaks what the part wrote "
            "about the answer, and can hide or reverse its effect. Give reference prompts, such as "
            "the built-in task text, or use the ablation zero."
        )
        warnings.warn(note, LeakWarning, stacklevel=5)
        return (note,)

    def removal(self, parts: Iterable[Part]) -> list[Edit]:
        """The edits that ablate these parts."""
        return [Edit(self.check(part), to=self.ablation) for part in parts]

    def pairs(self, source: str) -> Task:
        """The task, with the prompts that `resample` or a variable takes outputs from as pairs."""
        return self.task if source == "resample" else self._with_donor(source)

    def measure(
        self,
        work: Callable[[BatchRun], Columns],
        writers: Collection[Node],
        window: Narrowing = False,
        workers: Executor | None = None,
    ) -> Columns:
        """`map`'s measurements, on the CPU and in the order of the task's prompts."""
        return by_prompt(self.map(work, writers, window, workers))

    def map(
        self,
        work: Callable[[BatchRun], T],
        writers: Collection[Node],
        window: Narrowing = False,
        workers: Executor | None = None,
    ) -> Iterator[tuple[Batch, T]]:
        """Each batch, with what `work` found on its run.

        `writers` are the nodes whose outputs it may replace. With `window`, only the tokens that
        can change are run again, where that saves enough; `work` then cannot read patterns. For
        `workers` it must be picklable, and give tensors on the CPU.
        """

        def here(batch: Batch, plan: Plan) -> T:
            return work(self.start(plan, batch, writers, window))

        def there(batches: list[Batch], plan: Plan) -> Iterator[T]:
            assert workers is not None
            jobs = [partial(_on_rows, work, writers, window, plan, each.rows) for each in batches]
            return on_workers(workers, self, jobs)

        elsewhere = None if workers is None else there
        return map_batches(
            self.model, self.task, here, patterns=window is False, elsewhere=elsewhere
        )

    def recipe(self) -> Callable[[Model], "Experiment"]:
        """What makes this experiment again in another process, from its own copy of the model."""
        how: dict[str, Any] = {"ablation": self.ablation, "reference": self.reference}
        means = Means(self.means.task, self.means.prompts)
        return partial(Experiment, task=self.task, means=means, **how)

    def start(
        self, plan: Plan, batch: Batch, writers: Collection[Node], window: Narrowing
    ) -> BatchRun:
        if window is False:
            return self.prepare(plan, batch, writers)
        inside = self.window(batch, True, None if window is True else window)
        small = inside.sum() < _WORTH_A_WINDOW * inside.numel()
        return self.prepare(plan, batch, writers, Window(inside) if small else None)

    def window(
        self, batch: Batch, last: bool = False, edits: Sequence[Edit] | None = None
    ) -> Bool[Tensor, "sequence pos"]:
        """The tokens that these edits, or the ablation of any part, can change."""
        starts = {"zero": 0, "mean": 1, "resample": None}
        if edits is None:
            return batch.window(starts[self.ablation], last)
        changed = torch.zeros_like(batch.real)
        for edit in {(edit.source, edit.part.at): edit for edit in edits}.values():
            source = edit.source or "zero"
            pair = batch if source in starts else batch.paired(self.pairs(source))
            changed |= edit.tokens(batch) & pair.window(starts.get(source), last)
        return batch.window(batch.tokens.shape[1], last) | (
            (changed.cumsum(1) > 0) & batch.window(0, last)
        )

    def prepare(
        self, plan: Plan, batch: Batch, writers: Collection[Node], window: Window | None = None
    ) -> BatchRun:
        return self.prepare_each(plan, batch, writers, [window])[0]

    def prepare_from(
        self,
        plan: Plan,
        batch: Batch,
        writers: Collection[Node],
        edits: Mapping[K, Sequence[Edit]],
    ) -> dict[K, BatchRun]:
        """For each set of edits, a run of only the tokens that they can change."""
        windows = [Window(self.window(batch, False, own)) for own in edits.values()]
        return dict(zip(edits, self.prepare_each(plan, batch, writers, windows), strict=True))

    def prepare_each(
        self, plan: Plan, batch: Batch, writers: Collection[Node], windows: Sequence[Window | None]
    ) -> list[BatchRun]:
        """For each window, or for whole prompts. They share the clean run and each pair's run."""
        network, writers = self.model.network, frozenset(writers)
        whole = Whole(torch.arange(batch.tokens.shape[1], device=batch.device))
        kept = [(whole if window is None else window, Outputs()) for window in windows]
        count = self.means.prepare(self.model, batch, writers) if self.ablation == "mean" else None

        def capture(state: LayerState) -> None:
            for layout, clean in kept:
                clean.resids[state.layer] = layout.select(state.resid)
                clean.add(state, writers, layout)
                if isinstance(layout, Window):
                    layout.remember(state.layer, state.heads.qkv)
            if count is not None:
                count(state)

        def paired(source: str, layout: Layout = whole) -> Outputs:
            pair = batch if source == "resample" else batch.paired(self.pairs(source))
            return paired_outputs(network, pair, writers, layout)

        def values(layout: Layout, clean: Outputs, source: str) -> Outputs:
            if source == "zero":
                return clean.map(_zero, _zero)
            if source == "mean":
                self.means.take(self.model, writers)
                return self.means.at(batch, layout)
            if len(kept) == 1:
                return paired(source, layout)
            return shared(source).map(layout.select, layout.select_heads)

        final, shared, runs = forward(network, batch.tokens, capture).resid, cache(paired), []
        readout = Readout(batch, network.unembedding, final[batch.read])
        for layout, clean in kept:
            clean.resids[network.n_layers] = layout.select(final)
            where = layout.select(batch.after_first if self.ablation == "mean" else batch.real)
            given, find = (self.model, plan, batch, layout, clean), partial(values, layout, clean)
            runs.append(BatchRun(*given, find(self.ablation), where, readout, self.ablation, find))
        return runs


def _on_rows(
    work: Callable[[BatchRun], T],
    writers: Collection[Node],
    window: Narrowing,
    plan: Plan,
    rows: Sequence[int],
    experiment: Experiment,
) -> T:
    """One batch's work, on a worker's own device."""
    device = experiment.model.device
    batch, plan = Batch(experiment.task, rows, device), replace(plan, device=device)
    return work(experiment.start(plan, batch, writers, window))


def _zero(x: Tensor) -> Tensor:
    return x.new_zeros(()).expand_as(x)
