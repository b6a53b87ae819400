"""What each box and arrow of a report carries, by interchange in the whole model."""

import copy

import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.parts import Part
from circuits.core.progress import portion, report_progress
from circuits.discovery.metrics import estimate
from circuits.explain.interchange import LEAST_KL, carried, interchange_each
from circuits.graph.build import Graph, Record
from circuits.graph.figure import Figure
from circuits.models.model import Model
from circuits.tasks.task import Task

TOKENS, LEAST_PROMPTS = 360, 8  # of the sample, as there is a run for each part and variable
SOME = 0.25  # of the KL of the variable that it carries most, under which it carries only some
LEAST_OF_DONORS = 0.01  # of the largest KL that a whole donor causes: less is not worth a label
_FIELDS = "variables", "carries", "carries_some"


def add_variables(graph: Graph, test: Experiment, earlier: Graph | None = None) -> None:
    """Gives each box and arrow its `carries`, from a sample of the test prompts.

    An arrow is tried only with the variables that move its box. A task's corrupt pair is left out,
    since everything in a figure carries that. What an `earlier` figure has too is not run again.
    """
    about, names = graph.graph, sorted(test.task.variables)
    about.pop("variables", None)
    about.pop("variables_digest", None)
    if not names:
        return
    task = test.task.sample(max(LEAST_PROMPTS, TOKENS // test.task.longest), about["seed"])
    known, donors, new = {}, {}, []
    if earlier is not None and earlier.graph.get("variables_digest") == task.variables_digest:
        known = {frozenset(parts): record for record, parts in _with_parts(earlier.graph)}
        donors = earlier.graph["variables"]
    for record, parts in _with_parts(about):
        if before := known.get(frozenset(parts)):
            record.update({key: copy.deepcopy(before[key]) for key in _FIELDS})
        else:
            new.append((record, parts))
    report_progress("Finding what each box and arrow carries", 0.0)
    with portion(0, 0.45):
        if boxes := [(record, parts) for record, parts in new if "id" in record]:
            found = interchange_each(test.on(task), [parts for _, parts in boxes], names)
            own = zip(names, found["kl_donor"], strict=True)
            donors = {name: {"kl_donor": estimate(kl, task), "n": len(task)} for name, kl in own}
            for name in names:
                donors[name]["example"] = _example(test.model, task, name)
            for (group, _), kl in zip(boxes, found["kl"], strict=True):
                _label(group, dict(zip(names, kl, strict=True)), task, donors)
    about.update(variables=copy.deepcopy(donors), variables_digest=task.variables_digest)
    with portion(0.45, 1):
        _label_arrows(about, [each for each in new if "id" not in each[0]], test.on(task))


def _with_parts(about: Record) -> list[tuple[Record, list[Part]]]:
    """Each box with its members, and each arrow with its edges."""
    figure = Figure.of(about)
    edges = ([*figure.under(arrow, about["parallel_attn_mlp"])] for arrow in figure.arrows)
    parts = [*(box.parts for box in figure.boxes), *edges]
    return [*zip([*about["groups"], *about["arrows"]], parts, strict=True)]


def _label_arrows(
    about: Record, arrows: list[tuple[Record, list[Part]]], sample: Experiment
) -> None:
    moves = {group["id"]: group["variables"] for group in about["groups"]}

    def wanted(index: int, name: str) -> bool:
        arrow, edges = arrows[index]
        return bool(edges) and moves[arrow["source"]][name]["kl"]["mean"] >= _least(donors)

    donors, rows = about["variables"], range(len(arrows))
    names = [name for name in donors if any(wanted(index, name) for index in rows)]
    edges = [own for _, own in arrows]
    kl = interchange_each(sample, edges, names, wanted)["kl"] if names else torch.empty(0)
    for index, (arrow, _) in enumerate(arrows):
        own = {name: kl[index][n] for n, name in enumerate(names) if wanted(index, name)}
        _label(arrow, own, sample.task, donors)


def _label(record: Record, kl: dict[str, Tensor], task: Task, donors: Record) -> None:
    """From the KL on each prompt, by variable."""
    found = {name: estimate(values, task) for name, values in kl.items()}
    carries = [[*kl][index] for index in carried([x.numpy() for x in kl.values()])] if kl else []
    carries = [name for name in carries if found[name]["mean"] >= _least(donors)]
    some = [name for name in carries if found[name]["mean"] < SOME * found[carries[0]]["mean"]]
    variables = {name: {"kl": each} for name, each in found.items()}
    record.update(variables=variables, carries=carries, carries_some=some)


def _least(donors: Record) -> float:
    return max(LEAST_KL, *(LEAST_OF_DONORS * own["kl_donor"]["mean"] for own in donors.values()))


def _example(model: Model, task: Task, variable: str) -> list[str]:
    """The shortest prompt, and its donor."""
    row = min(task.shuffled_rows(), key=lambda row: len(task.clean[row]))
    pair = task.clean[row], task.variables[variable].donors[row]
    return [model.vocabulary.decode([*ids[ids[0] == model.vocabulary.bos :]]) for ids in pair]
