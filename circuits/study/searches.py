"""The circuits that a study has found, and the user's edits to them."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from circuits.charts.style import records
from circuits.core.errors import InputError, first_line
from circuits.graph.build import Graph
from circuits.graph.files import graph_bytes, parse_json, read_graph
from circuits.study import contents, graph_files
from circuits.study.study import Study, graph_id
from circuits.tasks.task import Task

if TYPE_CHECKING:
    from circuits.discovery.results import Discovery

Edits = dict[str, list[str]]  # the `add` and `remove` arguments of `evaluate_circuit`

_COLUMNS = {
    "curve": {"method", "size", "edges", "kl_recovered", "faithfulness"},
    "shortlist": {"score"},  # and either a node, or an edge's three ends
}


@dataclass(frozen=True, eq=False)
class Search:
    """What the page needs of a `Discovery`, with no tokens in it."""

    graphs: dict[int, Graph]  # by size
    size: int  # the one that the search chose
    curve: pd.DataFrame
    shortlist: pd.DataFrame
    judged_rows: list[int]  # the task's prompts that the figures are on
    held_out: bool

    @classmethod
    def of(cls, found: "Discovery", task: Task, shortlist: pd.DataFrame) -> "Search":
        rows = {task.take([row]).digest: row for row in range(len(task))}
        judged = [rows[found.judged_on.take([row]).digest] for row in range(len(found.judged_on))]
        size, held_out = found.graph.graph["size"], found.held_out is not None
        return cls(found.graphs, size, found.curve, shortlist, judged, held_out)


def search_id(fingerprint: str, task: Task, options: Mapping[str, Any]) -> str:
    about = json.dumps([fingerprint, task.digest, options], sort_keys=True)
    return hashlib.sha256(about.encode()).hexdigest()[:8]


def read(study: Study, search: str) -> Search | None:
    known = search in study.index["circuits"]
    return study.folder.load(f"circuits/{search}.json", parse_search) if known else None


def keep(study: Study, search: str, found: Search, name: str, choices: Mapping[str, str]) -> None:
    """`choices` lead back to it: the model, the task and the search's settings."""
    graphs = {size: json.loads(graph_bytes(g, check=False)) for size, g in found.graphs.items()}
    tables = {name: records(getattr(found, name)) for name in _COLUMNS}
    content = vars(found) | tables | {"graphs": graphs}
    study.folder.write(f"circuits/{search}.json", json.dumps(content).encode(), found)
    with study.editing() as index:
        edits = index["circuits"].get(search, {}).get("edits", {})
        contents.add(index, "circuit", search, name, choices=dict(choices), edits=edits)


def edits(study: Study, search: str, size: int) -> Edits:
    return study.index["circuits"][search]["edits"].get(str(size), {})


def change_edits(study: Study, search: str, size: int, change: Callable[[Edits], Edits]) -> None:
    with study.editing() as index:
        by_size = index["circuits"][search]["edits"]
        made = {name: parts for name, parts in change(by_size.get(str(size), {})).items() if parts}
        if made or str(size) in by_size:
            by_size[str(size)] = made


def keep_shown(study: Study, search: str, graph: Graph) -> None:
    """The circuit as it was last shown, with its edits and their figures, for other pages."""
    if graph_files.read(study, key := graph_id(f"shown {search}")) is not graph:
        graph_files.write(study, key, graph)


def graph_of(study: Study, item: contents.Item) -> Graph | None:
    """Of a report, an opened graph or a circuit."""
    if item.kind != "circuit":
        return graph_files.read(study, item.key)
    if (shown := graph_files.read(study, graph_id(f"shown {item.key}"))) is not None:
        return shown
    found = read(study, item.key)
    return found and found.graphs[found.size]


def parse_search(name: str, data: bytes) -> Search:
    content = parse_json(name, data)
    try:
        graphs = {int(size): read_graph(name, graph) for size, graph in content["graphs"].items()}
        curve, shortlist = (pd.DataFrame(content[table]) for table in _COLUMNS)
        rows = list(map(int, content["judged_rows"]))
        named = "node" in shortlist or {"writer", "reader", "kind"} <= set(shortlist)
        if not (
            named and _COLUMNS["curve"] <= set(curve) and _COLUMNS["shortlist"] <= set(shortlist)
        ):
            raise ValueError("a table lacks a column")
        size = graphs[content["size"]].graph["size"]
        curve = curve.astype({"faithfulness": float})
        return Search(graphs, size, curve, shortlist, rows, bool(content["held_out"]))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{name} is not the result of a search ({first_line(error)}).") from None
