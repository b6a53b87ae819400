"""The search: shortlist edges or nodes, learn one order of them, and grow circuits from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from circuits.core.cache import cached
from circuits.core.computation_graph import Circuit, NodeGraph
from circuits.core.progress import portion
from circuits.core.statistics import NO_DIFFERENCE
from circuits.discovery.attribution import EAP_IG, NODE_POINTS, Attribution, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.gates import learn_neurons, learn_order, node_budget
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import SHORTLIST, SHORTLIST_BY_POSITION, Options
from circuits.discovery.ranking import Ranking, grow, main_edges, rank
from circuits.discovery.records import ranking_table

CREDIT = 0.035  # the KL recovered that would be given up for all of the metric's attribution
NODE_CREDIT = 0.08  # the same for heads, each of which costs more than an edge
ANY_SEARCH_COVERS = 600  # edges, so that smaller sizes share one stored search
MOST_PRUNED = 50
PRUNED_LOSS = 0.002  # of the KL recovered, over all the pairs that are pruned


class Found(NamedTuple):
    source: str  # the ranking that it was grown from
    circuit: Circuit
    metrics: CircuitMetrics


@dataclass(frozen=True)
class Search:
    """What was learnt from the search prompts. The first ranking is the learnt one."""

    evaluator: Evaluator
    scores: Attribution
    rankings: dict[str, Ranking]

    def circuit(self, size: int) -> tuple[str, Circuit]:
        """The ranking that does best at this size on the search prompts, and its circuit."""
        if len(self.rankings) > 1:
            return best_of(self.evaluator, self.rankings, size)[:2]
        ((name, ranking),) = self.rankings.items()
        return name, grow(self.evaluator.full_graph, ranking, size)

    def pruned(self, circuit: Circuit) -> Circuit:
        """Without the pairs that do nothing on the search prompts, the lowest ranked first.

        Each takes a run, so a large circuit is left as it is.
        """
        if circuit.sum() > MOST_PRUNED:
            return circuit
        judge, ranking = self.evaluator.judge, next(iter(self.rankings.values()))
        least = judge(circuit).kl_recovered - PRUNED_LOSS
        for index in ranking[circuit.flatten()[ranking]].flip(0):
            smaller = circuit.clone()
            smaller.view(-1)[index] = False
            smaller = self.evaluator.full_graph.connected(smaller)
            circuit = smaller if smaller.any() and judge(smaller).kl_recovered >= least else circuit
        return circuit


def search(
    evaluator: Evaluator,
    options: Options,
    on_shortlist: Callable[[pd.DataFrame], None] | None = None,
    on_attribution: Callable[[Search], None] | None = None,
) -> Search:
    """Both steps are cached, so an interrupted or repeated search does not start from nothing.

    `on_attribution` gets the search as it stands before any gate is learnt.
    """
    by_position, full_graph = evaluator.full_graph.positions is not None, evaluator.full_graph
    by_node = isinstance(full_graph, NodeGraph)
    key = [
        full_graph.unit,
        evaluator.experiment.cache_key(),
        full_graph.positions,
        len(evaluator.batches),
    ]
    cache = options.cache and evaluator.task.cacheable

    def attribution() -> dict:
        with portion(0, 0.27):
            return vars(
                attribute(evaluator, NODE_POINTS if by_node else EAP_IG, sampled=by_position)
            )

    scores = Attribution(**cached(key, attribution, cache))
    ranking = rank(full_graph, scores.sizes())
    wanted = max(options.edges or 0, ANY_SEARCH_COVERS)
    length = max(SHORTLIST_BY_POSITION if by_position else SHORTLIST, 3 * wanted)
    if by_node:
        wanted = max(options.nodes or 0, 2 * node_budget(full_graph) // 3)
        length = (3 if full_graph.unit == "node" else 20) * max(wanted, node_budget(full_graph))
    if on_shortlist is not None:
        on_shortlist(ranking_table(full_graph, ranking[:length], scores))
    if on_attribution is not None:
        on_attribution(Search(evaluator, scores, {"shortlist": ranking}))

    def learn() -> dict:
        edges = ranking[:length]
        credit = credit_of(evaluator, scores, edges) if by_position else None
        with portion(0.27, 1):
            if full_graph.unit == "neuron" and options.steps:
                return {"order": learn_neurons(evaluator, edges, options.steps, wanted)}
            return {"order": learn_order(evaluator, edges, options.steps, wanted, credit)}

    ranking[:length] = cached([key, wanted, options.steps], learn, cache)["order"]
    rankings = {"gates" if options.steps else "shortlist": ranking}
    # By position, attribution alone is so far behind that its circuits are not worth running.
    plain = {} if by_position and options.steps else plain_rankings(evaluator, scores)
    return Search(evaluator, scores, rankings | plain)


def credit_of(evaluator: Evaluator, scores: Attribution, edges: Ranking) -> Tensor:
    """What a head, or each of its main edges, is worth beyond the KL, by its effect on the metric.

    The KL alone keeps one of several heads that do the same job, and drops those that oppose the
    answer along with some that favour it. A mechanism should show the heads that the model uses.
    """
    full_graph, sizes = evaluator.full_graph, scores.metric.view(-1)[edges].abs()
    gaps = evaluator.ends["metric_full"] - evaluator.ends["metric_empty"]
    # Where the prompts' gaps cancel, their mean is no measure of the metric's scale.
    gap = max(float(gaps.mean().abs()), float(gaps.abs().mean()) / 2, NO_DIFFERENCE)
    if isinstance(full_graph, NodeGraph):
        heads = torch.tensor([node.is_head for node in full_graph.writers])
        return NODE_CREDIT * heads[edges % len(heads)] * sizes / gap
    return CREDIT * main_edges(full_graph, edges, sizes) * sizes / gap


def plain_rankings(evaluator: Evaluator, scores: Attribution) -> dict[str, Ranking]:
    """The two ways in which EAP and EAP-IG rank edges."""
    full_graph = evaluator.full_graph
    return {
        "signed": rank(full_graph, scores.metric),
        "absolute": rank(full_graph, scores.metric.abs()),
    }


def best_of(evaluator: Evaluator, rankings: Mapping[str, Ranking], size: int) -> Found:
    """The ranking whose circuit of this size recovers the most KL, or the first in a tie."""
    circuits = {
        name: grow(evaluator.full_graph, ranking, size) for name, ranking in rankings.items()
    }
    tried = (Found(name, circuit, evaluator.judge(circuit)) for name, circuit in circuits.items())
    return max(tried, key=lambda each: each.metrics.kl_recovered)
