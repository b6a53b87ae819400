"""`chart`: the dashboard's figure for a result, as an Altair chart for a notebook or a paper."""

from collections.abc import Mapping
from typing import Any

import networkx as nx

from circuits.charts import style
from circuits.charts.network import Drawing, network_chart
from circuits.charts.scores import overview_chart
from circuits.core.errors import InputError
from circuits.graph.drawing import drawing
from circuits.graph.experiments import choose_experiment
from circuits.scores.result import Scores


def chart(
    result: Any, *, experiment: Mapping[str, Any] | None = None, fold_weak: bool = False
) -> style.Chart:
    """Takes a graph, or the result of another verb. Save it with `.save("figure.pdf")`.

    A graph is drawn with the verdicts of one experiment, which its title names: the newest, or
    the one whose records hold `experiment`'s values, such as `{"ablation": "zero"}`. `fold_weak`
    counts a verified graph's weak edges in the title, and does not draw them.
    """
    if isinstance(result, nx.MultiDiGraph):
        shown = choose_experiment(result, experiment)
        return network_chart(Drawing(**drawing(result, experiment=shown, fold_weak=fold_weak)))
    if experiment is not None or fold_weak:
        raise InputError("experiment and fold_weak are for the chart of a graph. Leave them out.")
    if isinstance(result, Scores):
        return overview_chart(result)
    if not hasattr(result, "chart"):
        raise InputError(
            f"A {type(result).__name__} has no chart. Give a graph or a verb's result."
        )
    return result.chart()
