"""How well each measure's scores foretell what ablation finds: the sweep's `output_change`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from circuits.ablation.sweeping import Sweep, sweep
from circuits.core.errors import check_choice
from circuits.core.parts import KINDS
from circuits.core.progress import Progress, portion, silent, takes_progress, track
from circuits.core.results import Chart, Result
from circuits.core.verdicts import Cutoffs
from circuits.models.loading import ModelLike, load
from circuits.scores.measures import MEASURES
from circuits.scores.result import Scores
from circuits.scores.scoring import score
from circuits.scores.table import edge_at, edge_mask
from circuits.tasks.make_task import TaskLike

TOP = 100


@dataclass(frozen=True, eq=False, repr=False)
class Trust(Result):
    """An edge *survives* if its ablation changes the reader's output by the `local` cut-off."""

    sweep: Sweep
    scores: dict[str, Scores]  # by measure

    def __repr__(self) -> str:
        return f"<Trust in {', '.join(self.scores)} on {self.sweep.settings['task']}>"

    @property
    def cutoff(self) -> float:
        return self.sweep.settings["cutoffs"]["output_change"]

    def frame(self) -> pd.DataFrame:
        """The rank correlation, and the share of the top 100 that are among the 100 largest."""
        rows = [
            (measure, kind, *_agreement(*self._columns(measure, [index])))
            for measure in self.scores
            for index, kind in enumerate(KINDS)
        ]
        return pd.DataFrame(rows, columns=["measure", "kind", "spearman", "precision_at_100"])

    def survival(self, measure: str, threshold: float) -> pd.DataFrame:
        """By kind: the edges at or above a threshold on the excess, and the share that survive."""
        rows = []
        for index, kind in enumerate(KINDS):
            excess, change = self._columns(measure, [index])
            survives = change[excess >= threshold] >= self.cutoff
            rows.append((kind, len(survives), survives.mean() if len(survives) else np.nan))
        return pd.DataFrame(rows, columns=["kind", "edges", "survive"])

    def suggested_threshold(self, measure: str) -> float | None:
        """The one that best tells survivors from the rest, by F1. None if no edge survives."""
        excess, change = self._columns(measure, [0, 1, 2])
        order = np.argsort(-excess, kind="stable")
        found = (change[order] >= self.cutoff).cumsum()
        if not found[-1]:
            return None
        return float(excess[order[(found / (np.arange(len(found)) + 1 + found[-1])).argmax()]])

    def thresholds(self, threshold: float | None = None) -> pd.DataFrame:
        """By measure: what survives at `threshold`, or else at the suggested one."""
        rows = []
        for measure in self.scores:
            least = self.suggested_threshold(measure) if threshold is None else threshold
            kinds = self.survival(measure, np.inf if least is None else least).set_index("kind")
            shares = {f"survive_{kind}": share for kind, share in kinds["survive"].items()}
            rows.append(
                {"measure": measure, "threshold": least, "edges": kinds["edges"].sum()} | shares
            )
        return pd.DataFrame(rows)

    def points(self, measure: str, count: int = 1800) -> pd.DataFrame:
        """Few enough edges to draw: the highest on either axis, and a fixed sample of the rest."""
        excess, change = self._columns(measure, [0, 1, 2])
        sample = np.random.default_rng(0).permutation(len(excess))[: count * 2 // 3]
        tops = [np.argsort(-values)[: count // 6] for values in (excess, change)]
        rows = np.unique(np.concatenate([sample, *tops]))
        cells = np.argwhere(self._mask())[rows]
        edges = [edge_at(cell, self.sweep.n_heads) for cell in cells.tolist()]
        return pd.DataFrame(
            {
                "id": [str(edge) for edge in edges],
                "kind": [edge.kind for edge in edges],
                "excess": excess[rows],
                "output_change": change[rows],
                "effect": self.sweep.effect.numpy()[tuple(cells.T)].astype(float),
                "exact": self.sweep.exact.numpy()[tuple(cells.T)],
            }
        )

    def chart(self, measure: str | None = None, threshold: float | None = None) -> Chart:
        from circuits.charts.ablation import scatter

        measure = measure or next(iter(self.scores))
        return scatter(self.points(measure), measure, self.cutoff, threshold)

    def _mask(self) -> np.ndarray:
        return edge_mask(self.sweep.n_layers, self.sweep.n_heads).numpy()

    def _columns(self, measure: str, kinds: list[int]) -> tuple[np.ndarray, np.ndarray]:
        mask = self._mask()[..., kinds]
        excess, change = self.scores[measure].excess, self.sweep.output_change.double()
        return excess.numpy()[..., kinds][mask], change.numpy()[..., kinds][mask]


@takes_progress
def trust(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    measures: Sequence[str] | None = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    text: Any = None,
    cutoffs: Cutoffs | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Trust:
    """Compares each measure's scores with every edge's exact local effect on a task.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task, or anything that `make_task` takes.
        measures: By default all, less those that need text if the model cannot read any.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean replaces a writer, in place of the task's own.
        text: What `calibrated` and `responsive` are calibrated on, in place of the built-in prose.
        cutoffs: Its `output_change` is what an edge must reach to survive.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    for measure in measures or ():
        check_choice("measure", measure, MEASURES)
    model = load(model)
    reads = model.vocabulary.tokenizer is not None or text is not None
    names = measures or [name for name, known in MEASURES.items() if reads or not known.needs_text]
    options: dict[str, Any] = {"ablation": ablation, "cutoffs": cutoffs, "seed": seed, "bos": bos}
    with portion(0, 0.4):
        effects = sweep(model, task, reference=reference, exact=0, **options)
    scores = {}
    with portion(0.4, 1):
        for name in track(names):
            own_text = text if MEASURES[name].needs_text else None
            scores[name] = score(model, name, text=own_text, bos=bos)
    return Trust(effects, scores)


def _agreement(excess: np.ndarray, change: np.ndarray) -> tuple[float, float]:
    spearman = pd.DataFrame({"a": excess, "b": change}).corr("spearman").iloc[0, 1]
    highest, largest = (np.argsort(-values, kind="stable")[:TOP] for values in (excess, change))
    return float(spearman), float(np.isin(highest, largest).mean())
