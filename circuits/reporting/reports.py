"""A report: its words, tables and files, and the changes that a user makes to it."""

import copy
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from circuits.ablation.experiment import Experiment
from circuits.charts.export import chart_bytes
from circuits.charts.mechanism import mechanism_chart
from circuits.charts.mechanism_words import figure_size, title_of
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice
from circuits.core.files import PathLike, write_file
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.discovery.metrics import figure_table
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import describe_size
from circuits.graph.outline import Outline
from circuits.graph.verbs import save_graph
from circuits.models.loading import ModelLike
from circuits.reporting import account, claims, rerunning, tables
from circuits.reporting.mechanism import held_out
from circuits.reporting.report_page import report_html
from circuits.reporting.sentences import parts_of
from circuits.tasks.make_task import TaskLike
from circuits.tasks.task import Task

SUFFIXES = (".html", ".htm", ".json", ".svg", ".pdf", ".png")
MOST_IN_A_TITLE = 200


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """Its graph holds all of it, so `Report(circuits.load_graph("report.json"))` opens one."""

    graph: Graph
    experiment: Experiment | None = None  # its model and prompts, unless it was opened from a file

    def __post_init__(self) -> None:
        if not {"groups", "example", "evidence"} <= getattr(self.graph, "graph", {}).keys():
            raise InputError("This is not a report's graph. Make one with circuits.report.")
        if "arrows" in self.graph.graph:
            Outline.of(self.graph)  # which refuses a damaged figure

    def __repr__(self) -> str:
        about = self.graph.graph
        what, metrics = f"{describe_size(self.graph)} in {len(about['groups'])} groups", about
        if "arrows" in about:
            what, metrics = figure_size(Outline.of(self.graph)), about["drawn"]
        found = "KL recovered {kl_recovered:.3f}, agreement {agreement:.3f}".format_map(metrics)
        return f"<Report of {about['model']} on {about['task']}: {what}, {found}>"

    @property
    def title(self) -> str:
        return title_of(self.graph)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.graph.graph.get("notes", ()))

    @property
    def backups(self) -> list[str]:
        """The heads that take over when the strongest group that writes the answer is removed."""
        return list(self.graph.graph["backups"])

    def account(self) -> list[str]:
        """The figure in at most eight sentences, from the input to the answer."""
        return account.account(self.graph)

    def claims(self, file: str = claims.FILE) -> list[Record]:
        """Each has a `name` and a `text`, and a `command` and a line of `python` that repeat it.

        The command reads this report from `file`. Either is None where there is no such way.
        """
        return claims.claims(self.graph, file)

    def parts(self, box: str) -> list[str]:
        """A box's members at its position, for `ablate` and `interchange`, by its id or name."""
        return parts_of(self._group(box))

    def held_out(self, task: Task | None = None) -> Task:
        """The prompts that it was tested on. A report from a file needs its whole `task`."""
        if task is None and self.experiment is not None:
            task = self.experiment.task
        if not isinstance(task, Task):
            raise InputError("Give the task that this report was made on, from make_task.")
        return held_out(self.graph, task)

    def frame(self, of: str = "groups") -> pd.DataFrame:
        """A row for each of its `groups`, `arrows`, boxes' `variables`, or tasks in `also`."""
        check_choice("table", of, tables.TABLES)
        return tables.TABLES[of](self.graph.graph)

    def summary(self) -> pd.DataFrame:
        """The circuit's figures on the test prompts, with their 95% intervals."""
        return figure_table(self.graph.graph).assign(n=self.graph.graph["n_held_out"])

    def chart(self, opened: str | Iterable[str] = (), whole: bool = False) -> Chart:
        """The boxes in `opened` list all their members.

        A report with no `arrows` is drawn as a selection, to which `whole` adds its slight groups.
        """
        names = [opened] if isinstance(opened, str) else opened
        return mechanism_chart(self.graph, [self._group(name)["id"] for name in names], whole)

    def rename(
        self,
        names: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        title: str | None = None,
    ) -> "Report":
        """A copy with your own names, words for the roles or title. Boxes go by id or name."""
        renamed = Report(copy.deepcopy(self.graph), self.experiment)
        for field, changes in (("name", names), ("role", roles)):
            for key, text in (changes or {}).items():
                if not isinstance(text, str) or not text.strip():
                    raise InputError(f"The {field} of {key} must be some text, not {text!r}.")
                group = renamed._group(self._group(key)["id"])
                group.setdefault(f"measured_{field}", group[field])
                group[field] = text.strip()
                if group[field] == group[f"measured_{field}"]:
                    del group[f"measured_{field}"]
        if title is not None:
            renamed.graph.graph["title"] = check_title(title)
        return renamed

    @verb
    def edit(
        self,
        *changes: str,
        model: ModelLike = None,
        task: TaskLike = None,
        reference: TaskLike = None,
        progress: Progress = silent,
    ) -> "Report":
        """A copy with its figure changed, and every number from running that. There is no search.

        Args:
            changes: Made in order, such as `merge G1 G2`, `split G3 L9H9 L9H6`, `move L9H9 G2`,
                `add L5H8 G5`, `drop G4`, `drop L9H9@END`, `drop G4:G3` and `add G4:G1:Q`.
            model: For a report from a file: its model.
            task: Likewise its task, unless that is built in.
            reference: Likewise the prompts of its mean, if it was given any.
            progress: Called with a label and the share that is done.
        """
        experiment = self.experiment
        if experiment is None or any(given is not None for given in (model, task, reference)):
            model = experiment.model if experiment and model is None else model
            task = experiment.task if experiment and task is None else task
            reference = experiment.reference if experiment and reference is None else reference
            experiment = rerunning.own_experiment(self.graph, model, task, reference)
        return Report(rerunning.edited(self.graph, changes, experiment), experiment)

    @verb
    def also(
        self, *tasks: TaskLike, model: ModelLike = None, progress: Progress = silent
    ) -> "Report":
        """A copy whose `frame("also")` has the figure's metrics on these tasks, by template too.

        Args:
            tasks: Each is a task, or anything that `make_task` takes.
            model: For a report from a file: its model.
            progress: Called with a label and the share that is done.
        """
        if not tasks:
            raise InputError("Name a task to run the figure on, as in also('other.csv').")
        own, graph = self.experiment, copy.deepcopy(self.graph)
        loaded = rerunning.own_model(graph, own.model if own and model is None else model)
        rerunning.add_other_tasks(graph, loaded, tasks, own)
        return Report(graph, own)

    def html(self) -> str:
        """One page that needs no network and runs no script."""
        return report_html(self.graph)

    def save(self, path: PathLike) -> None:
        """`.html` is the report, `.json` its graph, and `.svg`, `.pdf` or `.png` its figure."""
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


def check_title(title: Any) -> str:
    if not isinstance(title, str) or not 0 < len(title.strip()) <= MOST_IN_A_TITLE:
        raise InputError(
            f"A title is text of 1 to {MOST_IN_A_TITLE} characters, not {reprlib.repr(title)}."
        )
    return title.strip()


def check_suffix(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise InputError(
            f"The name {path} does not say what to write. End it with one of {', '.join(SUFFIXES)}."
        )
    return suffix
