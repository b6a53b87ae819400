"""`report`: a task's circuit by position, its heads' roles, its evidence and its figure."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.core.cluster import cluster
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_count
from circuits.core.files import PathLike, write_file
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.discovery.figures import figure_table
from circuits.discovery.options import (
    MAX_PROMPTS,
    MOST_SEARCHES,
    REPORT_TARGET,
    SEARCHES_ON_A_GPU,
    STEPS_BY_POSITION,
    Options,
    search_prompts,
)
from circuits.graph.build import Graph
from circuits.graph.circuit_graphs import describe_size
from circuits.graph.verbs import save_graph
from circuits.models.loading import ModelLike, load
from circuits.reporting.mechanism import find_mechanism
from circuits.tasks.make_task import TaskLike, make_task

SUFFIXES = (".html", ".htm", ".json", ".svg", ".pdf", ".png")


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """Its graph holds all of it, so `Report(circuits.load_graph("report.json"))` opens one."""

    graph: Graph
    experiment: Experiment | None = None  # its model and prompts, unless it was opened from a file

    def __post_init__(self) -> None:
        if not {"groups", "example", "evidence"} <= getattr(self.graph, "graph", {}).keys():
            raise InputError("This is not a report's graph. Make one with circuits.report.")

    def __repr__(self) -> str:
        about = self.graph.graph
        figures = f"KL recovered {about['kl_recovered']:.3f}, agreement {about['agreement']:.3f}"
        what = f"{about['model']} on {about['task']}: {describe_size(self.graph)}"
        return f"<Report of {what} in {len(about['groups'])} groups, {figures}>"

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.graph.graph.get("notes", ()))

    @property
    def backups(self) -> list[str]:
        """The heads that take over when the strongest group that writes the answer is removed."""
        return list(self.graph.graph["backups"])

    def frame(self) -> pd.DataFrame:
        """A row for each group, with what the circuit loses without it, and its interval."""
        rows = []
        for group in self.graph.graph["groups"]:
            removed = group["removed"]["kl_recovered"]
            row = {"group": group["id"]} | {name: group[name] for name in ("name", "at", "role")}
            row |= {"members": " ".join(group["members"]), "kl_recovered_change": removed["mean"]}
            rows.append(row | dict(zip(("low", "high"), removed["interval"] or (), strict=False)))
        columns = ["group", "name", "at", "members", "role", "kl_recovered_change", "low", "high"]
        return pd.DataFrame(rows, columns=columns)

    def summary(self) -> pd.DataFrame:
        """The circuit's figures on the test prompts, with their 95% intervals."""
        return figure_table(self.graph.graph).assign(n=self.graph.graph["n_held_out"])

    def chart(self, opened: str | Iterable[str] = (), whole: bool = False) -> Chart:
        """`opened` names groups to draw head by head, and `whole` draws the slightest too."""
        from circuits.charts.mechanism import mechanism_chart

        names = [opened] if isinstance(opened, str) else opened
        return mechanism_chart(self.graph, [self._group(name)["id"] for name in names], whole)

    def rename(
        self, names: Mapping[str, str] | None = None, roles: Mapping[str, str] | None = None
    ) -> "Report":
        """A copy with your own names, or words for the roles, by each group's id or name."""
        renamed = Report(copy.deepcopy(self.graph), self.experiment)
        for field, changes in (("name", names), ("role", roles)):
            for key, text in (changes or {}).items():
                if not isinstance(text, str) or not text.strip():
                    raise InputError(f"The {field} of {key} must be some text, not {text!r}.")
                group = renamed._group(self._group(key)["id"])
                group.setdefault(f"measured_{field}", group[field])
                group[field] = text.strip()
        return renamed

    def html(self) -> str:
        """One page that needs no network and runs no script."""
        from circuits.reporting.report_page import report_html

        return report_html(self.graph)

    def save(self, path: PathLike) -> None:
        """`.html` is the report, `.json` its graph, and `.svg`, `.pdf` or `.png` its figure."""
        from circuits.charts.export import chart_bytes

        suffix = check_suffix(path)
        if suffix == ".json":
            save_graph(self.graph, path)
        elif suffix in (".html", ".htm"):
            write_file(path, self.html().encode())
        else:
            write_file(path, chart_bytes(self.chart(), suffix[1:]))

    def _group(self, key: str) -> dict[str, Any]:
        groups = self.graph.graph["groups"]
        found = [g for g in groups if g["id"] == key] or [g for g in groups if g["name"] == key]
        if len(found) != 1:
            problem = (
                f"{len(found)} groups are called {key!r}" if found else f"There is no group {key!r}"
            )
            raise InputError(f"{problem}. Give a group's id, as frame() lists them, such as G1.")
        return found[0]


def check_suffix(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise InputError(
            f"The name {path} does not say what to write. End it with one of {', '.join(SUFFIXES)}."
        )
    return suffix


@verb
def report(
    model: ModelLike,
    task: TaskLike = "induction",
    *,
    edges: int | None = None,
    target: float = REPORT_TARGET,
    stability: int | None = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    steps: int = STEPS_BY_POSITION,
    max_prompts: int = MAX_PROMPTS,
    seed: int = 0,
    bos: bool = True,
    cache: bool = True,
    executor: Executor | None = None,
    scheduler: str | None = None,
    on_draft: Callable[[Chart], None] | None = None,
    progress: Progress = silent,
) -> Report:
    """Finds a task's circuit by position, measures its heads' roles, and tests it.

    Half of the prompts are searched, a quarter choose the circuit's size, and all the evidence is
    from the last quarter.

    Args:
        model: A loaded model, or anything that `load` takes.
        task: A task of at least three prompts, or anything that `make_task` takes.
        edges: The most (edge, position) pairs to keep. Without it, `target` decides.
        target: What both the KL recovered and the agreement must reach.
        stability: How many further searches to run on resampled prompts. The default is 5 on a GPU
            or a cluster, and otherwise none.
        ablation: `resample` (the default where the task has pairs), `mean` or `zero`.
        reference: The prompts whose mean an ablated edge carries, in place of the task's own.
        steps: Of gate learning.
        max_prompts: Of a larger task, a random sample of this many is used.
        seed: Draws a built-in task's prompts, and deals the prompts into the three parts.
        bos: Whether prompts begin with the start token.
        cache: Whether a stored search may be used, and this one stored.
        executor: Runs the searches for stability side by side. Workers load the model by its name.
        scheduler: The address of a Dask cluster, in place of an `executor`.
        on_draft: Called with a first figure, while the search goes on.
        progress: Called with a label and the share that is done.
    """
    options = Options(edges, target, steps, max_prompts, False, seed, True, cache)
    if stability is not None:
        check_count("The number of searches for stability", stability, 0, MOST_SEARCHES)
    given = {"edges": edges, "target": target, "stability": stability, "ablation": ablation}
    given |= {"steps": steps, "max_prompts": max_prompts, "seed": seed, "bos": bos}
    model = load(model)
    made = make_task(model, task, seed=seed, bos=bos, n_prompts=search_prompts(task, True))
    experiment = Experiment.of(model, made, ablation, reference, seed, bos)
    spare = model.device.type == "cuda" or executor is not None or scheduler is not None
    repeats = SEARCHES_ON_A_GPU * spare if stability is None else stability

    def draft(graph: Graph) -> None:
        from circuits.charts.mechanism import mechanism_chart

        if on_draft is not None:
            on_draft(mechanism_chart(graph))

    with cluster(executor, scheduler) as workers:
        graph = find_mechanism(experiment, options, repeats, workers, on_draft and draft)
    graph.graph["repeat"] = _python_lines(model.name, task, reference, given)
    return Report(graph, experiment)


def _python_lines(model: str, task: Any, reference: Any, given: dict[str, Any]) -> list[str]:
    """Prompts that were not given by name stand as variables, for the reader to make again."""

    def source(value: Any, variable: str) -> str:
        return repr(os.fspath(value)) if isinstance(value, str | os.PathLike) else variable

    defaults = inspect.unwrap(report).__kwdefaults__
    arguments = [repr(model), source(task, "task")]
    arguments += [f"{name}={value!r}" for name, value in given.items() if value != defaults[name]]
    arguments += [] if reference is None else [f"reference={source(reference, 'reference')}"]
    own = [] if source(task, "") else ["# `task` is the task that this report's digest names."]
    return ["import circuits", *own, f"circuits.report({', '.join(arguments)}).save('report.html')"]
