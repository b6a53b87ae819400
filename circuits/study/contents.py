"""What a study holds by name: its tasks, reports, circuits, opened graphs and vectors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from circuits.core.errors import InputError
from circuits.study.study import Choices, Study

MAX_NAME = 120
_LISTS = {
    "task": "tasks",
    "report": "graphs",
    "circuit": "circuits",
    "graph": "graphs",
    "vector": "vectors",
}
KINDS = tuple(_LISTS)


class Item(NamedTuple):
    kind: str
    key: str  # in its list of the index
    name: str
    choices: Choices  # the model, task and settings that it came from, where they are known


def listed(study: Study, *kinds: str) -> list[Item]:
    """Oldest first. A task has an entry for each way that it was tokenised, and is listed once."""
    found: dict[object, Item] = {}
    for kind in kinds or KINDS:
        for key, entry in study.index.get(_LISTS[kind], {}).items():
            if _LISTS[kind] != "graphs" or _is_report(entry) == (kind == "report"):
                item = Item(kind, key, entry["name"], dict(entry.get("choices", {})))
                found[kind, entry["name"] if kind == "task" else key] = item
    return list(found.values())


def find(study: Study, kind: str, key: str | None) -> Item | None:
    return next((item for item in listed(study, kind) if item.key == key), None)


def labels(items: list[Item]) -> dict[str, str]:
    """By key. Older studies may hold one name twice."""
    found: dict[str, str] = {}
    for item in items:
        found[item.key] = unused_name(item.name, set(found.values()))
    return found


def add(index: dict[str, Any], kind: str, key: str, name: str, **fields: object) -> None:
    """Inside `study.editing`. What is listed already keeps its name."""
    entries = index.setdefault(_LISTS[kind], {})
    name = unused_name(_tidy(name) or kind, {entry["name"] for entry in entries.values()})
    entries[key] = {"name": name} | entries.get(key, {}) | fields


def rename(study: Study, item: Item, name: str) -> None:
    with study.editing() as index:
        entries = index[_LISTS[item.kind]]
        old = entries[item.key]["name"]
        if (name := _tidy(name) or old) != old and name in (e["name"] for e in entries.values()):
            raise InputError(f"The study already has something called {name}. Choose another name.")
        for key, entry in entries.items():
            if key == item.key or (item.kind == "task" and entry["name"] == old):
                entry.update({"report": _is_report(entry)} if "merged" in entry else {}, name=name)


def keep_vector(study: Study, filename: str, data: bytes, name: str | None = None) -> str:
    """The bytes of a `.safetensors` or `.npy` file. Returns its key."""
    key = study.keep_input(filename.encode(errors="replace") + b"\0" + data)
    with study.editing() as index:
        add(index, "vector", key, name or filename)
    return key


def vector_file(study: Study, key: str) -> tuple[str, bytes]:
    name, _, data = (study.input({"vector": key}, "vector") or b"").partition(b"\0")
    return name.decode(errors="replace"), data


def unused_name(name: str, taken: set[str]) -> str:
    numbered = (f"{name} ({number})" for number in range(2, len(taken) + 3))
    return next(each for each in (name, *numbered) if each not in taken)


def _is_report(entry: Mapping[str, Any]) -> bool:
    """Release 08b3010 marked a report only by its name."""
    return bool(entry.get("report", entry["name"].startswith("Report of ")))


def _tidy(name: str) -> str:
    return " ".join(name.encode(errors="replace").decode().split())[:MAX_NAME]
