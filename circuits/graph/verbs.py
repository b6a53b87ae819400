"""Graphs: selected from scores or effects, saved, and opened."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from circuits.core.errors import InputError
from circuits.core.files import PathLike, check_size, read_file, warn_if_misnamed, write_file
from circuits.core.parts import parse_head
from circuits.graph import eap_tensors, exchange, files
from circuits.graph.build import EdgeValues, Graph, graph_of
from circuits.graph.selection import DEFAULT_EDGES, Selection


def build_graph(
    scores: EdgeValues,
    *,
    threshold: float | None = None,
    top_k: int | None = None,
    edges: int | None = None,
    standout: int | None = None,
    kinds: Sequence[str] | None = None,
    layers: tuple[int, int] | None = None,
    labels: Mapping[str, str] | None = None,
) -> Graph:
    """Selects edges from `score`'s result by excess, or from `sweep`'s by the effect's size.

    `threshold`, `top_k`, `edges` and `standout` each narrow the graph, in that order. Given none of
    them, it keeps the 60 scores that stand out most, or the 60 largest effects.

    Args:
        scores: The result of `score` or of `sweep`.
        threshold: The least excess, or the least size of an effect.
        top_k: The most edges into each reader's Q, K or V.
        edges: The most edges in all.
        standout: Keeps this many edges: those that stand out most from their heads' other edges.
        kinds: Some of `Q`, `K` and `V`.
        layers: The first and the last layer to keep.
        labels: A role for each head, as `head_roles(model).labels()` gives.
    """
    if not hasattr(scores, "edge_records"):
        raise InputError("build_graph takes the result of circuits.score or of circuits.sweep.")
    selection = Selection(kinds, layers, threshold, top_k, edges, standout)
    if all(rule is None for rule in (threshold, top_k, edges, standout)):
        of_effects = scores.record()["measure"] == "effect"  # effects have no hairball to avoid
        selection = replace(selection, **{"edges" if of_effects else "standout": DEFAULT_EDGES})  # type: ignore[arg-type]
    graph = graph_of(scores, selection.keep(scores.strength, scores.n_heads), selection)
    for head, label in (labels or {}).items():
        if (name := str(parse_head(head))) in graph:
            graph.nodes[name]["label"] = label
    return graph


def save_graph(graph: Graph, path: PathLike) -> None:
    """Writes graph JSON, atomically. The same graph always gives the same bytes.

    Args:
        graph: From `build_graph`, `load_graph` or a result's `graph`.
        path: The file to write.
    """
    write_file(path, files.graph_bytes(graph))
    warn_if_misnamed(path, "JSON", "`circuits export` converts it to GraphML, DOT or HTML.")


def load_graph(path: PathLike) -> Graph:
    """Reads a graph file. It needs no model, and runs no code from the file.

    Args:
        path: Our graph JSON, or a `.json` or `.pt` file of EAP-IG or MIB. For one of theirs,
            `graph.graph["notes"]` says what was left out or looks wrong.
    """
    return graph_from_bytes(str(path), read_file(path, files.MAX_BYTES))


def graph_from_bytes(name: str, data: bytes) -> Graph:
    if eap_tensors.is_torch_file(data):
        check_size(name, data, files.MAX_BYTES)
        return eap_tensors.from_torch_file(name, data)
    content = files.parse_json(name, data)
    return (
        exchange.from_eap(content, name)
        if exchange.is_eap(content)
        else files.read_graph(name, content)
    )
