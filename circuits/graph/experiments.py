"""The experiments that a graph's verdicts come from. A drawing or a table shows only one."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import networkx as nx

from circuits.core.errors import InputError

Record = dict[str, Any]


class ExperimentKey(NamedTuple):
    """Names an experiment on a model, for results, the cache and the study alike.

    Two verifications of an edge may replace each other only if these are equal.
    """

    task: str | None  # the prompts' digest, or the task's name in a record that has none
    ablation: str | None
    scope: str = "edge"
    position: str | None = None
    reference: str | None = None
    precision: str = "float32"

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "ExperimentKey":
        position, reference = (record.get(name) for name in ("position", "reference_digest"))
        return cls(
            record.get("task_digest") or record.get("task"),
            record.get("ablation"),
            record.get("scope", "edge"),
            None if position is None else str(position),
            None if reference is None else str(reference),
            str(record.get("precision") or "float32"),
        )


def describe_experiment(record: Mapping[str, Any]) -> str:
    """In words, as in "induction (8 prompts), resample ablation"."""
    key, count = ExperimentKey.of(record), record.get("n_prompts")
    details = [f"{count} prompt{'s' * (count != 1)}"] if count else []
    details += [f"seed {record['seed']}"] if record.get("seed") else []
    details += ["no start token"] if record.get("start_token") is False else []
    for name, fate in (("skipped_rows", "skipped"), ("incorrect_rows", "left out as incorrect")):
        details += [f"{record[name]} {fate}"] if record.get(name) else []
    task = record.get("task") or "an unnamed task"
    parts = [
        f"{task} ({', '.join(details)})" if details else task,
        key.ablation and f"{key.ablation} ablation",
        "of the whole writer" * (key.scope == "head"),
        key.position and f"at {key.position}",
        key.reference and f"reference prompts {key.reference[:6]}",
        f"{key.precision} precision" * (key.precision != "float32"),
    ]
    return ", ".join(filter(None, parts))


def experiments_in(graph: nx.MultiDiGraph) -> dict[ExperimentKey, Record]:
    """A record of each experiment on single edges. The first is the newest on most edges.

    Edges that were selected count before those that are there only because they are confirmed.
    """
    found: dict[ExperimentKey, Record] = {}
    newest: Counter[tuple[ExperimentKey, bool]] = Counter()
    for *_, data in graph.edges(data=True):
        records = data.get("verifications", ())
        alone = {ExperimentKey.of(r): r for r in records if r.get("scope", "edge") == "edge"}
        found |= alone
        newest.update((key, bool(data.get("missed"))) for key in list(alone)[-1:])
    order = sorted(found, key=lambda key: (-newest[key, False], -newest[key, True]))
    return {key: found[key] for key in order}


def choose_experiment(
    graph: nx.MultiDiGraph, wanted: Mapping[str, Any] | None = None
) -> ExperimentKey | None:
    """The first whose records hold the `wanted` values. None for a graph with no verdicts."""
    found = experiments_in(graph)
    if not wanted:
        return next(iter(found), None)
    for key, record in found.items():
        if all(record.get(name) == value for name, value in wanted.items()):
            return key
    held = "; ".join(map(describe_experiment, found.values())) or "none"
    raise InputError(f"The graph holds no experiment with {dict(wanted)}. It holds: {held}.")


def verification_in(data: Record, experiment: ExperimentKey | None) -> Record | None:
    """An edge's record in this experiment."""
    records = reversed(data.get("verifications", ()))
    return next((record for record in records if ExperimentKey.of(record) == experiment), None)


def add_verification(data: Record, record: Record) -> None:
    """Makes this experiment the edge's newest. An estimate never replaces a run in full."""
    key = ExperimentKey.of(record)
    old = verification_in(data, key)
    if old is not None and old.get("exact", True) and not record.get("exact", True):
        record = old
    others = [other for other in data.get("verifications", ()) if ExperimentKey.of(other) != key]
    copied = {name: dict(v) if isinstance(v, dict) else v for name, v in record.items()}
    data["verifications"] = [*others, copied]
