"""Graph files in a study: those that were opened, and the prompts that travel with one."""

import hashlib
import re

from circuits.graph.build import Graph
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes
from circuits.study import contents, findings, task_source
from circuits.study.study import Study, graph_id
from circuits.study.task_source import TaskSource


def keep(study: Study, name: str, data: bytes) -> str:
    """Returns the choice that stands for the file. One that cannot be read changes nothing."""
    graph, key = graph_from_bytes(name, data), _file_id(hashlib.sha256(data).hexdigest()[:16])
    with study.editing() as index:
        write(study, key, graph)
        contents.add(index, "graph", key, name, merged=False, report=False)
    return key


def write(study: Study, key: str, graph: Graph) -> None:
    """Nobody may change the graph afterwards."""
    study.folder.write(f"graphs/{key}.json", graph_bytes(graph, check=False), graph)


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
    register_prompts(study, graph)
    with study.editing() as index:
        contents.add(index, "graph", _file_id(choice), "graph.json", merged=True)


def register_prompts(study: Study, graph: Graph) -> None:
    """Any tasks that the file carries join the study's."""
    carried = graph.graph.get("prompts")
    for digest, record in carried.items() if isinstance(carried, dict) else ():
        if source := TaskSource.from_record(record):
            task_source.register(study, source, digest, str(record.get("task") or ""))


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
