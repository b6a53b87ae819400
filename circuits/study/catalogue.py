"""The studies on this machine, and the work that release 0.1.0 saved before there were any."""

import json
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from circuits.core.errors import InputError
from circuits.core.files import cache_folder
from circuits.study.study import ID, INDEX, INPUT, Study, graph_id, index_bytes, parse_index

_IMPORTED = ".imported"  # present once the earlier work has been copied into a study
_OPEN: dict[Path, Study] = {}
_LOOKED_IN: set[Path] = set()
_LOCK = threading.RLock()


def studies() -> list[Study]:
    """The one last changed comes first."""
    root = _root()
    with _LOCK:
        if root not in _LOOKED_IN:
            _LOOKED_IN.add(root)
            _import_earlier_work(root)
        for path in root.glob(f"*/{INDEX}"):
            if ID.fullmatch(path.parent.name) and path.parent not in _OPEN:
                _OPEN[path.parent] = Study(path.parent)
        here = [study for study in _here() if _refusal(study) is None]
        return sorted(here, key=_last_changed, reverse=True)


def refusals() -> list[str]:
    """Why `studies` left some out: a newer release wrote them, and they wait for it."""
    return [refusal for study in _here() if (refusal := _refusal(study))]


def find(study_id: str | None) -> Study | None:
    known = _OPEN.get(_root() / study_id) if study_id and ID.fullmatch(study_id) else None
    if known is not None and _refusal(known) is None:
        return known
    return next((study for study in studies() if study.id == study_id), None)


def latest() -> Study:
    with _LOCK:
        return next(iter(studies()), None) or create("My study")


def create(name: str, study_id: str | None = None) -> Study:
    """It reaches the disk with its first change."""
    path = _root() / (study_id or uuid.uuid4().hex[:8])
    if refusal := _refusal(Study(path)):
        raise InputError(refusal)
    with _LOCK:
        _OPEN[path] = Study(path, name)
        return _OPEN[path]


def delete(study: Study) -> None:
    with _LOCK:
        study.folder.delete()
        _OPEN.pop(study.folder.path, None)


def _root() -> Path:
    return cache_folder() / "studies"


def _here() -> list[Study]:
    with _LOCK:
        return [study for path, study in _OPEN.items() if path.parent == _root()]


def _refusal(study: Study) -> str | None:
    try:
        study.folder.load(INDEX, parse_index)
    except InputError as error:
        return str(error)
    return None


def _last_changed(study: Study) -> int:
    try:
        return (study.folder.path / INDEX).stat().st_mtime_ns
    except OSError:
        return 0


def _import_earlier_work(root: Path) -> None:
    """Copies `work/` and `tasks/`, which keep their names so that old links find them."""
    graphs = sorted((root.parent / "work").glob("[0-9a-f]" * 32 + ".json"))
    prompts = [path for path in (root.parent / "tasks").glob("*") if INPUT.fullmatch(path.name)]
    if not (graphs or prompts) or (root / _IMPORTED).exists():
        return
    study = create("Earlier work")
    index = json.loads(index_bytes(study.index))
    for path in graphs:
        study.folder.write(f"graphs/{path.name}", data := path.read_bytes())
        with suppress(ValueError, KeyError, TypeError):  # reported when it is first used
            about = json.loads(data)["graph"]
            if path.stem != graph_id(str(about.get("fingerprint"))) and len(about) > 4:
                name = f"A graph of {about.get('model') or 'an unnamed model'}"
                index["graphs"][path.stem] = {"name": name, "merged": False}
    for number, path in enumerate(sorted(prompts, key=lambda path: path.stat().st_mtime_ns), 1):
        study.folder.write(f"inputs/{path.name}", data := path.read_bytes())
        kind = "file" if b"\0" in data else "table" if data.startswith(b"[{") else "typed"
        choices = {"task": kind, f"task_{kind}": path.name}
        index["latest"][f"task_{kind}"] = path.name
        index["tasks"][path.name] = {"name": f"earlier prompts {number}", "choices": choices}
    study.folder.write(INDEX, index_bytes(index))
    if study.folder.failure is None:
        with suppress(OSError):
            (root / _IMPORTED).touch()
