"""A study as one file: a ZIP of its folder, which opens on another machine."""

import hashlib
import io
import re
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

from circuits.core.errors import InputError, first_line
from circuits.graph.build import Graph
from circuits.graph.verbs import graph_from_bytes
from circuits.study import catalogue, contents, findings, searches
from circuits.study.findings import Disagreement
from circuits.study.study import INDEX, Study, graph_id, index_bytes, parse_index

MAX_BYTES = 1_000_000_000  # unpacked
MAX_FILES = 10_000
_MEMBER = re.compile(r"inputs/[0-9a-f]{24}|graphs/[0-9a-f]{32}\.json|circuits/[0-9a-f]{8}\.json")


@dataclass(frozen=True)
class StudyFile:
    """A study's file, read and checked but not yet on this machine."""

    name: str
    index: dict[str, Any]
    files: dict[str, bytes]  # all but the findings
    findings: dict[str, Graph]  # by owner


def study_bytes(study: Study) -> bytes:
    """Drafts that nothing refers to any more are left out."""
    packed = io.BytesIO()
    with study.folder.locked(), zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(INDEX, index := index_bytes(study.index))
        used = [name for name in study.folder.names("inputs") if name[7:].encode() in index]
        for name in [*used, *study.folder.names("graphs"), *study.folder.names("circuits")]:
            archive.writestr(name, study.folder.read(name) or b"")
    return packed.getvalue()


def read_study(name: str, data: bytes) -> StudyFile:
    files = _unpack(name, data)
    if INDEX not in files:
        raise InputError(f"{name} holds no {INDEX}, so it is not a study. Download it again.")
    index, found = parse_index(name, files.pop(INDEX)), {}
    for member in list(files):
        if member.startswith("circuits/"):
            searches.parse_search(f"{member} in {name}", files[member])
        elif member.startswith("graphs/"):
            graph = graph_from_bytes(f"{member} in {name}", files[member])
            owner = str(graph.graph.get("fingerprint"))
            if member == f"graphs/{graph_id(owner)}.json":
                found[owner] = graph
                del files[member]
    return StudyFile(name, index, files, found)


def disagreements(opened: StudyFile) -> list[Disagreement]:
    """With the copy of the same study that is on this machine, if there is one."""
    if (study := catalogue.find(opened.index["id"])) is None:
        return []
    found = []
    for owner, theirs in opened.findings.items():
        found += findings.disagreements(findings.read(study, owner), theirs)
    for search, theirs in opened.index["circuits"].items():
        mine = study.index["circuits"].get(search, {}).get("edits", {})
        found += [
            Disagreement(theirs["name"], f"edits at {size} edges", str(mine[size]), str(edits))
            for size, edits in theirs["edits"].items()
            if mine.get(size, edits) != edits
        ]
    return found


def install(opened: StudyFile, take_theirs: bool = True, as_copy: bool = False) -> Study:
    """Merges the file into its study here. If there is none, or `as_copy`, it becomes a new one."""
    theirs = opened.index
    if as_copy:
        study = catalogue.create(f"{theirs['name']} (from {opened.name})")
    else:
        study = catalogue.find(theirs["id"]) or catalogue.create(theirs["name"], theirs["id"])
    for name, data in opened.files.items():
        if not study.folder.has(name):
            study.folder.write(name, data)
    reports = {item.key for item in contents.listed(study, "report")} & theirs["graphs"].keys()
    for owner, graph in opened.findings.items():
        findings.merge(study, owner, graph, take_theirs)
    with study.editing() as index:
        mine = {key: index["graphs"][key] for key in reports}
        for field in ("latest", "tasks", "graphs", "vectors"):
            index[field] = _joined(index.get(field, {}), theirs.get(field, {}), take_theirs)
        index["graphs"] |= mine
        for key in reports:  # one that was edited on either side is kept both ways
            data = opened.files.get(f"graphs/{key}.json", b"")
            if data and data != study.folder.read(f"graphs/{key}.json"):
                entry, other = dict(theirs["graphs"][key]), hashlib.sha256(data).hexdigest()[:32]
                study.folder.write(f"graphs/{other}.json", data)
                name = f"{entry.pop('name')} (from {opened.name})"
                contents.add(index, "report", other, name, **entry | {"report": True})
        for search, entry in theirs["circuits"].items():
            edits = index["circuits"].get(search, {}).get("edits", {})
            index["circuits"][search] = entry | {
                "edits": _joined(edits, entry["edits"], take_theirs)
            }
        if take_theirs:
            index["choices"] = dict(theirs["choices"])
        study.folder.write(INDEX, index_bytes(index))  # an empty study is saved too
    return study


def _joined(mine: dict[str, Any], theirs: dict[str, Any], take_theirs: bool) -> dict[str, Any]:
    return mine | theirs if take_theirs else theirs | mine


def _unpack(name: str, data: bytes) -> dict[str, bytes]:
    """Also reads a study that was unpacked and zipped again, inside a folder of its own."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            listed = archive.infolist()
            if len(listed) > MAX_FILES or sum(file.file_size for file in listed) > MAX_BYTES:
                raise InputError(
                    f"{name} is over a study's limit of {MAX_FILES:,} files and "
                    f"{MAX_BYTES / 1e9:g} GB unpacked. Download its graphs one by one instead."
                )
            tops = (file.filename for file in listed if file.filename.split("/")[-1] == INDEX)
            top = min(tops, key=len, default=INDEX).removesuffix(INDEX)
            inside = {file.filename.removeprefix(top): file for file in listed}
            return {
                member: archive.read(file)
                for member, file in inside.items()
                if member == INDEX or _MEMBER.fullmatch(member)
            }
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} is not a study, or is cut short ({first_line(error)}). Give the file from "
            "Download the study. A graph's JSON opens on the Graph page."
        ) from None
