"""Graph JSON: networkx's node-link form, strict, and the same bytes for the same graph."""

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

import networkx as nx
import numpy as np

from circuits.core.errors import InputError, first_line
from circuits.core.files import check_size
from circuits.core.parts import INTO, is_head, node_fields, node_order
from circuits.graph.build import FORMAT, VERSION, VERSION_OF_NODES, Graph, Record, version_of

MAX_BYTES = 512_000_000  # all 1.5 million edges of a 7B model take 220 MB
MAX_DEPTH = 32
_SURROGATE = re.compile("[\ud800-\udfff]")
_KEYS = ("Q", "K", "V", INTO)


def graph_bytes(graph: Graph, check: bool = True) -> bytes:
    """One node or edge a line. With `check`, refuses a graph that could not be read back."""
    if not isinstance(graph, nx.MultiDiGraph):
        raise InputError(f"A {type(graph).__name__} is not a graph. Give one from build_graph.")
    encode = json.JSONEncoder(allow_nan=False, sort_keys=True, default=_plain).encode
    try:
        rank = {name: node_order(name) for name in graph}
        edges = sorted(
            graph.edges(keys=True, data=True),
            key=lambda e: (rank[e[0]], rank[e[1]], _KEYS.index(e[2])),
        )
        nodes = [graph.nodes[name] | {"id": name} for name in sorted(graph, key=rank.__getitem__)]
        header = {"format": FORMAT} | graph.graph | {"version": version_of(graph)}
        text = (
            '{"directed": true, "multigraph": true,\n'
            f'"graph": {encode(header)},\n'
            '"nodes": [\n' + ",\n".join(map(encode, nodes)) + '\n],\n"edges": [\n'
        )
        links = [data | {"source": u, "target": v, "key": key} for u, v, key, data in edges]
        text += ",\n".join(map(encode, links)) + "\n]}\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"The graph cannot be saved: {first_line(error)}. Its nodes must be heads, MLPs, embed "
            "or logits; its keys Q, K, V or in; and its attributes text, finite numbers or lists."
        ) from None
    data = text.encode()
    if check:
        _check("The graph", parse_json("The graph", data))
    return data


def parse_json(name: str, data: bytes) -> Any:
    check_size(name, data, MAX_BYTES)
    try:
        return json.loads(data)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InputError(
            f"{name} is not valid JSON ({first_line(error)}). It may be cut short, or not saved "
            "as UTF-8: export it again."
        ) from None


def read_graph(name: str, content: Any) -> Graph:
    """From parsed JSON. Attributes that we do not know are kept."""
    _check(name, content)
    graph = Graph()
    graph.graph.update(content["graph"])
    graph.add_nodes_from((node["id"], _without(node, "id")) for node in content["nodes"])
    graph.add_edges_from(
        (edge["source"], edge["target"], edge["key"], _without(edge, "source", "target", "key"))
        for edge in content["edges"]
    )
    return graph


def schema() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("schema.json").read_bytes())


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _without(record: Record, *names: str) -> Record:
    return {name: value for name, value in record.items() if name not in names}


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested more than {MAX_DEPTH} deep, which no graph is.")


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator

    return Draft202012Validator(schema())


def _check(name: str, content: Any) -> None:
    header = content.get("graph") if isinstance(content, dict) else None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(
            f"{name} is not a Head Circuits graph. Open a file from `circuits graph`, from the "
            "dashboard's download, or from EAP-IG."
        )
    if isinstance(header.get("version"), int) and header["version"] > VERSION_OF_NODES:
        raise InputError(
            f"{name} has format version {header['version']}, which is newer than the version "
            f"{VERSION_OF_NODES} that this release reads. Upgrade Head Circuits."
        )
    # The schema takes 0.1 ms an edge, so edges of the commonest plain form are passed by hand.
    if isinstance(content.get("edges"), list):
        unusual = content | {"edges": [edge for edge in content["edges"] if not _is_plain(edge)]}
    else:
        unusual = content
    problem = next(_value_problems(name, unusual), None)
    if problem is None and (error := next(_validator().iter_errors(unusual), None)):
        place = ".".join(step for step in error.absolute_path if isinstance(step, str))
        problem = f"in {place or 'its top level'}, {error.message[:200]}"
    problem = problem or next(_structure_problems(content), None)
    if problem:
        raise InputError(f"{name} is damaged: {problem}. Mend it, or export it again.")


def _is_plain(edge: Any) -> bool:
    if type(edge) is not dict or edge.get("key") not in _KEYS:
        return False
    numbers = [edge[name] for name in ("score", "excess", "z") if name in edge]
    named = type(edge.get("source")) is type(edge.get("target")) is str
    plain = all(type(number) is float and abs(number) <= 1e300 for number in numbers)
    return named and plain and len(edge) == 3 + len(numbers)


def _value_problems(name: str, value: Any, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise _too_deep(name)
    if isinstance(value, float) and not math.isfinite(value):
        yield "it holds NaN or an infinite number"
    elif isinstance(value, str) and _SURROGATE.search(value):
        yield "it holds half of a character"
    elif isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _value_problems(name, inner, depth + 1)


def _structure_problems(content: Record) -> Iterator[str]:
    depth: dict[str, float] = {}
    for node in content["nodes"]:
        if node["id"] in depth or node["id"] != node["id"].strip():
            yield f"the node {node['id']!r} is listed twice, or misspelt"
        if any(node.get(name) not in (None, at) for name, at in node_fields(node["id"]).items()):
            yield f"the node {node['id']} has another layer or head than its name says"
        if content["graph"]["version"] == VERSION_OF_NODES and _has_repeats(node):
            yield f"the node {node['id']} lists a position twice"
        if "N" in node["id"] and content["graph"].get("unit") != "neuron":
            yield f"it has the neuron {node['id']}, and its unit is not neuron"
        depth[node["id"]] = node_order(node["id"])[0]
    heads = set(filter(is_head, depth))
    seen, by_position = set(), content["graph"]["version"] > VERSION
    for edge in content["edges"]:
        key = writer, reader, kind = edge["source"], edge["target"], edge["key"]
        if writer not in depth or reader not in depth:
            yield f"the edge {':'.join(key)[:80]} names a node that is not listed"
        elif key in seen:
            yield f"the edge {':'.join(key)} is listed twice"
        elif depth[writer] >= depth[reader] or (kind == INTO) == (reader in heads):
            yield f"the edge {':'.join(key)} cannot exist in a transformer"
        elif by_position and _has_repeats(edge):
            yield f"the edge {':'.join(key)} lists a position twice"
        seen.add(key)


def _has_repeats(record: Record) -> bool:
    return len(at := record.get("at", ())) > len(set(map(str.casefold, at)))
