"""An experiment: a model, a task, and what replaces an ablated part. Every ablation starts here."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.ablation.means import Means
from circuits.ablation.workers import on_workers
from circuits.core.errors import InputError, check_choice
from circuits.core.parts import Node, Part
from circuits.core.progress import track
from circuits.core.verdicts import ABLATIONS, Ablation, Cutoffs
from circuits.engine.layouts import Layout, Whole, Window
from circuits.engine.loop import Capture, Fetched, LayerState, Pass, forward, run
from circuits.engine.plan import Plan
from circuits.engine.replacement import AblatedPass, Outputs, Site, first_layer
from circuits.graph.experiments import ExperimentKey
from circuits.models.model import Model, precision_record
from circuits.scores.scoring import identity
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.positions import find_position
from circuits.tasks.readout import Final, Readout
from circuits.tasks.task import Task

Sites = Mapping[Site, Tensor]
"""What is replaced in one run, each at the tokens of its mask."""
T = TypeVar("T")

_WORTH_A_WINDOW = 0.8  # of a batch's padded tokens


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


@dataclass(frozen=True)
class BatchRun:
    """One batch's clean run, and what would replace each node's output in it."""

    model: Model
    plan: Plan
    batch: Batch
    layout: Layout
    clean: Outputs
    replacement: Outputs
    where: Tensor  # the tokens at which the ablation applies
    readout: Readout

    def mask(self, position: str | None = None) -> Tensor:
        return self.where & self.layout.select(self.batch.at(position))

    def sites(self, parts: Iterable[Part]) -> Sites:
        masks: dict[Site, Tensor] = {}
        for what, position in parts:
            masks[what] = self.mask(position) | masks.get(what, False)
        return masks

    def ablate(self, sites: Sites, stop: int | None = None, capture: Capture | None = None) -> Pass:
        """A finished run in which all of `sites` are replaced together."""
        done = self._begin(sites, stop, capture)
        run(self.model.network, [done])
        return done

    def _begin(self, sites: Sites, stop: int | None = None, capture: Capture | None = None) -> Pass:
        given = self.model.network, self.layout, self.clean, self.replacement
        return AblatedPass(*given, sites, stop, capture)

    def read(self, final: Tensor) -> Final:
        return self.layout.read(final, self.batch.read)

    def metric(self, final: Tensor) -> Tensor:
        return self.readout.metric(self.read(final))

    def ablate_each(
        self, runs: Sequence[Sites], measure: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """A measure of each run's last output, by default the metric, with the runs' axis first.

        Runs that first differ in the same layer go side by side, and share all that they can.
        """
        by_layer, depth = defaultdict(list), self.model.arch.n_layers
        for index, sites in enumerate(runs):
            by_layer[min(first_layer(site, depth) for site in sites)].append(index)
        size = self.plan.runs_at_once(self.where.numel())
        groups = [
            each[at : at + size] for each in by_layer.values() for at in range(0, len(each), size)
        ]
        nowhere = torch.zeros_like(self.where)

        def together(group: list[int]) -> Pass:
            used = dict.fromkeys(site for index in group for site in runs[index])
            return self._begin(
                {site: torch.stack([runs[i].get(site, nowhere) for i in group]) for site in used}
            )

        # A layer that has to be fetched is fetched once for many groups.
        fetched = isinstance(self.model.network.blocks, Fetched)
        step = max(1, fetched * self.plan.runs_in_flight(self.where.numel()) // size)
        results: dict[int, Tensor] = {}
        for first in track(range(0, len(groups), step), "Running ablations"):
            passes = [together(group) for group in groups[first : first + step]]
            run(self.model.network, passes)
            for group, done in zip(groups[first:], passes, strict=False):
                results |= dict(zip(group, (measure or self.metric)(done.final()), strict=True))
        return torch.stack([results[index] for index in range(len(runs))])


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
        self.model.full_graph.check(part.what)
        return part if part.at is None else part._replace(at=self._position(part.at))

    def measure(
        self,
        work: Callable[[BatchRun], Columns],
        writers: Collection[Node],
        window: bool = False,
        workers: Executor | None = None,
    ) -> Columns:
        """`map`'s measurements, on the CPU and in the order of the task's prompts."""
        return by_prompt(self.map(work, writers, window, workers))

    def map(
        self,
        work: Callable[[BatchRun], T],
        writers: Collection[Node],
        window: bool = False,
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
        return map_batches(self.model, self.task, here, patterns=not window, elsewhere=elsewhere)

    def recipe(self) -> Callable[[Model], "Experiment"]:
        """What makes this experiment again in another process, from its own copy of the model."""
        how: dict[str, Any] = {"ablation": self.ablation, "reference": self.reference}
        means = Means(self.means.task, self.means.prompts)
        return partial(Experiment, task=self.task, means=means, **how)

    def start(self, plan: Plan, batch: Batch, writers: Collection[Node], window: bool) -> BatchRun:
        inside = self.window(batch, last=True) if window else None
        small = inside is not None and inside.sum() < _WORTH_A_WINDOW * inside.numel()
        return self.prepare(
            plan, batch, writers, Window(inside) if inside is not None and small else None
        )

    def window(self, batch: Batch, last: bool = False) -> Bool[Tensor, "sequence pos"]:
        return batch.window({"zero": 0, "mean": 1, "resample": None}[self.ablation], last)

    def prepare(
        self,
        plan: Plan,
        batch: Batch,
        writers: Collection[Node],
        window: Window | None = None,
        streams: bool = False,
    ) -> BatchRun:
        """`streams` also keeps the pair's residual stream, and allows a window to start late."""
        network, writers = self.model.network, frozenset(writers)
        positions = torch.arange(batch.tokens.shape[1], device=batch.device)
        layout = Whole(positions) if window is None else window
        clean, count = Outputs(), None
        if self.ablation == "mean":
            count = self.means.prepare(self.model, batch, writers)

        def capture(state: LayerState) -> None:
            clean.resids[state.layer] = layout.select(state.resid)
            clean.add(state, writers, layout)
            if window is not None:
                window.remember(state.layer, state.heads.qkv)
            if count is not None:
                count(state)

        final = forward(network, batch.tokens, capture).resid
        clean.resids[network.n_layers] = layout.select(final)
        where = batch.after_first if self.ablation == "mean" else batch.real
        if self.ablation == "resample":
            replacement = self._resampled(batch, writers, layout, streams)
        elif self.ablation == "mean":
            replacement = self.means.at(batch, layout)
        else:
            replacement = clean.map(_zero, _zero)
        readout = Readout(batch, network.unembedding, final[batch.read])
        return BatchRun(
            self.model, plan, batch, layout, clean, replacement, layout.select(where), readout
        )

    def _resampled(
        self, batch: Batch, writers: frozenset[Node], layout: Layout, streams: bool
    ) -> Outputs:
        """Each pair runs as it is, and is then lined up with its prompt."""
        assert batch.corrupt is not None
        network, lined_up = self.model.network, batch.lined_up
        embed = network.embedding(batch.corrupt)
        whole = streams or lined_up is not None
        embed, own = (embed, None) if whole else (layout.select(embed), layout)
        pair = Outputs({0: embed})

        def capture(state: LayerState) -> None:
            pair.add(state, writers, None)
            if streams:
                pair.resids[state.layer] = state.resid

        stop = None if streams else 1 + max((node.layer for node in writers), default=-1)
        run(network, [Pass(embed, own, stop=stop, capture=capture)])
        if lined_up is None:
            return pair.map(layout.select, layout.select_heads) if whole else pair
        rows = torch.arange(len(lined_up), device=lined_up.device)[:, None]
        return pair.map(
            lambda x: layout.select(x[rows, lined_up]),
            lambda x: layout.select_heads(x[rows, :, lined_up].transpose(1, 2)),
        )


def _on_rows(
    work: Callable[[BatchRun], T],
    writers: Collection[Node],
    window: bool,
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
