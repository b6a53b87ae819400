"""What the user has found or written about a model: verdicts, roles, names and notes.

The study keeps them as one graph for each model's fingerprint, and lays them over any graph of
that model that is drawn or downloaded.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.core.parts import node_fields
from circuits.core.verdicts import Cutoffs
from circuits.graph.build import Graph, Key, Record, add_edges, new_graph
from circuits.graph.experiments import (
    ExperimentKey,
    add_verification,
    describe_experiment,
    verification_in,
)
from circuits.graph.files import graph_bytes
from circuits.graph.queries import edge_name
from circuits.graph.verbs import graph_from_bytes
from circuits.study.study import Study, graph_id

NODE_FIELDS = ("label", "name", "note")


class Disagreement(NamedTuple):
    about: str
    what: str
    here: str
    in_the_file: str


def read(study: Study, owner: str) -> Graph:
    """Tabs share it: change it only through `editing`."""
    kept = study.folder.load(f"graphs/{graph_id(owner)}.json", graph_from_bytes)
    return new_graph({"fingerprint": owner}) if kept is None else kept


@contextmanager
def editing(study: Study, owner: str) -> Iterator[Graph]:
    """A change that cannot be written raises, and leaves the findings as they were."""
    with study.folder.locked():
        graph = read(study, owner).copy()
        yield graph
        study.folder.write(f"graphs/{graph_id(owner)}.json", graph_bytes(graph, check=False), graph)


def owner_of(graph: Graph) -> str:
    """Whose notes a graph shows: its model's, or its own if it came from another tool."""
    edges = repr(sorted(graph.edges(keys=True))) if not graph.graph.get("fingerprint") else ""
    return graph.graph.get("fingerprint") or hashlib.sha256(edges.encode()).hexdigest()


def record_verifications(study: Study, owner: str, records: Mapping[Key, Record]) -> None:
    """Keeps those whose numbers are finite, and then raises if there were others."""
    sound = {
        key: record
        for key, record in records.items()
        if all(math.isfinite(value) for value in record.values() if isinstance(value, float))
    }
    with editing(study, owner) as findings:
        add_edges(findings, [(key, {}) for key in sound])
        for key, record in sound.items():
            add_verification(findings.edges[key], record)
    if broken := [edge_name(key) for key in records if key not in sound]:
        raise InputError(
            f"The ablation of {broken[0]}{' and others' * (len(broken) > 1)} gave numbers that "
            "are not finite, so no verdict is kept. Try another ablation, or other prompts."
        )


def record_roles(study: Study, owner: str, labels: Mapping[str, str], options: Record) -> None:
    """Replaces every label. `options` are those that `head_roles` was given."""
    if read(study, owner).graph.get("roles") == options:
        return
    with editing(study, owner) as findings:
        findings.graph["roles"] = options
        for _, data in findings.nodes(data=True):
            data.pop("label", None)
        findings.add_nodes_from((h, node_fields(h) | {"label": x}) for h, x in labels.items())


def record_text(study: Study, owner: str, subject: str | Key, field: str, text: str) -> None:
    """Sets a node's `name` or `note`, or an edge's `note`."""
    text = text.encode(errors="replace").decode()
    with editing(study, owner) as findings:
        if isinstance(subject, str):
            findings.add_nodes_from([(subject, node_fields(subject) | {field: text})])
        else:
            add_edges(findings, [(subject, {field: text})])


def annotated(graph: Graph, *findings: Graph) -> Graph:
    """A copy of the graph, with the findings on those nodes and edges that it has."""
    graph = graph.copy()
    for found in findings:
        for name in graph.nodes & found.nodes:
            for field, value in found.nodes[name].items():
                if field in NODE_FIELDS and (value or field in graph.nodes[name]):
                    graph.nodes[name][field] = value
        for u, v, kind, mine in found.edges(keys=True, data=True):
            if (data := graph.get_edge_data(u, v, kind)) is not None:
                data.update({"note": mine["note"]} if "note" in mine else {})
                for record in mine.get("verifications", []):
                    add_verification(data, record)
    return graph


def judge(record: Record, cutoffs: Cutoffs) -> tuple[Record, str]:
    """The record under these cut-offs, and its verdict's reason."""
    if record.get("effect") is None or record.get("output_change") is None:
        return record, "The file that it came from does not give its figures."
    figures = record["effect"], record.get("stderr"), record["output_change"]
    verdict, reason = cutoffs.judge(*figures, record.get("exact", True))
    return record | {"verdict": verdict, "cutoffs": asdict(cutoffs)}, reason


def cutoffs_of(record: Record) -> Cutoffs:
    """Those that gave its verdict."""
    try:
        return Cutoffs(**record.get("cutoffs", {}))
    except (TypeError, InputError):
        return Cutoffs()


def same_result(one: Record, other: Record) -> bool:
    """Whether two runs of one experiment differ by no more than rounding."""
    if one.get("effect") is None or other.get("effect") is None:
        return one["verdict"] == other["verdict"]
    return math.isclose(one["effect"], other["effect"], rel_tol=1e-2, abs_tol=1e-3)


def disagreements(mine: Graph, theirs: Graph) -> list[Disagreement]:
    """Where both say something of one node or edge, and not the same."""
    found = []
    for name, data in theirs.nodes(data=True):
        found += _differing_texts(name, mine.nodes.get(name, {}), data)
    for u, v, kind, data in theirs.edges(keys=True, data=True):
        name, own = edge_name((u, v, kind)), mine.get_edge_data(u, v, kind, default={})
        found += _differing_texts(name, own, data)
        for record in data.get("verifications", []):
            other = verification_in(own, ExperimentKey.of(record))
            if other and _both_exact(other, record) and not same_result(other, record):
                results = (f"{r['verdict']}, effect {r.get('effect')}" for r in (other, record))
                found.append(Disagreement(name, describe_experiment(record), *results))
    return found


def merge(study: Study, owner: str, theirs: Graph, take_theirs: bool) -> None:
    """Adds what a graph says to the findings. `take_theirs` settles their disagreements."""
    with editing(study, owner) as findings:
        if "roles" in theirs.graph and (take_theirs or "roles" not in findings.graph):
            findings.graph["roles"] = theirs.graph["roles"]
        for name, data in theirs.nodes(data=True):
            if texts := _new_texts(findings.nodes.get(name, {}), data, take_theirs):
                findings.add_nodes_from([(name, node_fields(name) | texts)])
        for u, v, kind, data in theirs.edges(keys=True, data=True):
            if data.get("note") or data.get("verifications"):
                own = findings.get_edge_data(u, v, kind, default={})
                add_edges(findings, [((u, v, kind), _new_texts(own, data, take_theirs))])
                _merge_records(findings.edges[u, v, kind], data, take_theirs)


def _merge_records(own: Record, theirs: Record, take_theirs: bool) -> None:
    for record in theirs.get("verifications", []):
        other = verification_in(own, ExperimentKey.of(record))
        if take_theirs or other is None or not other.get("exact", True):
            add_verification(own, record)


def _new_texts(own: Mapping[str, Any], theirs: Record, take_theirs: bool) -> Record:
    given = (field for field in NODE_FIELDS if theirs.get(field))
    return {field: theirs[field] for field in given if take_theirs or field not in own}


def _differing_texts(name: str, own: Mapping[str, Any], theirs: Record) -> list[Disagreement]:
    return [
        Disagreement(name, field, str(own[field]), str(theirs[field]))
        for field in NODE_FIELDS
        if theirs.get(field) and field in own and own[field] != theirs[field]
    ]


def _both_exact(one: Record, other: Record) -> bool:
    return one.get("exact", True) and other.get("exact", True)
