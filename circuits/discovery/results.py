"""What a search returns, and what judging one circuit returns."""

import math
from dataclasses import dataclass

import pandas as pd

from circuits.core.results import Chart, Result
from circuits.discovery.metrics import figure_table
from circuits.discovery.records import node_table
from circuits.graph.build import Graph, unit_of
from circuits.graph.circuit_graphs import describe_size
from circuits.graph.queries import edge_table
from circuits.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A circuit and its figures, which `graph.graph` holds along with their provenance."""

    graph: Graph
    prompts: pd.DataFrame  # a row for each that it was judged on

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
    def kl(self) -> float:
        """KL(full ‖ circuit), in nats."""
        return self.graph.graph["kl"]

    @property
    def agreement(self) -> float:
        """The share of scored positions at which its top token is the model's."""
        return self.graph.graph["agreement"]

    @property
    def accuracy(self) -> float:
        """How often its top token is right. NaN for a task with nothing to be right about."""
        value = self.graph.graph["accuracy"]
        return math.nan if value is None else value

    def summary(self) -> pd.DataFrame:
        """Each figure with its 95% interval, and the number of prompts."""
        return figure_table(self.graph.graph).assign(n=len(self.prompts))

    def failures(self) -> pd.DataFrame:
        """The prompts on which its top token is mostly not the model's, the worst first."""
        return self.prompts.iloc[self.graph.graph["failing"]]

    def _shown(self) -> pd.DataFrame:
        return self.summary()

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.graph.graph.get("notes", ()))

    def frame(self) -> pd.DataFrame:
        """The circuit's edges, or its nodes, the strongest first."""
        return edge_table(self.graph) if unit_of(self.graph) == "edge" else node_table(self.graph)

    def chart(self) -> Chart:
        from circuits.charts.figures import chart

        return chart(self.graph)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {describe_size(self.graph)}, KL recovered "
            f"{self.kl_recovered:.3f}, faithfulness {self.faithfulness:.3f}, KL {self.kl:.3f}, "
            f"agreement {self.agreement:.3f}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Discovery(Evaluation):
    """`graph` is the chosen circuit, and `graphs` has one for each size that was tried."""

    graphs: dict[int, Graph]
    curve: pd.DataFrame
    search: Task
    held_out: Task | None  # None if the task has only one distinct prompt
    reference: Task | None  # the prompts whose means replaced the edges outside the circuit
    whole: Task | None = (
        None  # the task as it was given, whose means did so if there is no reference
    )

    @property
    def judged_on(self) -> Task:
        return self.search if self.held_out is None else self.held_out

    def frame(self) -> pd.DataFrame:
        """Each `method`'s circuit at each `size`: its `edges`, and its figures."""
        return self.curve.copy()

    def chart(self) -> Chart:
        from circuits.charts.discovery import curve_chart

        return curve_chart(self.curve, self.graph.graph["size"], unit_of(self.graph))
