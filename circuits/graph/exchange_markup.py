"""GraphML and DOT. Both hold only flat values, so lists and records are written as JSON text."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from circuits.core.parts import node_order
from circuits.graph.build import Graph, Key, Record, positions_of
from circuits.graph.eap_scores import FILE_SCORES
from circuits.graph.experiments import choose_experiment, verification_in
from circuits.graph.queries import strength

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_RESERVED = ("id", "node_default", "edge_default")  # graph attributes that networkx acts on
_GRAPHML_TYPES: dict[str, set[type]] = {"boolean": {bool}, "long": {int}, "double": {int, float}}
_GRAPHML_START = (
    '<?xml version="1.0" encoding="utf-8"?>\n'
    '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
)
_GRAPHML_END = "</graph>\n</graphml>\n"

# Only these reach a DOT file: Graphviz acts on many names, and loads files for some.
_DOT_NODE_FIELDS = ("layer", "head", "note", "roles", "at", "score", "scores")
_DOT_EDGE_FIELDS = (
    "score",
    "excess",
    "z",
    "effect",
    "verdict",
    "verdict_at",
    "note",
    "verifications",
    "at",
    "scores",
)
_NOT_IN_DOT = ("order", FILE_SCORES)  # megabytes about edges outside the graph
_DOT_STYLES = {"local": "dashed", "weak": "dotted"}


def graphml_bytes(graph: Graph) -> bytes:
    """Written line by line: networkx's writer builds a tree, at several times the time and memory.

    An edge has no id, since ids must be unique. networkx reads its key from the attribute.
    """
    record = {name: value for name, value in _flat(graph.graph).items() if name not in _RESERVED}
    keys = _GraphMLKeys()
    lines = ['<graph edgedefault="directed">', keys.data("graph", record)]
    lines += (f'<node id="{name}">{keys.data("node", data)}</node>' for name, data in _nodes(graph))
    lines += (
        f'<edge source="{u}" target="{v}">{keys.data("edge", data | {"key": kind})}</edge>'
        for (u, v, kind), data in _edges(graph)
    )
    return "\n".join([_GRAPHML_START, *keys.declarations(), *lines, _GRAPHML_END]).encode()


class _GraphMLKeys:
    """GraphML declares each attribute once, with one type. This gathers them as they are used."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], tuple[str, set[type]]] = {}

    def data(self, owner: str, record: Record) -> str:
        elements = []
        for name, value in record.items():
            if (owner, name) not in self._keys:
                self._keys[owner, name] = f"d{len(self._keys)}", set()
            key, types = self._keys[owner, name]
            types.add(type(value))
            text = escape(value, {"\r": "&#13;"}) if isinstance(value, str) else str(value).lower()
            elements.append(f'<data key="{key}">{text}</data>')
        return "".join(elements)

    def declarations(self) -> Iterator[str]:
        for (owner, name), (key, types) in self._keys.items():
            kind = next((kind for kind, held in _GRAPHML_TYPES.items() if types <= held), "string")
            yield f'<key id="{key}" for="{owner}" attr.name={quoteattr(name)} attr.type="{kind}"/>'


def dot_bytes(graph: Graph, colours: Mapping[str, str]) -> bytes:
    """Layers run left to right. `colours` is by kind, and an edge's width shows its strength."""
    record = {name: value for name, value in graph.graph.items() if name not in _NOT_IN_DOT}
    lines = [
        "digraph circuit {",
        f"rankdir=LR; comment={_quoted(_as_json(record))};",
        "node [shape=box, style=rounded, fontname=Helvetica];",
    ]
    nodes = dict(_nodes(graph))
    for name, data in nodes.items():
        at = _legible(", ".join(positions_of(graph.nodes[name])))
        caption = "\n".join(
            filter(None, [name, at, str(data.get("name") or data.get("label") or "")])
        )
        fields = {"label": caption, "role": data.get("label")} | _only(data, _DOT_NODE_FIELDS)
        lines.append(f"{name} [{_attributes(fields)}];")
    for _, column in groupby(nodes, key=lambda name: node_order(name)[0]):
        lines.append(f"{{rank=same; {'; '.join(column)}}}")
    edges = list(_edges(graph))
    top = max((abs(strength(data)) for _, data in edges), default=0.0) or 1.0
    for (writer, reader, kind), data in edges:
        look = {
            "color": colours[kind],
            "penwidth": round(0.8 + 3.2 * abs(strength(data)) / top, 2),
            "style": _DOT_STYLES.get(data.get("verdict", "")),
            "label": _legible(", ".join(positions_of(graph.edges[writer, reader, kind]))) or None,
        }
        rest = _attributes(look | _only(data, _DOT_EDGE_FIELDS))
        lines.append(f"{writer} -> {reader} [key={kind}, kind={kind}, {rest}];")
    return "\n  ".join(lines).encode() + b"\n}\n"


def _nodes(graph: Graph) -> Iterator[tuple[str, Record]]:
    return ((name, _flat(graph.nodes[name])) for name in sorted(graph, key=node_order))


def _edges(graph: Graph) -> Iterator[tuple[Key, Record]]:
    """In a fixed order. The verdict in the graph's main experiment gets its own attribute."""
    rank, experiment = {name: node_order(name) for name in graph}, choose_experiment(graph)
    edges = graph.edges(keys=True, data=True)
    for u, v, kind, data in sorted(edges, key=lambda e: (rank[e[0]], rank[e[1]], e[2])):
        record = verification_in(data, experiment) or {}
        verdict = {"verdict": record.get("verdict"), "verdict_at": record.get("position")}
        yield (u, v, kind), _flat(verdict | data | {"kind": kind})


def _flat(data: Record) -> Record:
    """Text, numbers and booleans only. Missing values are left out."""
    flat: Record = {}
    for name in sorted(data, key=str):
        value = data[name]
        if type(value) not in (str, float, type(None)):  # most are, and `_plain` is slow
            value = _plain(value)
            value = json.dumps(value) if isinstance(value, dict | list) else value
        if isinstance(value, str):
            flat[_legible(str(name))] = _legible(value)
        elif isinstance(value, int) or (value is not None and math.isfinite(value)):
            flat[_legible(str(name))] = value
    return flat


def _plain(value: Any) -> Any:
    """As JSON holds it, with NaN as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def _as_json(value: Any) -> str:
    return json.dumps(_plain(value))


def _legible(text: str) -> str:
    return text if text.isprintable() else _NOT_IN_XML.sub("\ufffd", text)


def _only(data: Record, names: tuple[str, ...]) -> Record:
    return {name: data.get(name) for name in names}


def _attributes(fields: Record) -> str:
    """DOT's numerals have no exponent."""
    written = {
        name: _quoted(value)
        if isinstance(value, str)
        else np.format_float_positional(value, trim="-")
        for name, value in fields.items()
        if value is not None
    }
    return ", ".join(f"{name}={value}" for name, value in written.items())


def _quoted(text: str) -> str:
    """In quotes, text is never taken for an HTML label."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\r", "").replace("\n", "\\n")
    return f'"{escaped}"'
