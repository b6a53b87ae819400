"""One study, as a folder.

    study.json   its name, the last choices, and the lists of what it holds by name
    inputs/      texts, files, vectors and reports' earlier states, each named by its hash
    graphs/      graph JSON: the findings on each model, reports, and the files that were opened
    circuits/    the result of each search

A *choice* is a parameter of the page's address, such as `model`, `task` or `edge`. A choice that
stands for a text or a file holds that input's hash.
"""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from circuits.core.errors import InputError, first_line
from circuits.study.folder import UPGRADE, Folder

FORMAT, VERSION = "head-circuits-study", 1
INDEX = "study.json"
ID = re.compile("[0-9a-f]{8}")
INPUT = re.compile("[0-9a-f]{24}")

Choices = dict[str, str]


def _fields(optional: Mapping[str, Any] | None = None, **required: Any) -> dict[str, Any]:
    properties = {**required, **(optional or {})}
    return {"type": "object", "required": list(required), "properties": properties}


def _each(value: Any, name: str = ".*") -> dict[str, Any]:
    return {"type": "object", "additionalProperties": value, "propertyNames": {"pattern": name}}


_TEXT = {"type": "string"}
_CHOICES = _each(_TEXT)
_EDITS = _each(_each({"type": "array", "items": _TEXT}, "^(add|remove)$"))
_CHANGES = {"type": "array", "items": _fields(what=_TEXT, before=_TEXT)}
_GRAPH = _fields({"choices": _CHOICES, "changes": _CHANGES}, name=_TEXT, merged={"type": "boolean"})
_SCHEMA = _fields(
    {"vectors": _each(_fields(name=_TEXT), f"^{INPUT.pattern}$")},
    id={"type": "string", "pattern": f"^{ID.pattern}$", "maxLength": 8},
    name=_TEXT,
    choices=_CHOICES,  # where the study was left
    latest=_CHOICES,  # the input last given for each choice that stands for one
    tasks=_each(_fields(name=_TEXT, choices=_CHOICES)),  # the user's own, by digest once they ran
    graphs=_each(_GRAPH, "^[0-9a-f]{32}$"),
    circuits=_each(_fields(name=_TEXT, choices=_CHOICES, edits=_EDITS), "^[0-9a-f]{8}$"),
)


class Study:
    """Every tab and job on a study shares this one object."""

    def __init__(self, path: Path, name: str = "My study") -> None:
        self.id, self.folder = path.name, Folder(path)
        lists: dict[str, Any] = {key: {} for key in _SCHEMA["required"]}
        self._new = lists | {"format": FORMAT, "version": VERSION, "id": self.id, "name": name}

    @property
    def index(self) -> Mapping[str, Any]:
        """`study.json`. Change it only through `editing`."""
        return self.folder.load(INDEX, parse_index) or self._new

    @property
    def name(self) -> str:
        return self.index["name"]

    @contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        """The stored index, to change in place. Do not nest it."""
        with self.folder.locked():
            index = copy.deepcopy(dict(self.index))
            yield index
            if (data := index_bytes(index)) != index_bytes(self.index):  # the order counts too
                self.folder.write(INDEX, data, index)

    def remember(self, choices: Mapping[str, str]) -> None:
        """An address that names no model carries on from these."""
        with self.editing() as index:
            index["choices"] = {name: value for name, value in choices.items() if name != "study"}

    def keep_input(self, data: bytes, choice: str | None = None) -> str:
        """Returns the input's hash. It becomes the default for `choice`."""
        name = hashlib.sha256(data).hexdigest()[:24]
        if not self.folder.has(f"inputs/{name}"):
            self.folder.write(f"inputs/{name}", data)
        if choice is not None:
            with self.editing() as index:
                index["latest"][choice] = name
        return name

    def input(self, choices: Mapping[str, str], choice: str) -> bytes | None:
        """What a choice stands for: by default, the input last given for it. Empty means none."""
        name = choices.get(choice, self.index["latest"].get(choice))
        if not name:
            return None
        data = self.folder.read(f"inputs/{name}") if INPUT.fullmatch(name) else None
        if data is None:
            raise InputError(
                "The text or file that this link refers to is not in this study. Open the study "
                "that it came from on the first page, or give it again."
            )
        return data


def index_bytes(index: Mapping[str, Any]) -> bytes:
    return json.dumps(index, indent=1).encode()


def parse_index(name: str, data: bytes) -> dict[str, Any]:
    try:
        index = json.loads(data)
        json.dumps(index, ensure_ascii=False).encode()  # half of a character cannot be shown
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({first_line(error)}).") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise InputError(f"{name} is not a Head Circuits study.")
    if index.get("version") != VERSION:
        raise InputError(
            f"{name} has format version {index.get('version')!r}, and this release reads version "
            f"{VERSION}. {UPGRADE}"
        )
    if fault := next(Draft202012Validator(_SCHEMA).iter_errors(index), None):
        raise InputError(f"{name} is damaged: at {fault.json_path[:80]}, {fault.message[:200]}.")
    return index


def graph_id(owner: str) -> str:
    """Names the file of a model's findings, given its fingerprint, or that of an opened graph."""
    return hashlib.sha256(owner.encode()).hexdigest()[:32]
