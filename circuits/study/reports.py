"""A study's reports. Each change is made to the stored one, and can be undone."""

import gzip
import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping

from circuits.core.errors import InputError
from circuits.core.parts import Part, parse_parts
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes
from circuits.reporting.reports import Report
from circuits.study import contents, graph_files, task_source
from circuits.study.study import Choices, Study, graph_id

MAX_UNDONE = 30


def keep(study: Study, key: str, report: Report, name: str, choices: Mapping[str, str]) -> None:
    """`choices` lead back to its model, task and settings. One that is there already stays."""
    with study.editing() as index:
        if graph_files.read(study, key) is None:
            graph_files.write(study, key, report.graph)
        contents.add(index, "report", key, name, merged=True, report=True, choices=dict(choices))


def keep_file(study: Study, name: str, data: bytes) -> str:
    """A saved report's JSON. Returns its key."""
    report = Report(graph := graph_from_bytes(name, data))
    key = graph_id(f"report {hashlib.sha256(data).hexdigest()}")
    graph_files.register_prompts(study, graph)
    keep(study, key, report, name, {})
    return key


def read(study: Study, key: str | None) -> Report | None:
    graph = graph_files.read(study, key) if contents.find(study, "report", key) else None
    return Report(graph) if graph is not None and "groups" in graph.graph else None


def origin(study: Study, key: str) -> Choices | None:
    """The model, task and ablation that it was made with. None if its prompts are not here."""
    if choices := study.index["graphs"][key].get("choices"):
        return dict(choices)
    about = getattr(graph_files.read(study, key), "graph", {})
    task = task_source.choices_behind(study, about | {"seed": about.get("task_seed")})
    how = {name: str(about[name]) for name in ("model", "ablation") if about.get(name)}
    return None if task is None else task | how


def of_model(study: Study, fingerprint: str, first: str | None = None) -> dict[str, Report]:
    """The one with the key `first`, and then the newest."""
    keys = [item.key for item in reversed(contents.listed(study, "report"))]
    found = {key: read(study, key) for key in sorted(keys, key=lambda key: key != first)}
    return {k: x for k, x in found.items() if x and x.graph.graph.get("fingerprint") == fingerprint}


def boxes(study: Study, fingerprint: str, first: str | None = None) -> dict[str, list[str]]:
    """The parts of each box of that first report, by its id and by any name that is its alone."""
    if (report := next(iter(of_model(study, fingerprint, first).values()), None)) is None:
        return {}
    groups = report.graph.graph["groups"]
    names = Counter(group["name"] for group in groups)
    named = {
        x["name"]: x["id"] for x in groups if names[x["name"]] == 1 and not _is_part(x["name"])
    }
    return {
        name: report.parts(key)
        for name, key in (named | {x["id"]: x["id"] for x in groups}).items()
    }


def typed_parts(typed: str, boxes: Mapping[str, list[str]]) -> list[str]:
    """The parts in a line of text, where the name of one of the `boxes` stands for its members."""
    if boxes:
        names = "|".join(map(re.escape, sorted(boxes, key=len, reverse=True)))
        typed = re.sub(rf"(?<![^\s,])({names})(?![^\s,])", lambda x: " ".join(boxes[x[1]]), typed)
    words = re.sub(r"\s*@\s*", "@", typed).replace(",", " ").split()
    return [str(part) for part in parse_parts([] if words == ["none"] else words)]


def _is_part(name: str) -> bool:
    """A box may be called MLP0, and that must still mean the MLP at every position."""
    try:
        return bool(Part.parse(name))
    except InputError:
        return False


def change(study: Study, key: str, what: str, make: Callable[[Report], Report]) -> None:
    """`make` may be slow, so no lock is held for it. It runs again if another change came first."""
    while True:
        if (before := read(study, key)) is None:
            raise InputError("This report is no longer in the study. Choose another.")
        after = make(before)
        with study.editing() as index:
            if graph_files.read(study, key) is not before.graph:
                continue
            if (old := graph_bytes(before.graph, check=False)) != graph_bytes(after.graph):
                step = {"what": what, "before": study.keep_input(gzip.compress(old, 3, mtime=0))}
                entry = index["graphs"][key]
                entry["changes"] = [*entry.get("changes", []), step][-MAX_UNDONE:]
                graph_files.write(study, key, after.graph)
            return


def last_change(study: Study, key: str) -> Mapping[str, str] | None:
    return next(reversed(study.index["graphs"][key].get("changes", [])), None)


def undo(study: Study, key: str, step: Mapping[str, str]) -> None:
    """`step` is the last change as the user saw it, so that another tab's is never undone."""
    with study.editing() as index:
        if last_change(study, key) != step:
            raise InputError("The report was changed in another tab. Look at it, then undo again.")
        try:
            before = gzip.decompress(study.input(step, "before") or b"")
        except (OSError, EOFError, zlib.error):
            raise InputError(
                "The report's earlier state is damaged, so it stays as it is."
            ) from None
        graph_files.write(study, key, graph_from_bytes("The report's earlier state", before))
        index["graphs"][key]["changes"].pop()
