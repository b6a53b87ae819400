"""Changing some parts and seeing what follows: on the Ablate page, and in every inspector."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

import circuits
from circuits.ablation.generation import MAX_GENERATED
from circuits.ablation.removal import Ablated, prompt_texts
from circuits.core.parts import Part
from circuits.dashboard import address, display, frame, jobs, transfers, vector_choice
from circuits.dashboard.display import Code
from circuits.dashboard.experiments import QUICK_SECONDS, Experiment, pass_seconds
from circuits.dashboard.task_views import show_means
from circuits.dashboard.text import sentence
from circuits.reporting.sentences import listed, number
from circuits.study.task_source import MAX_SEED
from circuits.tasks.positions import token_names
from circuits.tasks.task import Task

CHANGES = {
    "remove": "Remove",
    "swap": "Swap",
    "steer": "Steer",
    "scale": "Scale",
    "add": "Add a vector",
}
CONTINUED, TOKENS = 4, 8
_MOST_VALUES = 200


class Scene(NamedTuple):
    """The prompts that parts are tested on: an experiment's, or those that a report held out."""

    experiment: Experiment
    task: Task
    code: str = "task"

    def key(self, *more: object) -> tuple[object, ...]:
        return self.experiment.setup.key(self.task.digest, *more)

    def button(self, label: str) -> str | None:
        """None where the work is so quick that nobody need be asked."""
        one_pass = pass_seconds(self.experiment.model, self.experiment.setup, self.task)
        return None if one_pass < QUICK_SECONDS else label


@dataclass(frozen=True)
class Change:
    """Arguments for `generate`, beside the same for a program. With `edits`, it is `intervene`."""

    parts: tuple[str, ...]
    words: str  # what is done to the parts
    options: dict[str, Any]
    written: dict[str, Any]
    lines: list[str] = field(default_factory=list)  # that must come first in a program
    stored: Hashable = None  # tells apart the vectors or circuits that one file name can stand for

    def run(self, scene: Scene) -> Ablated:
        verb = circuits.intervene if "edits" in self.options else circuits.ablate
        return verb(scene.experiment.model, task=scene.task, **self.options)

    def code(self, scene: Scene) -> str:
        verb = "intervene" if "edits" in self.options else "ablate"
        return display.call(verb, "model", task=Code(scene.code), **self.written)


def removal(scene: Scene, parts: Sequence[str], reference: str | None = None) -> Change:
    """A mean is over all of the experiment's prompts, however few of them are run."""
    ablation = scene.experiment.ablation
    options: dict[str, Any] = {"remove": list(parts), "ablation": ablation}
    written = dict(options)
    if ablation == "mean":
        options["reference"] = reference or scene.experiment.task
        written["reference"] = reference or Code("task")
    return Change(tuple(parts), f"removed by {ablation} ablation", options, written)


def pick_change(
    scene: Scene, parts: Sequence[str], how: str, carries: Sequence[str] = ()
) -> Change:
    """Draws the options of any change but `steer`. `carries` are the likeliest variables."""
    lines: list[str] = []
    stored = None
    edit: dict[str, Any]
    if how == "remove":
        return removal(scene, parts)
    if how == "scale":
        factor = _pick_number("Multiply its output by", "factor", 2.0)
        words, edit = f"multiplied by {factor:g}", {"to": "zero", "scale": 1 - factor}
        written = dict(edit)
    elif how == "swap":
        if not (names := scene.task.variable_names):
            st.info("This task has no donor prompts. Give it corrupt pairs, or use templates.")
            jobs.halt()
        first = next((name for name in carries if name in names), None)
        label = "Take it from prompts with another"
        name = address.choose(st.selectbox, label, "variable", names, first, width=240)
        words, edit, written = f"taken from prompts with another {name}", {"to": name}, {"to": name}
        if along := vector_choice.pick_directions():
            item, file, edit["along"] = along
            words, written["along"] = f"{words}, only along {item.name}", f"./{file}"
            lines, stored = ["# Run this beside the directions' file."], item.key
    else:
        item, file, vector = vector_choice.pick_vector()
        strength = _pick_number("Times", "strength", 1.0)
        words = f"{'each ' * (len(parts) > 1)}given {strength:g} times the vector {item.name}"
        edit, written = {"add": vector, "scale": strength}, {"add": f"./{file}", "scale": strength}
        lines, stored = ["# Run this beside the vector's file."], item.key
    edits = [circuits.Edit(part, **edit) for part in parts]
    code = Code(f"[{display.call('Edit', 'part', **written)} for part in {list(parts)!r}]")
    return Change(tuple(parts), words, {"edits": edits}, {"edits": code}, lines, stored)


def _pick_number(label: str, name: str, default: float) -> float:
    look: dict[str, Any] = {"step": 0.5, "format": "%g", "width": 170}
    return address.choose_number(st.number_input, label, name, default, -1e6, 1e6, **look)


def measured(scene: Scene, change: Change, button: str | None) -> Ablated:
    """Halts until there is a result."""
    key = scene.key("change", repr(change.written), change.stored)
    title = f"Running with {listed(list(change.parts[:3]))} changed"
    result = jobs.compute(key, lambda _: change.run(scene), button, title=title) or jobs.halt()
    for note in result.notes:
        st.warning(sentence(note))
    return result


def finding(change: Change, result: Ablated, subject: str) -> str:
    effect, count = result.summary().set_index("quantity").loc["effect"], len(result.per_prompt)
    span = None if pd.isna(effect["low"]) else [effect["low"], effect["high"]]
    metric = result.settings["metric"].replace("-", " ")
    return (
        f"With {subject} {change.words}, the {metric} goes from {number(result.metric_clean)} to "
        f"{number(result.metric_ablated)}: a change of {number(result.effect, span, True)} on "
        f"{count:,} prompt{'s' * (count > 1)}. The KL from the model is {number(result.kl)}."
    )


def pick_sampling(count: int) -> dict[str, Any]:
    def pick(label: str, name: str, *limits: Any, **look: Any) -> Any:
        return address.choose_number(st.number_input, label, name, *limits, width=150, **look)

    hint = "0 takes the likeliest token each time."
    with st.container(horizontal=True):
        return {
            "prompts": pick("Prompts", "continued", min(CONTINUED, count), 1, count),
            "tokens": pick("Tokens", "tokens", TOKENS, 1, MAX_GENERATED),
            "temperature": pick("Temperature", "temperature", 0.0, 0.0, 10.0, step=0.1, help=hint),
            "seed": pick("Seed", "sampling_seed", 0, 0, MAX_SEED),
        }


def continued(
    scene: Scene, change: Change, button: str | None, prompts: int = CONTINUED, **how: Any
) -> tuple[pd.DataFrame | None, list[str]]:
    """What follows a seeded sample of the prompts that have the parts' positions; and its code."""
    model, task, how = scene.experiment.model, scene.task, {"tokens": TOKENS} | how
    wanted = {at.casefold() for name in change.parts if (at := Part.parse(name).at)}
    order, rows = task.shuffled_rows(how.get("seed", 0)), list[int]()

    def has(row: int) -> set[str]:
        return wanted & {name.casefold() for name in token_names(task, row)}

    for at in sorted(wanted):  # a row for each position first, since some may be in few
        if not any(at in has(row) for row in rows):
            rows += [next((row for row in order if at in has(row)), order[0])]
    others = (row for row in order if row not in rows and (has(row) or not wanted))
    rows = sorted({*rows, *islice(others, max(0, prompts - len(rows)))})

    def run(_: jobs.Job) -> pd.DataFrame:
        few = task.take(rows)
        texts = {"prompt": prompt_texts(model, few), "clean": circuits.generate(model, few, **how)}
        changed = circuits.generate(model, few, **change.options, **how)
        return pd.DataFrame(texts | {"changed": changed})

    key = repr((change.written, how, rows)), change.stored
    lines = [f"few = {scene.code}.take({rows})"]
    lines += [
        f"print({display.call('generate', 'model', 'few', **options, **how)})"
        for options in ({}, change.written)
    ]
    return jobs.compute(scene.key("generate", *key), run, button, title="Generating"), lines


def show_texts(texts: pd.DataFrame) -> None:
    """For a narrow place: each prompt's end, and under it the two continuations."""
    for row in texts.itertuples(index=False):
        prompt, before, after = (text.replace("\n", "↵") for text in row)
        with st.container(border=True, gap="xxsmall"):
            st.text(prompt if len(prompt) <= 90 else f"…{prompt[-90:]}", width="stretch")
            st.text(f"was: {before}\nnow: {after}", width="stretch")


def show_steering(
    scene: Scene, parts: Sequence[str], carries: Sequence[str] = (), brief: bool = False
) -> tuple[str, str]:
    """Makes and tests a vector, on all of the experiment's prompts. Returns a finding and code."""
    model, task = scene.experiment.model, scene.experiment.task
    counts = {
        name: Counter(values).most_common(_MOST_VALUES) for name, values in task.labels.items()
    }
    names = [name for name in counts if len(counts[name]) > 1 and counts[name][0][1] > 1]
    if not names or not task.variable_names:
        st.info(
            "A steering vector is the difference between prompts with two values of a variable, "
            "and no value comes twice in this task. Use templates, or add a vector of your own."
        )
        jobs.halt()
    first = next((name for name in (*carries, *task.variable_names) if name in names), None)
    with st.container(horizontal=True):
        label = address.choose(st.selectbox, "Turn", "steered", names, first, width=100)
        values = [value for value, _ in counts[label]]
        start = address.choose(st.selectbox, "From", "steer_from", values, width=100)
        others = [value for value in values if value != start]
        end = address.choose(st.selectbox, "To", "steer_to", others, width=100)

    scales: dict[str, Any] = {"scales": [1.0]} if brief else {}

    def run(_: jobs.Job) -> tuple[Any, pd.DataFrame]:
        one: dict[str, Any] = {"variables": task.variable_names[:1], "max_prompts": 1}
        found = circuits.interchange(model, parts, task, **one).steer(label, start, end, **scales)
        texts = found.continuations(prompts=2 if brief else CONTINUED)
        return (found.vectors, found.frame(), found.notes, found.chart()), texts

    key = scene.key("steer", tuple(parts), label, start, end, brief)
    made = jobs.compute(key, run, scene.button("Make the vector"), title="Steering") or jobs.halt()
    (vectors, table, notes, chart), texts = made
    rows = table[table["scale"] == 1].set_index("vector")
    own, chance = rows.loc["steering"], rows.loc["random"]
    turned = f"gives {own['new_answer']:.0%} of {own['n']:.0f} prompts the other answer, where a "
    turned += f"random one gives {chance['new_answer']:.0%}"
    moved = f"moves the output by a KL of {number(own['kl'])}, and a random one by "
    moved += number(chance["kl"])
    effect = moved if pd.isna(own["new_answer"]) else turned
    words = f"the vector from {label} {start} to {end} {effect}."
    words += f" On unrelated text it costs a KL of {number(own['cost'])}." * pd.notna(own["cost"])
    st.text(f"At scale 1, {words}", width="stretch")
    st.caption(sentence(" ".join(notes)))
    if brief:
        show_texts(texts)
    else:
        display.show_chart(chart, "steering", table)
        display.show_table(table.round(3), "steering", table)
        display.show_table(texts, "texts")

    def keep() -> None:
        vector_choice.keep(vectors.sum(0), f"{label} from {start} to {end},", parts)
        st.toast("The study has the vector. Add a vector uses it.")

    hint = "The sum over these parts, to add to any one part or to download."
    st.button("Keep the vector", on_click=keep, help=hint)
    swapped = display.call("interchange", "model", repr(list(parts)), "task")
    return words, f"{swapped}.steer({label!r}, {start!r}, {end!r})"


def show_directions(scene: Scene, change: Change) -> None:
    """Those in which the parts of a swap carry its variable."""
    parts, variable = change.parts, change.options["edits"][0].source

    def run(_: jobs.Job) -> tuple:
        found = circuits.interchange(scene.experiment.model, parts, scene.task, variables=variable)
        rows = found.directions(variable)
        return found.ranks(variable), found.chart(variable), found.coordinates(variable), rows

    found = jobs.compute(scene.key("directions", parts, variable), run, "Find its directions")
    ranks, chart, points, rows = found or jobs.halt()
    st.caption("How much of the effect the leading directions keep, beside as many random ones.")
    show_means(ranks, "ranks")
    display.show_chart(chart, "directions", points)

    def keep() -> None:
        address.put(along=vector_choice.keep(rows, f"{variable} directions", parts))

    with st.container(horizontal=True):
        file = partial(vector_choice.file_of, rows), "directions.safetensors"
        transfers.offer_download("Download the directions", *file, "application/octet-stream")
        st.button("Swap only along them", on_click=keep, help="They join the study's vectors.")


def show_tests(
    scene: Scene | None,
    parts: Sequence[str],
    subject: str,
    carries: Sequence[str] = (),
    pin: Callable[[str, str], None] | None = None,
) -> None:
    """For an inspector: one click changes the parts. `pin` gets a finding and its Python.

    `scene` is None until a test has been asked for.
    """
    how = address.option("test", [None, *CHANGES])
    st.pills("Test it", CHANGES, format_func=CHANGES.__getitem__, **address.bind("test", how))
    with st.container(key="test_result"), frame.section():
        if how is None or scene is None:
            return
        change = None
        if how == "steer":
            words, code = show_steering(scene, parts, carries, brief=True)
            words, code = f"Added to {subject}, {words}", f"{code}.frame()"
        else:
            change = pick_change(scene, parts, how, carries)
            words = finding(change, measured(scene, change, scene.button("Run it")), subject)
            code = change.code(scene)
            st.text(words, width="stretch")
        with st.container(horizontal=True, vertical_alignment="center"):
            if pin is not None:
                st.button("Pin to the report", on_click=pin, args=(words, code))
            st.button("More options", on_click=open_ablate, args=(parts, how), type="tertiary")
        if change is not None and scene.experiment.model.vocabulary.tokenizer is not None:
            texts = continued(scene, change, scene.button("Continue the text"), prompts=2)[0]
            if texts is not None:
                show_texts(texts)


def open_ablate(parts: Sequence[str], how: str = "remove") -> None:
    """From a callback."""
    address.put(parts=" ".join(parts), change=how, keep=None)
    frame.go_to("ablate")
