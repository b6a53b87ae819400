"""`report`: a task's circuit by position, its heads' roles, its evidence and its figure."""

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
from circuits.core.errors import InputError
from circuits.core.files import PathLike, write_file
from circuits.core.results import Chart, Result
from circuits.discovery.metrics import figure_table
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import describe_size
from circuits.graph.outline import Outline
from circuits.graph.verbs import save_graph
from circuits.reporting import account, claims
from circuits.reporting.report_page import report_html
from circuits.reporting.sentences import parts_of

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
