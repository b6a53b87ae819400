"""The graph JSON of EAP-IG (Hanna, Pezzelle and Belinkov 2024), which the MIB benchmark shares.

It names nodes `input`, `a4.h11`, `m3` and `logits`, and edges `a4.h11->a5.h5<k>`. It lists every
edge of the model and marks the circuit's with `in_graph`. A helpful edge has a positive score.
Where we write a rank as the `score`, the edge's own is beside it under a key that EAP-IG ignores.
"""

import json
import math
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from circuits.core.computation_graph import ComputationGraph
from circuits.core.errors import InputError
from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Edge, Node, node_fields
from circuits.graph.build import Graph, Key, Record, new_graph
from circuits.graph.eap_scores import FILE_SCORES, SOURCE, finite, mib_scores, own_score

MAX_HEADS = 100_000
MAX_LISTED = 2_000_000  # past this many edges in the model, only those with a score are written
SHAPE_FIELDS = ("n_layers", "n_heads", "parallel_attn_mlp", "d_model")
OWN_SCORE = "original_score"

_EDGE = re.compile(r"([a-z0-9.]+)->([a-z0-9.]+)(?:<([qkv])>)?")


class _Listed(NamedTuple):
    key: Key
    marked: bool
    score: float  # what MIB ranks it by
    own: Record  # the edge's attributes, if it is in the graph


class Spelling:
    """EAP-IG's names for the nodes and edges of a model of some shape."""

    def __init__(self, shape: Record) -> None:
        mlps = [True] * shape["n_layers"]
        self.full_graph = ComputationGraph(shape["n_heads"], mlps, shape["parallel_attn_mlp"])
        self.names = {str(node): _their_name(node) for node in (*self.full_graph.writers, LOGITS)}

    def has(self, key: Key) -> bool:
        try:
            edge = Edge.parse(key)
            self.full_graph.locate(edge)
        except InputError:
            return False
        return edge.key == key

    def edges(self) -> Iterator[Key]:
        for reader in (*self.full_graph.writers[1:], LOGITS):
            kinds, target = KINDS if reader.is_head else (INTO,), str(reader)
            for source in map(str, self.full_graph.sources(reader, kinds[0])):
                yield from ((source, target, kind) for kind in kinds)

    def spell(self, key: Key) -> str:
        writer, reader, kind = key
        suffix = "" if kind == INTO else f"<{kind.lower()}>"
        return f"{self.names[writer]}->{self.names[reader]}{suffix}"


def _their_name(node: Node) -> str:
    if node.is_head:
        return f"a{node.layer}.h{node.index}"
    return f"m{node.layer}" if node.is_mlp else "input" if node == EMBED else "logits"


def is_eap(data: Any) -> bool:
    """Whether parsed JSON is meant as an EAP-IG graph, sound or not."""
    if not isinstance(data, dict) or "graph" in data:
        return False
    return "cfg" in data or isinstance(data.get("edges"), dict)


def from_eap(data: Record, name: str = "The file") -> Graph:
    """The circuit in parsed JSON. A file that has scores but marks no edge gives all it scored.

    The scores of the other edges are kept in the graph's record, for MIB and for a later export.
    """
    try:
        shape = read_shape(data.get("cfg"))
        spelling = Spelling(shape)
        ours = {theirs: name for name, theirs in spelling.names.items()}
        nodes = dict(_marked_nodes(_section(data, "nodes"), ours))
        listed = list(_listed_edges(_section(data, "edges"), ours, spelling))
    except InputError as error:
        raise unsound(name, error) from None
    edges, notes = {edge.key: edge.own for edge in listed if edge.marked}, []
    if not edges and (edges := {edge.key: edge.own for edge in listed if edge.score}):
        notes.append("The file marks no circuit, so this is every edge that has a score.")
    notes += _caveats(data, listed)
    others = {
        ":".join(edge.key): edge.score
        for edge in listed
        if edge.score != edges.get(edge.key, {}).get("score", 0.0)
    }
    extras = {name: value for name, value in [("notes", notes), (FILE_SCORES, others)] if value}
    graph = new_graph(shape | {"source": SOURCE}, edges.items())
    graph.graph.update(extras)
    graph.add_nodes_from((node, node_fields(node) | values) for node, values in nodes.items())
    return graph


def unsound(name: str, cause: InputError) -> InputError:
    return InputError(f"{name} is not a sound EAP-IG graph: {cause}. Mend it, or export it again.")


def _caveats(data: Record, listed: list[_Listed]) -> Iterator[str]:
    entries = (node for node in [data, *data["nodes"].values()] if isinstance(node, dict))
    if any(entry.get("neurons") is not None for entry in entries):
        yield (
            "The file's masks over neurons are left out: nodes are whole here, so this circuit "
            "is larger than the file's."
        )
    # Attributions into the logits add up to about all that the model gains on the empty circuit.
    into_logits = [edge.score for edge in listed if edge.key[1] == "logits" and edge.score]
    if sum(into_logits or [edge.score for edge in listed]) < 0:
        yield (
            "The file's scores add up to less than zero, so its helpful edges seem to have the "
            "negative sign. They are kept as they are, but MIB's CPR takes helpful edges to be "
            "positive: negate the scores before you rely on it."
        )


def eap_bytes(graph: Graph) -> bytes:
    """Edges outside the graph are listed too, as EAP-IG itself lists them."""
    if missing := [field for field in SHAPE_FIELDS if graph.graph.get(field) is None]:
        raise InputError(
            f"EAP-IG's format needs the model's {' and '.join(missing)}, which this graph does not "
            "record. Name its model: --model on the command line, or model= in Python."
        )
    try:
        shape = read_shape(graph.graph)
    except InputError as error:
        raise InputError(f"The graph cannot be exported: {error}. Build it again.") from None
    spelling = Spelling(shape)
    scores = mib_scores(graph)
    strays = [node for node in graph if node not in spelling.names]
    strays += [":".join(map(str, key)) for key in scores if not spelling.has(key)]
    if strays:
        raise InputError(
            f"The graph has {strays[0]}, which a model of its shape does not. Remove it, or "
            "name the model that the graph was made from."
        )
    small = 3 * len(spelling.names) ** 2 // 2 <= MAX_LISTED
    edges = {
        spelling.spell(key): _entry(scores.get(key, 0.0), graph.get_edge_data(*key))
        for key in (spelling.edges() if small else sorted(scores))
    }
    nodes = {theirs: {"in_graph": ours in graph} for ours, theirs in spelling.names.items()}
    content = {"cfg": shape, "nodes": nodes, "edges": edges}
    return json.dumps(content, allow_nan=False).encode() + b"\n"


def _entry(score: float, edge: Record | None) -> Record:
    entry = {"score": score, "in_graph": edge is not None}
    if edge is None or (own_score(edge) or 0.0) == score:
        return entry
    return entry | {OWN_SCORE: own_score(edge)}


def _section(data: Record, name: str) -> Record:
    if not isinstance(data.get(name), dict):
        raise InputError(f"it has no object called {name}")
    return data[name]


def read_shape(cfg: Any) -> Record:
    """Older files have no `d_model`."""
    if not isinstance(cfg, dict):
        raise InputError("it has no object called cfg")
    shape: Record = {}
    for field in ("n_layers", "n_heads", "d_model"):
        size = finite(cfg.get(field))
        if size is not None and size.is_integer() and size >= 1:
            shape[field] = int(size)
        elif field != "d_model" or cfg.get(field) is not None:
            raise InputError(f"{field} is {reprlib.repr(cfg.get(field))}, not a positive integer")
    if shape["n_layers"] * shape["n_heads"] > MAX_HEADS:
        raise InputError(f"its model has over {MAX_HEADS:,} heads, which is the limit")
    shape["parallel_attn_mlp"] = _flag(cfg.get("parallel_attn_mlp"), "parallel_attn_mlp")
    return {field: shape[field] for field in SHAPE_FIELDS if field in shape}


def _marked_nodes(nodes: Record, ours: dict[str, str]) -> Iterator[tuple[str, Record]]:
    for name, node in nodes.items():
        if name not in ours:
            raise InputError(f"a model of its shape has no node {reprlib.repr(name)}")
        entry = node if isinstance(node, dict) else {"in_graph": node}  # as older files have it
        if _flag(entry.get("in_graph"), f"in_graph of {name}"):
            yield ours[name], _score(entry, name)


def _listed_edges(edges: Record, ours: dict[str, str], spelling: Spelling) -> Iterator[_Listed]:
    for name, edge in edges.items():
        parts = _EDGE.fullmatch(name)
        writer, reader, letter = parts.groups("") if parts else ("", "", "")
        key = ours.get(writer, ""), ours.get(reader, ""), letter.upper() or INTO
        if not spelling.has(key):
            raise InputError(f"a model of its shape has no edge {name[:80]!r}")
        entry = edge if isinstance(edge, dict) else {}
        marked, scored = _flag(entry.get("in_graph"), f"in_graph of {name}"), _score(entry, name)
        own = _score({"score": entry[OWN_SCORE]}, name) if OWN_SCORE in entry else scored
        yield _Listed(key, marked, scored.get("score", 0.0), own)


def _flag(value: Any, what: str) -> bool:
    if not isinstance(value, int | float) or value not in (True, False):
        raise InputError(f"{what} is {reprlib.repr(value)}, not true or false")
    return bool(value)


def _score(entry: Record, name: str) -> Record:
    """Unscored is written as null or NaN."""
    given = entry.get("score")
    if (score := finite(given)) is not None:
        return {"score": score}
    if given is None or (isinstance(given, float) and math.isnan(given)):
        return {}
    raise InputError(f"the score of {name} is {reprlib.repr(given)}, not a finite number")
