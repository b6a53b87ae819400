"""What a search returns, and what judging one circuit returns."""

import math
from dataclasses import dataclass

import pandas as pd

from circuits.core.results import Chart, Result
from circuits.graph.build import Graph
from circuits.graph.queries import edge_table
from circuits.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A circuit and its two figures, which `graph.graph` holds along with their provenance."""

    graph: Graph

    @property
    def faithfulness(self) -> float:
        """(circuit − empty) / (full − empty) on the mean metric. NaN if full equals empty."""
        value = self.graph.graph["faithfulness"]
        return math.nan if value is None else value

    @property
    def kl_recovered(self) -> float:
        """1 − KL(full ‖ circuit) / KL(full ‖ empty)."""
        return self.graph.graph["kl_recovered"]

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.graph.graph.get("notes", ()))

    def frame(self) -> pd.DataFrame:
        """The circuit's edges, the strongest first."""
        return edge_table(self.graph)

    def chart(self) -> Chart:
        from circuits.charts.figures import chart

        return chart(self.graph)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {self.graph.number_of_edges():,} edges, KL recovered "
            f"{self.kl_recovered:.3f}, faithfulness {self.faithfulness:.3f}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Discovery(Evaluation):
    """`graph` is the chosen circuit, and `graphs` has one for each size that was tried."""

    graphs: dict[int, Graph]
    curve: pd.DataFrame
    search: Task
    held_out: Task | None  # None if the task has only one distinct prompt
    reference: Task | None  # the prompts whose means replaced the edges outside the circuit

    @property
    def judged_on(self) -> Task:
        return self.search if self.held_out is None else self.held_out

    def frame(self) -> pd.DataFrame:
        """Each `method`'s circuit at each `size`: its `edges`, and both figures."""
        return self.curve.copy()

    def chart(self) -> Chart:
        from circuits.charts.discovery import curve_chart

        return curve_chart(self.curve, self.graph.graph["size"])
