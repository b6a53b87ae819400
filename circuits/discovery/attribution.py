"""Edge attribution patching, plain (EAP) and with integrated gradients over the inputs (EAP-IG).

EAP is by Syed, Rager and Conmy (2023), and EAP-IG by Hanna, Pezzelle and Belinkov (2024). An
edge's score is its writer's clean output minus its ablated one, dotted with a gradient at its
reader's input, summed over positions and averaged over prompts. Helpful edges are positive.

A node's score is the gradient of its gate, averaged as all the gates open together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from circuits.core.computation_graph import Circuit, NodeGraph
from circuits.core.progress import track
from circuits.discovery.evaluator import Evaluator
from circuits.engine.gates import EdgeValues
from circuits.tasks.readout import total_of

EAP = (1.0,)
EAP_IG = tuple(k / 5 for k in range(5))
"""Where gradients are taken, on the line from the ablated embedding (0) to the clean one (1)."""
NODE_POINTS = (0.4, 0.7, 0.9, 1.0)
"""The same for nodes, from every gate shut (0) to every gate open (1). They lie near the end, as a
chain of nodes does nothing until all of its gates are well open."""


@dataclass(frozen=True)
class Attribution:
    metric: EdgeValues  # in the metric's units
    kl: EdgeValues  # as a share of the empty circuit's KL; zero if not asked for

    def sizes(self) -> EdgeValues:
        """Each one's share of all attribution to the metric, plus its share of all to the KL."""
        metric, kl = (x.abs() / x.abs().sum().clamp(min=1e-30) for x in (self.metric, self.kl))
        return metric + kl


def attribute(
    evaluator: Evaluator,
    points: Sequence[float] = EAP_IG,
    with_kl: bool = True,
    sampled: bool = False,
    within: Circuit | None = None,
) -> Attribution:
    """With `sampled`, each point is taken on one batch alone, and further batches are not run.

    `within` is a circuit to run in place of the whole model, and then only its edges have scores.
    """
    support = evaluator.full_graph.edges if within is None else within
    route, by_node = evaluator.route(support), isinstance(evaluator.full_graph, NodeGraph)
    gates, label = (
        support.to(route.device),
        "Shortlisting nodes" if by_node else "Shortlisting edges",
    )

    def work() -> Attribution:
        metric, kl = torch.zeros(2, *gates.shape, device=route.device)
        batches = evaluator.batches[: len(points)] if sampled else evaluator.batches
        ways = len(batches) if sampled else 1
        for number, batch in enumerate(track(batches, label)):
            clean: Any = None if points == EAP or by_node else batch.run(route, gates).changes  # type: ignore[union-attr]
            own = points[number % ways :: ways]
            for alpha in own:
                with torch.enable_grad():
                    run = batch.run(route, gates, alpha)
                    found = batch.readout.measure(batch.read(run.final()), kl=with_kl)
                    metric += run.gradient(total_of(found.metric), clean) / len(own)
                    if with_kl:
                        kl -= run.gradient(found.kl.sum(), clean) / len(own)
                del run, found  # or two runs' activations would be held at once
        share = gates / sum(len(each.batch) for each in batches)
        return Attribution((metric * share).cpu(), (kl * share).cpu() / evaluator.empty_kl)

    return evaluator.retrying(work)
