"""Graphs for other tools, and two graphs side by side."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import networkx as nx
import pandas as pd

from circuits.charts import style
from circuits.charts.comparison import (
    comparison_chart,
    node_comparison_chart,
    report_comparison_chart,
)
from circuits.charts.export import chart_bytes
from circuits.charts.figures import chart
from circuits.charts.network import Drawing, network_chart
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.files import PathLike, is_same_file, name_as_text, write_file
from circuits.core.parts import is_head
from circuits.core.results import Result
from circuits.graph import box_matching, compare
from circuits.graph.build import FORMAT, Graph, check_same_model, is_by_position, is_report, unit_of
from circuits.graph.circuit_graphs import with_every_edge
from circuits.graph.drawing import MAX_DRAWN, drawing
from circuits.graph.exchange import eap_bytes
from circuits.graph.exchange_markup import dot_bytes, graphml_bytes
from circuits.graph.experiments import choose_experiment
from circuits.graph.files import graph_bytes
from circuits.graph.queries import edge_name
from circuits.graph.verbs import load_graph
from circuits.models.loading import ModelLike, open_weights
from circuits.tasks.bad_rows import counted

GraphLike: TypeAlias = Graph | PathLike

DRAWN = 60
SUFFIXES = {
    ".json": "eap",
    ".graphml": "graphml",
    ".dot": "dot",
    ".gv": "dot",
    ".html": "html",
    ".htm": "html",
}


def _html_bytes(graph: Graph) -> bytes:
    if unit_of(graph) != "edge" or (is_report(graph) and "arrows" in graph.graph):
        return chart_bytes(chart(graph), "html")
    tables = Drawing(**drawing(graph, experiment=choose_experiment(graph)))
    return chart_bytes(network_chart(tables, zoom=True), "html")


_WRITERS: dict[str, Callable[[Graph], bytes]] = {
    "eap": lambda graph: eap_bytes(graph if unit_of(graph) == "edge" else with_every_edge(graph)),
    "graphml": graphml_bytes,
    "dot": lambda graph: dot_bytes(graph, style.KIND_COLOURS),
    "html": _html_bytes,
    FORMAT: graph_bytes,
}


def export_graph(
    graph: GraphLike, path: PathLike, *, format: str | None = None, model: ModelLike = None
) -> None:
    """Writes a graph for another tool, and warns of anything that the format cannot hold.

    Args:
        graph: A graph, or a graph file.
        path: The file to write. It cannot be the graph's own file.
        format: `eap`, `graphml`, `dot`, `html` or `head-circuits`. Without it the suffix decides,
            and `.json` is EAP-IG's and MIB's; `save_graph` writes our own.
        model: Supplies the shape that `eap` needs, for a graph that does not record it.
    """
    chosen = SUFFIXES.get(Path(path).suffix.lower()) if format is None else format
    if chosen is None:
        raise InputError(
            f"The name {path} does not say which format to write. End it with one of "
            f"{', '.join(SUFFIXES)}, or choose the format."
        )
    opened = _open(graph)
    if isinstance(graph, str | os.PathLike) and is_same_file(graph, path):
        raise InputError(f"The export would replace {graph} itself. Choose another name.")
    write_file(path, export_bytes(opened if model is None else _shaped(opened, model), chosen))
    for caveat in export_caveats(opened, chosen):
        warnings.warn(caveat, stacklevel=2)


def export_caveats(graph: Graph, format: str) -> list[str]:
    """How the graph's meaning changes in this format."""
    caveats = []
    if format == "eap" and unit_of(graph) == "neuron":
        caveats.append("Each neuron is written as its whole MLP, which makes the circuit larger.")
    if format == "eap" and is_by_position(graph):
        caveats.append(
            "EAP-IG's format cannot hold positions, so each edge is written as if it held at all "
            "of them. That is a larger circuit, with other figures. Our own JSON, GraphML and DOT "
            "keep positions."
        )
    return caveats


def export_bytes(graph: Graph, format: str) -> bytes:
    check_choice("format", format, _WRITERS)
    return _WRITERS[format](graph)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Edges are (writer, reader, kind), the strongest first.

    Where both graphs are circuits by position, they are (writer, reader, kind, position). Where
    either is a circuit of nodes, they are (node, position).
    """

    first: Graph
    second: Graph
    names: tuple[str, str]
    notes: tuple[str, ...]  # reasons why the overlap may mislead
    _edges: pd.DataFrame
    _matches: list[box_matching.Match] | None = None  # if both are reports

    @property
    def by_position(self) -> bool:
        return "at" in self._edges

    @property
    def shared(self) -> list[compare.Item]:
        return self._found_in(compare.BOTH)

    @property
    def only_first(self) -> list[compare.Item]:
        return self._found_in(compare.FIRST)

    @property
    def only_second(self) -> list[compare.Item]:
        return self._found_in(compare.SECOND)

    @property
    def jaccard(self) -> float:
        """Shared edges over the edges of either. Two empty graphs are the same, so get 1."""
        return len(self.shared) / len(self._edges) if len(self._edges) else 1.0

    @property
    def shared_heads(self) -> list[str]:
        return [name for name in self.first if name in self.second and is_head(name)]

    def frame(self) -> pd.DataFrame:
        """A row for each edge: where it is found, and its strength and rank in each graph."""
        return self._edges.copy()

    @property
    def of_reports(self) -> bool:
        return self._matches is not None

    def boxes(self) -> pd.DataFrame:
        """Two reports' boxes, matched by position, attention and what they carry."""
        if self._matches is None:
            raise InputError("Only two reports have boxes to match. Use frame() for the edges.")
        return box_matching.match_table(self._matches)

    def chart(self, edges: int | None = None) -> style.Chart:
        """Both graphs in one drawing, with the `edges` (by default 60) ranked best in either.

        Two reports are drawn side by side, unless `edges` is given.
        """
        if self._matches is not None and edges is None:
            return report_comparison_chart([self.first, self.second], self._matches)
        edges = DRAWN if edges is None else edges
        check_count("The number of edges to draw", edges, most=MAX_DRAWN)
        one, other = self.names
        words = {compare.BOTH: "in both", compare.FIRST: f"only in {one}"}
        words[compare.SECOND], mixed = f"only in {other}", "in both, but its positions differ"
        if "node" in self._edges:
            return node_comparison_chart(self._edges, words, [self.first, self.second])
        by_edge = self._edges.groupby(compare.EDGE_COLUMNS, sort=False)
        rows = self._edges[by_edge.ngroup() < edges]
        groups: dict[str, str] = {}
        for row in rows.itertuples(index=False):
            if groups.setdefault(edge_name(row[:3]), words[row.found_in]) != words[row.found_in]:
                groups[edge_name(row[:3])] = mixed
        legend = (*words.values(), *[mixed] * self.by_position)
        union = compare.union_graph(self.first, self.second, rows)
        drawn = comparison_chart(Drawing(**drawing(union)), groups, legend)
        if len(rows) == len(self._edges):
            return drawn
        return drawn.properties(title=f"The {edges} strongest of {by_edge.ngroups:,} edges")

    def __repr__(self) -> str:
        if self._matches is None:
            return self._overlap()
        alone = [sum(x.boxes[1 - side] is None for x in self._matches) for side in (0, 1)]
        arrows = box_matching.shared_arrows(self.first, self.second, self._matches)
        text = (
            f"{counted(len(self._matches) - sum(alone), 'box', 'boxes')} matched by what they do, "
            f"{alone[0]} only in {self.names[0]}, {alone[1]} only in {self.names[1]}; "
            f"{counted(arrows, 'arrow')} in both."
        )
        return (
            text
            if compare.differ(self.first, self.second, "fingerprint")
            else f"{text} {self._overlap()}"
        )

    def _shown(self) -> pd.DataFrame:
        return self.boxes() if self.of_reports else self.frame()

    def _overlap(self) -> str:
        one, other = self.names
        unit = "node" if "node" in self._edges else "edge"
        items = f"({unit}, position) pairs" if self.by_position else f"{unit}s"
        return (
            f"{len(self.shared):,} {items} in both, {len(self.only_first):,} only in {one}, "
            f"{len(self.only_second):,} only in {other} (Jaccard {self.jaccard:.2f}); "
            f"{len(self.shared_heads)} heads in both."
        )

    def _found_in(self, where: str) -> list[compare.Item]:
        columns = self._edges.columns[: self._edges.columns.get_loc("found_in")]
        rows = self._edges.loc[self._edges["found_in"] == where, columns]
        return list(rows.itertuples(index=False, name=None))


def compare_graphs(
    first: GraphLike,
    second: GraphLike,
    *,
    heads_only: bool = False,
    names: tuple[str, str] | None = None,
) -> Comparison:
    """Finds the edges that two graphs share, and those that only one has. It needs no model.

    If both are circuits by position, their (edge, position) pairs are compared. If both are
    reports, their boxes are matched too, whatever their models.

    Args:
        first: A graph, a report, or a graph file.
        second: Another.
        heads_only: Whether to leave out the embedding, the MLPs and the logits.
        names: What the summary and the legend call the two graphs.
    """
    one, other = _open(first), _open(second)
    if heads_only:
        one, other = compare.between_heads(one), compare.between_heads(other)
    names = names or (_name(first, "the first"), _name(second, "the second"))
    if names[0] == names[1]:
        names = "the first", "the second"
    overlap = compare.overlap(one, other)
    names = name_as_text(str(names[0])), name_as_text(str(names[1]))
    of_reports = is_report(one) and is_report(other) and not heads_only
    matches = box_matching.match_boxes(one, other) if of_reports else None
    return Comparison(one, other, names, compare.caveats(one, other, of_reports), overlap, matches)


def _open(graph: GraphLike) -> Graph:
    if isinstance(graph, str | os.PathLike):
        return load_graph(graph)
    if isinstance(graph, Result) and hasattr(graph, "graph"):
        return graph.graph
    if not isinstance(graph, nx.MultiDiGraph):
        raise InputError(
            f"A {type(graph).__name__} is not a graph. Give one from build_graph or load_graph, "
            "or a graph file's path."
        )
    return graph


def _name(graph: GraphLike, otherwise: str) -> str:
    return Path(graph).name if isinstance(graph, str | os.PathLike) else otherwise


def _shaped(graph: Graph, model: ModelLike) -> Graph:
    weights = open_weights(model, device="cpu")
    check_same_model(graph, weights.name, weights.fingerprint)
    arch = weights.arch
    shape = {"n_layers": arch.n_layers, "n_heads": arch.n_heads, "d_model": arch.d_model}
    shape["parallel_attn_mlp"] = arch.parallel
    for field, value in shape.items():
        if graph.graph.get(field) not in (None, value):
            raise InputError(
                f"The graph has {field} = {graph.graph[field]}, and {weights.name} has {value}. "
                "Name the model that the graph was made from."
            )
    shaped = graph.copy()
    shaped.graph.update(shape)
    return shaped
