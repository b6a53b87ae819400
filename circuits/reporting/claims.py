"""A report's claims. Each is a sentence, with a command and a line of Python that repeat it.

A command reads the report from a saved file. The Python takes `model`, `task` and the report as
`found`. Both run on the report's own test prompts, so they give its numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from circuits.core.system import command_line
from circuits.discovery.options import SEARCHES_ON_A_GPU
from circuits.graph.build import Graph, Record
from circuits.reporting import sentences
from circuits.reporting.sentences import estimate, number, parts_of

FILE = "report.json"
_NO_WAY: Record = {"command": None, "python": None}


@dataclass(frozen=True)
class Repeats:
    """Each method gives a `command` and its `python`.

    There is no command where the prompts were made in Python. A report with no `arrows` has
    neither, since it does not say which prompts it was tested on.
    """

    about: Record
    file: str = FILE

    def circuit(self) -> Record:
        python = f"circuits.evaluate_circuit(model, found.graph, {self._held_out()})"
        return self._both("evaluate", [self.file], ["--held-out", self.file], python)

    def removal(self, parts: list[str], from_circuit: bool = False) -> Record:
        keep = ", keep=found.graph" * from_circuit
        python = f"circuits.ablate(model, {parts!r}, {self._held_out()}{keep})"
        flags = ["--held-out", self.file, *["--keep", self.file] * from_circuit, "--remove", *parts]
        return self._both("ablate", [], flags, python)

    def interchange(self, parts: list[str]) -> Record:
        count, seed = next(iter(self.about["variables"].values()))["n"], self.about["seed"]
        sample = f"found.held_out(task), max_prompts={count}" + f", seed={seed}" * (seed != 0)
        python = f"circuits.interchange(model, {parts!r}, {sample})"
        flags = ["--held-out", self.file, "--max-prompts", str(count), "--part", *parts]
        return self._both("interchange", [], flags, python, ablates=False)

    def lens(self, parts: list[str], count: int) -> Record:
        """In Python alone, since a command cannot draw this sample. The parts' logits add up."""
        sample = f"found.held_out(task).sample({count}, {self.about['seed']})"
        return _NO_WAY | {"python": f"circuits.lens(model, {parts!r}, {sample}).summary()"}

    def edit(self, *changes: str) -> Record:
        python = (
            f"found.edit({''.join(f'{x!r}, ' for x in changes)}model=model, task=task).claims()"
        )
        flags = [word for change in changes for word in ("--edit", change)]
        return self._both("report", [], ["--from", self.file, *flags], python)

    def search(self) -> Record:
        """The whole report again, with searches for its stability."""
        about, names = self.about, ("edges", "boxes", "arrows", "target", "steps", "max_prompts")
        searches = (about["evidence"].get("stable") or {}).get("searches", SEARCHES_ON_A_GPU)
        given = {name: about["selection"][name] for name in names if name in about["selection"]}
        given |= {"ablation": about["ablation"], "stability": searches}
        flags = [x for name in given for x in (f"--{name.replace('_', '-')}", str(given[name]))]
        options = [f"{name}={value!r}" for name, value in (given | {"seed": about["seed"]}).items()]
        options += ["reference=reference"] * ("reference" in about)
        python = f"circuits.report(model, task, {', '.join(options)}).claims()"
        return self._both("report", [], flags, python)

    def also(self, task: str | None) -> Record:
        python = f"found.also({repr(task) if task else 'other'}, model=model).frame('also')"
        found = self._both("report", [], ["--from", self.file, "--also", task or ""], python)
        return found if task else found | {"command": None}

    def _held_out(self) -> str:
        ablation = self.about["ablation"]
        reference = "reference" if "reference" in self.about else "task"
        options = {"resample": "", "mean": f", reference={reference}"}
        return "found.held_out(task)" + options.get(ablation, f", ablation={ablation!r}")

    def _both(
        self, verb: str, files: list[str], flags: list[str], python: str, ablates: bool = True
    ) -> Record:
        if "arrows" not in self.about:
            return _NO_WAY
        if not isinstance(typed := self.about.get("arguments"), dict):
            return {"command": None, "python": python}
        words = [typed["model"], *files, *typed["task"], *typed["ablation"] * ablates, *flags]
        return {"command": command_line(["circuits", verb, *words]), "python": python}


def claims(graph: Graph, file: str = FILE) -> list[Record]:
    """Each has a `name`, a `text`, a `command` and its `python`. The user's own come last."""
    found = [{"name": name, "text": text} | how for name, text, how in _claims(graph, file)]
    return found + [_NO_WAY | own for own in graph.graph.get("own_claims", ())]


def _claims(graph: Graph, file: str) -> Iterator[tuple[str, str, Record]]:
    about, repeats = graph.graph, Repeats(graph.graph, file)
    if about.get("drawn", about)["kl_recovered"] == about["kl_recovered"]:
        yield "Sufficient", sentences.sufficient(about, "the circuit"), repeats.circuit()
    else:
        yield "Drawn", sentences.sufficient(about["drawn"], "the figure"), repeats.edit()
        yield "Sufficient", sentences.sufficient(about, "the circuit of edges"), repeats.circuit()
    yield "Necessary", sentences.necessary(graph), repeats.edit()
    if about["evidence"].get("specific"):
        yield "Specific", sentences.specific(graph), repeats.edit()
    yield "Minimal", sentences.minimal(graph), repeats.edit()
    yield "Stable", sentences.stable(graph), repeats.search()
    backed_up = about["evidence"].get("backed_up")
    groups = [x for x in about["groups"] if backed_up and x["id"] == backed_up["group"]]
    how = repeats.removal(parts_of(groups[0])) if groups else _NO_WAY
    yield "Backed up", sentences.backed_up(graph), how


def box_claims(graph: Graph, group: Record, file: str = FILE) -> list[Record]:
    """What is lost without one box, and what it carries."""
    repeats, removed, parts = Repeats(graph.graph, file), group["removed"], parts_of(group)
    about, kl, metric = graph.graph, removed["kl_recovered"], removed["metric"]
    text = (
        f"Without it, the circuit's KL from the model is "
        f"{number(about['kl'] - kl['mean'] * about['kl_empty'])} and its metric "
        f"{number(about['metric_circuit'] + metric['mean'])}. That changes the KL recovered by "
        f"{estimate(kl, signed=True)}, and the metric by {estimate(metric, signed=True)}."
    )
    found = [{"text": text} | repeats.removal(parts, from_circuit=True)]
    if removed.get("metric_in_model"):
        change = estimate(removed["metric_in_model"], True)
        text = f"Removing it from the whole model changes the metric by {change}."
        found.append({"text": text} | repeats.removal(parts))
    if group.get("variables"):
        found.append({"text": sentences.carried(group)} | repeats.interchange(parts))
    if own := group.get("neurons"):
        mlps = [part for part in parts if part.startswith("MLP")]
        found.append({"text": sentences.written(own)} | repeats.lens(mlps, own["prompts"]))
        found.append({"text": sentences.neurons(own)} | _NO_WAY)
    return found
