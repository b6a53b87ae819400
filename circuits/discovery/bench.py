"""Prompts made ready for running circuits on, and the two figures that a circuit is judged by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.progress import Progress, silent, track
from circuits.discovery.prompts import ablated_run, check_fits, task_means, window_batches
from circuits.engine.gated import EdgeValues, GatedRun, Route
from circuits.engine.recording import Stream
from circuits.engine.wiring import Circuit, Wiring
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.task import Task

NO_DIFFERENCE = 1e-6  # a metric or a KL below this is float32's rounding


@dataclass(frozen=True)
class Figures:
    faithfulness: float  # NaN where ablating everything leaves the metric as it was
    kl_recovered: float
    metric: float


@dataclass(frozen=True)
class Scale:
    """What 0 and 1 mean: the empty circuit and the whole model, as means over prompts."""

    n_prompts: int
    full_metric: float
    empty_metric: float
    empty_kl: float

    @classmethod
    def of(cls, task: Task, ends: list[tuple[float, float, float]]) -> "Scale":
        scale = cls(len(task), *(sum(column) / len(task) for column in zip(*ends, strict=True)))
        if not scale.empty_kl > NO_DIFFERENCE:
            raise InputError(
                f"With every edge ablated, the model predicts the same on {task.name}, so there "
                "is nothing for a circuit to explain. Give each prompt a corrupt pair that "
                "changes the answer."
            )
        return scale

    def figures(self, sums: list[tuple[float, float]]) -> Figures:
        metric, kl = (sum(column) / self.n_prompts for column in zip(*sums, strict=True))
        gap = self.full_metric - self.empty_metric
        share = (metric - self.empty_metric) / gap if abs(gap) > NO_DIFFERENCE else math.nan
        return Figures(share + 0.0, 1 - kl / self.empty_kl, metric)  # −0.0 would print its sign


class Trial:
    """One batch: its fully ablated run, and the model's own predictions to compare with."""

    def __init__(self, model: Model, batch: Batch, means: list[Tensor] | None) -> None:
        self.network, self.batch = model.network, batch
        self.ablated = ablated_run(model, batch, means)
        inside = self.ablated.window.inside
        self.scored = batch.scored[inside]
        resid = self.network.embedding(batch.tokens)
        self.embed: Stream = resid[inside] - self.ablated.resid(0)
        logits = self.logits(self.network.resume(resid, 0)[inside])
        self.target = logits.log_softmax(-1)
        self.probabilities = self.target.exp()
        self.ends = float(self.metric(logits)), *self.measure(self.ablated.final)
        """The whole model's metric, then the empty circuit's metric and KL."""

    def run(self, route: Route, gates: EdgeValues, share: float = 1.0) -> GatedRun:
        """`share` is how far the embedding has moved from the ablated one to the clean one."""
        return GatedRun(self.network, route, gates, self.ablated, self.embed * share)

    def logits(self, final: Stream) -> Float[Tensor, "scored vocab"]:
        return self.network.unembedding(final[self.scored])

    def metric(self, logits: Float[Tensor, "scored vocab"]) -> Float[Tensor, ""]:
        """Summed over prompts."""
        return self.batch.metric_from_logits(logits).sum()

    def kl(self, logits: Float[Tensor, "scored vocab"]) -> Float[Tensor, ""]:
        """KL(model ‖ these logits): the mean over a prompt's scored positions, summed."""
        rows = (self.probabilities * (self.target - logits.log_softmax(-1))).sum(-1)
        return self.batch.prompt_means(rows).sum()

    def measure(self, final: Stream) -> tuple[float, float]:
        logits = self.logits(final)
        return float(self.metric(logits)), float(self.kl(logits))


class Bench:
    """Runs circuits on a task's prompts. Edges left out are resampled, or else mean-ablated."""

    def __init__(self, model: Model, task: Task, progress: Progress = silent) -> None:
        self.model, self.task, self.wiring = model, task, Wiring(model.network)
        check_fits(model, task, keep_all=True)
        self.trials = list(_trials(model, task, progress))
        self.scale = Scale.of(task, [trial.ends for trial in self.trials])
        self._judged: dict[bytes, Figures] = {}

    def route(self, support: Circuit) -> Route:
        return _route(self.model, self.task, self.wiring, support)

    def judge(self, circuit: Circuit) -> Figures:
        """Runs the circuit for real, with every other edge ablated."""
        name = circuit.flatten().nonzero().numpy().tobytes()
        if name not in self._judged:
            route = self.route(circuit)
            sums = [trial.measure(trial.run(route, circuit).final) for trial in self.trials]
            self._judged[name] = self.scale.figures(sums)
        return self._judged[name]


def judge_once(
    model: Model, task: Task, wiring: Wiring, circuit: Circuit, progress: Progress = silent
) -> tuple[Figures, Scale]:
    """`Bench.judge` for a single circuit, holding one batch at a time."""
    check_fits(model, task, keep_all=False)
    route, ends, sums = _route(model, task, wiring, circuit), [], []
    for trial in _trials(model, task, progress):
        ends.append(trial.ends)
        sums.append(trial.measure(trial.run(route, circuit).final))
    scale = Scale.of(task, ends)
    return scale.figures(sums), scale


def _route(model: Model, task: Task, wiring: Wiring, support: Circuit) -> Route:
    return Route(wiring, support, task.corrupt is not None, model.device)


def _trials(model: Model, task: Task, progress: Progress) -> Iterator[Trial]:
    means = task_means(model, task)
    for batch in track(window_batches(model, task), progress, "Running the prompts"):
        yield Trial(model, batch, means)
