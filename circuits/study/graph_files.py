"""Graph files in a study: those that were opened, and the prompts that travel with one."""

import hashlib
import re

from circuits.graph.build import Graph
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes
from circuits.study import findings, task_source
from circuits.study.study import Study, graph_id
from circuits.study.task_source import TaskSource


def keep(study: Study, name: str, data: bytes) -> str:
    """Returns the choice that stands for the file. One that cannot be read changes nothing."""
    graph = graph_from_bytes(name, data)
    file_id = _file_id(hashlib.sha256(data).hexdigest()[:16])
    put(study, file_id, name, graph, merged=False)
    return file_id


def put(study: Study, file_id: str, name: str, graph: Graph, merged: bool = True) -> None:
    """Also for a graph that was made here, which has nothing to merge."""
    study.folder.write(f"graphs/{file_id}.json", graph_bytes(graph, check=False), graph)
    with study.editing() as index:
        index["graphs"][file_id] = {"name": name, "merged": merged}


def read(study: Study, choice: str | None) -> Graph | None:
    return (
        study.folder.load(f"graphs/{_file_id(choice)}.json", graph_from_bytes) if choice else None
    )


def name_of(study: Study, choice: str) -> str:
    return study.index["graphs"].get(_file_id(choice), {}).get("name", "graph.json")


def is_merged(study: Study, choice: str) -> bool:
    """Whether its verdicts, names and notes have joined the findings."""
    return study.index["graphs"].get(_file_id(choice), {}).get("merged", False)


def merge(study: Study, choice: str, graph: Graph, take_theirs: bool) -> None:
    findings.merge(study, findings.owner_of(graph), graph, take_theirs)
    carried = graph.graph.get("prompts")
    for digest, record in carried.items() if isinstance(carried, dict) else ():
        if source := TaskSource.from_record(record):
            task_source.register(study, source, digest, str(record.get("task") or ""))
    with study.editing() as index:
        index["graphs"][_file_id(choice)] = {"name": name_of(study, choice), "merged": True}


def own_tasks(study: Study, graph: Graph) -> list[str]:
    """The digests of the user's own tasks that the graph or its verdicts were made on."""
    records = [r for *_, rs in graph.edges(data="verifications", default=()) for r in rs]
    digests = {str(record.get("task_digest")) for record in [graph.graph, *records]}
    return sorted(digests & study.index["tasks"].keys())


def with_prompts(study: Study, graph: Graph) -> Graph:
    """A copy that carries those tasks, so that its verdicts can be run again."""
    carrying, carried = graph.copy(), graph.graph.get("prompts")
    prompts = dict(carried) if isinstance(carried, dict) else {}
    for digest in own_tasks(study, graph):
        task = study.index["tasks"][digest]
        prompts[digest] = {"task": task["name"]} | TaskSource.of(study, task["choices"]).record()
    carrying.graph["prompts"] = prompts
    return carrying


def _file_id(choice: str) -> str:
    """Links from release 0.1.0 hold a hash of the file's content, and later ones its id."""
    return choice if re.fullmatch("[0-9a-f]{32}", choice) else graph_id(f"opened {choice}")
