"""What the user has found or written: verdicts, roles, names, notes, and the graphs they opened.

It is kept for each model's fingerprint as a graph, in memory and in the cache folder, so neither a
reload nor a restart loses it.
"""

import copy
import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from circuits.core.errors import InputError
from circuits.core.files import cache_folder
from circuits.core.parts import node_fields
from circuits.graph.build import Graph, Key, Record, add_edges, add_verification, new_graph
from circuits.graph.verbs import load_graph, save_graph

NODE_NOTES = ("label", "name", "note")

_GRAPHS: dict[Path, tuple[Graph | None, int | None]] = {}
_LOCK = threading.RLock()


def _path(name: str) -> Path:
    return cache_folder() / "work" / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"


def _stamp(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def recall(name: str) -> Graph | None:
    """A kept graph. It is shared between tabs: read it, and change it only through `editing`."""
    path = _path(name)
    with _LOCK:
        graph, known = _GRAPHS.get(path, (None, None))
        if (stamp := _stamp(path)) not in (None, known):  # another server may have written it
            try:
                graph = load_graph(path)
            except InputError:  # set aside, not overwritten: it may be from a newer release
                with suppress(OSError):
                    path.replace(path.with_suffix(".unreadable"))
            _GRAPHS[path] = graph, stamp
        return graph


def keep(name: str, graph: Graph) -> None:
    path = _path(name)
    with _LOCK:
        with suppress(OSError, InputError):  # on a read-only disk it lasts until a restart
            path.parent.mkdir(parents=True, exist_ok=True)
            save_graph(graph, path)
        _GRAPHS[path] = graph, _stamp(path)


@contextmanager
def editing(owner: str) -> Iterator[Graph]:
    with _LOCK:
        graph = copy.deepcopy(recall(owner) or new_graph({"fingerprint": owner}))
        yield graph
        keep(owner, graph)


def owner_of(graph: Graph) -> str:
    """Whose notes a graph shows: its model's, or its own if it came from another tool."""
    edges = repr(sorted(graph.edges(keys=True))) if not graph.graph.get("fingerprint") else ""
    return graph.graph.get("fingerprint") or hashlib.sha256(edges.encode()).hexdigest()


def record_verifications(owner: str, records: dict[Key, list[Record]]) -> None:
    with editing(owner) as notes:
        add_edges(notes, [(key, {}) for key in records])
        for key, verifications in records.items():
            for record in verifications:
                add_verification(notes.edges[key], record)


def has_verification(owner: str, key: Key, record: Record) -> bool:
    notes = recall(owner)
    data = notes.get_edge_data(*key, default={}) if notes else {}
    return record in data.get("verifications", [])


def record_nodes(owner: str, values: dict[str, dict[str, str]]) -> None:
    """Sets nodes' `label`, `name` or `note`."""
    with editing(owner) as notes:
        notes.add_nodes_from((name, node_fields(name) | data) for name, data in values.items())


def record_edge_note(owner: str, key: Key, note: str) -> None:
    with editing(owner) as notes:
        add_edges(notes, [(key, {"note": note})])


def absorb(graph: Graph) -> None:
    """Takes in an opened graph's verdicts and notes, where the user has none of their own."""
    with editing(owner_of(graph)) as notes:
        merged = annotated(graph, notes)
        for name, data in merged.nodes(data=True):
            notes.add_node(name, **{n: data[n] for n in NODE_NOTES if data.get(n)})
        for *key, data in merged.edges(keys=True, data=True):
            if found := {name: data[name] for name in ("verifications", "note") if data.get(name)}:
                add_edges(notes, [(tuple(key), found)])


def annotated(graph: Graph, notes: Graph | None) -> Graph:
    """A copy of the graph, with the user's work on its nodes and edges."""
    graph = graph.copy()
    if notes is None:
        return graph
    for name in graph.nodes & notes.nodes:
        for field, value in notes.nodes[name].items():
            if field in NODE_NOTES and (value or field in graph.nodes[name]):
                graph.nodes[name][field] = value
    for *key, mine in notes.edges(keys=True, data=True):
        if graph.has_edge(*key):
            data = graph.edges[key]
            data.update({"note": mine["note"]} if "note" in mine else {})
            for record in mine.get("verifications", []):
                add_verification(data, record)
    return graph
