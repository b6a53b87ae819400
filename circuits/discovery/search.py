"""The search: shortlist edges, learn one order of them, and grow circuits of any size from it."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from circuits.core.cache import cached
from circuits.core.computation_graph import Circuit
from circuits.core.progress import portion
from circuits.core.statistics import NO_DIFFERENCE
from circuits.discovery.attribution import Attribution, attribute
from circuits.discovery.evaluator import Evaluator
from circuits.discovery.gates import learn_order
from circuits.discovery.metrics import CircuitMetrics
from circuits.discovery.options import SHORTLIST, SHORTLIST_BY_POSITION, Options
from circuits.discovery.ranking import Ranking, grow, main_edges, rank
from circuits.discovery.records import ranking_table
from circuits.tasks.task import Task

CREDIT = 0.035  # the KL recovered that would be given up for all of the metric's attribution
ANY_SEARCH_COVERS = 600  # edges, so that smaller sizes share one stored search
MOST_PRUNED = 50
PRUNED_LOSS = 0.002  # of the KL recovered, over all the pairs that are pruned


class Found(NamedTuple):
    source: str  # the ranking that it was grown from
    circuit: Circuit
    figures: CircuitMetrics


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
    key = [
        "search",
        evaluator.experiment.cache_key(),
        full_graph.positions,
        len(evaluator.batches),
    ]
    cache = options.cache and evaluator.task.cacheable

    def attribution() -> dict:
        with portion(0, 0.27):
            return vars(attribute(evaluator, sampled=by_position))

    scores = Attribution(**cached(key, attribution, cache))
    ranking = shortlist(evaluator, scores)
    wanted = max(options.edges or 0, ANY_SEARCH_COVERS)
    length = max(SHORTLIST_BY_POSITION if by_position else SHORTLIST, 3 * wanted)
    if on_shortlist is not None:
        on_shortlist(ranking_table(full_graph, ranking[:length], scores))
    if on_attribution is not None:
        on_attribution(Search(evaluator, scores, {"shortlist": ranking}))

    def learn() -> dict:
        edges = ranking[:length]
        credit = _credit(evaluator, scores, edges) if by_position else None
        with portion(0.27, 1):
            return {"order": learn_order(evaluator, edges, options.steps, wanted, credit)}

    ranking[:length] = cached([key, wanted, options.steps], learn, cache)["order"]
    rankings = {"gates" if options.steps else "shortlist": ranking}
    # By position, attribution alone is so far behind that its circuits are not worth running.
    plain = {} if by_position and options.steps else plain_rankings(evaluator, scores)
    return Search(evaluator, scores, rankings | plain)


def split(task: Task, most: int, seed: int, turns: Sequence[int] = (0, 1)) -> list[Task | None]:
    """Deals the prompts at random to the parts that `turns` numbers, in that order, over and over.

    Copies of a prompt stay together, and a part that gets no prompt is None. Of more than `most`
    prompts, a sample is used.
    """
    rng = random.Random(int(seed))
    copies: dict[tuple[int, ...], list[int]] = {}
    for row in rng.sample(range(len(task)), min(most, len(task))):
        copies.setdefault(task.clean[row], []).append(row)
    parts: list[list[int]] = [[] for _ in set(turns)]
    for number, rows in enumerate(copies.values()):
        parts[turns[number % len(turns)]] += rows
    return [task.take(sorted(rows)) if rows else None for rows in parts]


def shortlist(evaluator: Evaluator, scores: Attribution) -> Ranking:
    """Every edge, by its share of all attribution to the metric plus its share of all to the KL."""
    sizes = scores.metric.abs(), scores.kl.abs()
    metric, kl = (size / size.sum().clamp(min=1e-30) for size in sizes)
    return rank(evaluator.full_graph, metric + kl)


def _credit(evaluator: Evaluator, scores: Attribution, edges: Ranking) -> Tensor:
    """What each head's main edges are worth beyond the KL, by their attribution to the metric.

    The KL alone keeps one of several heads that do the same job, and drops those that oppose the
    answer along with some that favour it. A mechanism should show the heads that the model uses.
    """
    sizes, ends = (
        scores.metric.view(-1)[edges].abs(),
        evaluator.judge(evaluator.full_graph.nothing()),
    )
    gaps = ends.per_prompt["metric_full"] - ends.per_prompt["metric_empty"]
    # Where the prompts' gaps cancel, their mean is no measure of the metric's scale.
    gap = max(abs(gaps.mean()), abs(gaps).mean() / 2, NO_DIFFERENCE)
    return CREDIT * main_edges(evaluator.full_graph, edges, sizes) * sizes / float(gap)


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
    return max(tried, key=lambda each: each.figures.kl_recovered)
