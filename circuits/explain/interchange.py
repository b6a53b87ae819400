"""`interchange`: what some parts carry, found by taking their outputs from each variable's donors.

These are the interchange interventions of Geiger et al. (2021).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from circuits.ablation.batch_run import BatchRun
from circuits.ablation.edits import Edit
from circuits.ablation.experiment import Experiment
from circuits.core.devices import analysis_mode, verb
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node, Part, parse_parts
from circuits.core.progress import Progress, portion, silent, track
from circuits.core.results import Chart, Result
from circuits.core.statistics import interval
from circuits.engine.plan import Plan
from circuits.explain import directions, steering
from circuits.models.loading import ModelLike, load
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.metrics import summarise

LEAST_KL = 0.005  # nats, at the low end of the interval: less hardly moves a prediction
LEAST_SHARE = 0.05  # of the KL of the variable that the parts carry most


@dataclass(frozen=True, eq=False, repr=False)
class Interchange(Result):
    """What changes when some parts' outputs come from each variable's donors.

    Its methods that ask more of the model run it again, so it keeps the model and the task.
    """

    model: str
    fingerprint: str
    parts: tuple[str, ...]
    settings: dict[str, Any]  # the task, and `n_sampled`, the prompts that were run
    per_prompt: pd.DataFrame  # a row for each variable and prompt
    notes: tuple[str, ...]
    _experiment: Experiment
    _seed: int
    _ranks: dict[str, pd.DataFrame] = field(default_factory=dict)

    def __repr__(self) -> str:
        parts = ", ".join([*self.parts[:4], *["…"] * (len(self.parts) > 4)])
        found = f"carries {', '.join(self.carries)}" if self.carries else "carries none of them"
        prompts = f"{self.settings['task']}, {self.settings['n_sampled']:,} prompts"
        return f"<Interchange of {parts} in {self.model}, on {prompts}: {found}>"

    @property
    def carries(self) -> list[str]:
        """The variables that the parts carry, the strongest first."""
        kl = self._column("kl")
        return [kl.index[index] for index in carried(kl.to_numpy())]

    def frame(self) -> pd.DataFrame:
        """A row for each variable, with means over `n` prompts and their 95% intervals.

        `kl` is KL(model ‖ patched), and `kl_donor` KL(model ‖ model on the donor). The metric
        keeps the prompt's own answers. `donor_answer` is how often the model then gives the
        donor's answer, among the `n_donor_answer` prompts where that is known and is another one.
        """
        means = {x: self._column(x).mean(axis=1) for x in ("metric_clean", "metric_patched")}
        table = pd.DataFrame(means).reset_index()
        for name in ("effect", "kl", "kl_donor", "donor_answer"):
            found = summarise(self._column(name))
            table[[name, f"{name}_low", f"{name}_high"]] = found[["mean", "low", "high"]]
        table["n_donor_answer"], table["n"] = found["n"], self.settings["n_sampled"]
        return table.assign(carries=table["variable"].isin(self.carries))

    def chart(self, variable: str | None = None, label: str | None = None) -> Chart:
        """Each variable's KL. With a `variable`: the prompts in its first two directions,
        coloured by `label`, which by default is the variable's own value."""
        from circuits.charts.variables import kl_bars, prompt_scatter

        if variable is None:
            return kl_bars(self.frame(), f"What {', '.join(self.parts)} carry")
        variable, labels = self._variable(variable), self._experiment.task.labels
        if label is None:
            label = variable if variable in labels else None
        elif label not in labels:
            known = ", ".join(labels) or "none"
            raise InputError(f"The task has no label {label!r}. Its labels are: {known}.")
        return prompt_scatter(self.coordinates(variable), variable, label)

    @analysis_mode()
    def directions(self, variable: str, rank: int | None = None) -> Float[Tensor, "rank d_model"]:
        """The leading directions in which the parts' output differs between donor and prompt.

        They are orthonormal rows, for an `Edit`'s `along`. By default there are as few as keep
        nine tenths of the effect, by `ranks`.
        """
        variable = self._variable(variable)
        if rank is None:
            rank = directions.enough(self.ranks(variable), variable)
        check_count("The number of directions", rank)
        found = directions.leading(*self._of(variable), self._seed)
        if len(found) < rank:
            raise InputError(
                f"On these prompts, {variable} moves these parts in only {len(found)} "
                f"direction{'s' * (len(found) != 1)}. Ask for fewer, or add prompts."
            )
        return found[:rank].clone()

    @analysis_mode()
    def ranks(self, variable: str) -> pd.DataFrame:
        """For each number of directions, the share of the variable's effect that they keep.

        They are found on half of the prompts and tested on the other `n`, beside as many random
        directions. For one edge between heads, `in_channels` is how far they lie in as many of the
        edge's strongest channels, and `by_chance` how far other directions of the writer's would.
        """
        if (variable := self._variable(variable)) not in self._ranks:
            self._ranks[variable] = directions.effect_by_rank(*self._of(variable), self._seed)
        return self._ranks[variable].copy()

    @analysis_mode()
    def coordinates(self, variable: str) -> pd.DataFrame:
        """Each prompt's output along the variable's first two directions, and its labels."""
        return directions.coordinates(*self._of(self._variable(variable)), self._seed)

    @analysis_mode()
    def steer(
        self,
        label: str,
        start: object,
        end: object,
        test: TaskLike = None,
        scales: Iterable[float] = steering.SCALES,
    ) -> steering.Steering:
        """A vector that turns prompts with one value of a label into those with another, tested.

        Args:
            label: Such as `country`. A variable's own value is the label of the same name.
            start: The value that the steered prompts have.
            end: The value that they should act as if they had.
            test: The prompts to steer. By default, half of the task's wordings, or of its prompts,
                are set aside for this, and only the others make the vector.
            scales: The strengths to try.
        """
        experiment, parts = self._experiment, parse_parts(self.parts)
        other = None if test is None else make_task(experiment.model, test)
        return steering.steer(experiment, parts, label, (start, end), other, scales, self._seed)

    def _variable(self, name: str) -> str:
        name = self._experiment.task.find_variable(name)
        self._experiment.check_edit(Edit(self.parts[0], to=name))
        return name

    def _of(self, variable: str) -> tuple[Experiment, list[Part], str]:
        return self._experiment, parse_parts(self.parts), variable

    def _column(self, name: str) -> pd.DataFrame:
        table = self.per_prompt.pivot(index="variable", columns="row", values=name)
        return table.loc[self.per_prompt["variable"].unique()]


@verb
def interchange(
    model: ModelLike,
    parts: Any,
    task: TaskLike = "induction",
    *,
    variables: str | Iterable[str] | None = None,
    max_prompts: int | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Interchange:
    """Finds which of a task's variables some nodes or edges carry.

    For each variable, the parts together take their outputs from each prompt's donor, which
    differs from it in that one thing.

    Args:
        model: A loaded model, or anything that `load` takes.
        parts: Nodes and edges, as for `ablate`. Each may end in `@POSITION`.
        task: A task with variables or corrupt pairs, or anything that `make_task` takes.
        variables: Some of the task's variables. By default, all.
        max_prompts: Of a larger task, a random sample of this many is used. By default, all are.
        seed: Draws a built-in task's prompts, any sample, and random directions.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    if not (parts := parse_parts(parts)):
        raise InputError("No part was named. Name at least one, as in ['L8H6@END'].")
    if max_prompts is not None:
        check_count("The most prompts", max_prompts)
    experiment = Experiment.of(load(model), task, "zero", None, seed, bos)
    model, task, parts = experiment.model, experiment.task, [*map(experiment.check, parts)]
    asked = [variables] if isinstance(variables, str) else list(variables or task.variable_names)
    if not asked:
        raise InputError(
            f"The task {task.name} has no variables. Give each prompt a donor in a column "
            "variable:NAME, or a corrupt pair, or make the prompts from a template."
        )
    names = list(dict.fromkeys(map(task.find_variable, asked)))
    rows = task.sample_rows(max_prompts, seed)
    sample, tables = experiment.on(task.take(rows)), []
    with portion(0, 0.75):
        found = interchange_each(sample, [parts], names)
    for index, name in enumerate(names):
        columns = {"metric_clean": found["metric_clean"], "kl_donor": found["kl_donor"][index]}
        columns |= {column: found[column][0, index] for column in ("metric_patched", "kl")}
        with portion(0.75 + index / len(names) / 4, 0.75 + (index + 1) / len(names) / 4):
            columns["donor_answer"] = _gives_donors_answer(sample, parts, name)
        values = {column: x.double().numpy() for column, x in columns.items()}
        tables.append(pd.DataFrame({"variable": name, "row": rows} | values))
    table = pd.concat(tables, ignore_index=True)
    table["effect"] = table["metric_patched"] - table["metric_clean"]
    settings = task.record() | {"n_sampled": len(rows)}
    notes = [f"A random {len(rows):,} of the {len(task):,} prompts were used."]
    about = model.name, model.fingerprint, tuple(map(str, parts)), settings
    return Interchange(*about, table, tuple(notes[: len(rows) < len(task)]), experiment, seed)


def carried(kl: ArrayLike) -> list[int]:
    """Which variables some parts carry, the strongest first, from the KL by variable and prompt.

    The donor's own KL is no yardstick, since a variable such as the order of two names can matter
    to a part and hardly change the model's output.
    """
    values = np.asarray(kl, dtype=float)
    means, low = values.mean(-1), interval(values)[0]
    sure = np.where(np.isnan(low), means, low) >= LEAST_KL
    strong = sure & (means >= LEAST_SHARE * means.max())
    return [index for index in np.argsort(-means, kind="stable").tolist() if strong[index]]


def interchange_each(
    experiment: Experiment,
    sets: Sequence[Sequence[Part]],
    variables: Sequence[str],
    wanted: Callable[[int, str], bool] = lambda index, variable: True,
) -> Columns:
    """`metric_patched` and `kl` by set, variable and prompt; `kl_donor`; and `metric_clean`.

    The prompts and each donor are run once, and each set only from where it begins. A set is not
    run with a variable that is not `wanted` for it, or whose donors differ only after it.
    """
    experiment = Experiment(experiment.model, experiment.task, "zero")  # which has nothing to run
    last = Node.resid(experiment.model.arch.n_layers)
    writers = {last, *(part.writer for parts in sets for part in parts)}
    for name in variables:
        experiment.check_edit(Edit(last, to=name))
    by_places = defaultdict(list)
    for index, parts in enumerate(sets):
        by_places[frozenset(part.at for part in parts)].append(index)
    starts = {places: [Edit(Part(last, at), to="zero") for at in places] for places in by_places}

    def work(batch: Batch, plan: Plan) -> Columns:
        runs = [*experiment.prepare_from(plan, batch, writers, starts).values()]
        first = runs[0]
        if 4 * len(batch.read[0]) * experiment.model.arch.d_vocab < plan.scratch // 4:
            first.readout.keep_clean()
        clean = first.readout.metric(first.readout.clean)
        unchanged = torch.stack([clean, torch.zeros_like(clean)])
        found = unchanged.repeat(len(sets), len(variables), 1, 1)
        differing = [batch.paired(experiment.pairs(name)).window(None) for name in variables]
        for run, indices in zip(track(runs), by_places.values(), strict=True):
            sites = {index: run.sites(sets[index]) for index in indices}
            for column, name in enumerate(track(variables)):
                differs = run.layout.select(differing[column])
                moved = {
                    index: own
                    for index, own in sites.items()
                    if wanted(index, name) and any(differs[mask].any() for mask in own.values())
                }
                if moved:
                    each = run.ablate_each([*moved.values()], _measurer(run), name)
                    found[[*moved], column] = each
        metric, kl = found.unbind(2)
        donors = torch.stack([first.values(name).of(last) for name in variables])
        kl_donor = _measurer(first)(donors)[:, 1]
        return {"metric_patched": metric, "kl": kl, "kl_donor": kl_donor, "metric_clean": clean}

    def tokens(plan: Plan) -> int:  # every donor's outputs are held at once
        return min(plan.batch_tokens, plan.budget // (1 + len(variables)) // plan.token_bytes)

    model, task = experiment.model, experiment.task
    return by_prompt(map_batches(model, task, work, tokens=tokens, patterns=False))


def _measurer(run: BatchRun) -> Any:
    def measure(final: Tensor) -> Float[Tensor, "run 2 prompt"]:
        found = run.readout.measure(run.read(final), kl=True)
        return torch.stack([found.metric, found.kl], 1)

    return measure


def _gives_donors_answer(experiment: Experiment, parts: Sequence[Part], variable: str) -> Tensor:
    """For each prompt: 1 or 0, or NaN if its donor's answer is unknown or is one of its own."""
    task, theirs = experiment.task, experiment.task.donor_answers(variable) or ()
    found = torch.full([len(task)], torch.nan)
    pairs = enumerate(zip(task.answers or (), theirs, strict=False))
    if rows := [row for row, (own, other) in pairs if other and not {*own} & {*other}]:
        judged = replace(task, wrong=None, metric="log-probability", function=None).take(rows)
        asked = experiment.on(replace(judged, answers=tuple(theirs[row] for row in rows)))
        edits = [Edit(part, to=variable) for part in parts]
        found[rows] = steering.accuracy_with(asked, [edits])[0]
    return found
