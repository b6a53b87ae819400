"""Edge attribution patching, plain (EAP) and with integrated gradients over the inputs (EAP-IG).

EAP is by Syed, Rager and Conmy (2023), and EAP-IG by Hanna, Pezzelle and Belinkov (2024). An
edge's score is its writer's clean output minus its ablated one, dotted with a gradient at its
reader's input, summed over positions and averaged over prompts. Helpful edges are positive.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from circuits.core.progress import track
from circuits.discovery.evaluator import Evaluator
from circuits.engine.gates import EdgeValues
from circuits.tasks.readout import total_of

EAP = (1.0,)
EAP_IG = tuple(k / 5 for k in range(5))
"""Where gradients are taken, on the line from the ablated embedding (0) to the clean one (1)."""


@dataclass(frozen=True)
class Attribution:
    metric: EdgeValues  # in the metric's units
    kl: EdgeValues  # as a share of the empty circuit's KL; zero if not asked for


def attribute(
    evaluator: Evaluator,
    points: Sequence[float] = EAP_IG,
    with_kl: bool = True,
    sampled: bool = False,
) -> Attribution:
    """With `sampled`, each point is taken on one batch alone, and further batches are not run."""
    route = evaluator.route(evaluator.full_graph.edges)
    everything = evaluator.full_graph.edges.to(route.device)
    metric, kl = torch.zeros(2, *everything.shape, device=route.device)
    batches = evaluator.batches[: len(points)] if sampled else evaluator.batches
    ways = len(batches) if sampled else 1
    for number, batch in enumerate(track(batches, "Shortlisting edges")):
        clean = None if points == EAP else batch.run(route, everything).changes
        own = points[number % ways :: ways]
        for alpha in own:
            with torch.enable_grad():
                run = batch.run(route, everything, alpha)
                found = batch.readout.measure(batch.read(run.final()), kl=with_kl)
                metric += run.gradient(total_of(found.metric), clean) / len(own)
                if with_kl:
                    kl -= run.gradient(found.kl.sum(), clean) / len(own)
            del run, found  # or two runs' activations would be held at once
    count = sum(len(each.batch) for each in batches)
    return Attribution(metric.cpu() / count, kl.cpu() / count / evaluator.empty_kl)
