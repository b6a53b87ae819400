"""Inside a report's boxes of MLPs: what they write, and how few neurons hold their effect."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.batch_run import BatchRun
from circuits.ablation.circuit import full_graph_of, in_units
from circuits.ablation.edits import Edit
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import ComputationGraph
from circuits.core.errors import InputError
from circuits.core.parts import Node, Part
from circuits.core.progress import portion, track
from circuits.discovery.attribution import attribute
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import estimate
from circuits.engine.edits import PlacedEdit
from circuits.engine.plan import Plan
from circuits.explain.interchange import LEAST_KL
from circuits.explain.lens import lens
from circuits.graph.build import Graph, Record
from circuits.graph.figure import Figure
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.positions import position_names

TOKENS, LEAST_PROMPTS = 200, 8  # of each of the two samples
ENOUGH = 0.9
LEADING = 10
_POINTS = (0.5, 0.9)  # on the way from every node ablated to the whole model


def add_neurons(
    graph: Graph, whole: Experiment, test: Experiment, earlier: Graph | None = None
) -> None:
    """Gives each box with MLPs its `neurons`. Those that an `earlier` figure has too are copied.

    They are ranked by attribution on some of the other prompts, and tested on some of the `test`
    prompts, in the whole model.
    """
    about, boxes = graph.graph, []
    known = {} if earlier is None else dict(_with_mlps(earlier.graph))
    for mlps, group in _with_mlps(about):
        if "neurons" in known.get(mlps, {}):
            group["neurons"] = copy.deepcopy(known[mlps]["neurons"])
        else:
            boxes.append((mlps, group))
    if not boxes:
        return
    size, seed = max(LEAST_PROMPTS, TOKENS // whole.task.longest), about["seed"]
    others = whole.task.take(sorted(set(range(len(whole.task))) - set(about["test_rows"])))
    ranked, tested = (whole.on(task.sample(size, seed)) for task in (others, test.task))
    try:
        used = whole.on(whole.task.sample(about["selection"]["max_prompts"], seed))
        full_graph = in_units(whole, full_graph_of(used, by_position=True), "neuron")
    except InputError:  # a mixture of experts has no neurons to name
        return
    with portion(0, 0.4):
        sizes = attribute(Evaluator(ranked, full_graph), _POINTS, sampled=True).sizes()
    orders = [_Order.of(full_graph, sizes, mlps) for mlps, _ in boxes]
    with portion(0.4, 0.9):
        rounds = max(1, *(len(order.sizes) for order in orders)).bit_length()
        for _ in track(range(rounds), "Opening the MLPs"):
            _try_next(tested, orders)
    for order, (_, group) in zip(orders, boxes, strict=True):
        group["neurons"] = order.record() | {"prompts": len(tested.task)}
    with portion(0.9, 1):
        _add_writes(tested, boxes)


def _with_mlps(about: Record) -> list[tuple[tuple[Part, ...], Record]]:
    boxes = zip(Figure.of(about).boxes, about["groups"], strict=True)
    found = (
        (tuple(sorted(x for x in box.parts if x.writer.is_mlp)), group) for box, group in boxes
    )
    return [(mlps, group) for mlps, group in found if mlps]


@dataclass
class _Order:
    """The neurons of one box by attribution, and a search by halves for how many are enough."""

    mlps: Sequence[Part]
    ranks: Sequence[Tensor]  # of each MLP's neurons, among all the box's
    shares: Float[Tensor, "neuron"]  # of the attribution, the largest first
    kl: dict[int, float] = field(default_factory=dict)  # with only so many of them left

    @classmethod
    def of(cls, full_graph: ComputationGraph, sizes: Tensor, mlps: Sequence[Part]) -> "_Order":
        stages, names = {x.node: x.writers for x in full_graph.stages}, full_graph.positions or ()
        own = [sizes[names.index(part.at or ""), 0, stages[part.writer]] for part in mlps]
        ordered, order = torch.cat(own).sort(descending=True, stable=True)
        ranks = order.argsort().split([len(each) for each in own])
        return cls(mlps, ranks, ordered / ordered.sum().clamp(min=1e-30))

    @property
    def sizes(self) -> list[int]:
        return [2**power for power in range((len(self.shares) - 1).bit_length())]

    def enough(self) -> int:
        """The least size that was run and keeps 0.9 of the KL of removing them all."""
        keeping = (size for size, kl in self.kl.items() if kl <= (1 - ENOUGH) * self.kl[0])
        return min(keeping, default=len(self.shares))

    def next_sizes(self) -> list[int]:
        if not self.kl:
            return [0, *self.sizes[len(self.sizes) // 2 :][:1]]
        if self.kl[0] < LEAST_KL:  # which is too little to share out
            return []
        high = self.enough()
        low = max(size for size in self.kl if size < high)
        between = [size for size in self.sizes if low < size < high]
        return between[len(between) // 2 :][:1]

    def edits(self, run: BatchRun, size: int) -> list[PlacedEdit]:
        gone = ((ranks >= size).float().to(run.batch.device) for ranks in self.ranks)
        whole = run.ablations(run.sites(self.mlps))
        return [edit._replace(neurons=own) for edit, own in zip(whole, gone, strict=True)]

    def record(self) -> Record:
        names = {
            int(ranks[index]): str(Node.neuron(part.writer.layer, index))
            for part, ranks in zip(self.mlps, self.ranks, strict=True)
            for index in (ranks < LEADING).nonzero()[:, 0].tolist()
        }
        leading = [{"name": names[n], "share": float(self.shares[n])} for n in sorted(names)]
        record = {"n": len(self.shares), "kl": self.kl[0], "leading": leading}
        if self.kl[0] < LEAST_KL:
            return record | {"enough": None, "kept": None}
        enough = self.enough()
        return record | {"enough": enough, "kept": 1 - self.kl.get(enough, 0) / self.kl[0]}


def _try_next(tested: Experiment, orders: Sequence[_Order]) -> None:
    """Runs the whole model with each box cut to its next size, in one pass over the prompts."""
    if not (runs := [(order, size) for order in orders for size in order.next_sizes()]):
        return
    starts = {order.mlps[0].at: [Edit(order.mlps[0], to=tested.ablation)] for order, _ in runs}
    writers = {Node.neuron(part.writer.layer, 0) for order, _ in runs for part in order.mlps}

    def work(batch: Batch, plan: Plan) -> Columns:
        ready, reads = tested.prepare_from(plan, batch, writers, starts), []
        for order, size in track(runs):
            run = ready[order.mlps[0].at]
            reads.append(run.read(run.edit(order.edits(run, size)).final()))
        return {"kl": run.readout.measure(torch.stack(reads), kl=True).kl}

    def tokens(plan: Plan) -> int:  # each position keeps its own part of the clean run
        return replace(plan, budget=plan.budget // len(starts)).batch_tokens

    found = by_prompt(map_batches(tested.model, tested.task, work, tokens=tokens, patterns=False))
    for (order, size), kl in zip(runs, found["kl"].double().mean(-1).tolist(), strict=True):
        order.kl[size] = kl


def _add_writes(sample: Experiment, boxes: list[tuple[tuple[Part, ...], Record]]) -> None:
    """The MLPs' summed output, read as the logit of each prompt's own words."""
    task, present = sample.task, set(position_names(sample.task))
    parts = [part for mlps, _ in boxes for part in mlps if part.at in present]
    found = lens(sample.model, parts, task) if parts else None
    for mlps, group in boxes:
        group["neurons"]["writes"] = {}
        if found is not None and mlps[0].at in present:
            logits = torch.stack([found.logits[found.parts.index(str(x))] for x in mlps]).sum(0)
            words = zip(found.words, logits, strict=True)
            own = {word: estimate(x, task) for word, x in words if not x.isnan().all()}
            group["neurons"]["writes"] = own
