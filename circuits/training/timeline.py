"""A model's loss, behaviour and scores at each of its checkpoints."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from math import nan
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import KINDS, Edge, Node, all_heads, node_fields, parse_head
from circuits.core.results import Chart, Result
from circuits.engine.patterns import INDUCTION_CIRCUIT
from circuits.explain.roles import ROLE_CUTOFF
from circuits.graph.build import Graph, new_graph
from circuits.graph.drawing import drawing
from circuits.graph.layout import Layout, lay_out
from circuits.graph.selection import Selection
from circuits.scores.result import Scores
from circuits.scores.table import cell_of, edge_at
from circuits.training.checkpoint_metrics import RANKS

if TYPE_CHECKING:
    from circuits.charts.timelines import Curves

LEAST_RISE = 0.2  # in the best induction score, to be called a phase change
_LASTING_EDGES, _PASSING_EDGES = 20, 10
_EFFECTS = ("effect", "stderr", "output_change", "verdict")


@dataclass(frozen=True, eq=False)
class Point:
    step: int
    name: str  # what `load` takes
    fingerprint: str
    shape: tuple[int, ...]  # layers, heads, d_model and d_head
    loss: float
    in_context: float
    text: str  # what those two were measured on
    behaviour: Float[Tensor, "watched layer head"]
    ranks: Float[Tensor, "rank layer head"]
    scores: Scores | None = None  # a model of one layer has no edges
    ablation: dict[str, Any] | None = None  # of the followed edge, as a graph stores it

    def score(self, edge: Edge | None) -> float:
        if self.scores is None or edge is None:
            return nan
        return float(self.scores.values[cell_of(edge, self.scores.n_heads)])

    def largest(self, kind: str) -> float:
        if self.scores is None:
            return nan
        return float(self.scores.values[..., KINDS.index(kind)].nan_to_num(0).max())


def induction_edge(behaviour: Float[Tensor, "watched layer head"]) -> Edge | None:
    """Into the keys of the best induction head, from the best previous-token head before it."""
    previous, induction = behaviour
    if len(previous) < 2:
        return None
    n_heads = previous.shape[1]
    reader = Node.head(*divmod(n_heads + int(induction[1:].argmax()), n_heads))
    return Edge(Node.head(*divmod(int(previous[: reader.layer].argmax()), n_heads)), reader, "K")


@dataclass(frozen=True, eq=False, repr=False)
class Timeline(Result):
    run: str
    measure: str
    points: tuple[Point, ...]
    induction_edge: Edge | None  # of the last checkpoint
    edge: Edge | None  # the one that was ablated at each step
    warnings: tuple[str, ...]  # checkpoints that were left out, or hold the same weights

    def __repr__(self) -> str:
        return f"<Timeline of {self.run}: {len(self.points)} checkpoints, {self.measure}>"

    @property
    def checkpoints(self) -> dict[int, str]:
        """Each step's name, which `load` and every other verb take."""
        return {point.step: point.name for point in self.points}

    @property
    def phase_change(self) -> tuple[int, int] | None:
        """The steps between which induction goes from a quarter to three quarters of its rise."""
        best = self.frame().set_index("step")["induction"]
        risen = best - best.iloc[0]
        if risen.max() < LEAST_RISE:
            return None
        end = (risen >= 0.75 * risen.max()).idxmax()
        return int(risen.index[(risen <= 0.25 * risen.max()) & (risen.index < end)][-1]), int(end)

    def summary(self) -> str:
        """When induction formed, and through which edge."""
        phase, best = self.phase_change, float(self.points[-1].behaviour[1].max())
        text = "No phase change: induction never rises by much."
        if phase is not None:
            text = f"Induction forms between steps {phase[0]:,} and {phase[1]:,}."
        if self.induction_edge is None:
            return f"{text} A model of one layer has no edges to score."
        role = "induction edge" if best >= LEAST_RISE else "nearest thing to an induction edge"
        return f"{text} The last checkpoint's {role} is {self.induction_edge}."

    def frame(self) -> pd.DataFrame:
        """One row a step. The behaviour scores are those of the best head at that step."""
        return pd.DataFrame(
            {"step": point.step, "loss": point.loss, "in_context": point.in_context}
            | dict(zip(INDUCTION_CIRCUIT, point.behaviour.amax((1, 2)).tolist(), strict=True))
            | {"k_composition": point.score(self.induction_edge), "k_max": point.largest("K")}
            | {"baseline": point.scores.baseline if point.scores else nan}
            for point in self.points
        )

    def edge_frame(self) -> pd.DataFrame:
        """The followed edge's score, and what ablating it does, at each step."""
        rows = [
            (point.step, point.score(self.edge), *(point.ablation[name] for name in _EFFECTS))
            for point in self.points
            if point.ablation
        ]
        return pd.DataFrame(rows, columns=["step", "score", *_EFFECTS]).astype({"stderr": float})

    def head_frame(self) -> pd.DataFrame:
        """Every head's behaviour and effective ranks, at each step."""
        heads = [str(head) for head in all_heads(*self.points[-1].shape[:2])]
        values = [torch.cat([point.behaviour, point.ranks]).flatten(1).T for point in self.points]
        index = pd.MultiIndex.from_product([self.checkpoints, heads], names=["step", "head"])
        return pd.DataFrame(
            torch.cat(values).numpy(), index, [*INDUCTION_CIRCUIT, *RANKS]
        ).reset_index()

    def graph(self, step: int) -> Graph:
        """Those of a fixed set of edges that, at this step, outscore every pair of random heads.

        The set is the same at every step: the edges that stand out at the end, those that were
        ever strongest, and the followed one.
        """
        point = next((point for point in self.points if point.step == step), None)
        if point is None or point.scores is None:
            steps = ", ".join(map(str, self.checkpoints))
            raise InputError(f"{self.run} has no edges at step {step!r}. Its steps are: {steps}.")
        scores, keys = point.scores, list(self._outline.edges(keys=True))
        records = scores.edge_records([cell_of(Edge.parse(key), scores.n_heads) for key in keys])
        chance = max(scores.null.tolist(), default=0.0)
        above = [pair for pair in zip(keys, records, strict=True) if pair[1]["score"] > chance]
        graph = new_graph(scores.record(), above)
        for name in self._outline:
            head = parse_head(name)
            best, role = point.behaviour[:, head.layer, head.index].max(0)
            label = (
                {"label": INDUCTION_CIRCUIT[role].replace("_", "-")} if best >= ROLE_CUTOFF else {}
            )
            graph.add_node(name, **node_fields(name), **label)
        return graph

    def chart(self, step: int | None = None) -> Chart:
        """Everything on one step axis; or, given a step, its graph on a layout shared by all."""
        from circuits.charts import timelines
        from circuits.charts.network import Drawing, network_chart

        if step is None:
            return timelines.timeline_chart(self._curves(), self.phase_change)
        chart = network_chart(Drawing(**drawing(self.graph(step), self._layout)))
        return timelines.with_fixed_widths(chart, float(self._peak.nan_to_num(0).max()))

    @cached_property
    def _peak(self) -> Tensor:
        """Each edge's greatest excess at any step."""
        scored = (point.scores for point in self.points if point.scores)
        return reduce(torch.maximum, (scores.values - scores.baseline for scores in scored))

    @cached_property
    def _outline(self) -> Graph:
        last = self.points[-1].scores
        assert last is not None and self.edge is not None
        kept = Selection(standout=_LASTING_EDGES).keep(last.strength, last.n_heads)
        kept |= Selection(edges=_PASSING_EDGES).keep(self._peak, last.n_heads)
        edges = {self.edge, *(edge_at(cell, last.n_heads) for cell in kept.nonzero().tolist())}
        return new_graph({}, [(edge.key, {}) for edge in sorted(edges)])

    @cached_property
    def _layout(self) -> Layout:
        return lay_out(self._outline)

    def _curves(self) -> "Curves":
        from circuits.charts import timelines

        table, heads = self.frame().set_index("step"), self.head_frame()
        ranks = heads.groupby("step")[list(RANKS)]
        largest = {kind: [point.largest(kind) for point in self.points] for kind in KINDS}
        return timelines.Curves(
            table.assign(**largest).join([ranks.median(), ranks.min().add_suffix("_least")]),
            self.edge_frame().set_index("step"),
            str(self.edge),
            self.measure,
        )


def identical_steps(points: Iterable[Point]) -> list[str]:
    """A warning for each set of steps that hold the same weights."""
    steps = defaultdict(list)
    for point in points:
        steps[point.fingerprint].append(str(point.step))
    return [
        f"Steps {', '.join(same[:-1])} and {same[-1]} hold identical weights."
        for same in steps.values()
        if len(same) > 1
    ]
