"""A task as the user gave it: a built-in name, text, a table, templates or a file; and options.

It holds no tokens, so it outlives a change of model.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import circuits
from circuits.core.errors import InputError
from circuits.study.study import Choices, Study
from circuits.tasks.readers.columns import canonical
from circuits.tasks.readers.files import TaskFile
from circuits.tasks.readers.records import MAX_ROWS
from circuits.tasks.registry import DEFAULT_TASK, METRICS, TASKS

if TYPE_CHECKING:
    from circuits.models.model import Model
    from circuits.tasks.task import Task

OWN_KINDS = {
    "typed": "My own text",
    "table": "My own table",
    "template": "My templates",
    "file": "My own file",
}
UNUSED = "(none)"  # as a role's column
MAX_SEED = 2**31

_SWITCHES = ("chat", "verbatim")
_NAMED_OPTIONS = ("n_prompts", "seed", "bos", "metric", "columns", *_SWITCHES)
_DAMAGED = "This link's task is damaged. Choose the task again."
_SLOT = re.compile(r"\{\{|\{([^{}]*\w[^{}]*)\}")
_CAPITALS = [
    *(("Paris", "France"), ("Rome", "Italy"), ("Madrid", "Spain"), ("Berlin", "Germany")),
    *(("Tokyo", "Japan"), ("Moscow", "Russia")),
]


def is_task_choice(name: str) -> bool:
    prefixes = ("task_", "prompts_", "column_")
    return name in ("task", "bos", "metric", *_SWITCHES) or name.startswith(prefixes)


@dataclass(frozen=True)
class TaskSource:
    """`content` is the text, the rows or templates as JSON, or a file's name, a NUL and bytes.

    It is None for a built-in task, and where the user has given nothing yet. `options` are any of
    `make_task`'s, as JSON values.
    """

    kind: str = DEFAULT_TASK  # a built-in task's name, or one of `OWN_KINDS`
    content: bytes | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, study: Study, choices: Mapping[str, str]) -> "TaskSource":
        """What an address stands for. A value that makes no sense is left at its default."""
        kind = kind_of(choices)
        options: dict[str, Any] = {"bos": False} if choices.get("bos") == "False" else {}
        most = TASKS[kind].most if kind in TASKS else MAX_ROWS
        if count := _whole(choices.get(f"prompts_{kind}"), 1, most):
            options["n_prompts"] = count
        if kind not in TASKS:
            options |= {"metric": choices["metric"]} if choices.get("metric") in METRICS else {}
            options |= {name: True for name in _SWITCHES if choices.get(name) == "True"}
        columns = {
            name.removeprefix("column_"): None if column == UNUSED else column
            for name, column in choices.items()
            if name.startswith("column_") and kind == "file"
        }
        options |= {"columns": columns} if columns else {}
        options |= _json(study.input(choices, "task_options") or b"{}", dict)
        content = study.input(choices, f"task_{kind}") if kind not in TASKS else None
        seed, source = _whole(choices.get("task_seed"), 0, MAX_SEED), cls(kind, content, options)
        return (
            replace(source, options=options | {"seed": seed}) if seed and source.draws else source
        )

    def choices(self, study: Study) -> Choices:
        """The reverse of `of`. Options without a parameter of their own are kept as one input."""
        names = {"n_prompts": f"prompts_{self.kind}", "seed": "task_seed"}
        named = {name: value for name, value in self.options.items() if name in _NAMED_OPTIONS}
        columns = named.pop("columns", {})
        choices = {"task": self.kind} | {names.get(n, n): str(v) for n, v in named.items()}
        choices |= {f"column_{role}": column or UNUSED for role, column in columns.items()}
        if self.content is not None:
            choices[f"task_{self.kind}"] = study.keep_input(self.content)
        if others := {n: v for n, v in self.options.items() if n not in _NAMED_OPTIONS}:
            choices["task_options"] = study.keep_input(json.dumps(others, sort_keys=True).encode())
        return choices

    @property
    def key(self) -> tuple[str, ...]:
        """For the key of a job."""
        content = "" if self.content is None else hashlib.sha256(self.content).hexdigest()
        return self.kind, content, json.dumps(self.options, sort_keys=True)

    @property
    def draws(self) -> bool:
        """Whether a seed can matter. A file may hold templates, whose pairs are drawn."""
        return self.kind not in ("typed", "table")

    @property
    def file(self) -> tuple[str, bytes]:
        """An uploaded file's name, without any folder, and its bytes."""
        name, _, data = (self.content or b"").partition(b"\0")
        plain = name.decode(errors="replace").replace("\\", "/").rpartition("/")[2][-60:]
        return (plain if plain.strip(".") else "prompts"), data

    @property
    def document(self) -> dict[str, Any]:
        """Templates and values as they are being edited, with any columns that fill no slot."""
        found = _json(self.content or b"{}", dict)
        parts = {name: found.get(name, []) for name in ("templates", "values")}
        for part, kind in zip(parts.values(), (str, dict), strict=True):
            if not isinstance(part, list) or not all(isinstance(item, kind) for item in part):
                raise InputError(_DAMAGED)
        return parts

    @property
    def prompts(self) -> Any:
        """Typed lines, a table's rows, or templates with their values."""
        if self.kind == "template":
            templates, rows = self.document.values()
            columns = value_columns(templates)
            values = [{name: row.get(name, "") for name in columns} for row in rows]
            return {"templates": templates, "values": values}
        if self.kind == "typed":
            return (self.content or b"").decode(errors="replace").split("\n")
        return _json(self.content or b"[]", list)

    def describe(self) -> str:
        """A few words by which the user knows it."""
        if self.kind in TASKS:
            return self.kind
        if self.content is None:
            return "no file yet" if self.kind == "file" else "the example prompts"
        if self.kind == "file":
            return self.file[0]
        rows = self.document["templates"] if self.kind == "template" else self.prompts
        texts = (row.get("clean", "") if isinstance(row, dict) else row for row in rows)
        first = " ".join(next((str(text) for text in texts if text), "").split())
        return f"“{first[:28]}{'…' * (len(first) > 28)}”"

    def or_example(self, model: "Model") -> "TaskSource":
        """Prompts that this model can read, where the user has typed none."""
        from circuits.tasks.builtin.prose import task_texts

        if self.content is not None or self.kind not in ("typed", "table", "template"):
            return self
        if self.kind == "template":
            return replace(self, content=json.dumps(_example_templates(model)).encode())
        texts = [] if model.vocabulary.tokenizer is None else task_texts(model)[:2]
        if self.kind == "typed":
            return replace(self, content="\n".join(texts).encode())
        rows = [{"clean": text} for text in texts] if model.own_text else _example_rows()
        return replace(self, content=json.dumps(rows).encode())

    def make(self, model: "Model") -> "Task":
        if self.kind != "file":
            given = self.kind if self.kind in TASKS else self.or_example(model).prompts
            return circuits.make_task(model, given, **self.options)
        if self.content is None:
            raise InputError("The task is your own file, and there is none yet. Upload one.")
        return circuits.make_task(model, TaskFile(*self.file), **self.options)

    def code(self, model: "Model") -> str:
        """The line of Python that makes it."""
        given: object = self.kind
        if self.kind in OWN_KINDS:
            given = f"./{self.file[0]}" if self.kind == "file" else self.or_example(model).prompts
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"task = circuits.make_task(model, {given!r}{options})"

    def record(self) -> dict[str, Any]:
        """The user's own task, as a graph file carries it."""
        if self.kind in TASKS:
            return {"built_in": self.kind, "options": dict(self.options)}
        if self.kind != "file":
            return {"prompts": self.prompts, "options": dict(self.options)}
        name, data = self.file
        encoded = base64.b64encode(data).decode()
        return {"file": name, "base64": encoded, "options": dict(self.options)}

    @classmethod
    def from_record(cls, record: Any) -> "TaskSource | None":
        """None if it is not what `record` writes."""
        try:
            options = dict(record["options"])
            dict(options.get("columns", {}))
            if "file" in record:
                data = base64.b64decode(record["base64"], validate=True)
                return cls("file", record["file"].encode() + b"\0" + data, options)
            if record.get("built_in") in TASKS:
                return cls(record["built_in"], None, options)
            if isinstance(record["prompts"], dict):
                return cls("template", json.dumps(record["prompts"]).encode(), options)
            if all(isinstance(line, str) for line in record["prompts"]):
                return cls("typed", "\n".join(record["prompts"]).encode(), options)
            return cls("table", json.dumps(list(map(dict, record["prompts"]))).encode(), options)
        except (KeyError, TypeError, ValueError, AttributeError):
            return None


def value_columns(templates: list[str]) -> list[str]:
    """The columns of a table of values, even while a template is half typed."""
    slots = [slot.strip() for text in templates for slot in _SLOT.findall(text) if slot]
    columns: dict[str, str] = {}
    for name in (*slots, "answer", "wrong"):
        columns.setdefault(canonical(name), name)
    return list(columns.values())


def kind_of(choices: Mapping[str, str]) -> str:
    return choices["task"] if choices.get("task") in (*TASKS, *OWN_KINDS) else DEFAULT_TASK


def register(
    study: Study, source: TaskSource, digest: str | None = None, name: str | None = None
) -> str:
    """Lists the task, under its digest once it has been tokenised. Returns its name.

    Typed prompts get a number, so that a file shared without them gives away none of their words.
    So does a built-in task that was narrowed, since its record alone could not make it again.
    """
    if source.kind in TASKS and source.options.keys() <= {"n_prompts", "seed", "bos"}:
        return source.kind
    choices = source.choices(study)
    with study.editing() as index:
        known = index["tasks"]
        key = digest or hashlib.sha256(repr(source.key).encode()).hexdigest()[:24]
        if key not in known:
            same = (task["name"] for task in known.values() if task["choices"] == choices)
            name = next(same, None) or _unused_name(source, name, known)
            known[key] = {"name": name, "choices": choices}
        elif digest is None:
            known[key] = known.pop(key)  # the one last put aside comes last
        return known[key]["name"]


def put_aside(study: Study, choices: Mapping[str, str]) -> None:
    """Lists the task that a tab is leaving, if the user gave any of it."""
    with suppress(InputError):  # a link to prompts that the study never had
        source = TaskSource.of(study, choices)
        if source.content is not None or source.kind in TASKS:
            register(study, source)


def as_left(study: Study, choices: Mapping[str, str], kind: str) -> Choices | None:
    """The tab's own task of this kind, with the options that it had when it was put aside."""
    name = f"task_{kind}"
    content = choices.get(name, study.index["latest"].get(name))
    tasks = (task["choices"] for task in reversed(study.index["tasks"].values()))
    return next((dict(task) for task in tasks if content and task.get(name) == content), None)


def choices_behind(study: Study, record: Mapping[str, Any]) -> Choices | None:
    """The task that a verification ran on. None if its prompts are not in the study."""
    if known := study.index["tasks"].get(record.get("task_digest")):
        return known["choices"]
    if (name := record.get("task")) not in TASKS or "incorrect_rows" in record:
        return None
    defaults = {"n_prompts": TASKS[name].n_prompts, "seed": 0, "bos": True}
    used = {"n_prompts": record.get("n_prompts"), "seed": record.get("seed")}
    used["bos"] = record.get("start_token")
    options = {key: value for key, value in used.items() if value not in (None, defaults[key])}
    return TaskSource(name, None, options).choices(study)


def _unused_name(source: TaskSource, wanted: str | None, known: Mapping[str, Any]) -> str:
    stems = {"typed": "own text", "table": "own table", "template": "own templates"}
    stem = (
        source.file[0]
        if source.kind == "file"
        else stems.get(source.kind, f"{source.kind}, narrowed")
    )
    first = [wanted] if wanted else [stem] if source.kind == "file" else []
    numbered = (f"{stem} {n}" for n in range(1 + (source.kind == "file"), len(known) + 3))
    taken = {task["name"] for task in known.values()}
    return next(name for name in (*first, *numbered) if name not in taken)


def _example_rows() -> list[dict[str, str]]:
    prompt = "The city of {} is the capital of".format
    return [
        {"clean": prompt(city), "corrupt": prompt(other), "answer": country, "wrong": rival}
        for (city, country), (other, rival) in zip(_CAPITALS, _CAPITALS[::-1], strict=True)
    ]


def _example_templates(model: "Model") -> dict[str, Any]:
    if not model.own_text:
        templates = ["The city of {city} is the capital of", "We flew to {city}, the capital of"]
        values = [{"city": city, "answer": country} for city, country in _CAPITALS]
        return {"templates": templates, "values": values}
    first, second, *words = dict.fromkeys(" ".join(model.own_text).split())
    values = [{"word": word, "answer": word} for word in words[:6]]
    return {"templates": [f"{first} {{word}} {second} {first}"], "values": values}


def _whole(text: str | None, least: int, most: int) -> int | None:
    try:
        return min(most, max(least, int(text or "")))
    except ValueError:
        return None


def _json(data: bytes, expected: type) -> Any:
    try:
        if isinstance(value := json.loads(data), expected):
            return value
    except (ValueError, RecursionError):
        pass
    raise InputError(_DAMAGED)
