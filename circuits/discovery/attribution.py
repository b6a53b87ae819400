"""Edge attribution patching, plain (EAP) and with integrated gradients over the inputs (EAP-IG).

EAP is by Syed, Rager and Conmy (2023), and EAP-IG by Hanna, Pezzelle and Belinkov (2024). An
edge's score is its writer's clean output minus its ablated one, dotted with a gradient at its
reader's input, summed over positions and averaged over prompts. Helpful edges are positive.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from circuits.core.progress import Progress, silent, track
from circuits.discovery.bench import Bench
from circuits.engine.gated import EdgeValues

EAP = (1.0,)
EAP_IG = tuple(k / 5 for k in range(5))
"""Where gradients are taken, on the line from the ablated embedding (0) to the clean one (1)."""


@dataclass(frozen=True)
class Attribution:
    metric: EdgeValues  # in the metric's units
    kl: EdgeValues  # as a share of the empty circuit's KL; zero if not asked for


def attribute(
    bench: Bench,
    points: Sequence[float] = EAP_IG,
    with_kl: bool = True,
    progress: Progress = silent,
) -> Attribution:
    everything = bench.wiring.edges
    route = bench.route(everything)
    metric, kl = torch.zeros(2, *everything.shape)
    for trial in track(bench.trials, progress, "Shortlisting edges"):
        clean = None if points == EAP else trial.run(route, everything).changes
        for share in points:
            with torch.enable_grad():
                run = trial.run(route, everything, share)
                logits = trial.logits(run.final)
                metric += run.gradient(trial.metric(logits), clean)
                if with_kl:
                    kl -= run.gradient(trial.kl(logits), clean)
            del run, logits  # or two runs' activations would be held at once
    count = len(points) * len(bench.task)
    return Attribution(metric / count, kl / count / bench.scale.empty_kl)
