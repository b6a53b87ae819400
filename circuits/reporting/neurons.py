"""Inside a report's boxes of MLPs: what they write, and how few neurons hold their effect."""

import copy
from bisect import bisect_left
from collections.abc import Sequence

import torch

from circuits.ablation.circuit import full_graph_of, in_units
from circuits.ablation.experiment import Experiment
from circuits.core.errors import InputError
from circuits.core.parts import Node, Part
from circuits.core.progress import portion, track
from circuits.discovery.attribution import Attribution, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.metrics import estimate
from circuits.discovery.ranking import as_circuit
from circuits.explain.interchange import LEAST_KL
from circuits.explain.lens import lens
from circuits.graph.build import Graph, Record
from circuits.graph.figure import Figure
from circuits.tasks.positions import position_names

TOKENS, LEAST_PROMPTS = 250, 8  # of each of the two samples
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
        scores = attribute(Evaluator(ranked, full_graph), _POINTS, sampled=True)
        judge = Evaluator(tested, full_graph, searched=False)
    with portion(0.4, 0.9):
        for mlps, group in track(boxes, "Opening the MLPs"):
            group["neurons"] = _holding(judge, scores, mlps) | {"prompts": len(tested.task)}
    with portion(0.9, 1):
        _add_writes(tested, boxes)


def _with_mlps(about: Record) -> list[tuple[tuple[Part, ...], Record]]:
    boxes = zip(Figure.of(about).boxes, about["groups"], strict=True)
    found = (
        (tuple(sorted(x for x in box.parts if x.writer.is_mlp)), group) for box, group in boxes
    )
    return [(mlps, group) for mlps, group in found if mlps]


def _holding(judge: Evaluator, scores: Attribution, mlps: Sequence[Part]) -> Record:
    """`enough` is the least power of two of them that keeps 0.9 of the KL of removing them all."""
    full_graph, count = judge.full_graph, judge.experiment.model.n_neurons
    neurons = (Part(Node.neuron(x.layer, i), at) for x, at in mlps for i in range(count(x.layer)))  # type: ignore[union-attr]
    cells = full_graph.circuit(neurons).flatten().nonzero()[:, 0]
    sizes = scores.sizes().view(-1)[cells]
    sizes, order = sizes.sort(descending=True, stable=True)
    cells, shares = cells[order], sizes / sizes.sum().clamp(min=1e-30)

    def kl(kept: int) -> float:
        return judge.judge(full_graph.edges & ~as_circuit(full_graph, cells[kept:])).means["kl"]

    first = zip(cells[:LEADING].tolist(), shares.tolist(), strict=False)
    leading = [{"name": str(full_graph.part(cell).what), "share": share} for cell, share in first]
    record = {"n": len(cells), "kl": kl(0), "leading": leading, "enough": None, "kept": None}
    if kl(0) < LEAST_KL:  # which is too little to share out
        return record
    tried = [2**power for power in range((len(cells) - 1).bit_length())]
    index = bisect_left(tried, True, key=lambda kept: 1 - kl(kept) / kl(0) >= ENOUGH)
    if index == len(tried):
        return record | {"enough": len(cells), "kept": 1.0}
    return record | {"enough": tried[index], "kept": 1 - kl(tried[index]) / kl(0)}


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
