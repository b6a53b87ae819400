"""`chart`: the dashboard's figure for a result, as an Altair chart for a notebook or a paper."""

from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx

from circuits.charts import style
from circuits.charts.discovery import node_chart
from circuits.charts.mechanism import mechanism_chart
from circuits.charts.network import Drawing, network_chart
from circuits.charts.scores import neuron_chart, overview_chart
from circuits.core.errors import InputError
from circuits.core.parts import PartLike, parse_parts
from circuits.graph.build import is_report, unit_of
from circuits.graph.drawing import drawing
from circuits.graph.experiments import choose_experiment
from circuits.scores.neurons import NeuronScores
from circuits.scores.result import Scores


def chart(
    result: Any,
    *,
    experiment: Mapping[str, Any] | None = None,
    fold_weak: bool = False,
    pinned: Iterable[PartLike] = (),
) -> style.Chart:
    """The figure of a graph, or of another verb's result. Save it with `.save("figure.pdf")`.

    Args:
        result: A graph or a result. The other arguments are for a graph.
        experiment: Values that pick out one experiment's records, such as `{"ablation": "zero"}`.
            Only its verdicts are drawn, and the title names it. The default is the newest.
        fold_weak: Counts a verified graph's weak edges in the title, and does not draw them.
        pinned: Heads and edges that are marked, and drawn however weak they are.
    """
    names = [str(part.what) for part in parse_parts(pinned)]
    plain = experiment is None and not fold_weak and not names
    if isinstance(result, nx.MultiDiGraph) and plain and is_report(result):
        return mechanism_chart(result)
    if isinstance(result, nx.MultiDiGraph) and unit_of(result) != "edge":
        return node_chart(result)
    if isinstance(result, nx.MultiDiGraph):
        shown = choose_experiment(result, experiment)
        tables = drawing(result, experiment=shown, fold_weak=fold_weak, pinned=names)
        return network_chart(Drawing(**tables))
    if not plain:
        raise InputError("experiment, fold_weak and pinned are for a graph. Leave them out.")
    if isinstance(result, Scores):
        return overview_chart(result)
    if isinstance(result, NeuronScores):
        return neuron_chart(result)
    if not hasattr(result, "chart"):
        raise InputError(
            f"A {type(result).__name__} has no chart. Give a graph or a verb's result."
        )
    return result.chart()
