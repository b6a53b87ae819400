"""The parts of a model, and the one parser of their names.

A **node** is `embed`, a head such as `L4H11`, `MLP3`, one of its neurons such as `L3N7`, `logits`,
or `resid9`, the whole stream as it enters layer 9. An **edge** is a writer's output entering one
input of a later reader: `L4H11:L5H1:K`, `embed:MLP0` or `L9H9:logits`. A **part** is either of
them, at every position or at a named one: `MLP0:L8H11:V@country`.
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from circuits.core.errors import InputError

KINDS = ("Q", "K", "V")
INTO = "in"  # the kind of an edge into an MLP or the logits

_LAST = 10**6  # past any number that the parser reads
_NUMBER = "([0-9]{1,6})"
_HEAD = re.compile(rf"l{_NUMBER}h{_NUMBER}|{_NUMBER}\.{_NUMBER}|a{_NUMBER}\.h{_NUMBER}")
_NEURON = re.compile(rf"l{_NUMBER}n{_NUMBER}")
_MLP = re.compile(rf"m(?:lp)?{_NUMBER}")
_RESID = re.compile(rf"resid{_NUMBER}")


class NodeKind(IntEnum):
    """In the order of computation within a layer."""

    EMBED = 0
    RESID = 1  # the stream that enters the layer
    HEAD = 2
    NEURON = 3
    MLP = 4
    LOGITS = 5


_NAMES = ("embed", "resid{0}", "L{0}H{1}", "L{0}N{1}", "MLP{0}", "logits")


class Node(NamedTuple):
    """Nodes sort in the order of computation: an MLP comes after its layer's heads."""

    layer: int
    kind: NodeKind
    index: int = 0  # type: ignore[assignment]  # among its layer's heads, or its neurons

    @classmethod
    def head(cls, layer: int, index: int) -> "Node":
        return cls(layer, NodeKind.HEAD, index)

    @classmethod
    def neuron(cls, layer: int, index: int) -> "Node":
        return cls(layer, NodeKind.NEURON, index)

    @classmethod
    def mlp(cls, layer: int) -> "Node":
        return cls(layer, NodeKind.MLP)

    @classmethod
    def resid(cls, layer: int) -> "Node":
        return cls(layer, NodeKind.RESID)

    @property
    def is_head(self) -> bool:
        return self.kind == NodeKind.HEAD

    @property
    def is_neuron(self) -> bool:
        return self.kind == NodeKind.NEURON

    @property
    def is_mlp(self) -> bool:
        return self.kind == NodeKind.MLP

    @property
    def is_resid(self) -> bool:
        return self.kind == NodeKind.RESID

    @property
    def depth(self) -> float:
        """Its layer, half a layer more for an MLP or a neuron, and a little less for the stream."""
        if self == LOGITS:
            return float("inf")
        return self.layer + 0.5 * (self.is_mlp or self.is_neuron) - 0.25 * self.is_resid

    def __str__(self) -> str:
        return _NAMES[self.kind].format(self.layer, self.index)

    @classmethod
    def parse(cls, name: "str | Node") -> "Node":
        """Also reads `4.11`, and EAP-IG's `a4.h11`, `m3` and `input`, in any letter case."""
        if (node := _read_node(name)) is None:
            raise InputError(
                f"{name!r} is not a node. Write a head as in L4H11, an MLP as in MLP0, a neuron as "
                "in L10N7, the stream that enters a layer as in resid9, or embed."
            )
        return node


EMBED, LOGITS = Node(-1, NodeKind.EMBED), Node(_LAST, NodeKind.LOGITS)


class Edge(NamedTuple):
    writer: Node
    reader: Node
    kind: str  # Q, K or V into a head, else `INTO`

    def __str__(self) -> str:
        return ":".join(self.key)

    @property
    def key(self) -> tuple[str, str, str]:
        """The edge's (source, target, key) in a graph."""
        return str(self.writer), str(self.reader), self.kind

    @property
    def between_heads(self) -> bool:
        return self.writer.is_head and self.reader.is_head

    @classmethod
    def parse(cls, name: "EdgeLike") -> "Edge":
        """Reads a name, or a graph's (source, target, key). The kind `in` may be left out."""
        fields = list(name) if isinstance(name, tuple | list) else str(name).split(":")
        writer, reader = map(_read_node, fields[:2]) if len(fields) in (2, 3) else (None, None)
        kind = str(fields[2]).strip().upper() if len(fields) == 3 else "IN"
        if not writer or not reader or kind not in (KINDS if reader.is_head else ("IN",)):
            raise InputError(
                f"{name!r} is not an edge. Write the writer, the reader and, into a head, Q, K or "
                "V, as in L4H11:L5H1:K, embed:MLP0 or L9H9:logits."
            )
        if reader.is_resid:
            raise InputError(
                f"{reader} is the whole stream, not a reader. Name it or {writer} alone."
            )
        if writer.depth >= reader.depth:
            raise InputError(
                f"{reader} cannot read {writer}: a head reads only earlier layers, and no node "
                "reads a later one. Name the earlier node first, as in L4H11:L5H1:K."
            )
        return cls(writer, reader, kind if reader.is_head else INTO)


class Part(NamedTuple):
    what: Node | Edge
    at: str | None = None  # the name of a position, in any letter case

    def __str__(self) -> str:
        return str(self.what) if self.at is None else f"{self.what}@{self.at}"

    @property
    def writer(self) -> Node:
        """The node whose output is changed."""
        return writer_of(self.what)

    @classmethod
    def parse(cls, name: "PartLike") -> "Part":
        if isinstance(name, Part):
            return name
        if isinstance(name, Node):
            return cls(name)
        if not isinstance(name, str):
            return cls(Edge.parse(name))
        what, marked, position = name.partition("@")
        if marked and not what.strip():
            raise InputError(f"{name!r} follows no part. Write the two together, as in L9H9@END.")
        if marked and not position.strip():
            raise InputError(f"{name!r} names no position after its @. Write one, such as @END.")
        return cls(Edge.parse(what) if ":" in what else Node.parse(what), position.strip() or None)


EdgeLike = str | Edge | tuple[str, str, str]
PartLike = EdgeLike | Node | Part


def writer_of(site: Node | Edge) -> Node:
    return site.writer if isinstance(site, Edge) else site


def parse_head(name: str | Node) -> Node:
    node = _read_node(name)
    if node is None or not node.is_head:
        shown = name if node is None else str(node)
        raise InputError(f"{shown!r} is not a head. Write its layer and number, as in 'L4H11'.")
    return node


def parse_parts(names: Any) -> list[Part]:
    """One part, or any number of them. Repeats are dropped."""
    if isinstance(names, str | Node | Edge | Part):
        return [Part.parse(names)]
    listed = list(names) if hasattr(names, "__iter__") else [names]
    if isinstance(names, Mapping) or any(hasattr(name, "along") for name in listed):
        raise InputError(
            "Only the names of parts can be given here, without values. To set a part to a value, "
            "use intervene, as in intervene(model, [Edit('MLP10', to=tensor)], task)."
        )
    if not hasattr(names, "__iter__"):
        raise InputError(f"{names!r} is not a list of edges or nodes, such as ['L4H11:L5H1:K'].")
    joined: list[Any] = []
    for name in listed:  # a shell or a text box splits `L3H10 @END` in two
        stray = isinstance(name, str) and name.startswith("@") and joined
        joined.append(f"{joined.pop()}{name}" if stray and "@" not in str(joined[-1]) else name)
    return list(dict.fromkeys(map(Part.parse, joined)))


def all_heads(n_layers: int, n_heads: int) -> list[Node]:
    """Every head, in the order that indexes tensors: `layer * n_heads + head`."""
    return [Node.head(layer, head) for layer in range(n_layers) for head in range(n_heads)]


def is_head(name: str) -> bool:
    """Whether a graph's node is a head."""
    node = _read_node(name)
    return node is not None and node.is_head


def node_fields(name: str) -> dict[str, int]:
    """The `layer` and `head` that a node has, as a graph stores them."""
    node = Node.parse(name)
    if node.is_head:
        return {"layer": node.layer, "head": node.index}
    return {"layer": node.layer} if node.is_mlp or node.is_neuron else {}


def node_order(name: str) -> tuple[float, int]:
    """(depth, head): where a graph's node is drawn and listed."""
    node = Node.parse(name)
    return node.depth, node.index


def _read_node(name: object) -> Node | None:
    # A float is refused: 1.10 and 1.1 are one number but two heads.
    return name if isinstance(name, Node) else _read_name(name) if isinstance(name, str) else None


@lru_cache(32_768)
def _read_name(name: str) -> Node | None:
    name = name.strip().lower()
    forms = _RESID, _HEAD, _NEURON, _MLP
    for kind, form in zip(list(NodeKind)[1:], forms, strict=False):
        if found := form.fullmatch(name):
            layer, *index = (int(number) for number in found.groups() if number is not None)
            return Node(layer, kind, *index)
    return {"embed": EMBED, "input": EMBED, "logits": LOGITS}.get(name)
