"""What a page explains: the study's task, one of its prompts, or a text of the user's choice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import streamlit as st

from circuits.ablation.experiment import ENOUGH_PROMPTS
from circuits.dashboard import address, explain_views, frame, jobs
from circuits.dashboard.task_choice import require_task, show_task, task_source, text_options
from circuits.explain.text import read_text
from circuits.models.model import Model
from circuits.study.task_source import MAX_SEED, kind_of
from circuits.tasks.builtin.prose import calibration_texts, task_texts
from circuits.tasks.registry import DEFAULT_TASK
from circuits.tasks.task import Task

_PROSE_TOKENS = 200
_ADDRESS_LETTERS = 500
_SOURCES = {
    "task": "The task",
    "random": "Random tokens, twice",
    "prose": "Built-in prose",
    "typed": "Your own",
}
_POSITIONS = dict.fromkeys(address.OF_ONE_TEXT)
_EXAMPLE = "Pilot Ingrid Valtonen came aboard, and pilot Ingrid Valtonen took the helm."


class Prompt(NamedTuple):
    """What a view explains: one text, or all of the study's task."""

    options: dict[str, Any]  # for a verb that takes a text
    length: int  # in tokens, of all the prompts
    pieces: Sequence[str] = ()  # of a text
    task: Task | None = None
    task_code: str = ""

    def run(
        self,
        verb: Callable[..., Any],
        model: Model,
        *arguments: Any,
        button: str | None = None,
        passes: int = 1,
        **options: Any,
    ) -> tuple[Any, str]:
        """As `explain_views.run`. It shows `button` only if so many forward passes are slow."""
        button = button and explain_views.if_slow(button, model, passes * self.length)
        size = "large result" if passes <= 3 else "result"  # ablations are slow, and small
        options |= self.options | {"task": self.task, "button": button, "size": size}
        return explain_views.run(verb, model, *arguments, **options)

    def assign(self, name: str, call: str) -> str:
        """The code that gives a call's result this name, after any that makes the task."""
        return f"{self.task_code}\n{name} = {call}".lstrip()


def pick_settings() -> dict[str, Any]:
    """The seed and the start token, as options. They are a text's, and leave the task alone."""
    with st.popover("Settings"):
        now = text_options()
        st.number_input("Seed", 0, MAX_SEED, **address.bind("text_seed", now.get("seed", 0)))
        st.checkbox("Add the start token", **address.bind("text_bos", now.get("bos", True)))
    return text_options()


def pick_text(model: Model, pooled: bool = False) -> Prompt:
    """With `pooled`, the task stands for all of its prompts. Otherwise the user picks one."""
    sources = list(_SOURCES)[: None if model.vocabulary.tokenizer is not None else 2]
    usual = "random" if kind_of(address.choices()) == DEFAULT_TASK else "task"
    with st.container(horizontal=True, vertical_alignment="bottom"):
        source = address.option("text_source", sources, usual)
        bound = address.show_value(
            "choice_text_source", source, lambda new: address.put(text_source=new, **_POSITIONS)
        )
        st.radio("On", sources, format_func=_SOURCES.get, horizontal=True, **bound)
        options = {} if source == "task" else pick_settings()
    if source == "task":
        whole = use_task(model)
        if pooled:
            return whole
        options["text"] = _pick_prompt(model, require_task(model))
    elif source != "random":
        options["text"] = _prose(model) if source == "prose" else _typed_text(model)
    text = read_text(model, options.get("text"), options.get("bos", True), options.get("seed", 0))
    return Prompt(options, len(text), text.pieces)


def use_task(model: Model) -> Prompt:
    """The study's task, with the line that names it."""
    task, source = require_task(model), task_source()
    show_task(task, source)
    return Prompt({}, sum(map(len, task.clean)), (), task, source.code(model))


def _pick_prompt(model: Model, task: Task) -> list[int]:
    def bound(name: str, value: object) -> dict[str, Any]:
        return address.show_value(
            f"choice_{name}", value, lambda new: address.put(**{name: new}, **_POSITIONS)
        )

    runs, last = ["clean", "corrupt"][: 1 + (task.corrupt is not None)], len(task) - 1
    with st.container(horizontal=True, vertical_alignment="bottom"):
        row = address.number("shown_prompt", 0, 0, last)
        st.number_input("Prompt, from 0", 0, last, width=140, **bound("shown_prompt", row))
        pair = address.option("pair", runs)
        st.radio("Run", runs, horizontal=True, **bound("pair", pair))
        ids = list(getattr(task, pair)[row])
        st.text(model.vocabulary.decode(ids)[:200])
    return ids


def reference_for(model: Model, prompt: Prompt, ablation: str) -> dict[str, Any]:
    """The option that takes a mean over other prompts, where their own would leak the answer."""
    task, text = prompt.task, prompt.options.get("text")
    if ablation != "mean" or (task is not None and len(set(task.clean)) >= ENOUGH_PROMPTS):
        return {}
    if model.vocabulary.tokenizer is None or (task is None and text is None):
        return {"reference": "induction"}
    is_prose = task.name == "text" if task else task_texts(model)[0] in (text or "")
    return {"reference": list(calibration_texts(model)[:4]) if is_prose else "text"}


def pick_first_token() -> bool:
    hint = (
        "Heads rest their attention on position 0, and the parts that mark it can swamp the rest."
    )
    return address.switch(st.checkbox, "Count the first token", "sink", help=hint)


def pick_neurons(model: Model) -> dict[str, Any]:
    """The option that lists the leading neurons apart from their MLPs."""
    has_mlps = model.network.blocks[0].mlp is not None
    apart = has_mlps and address.switch(st.checkbox, "Set 20 neurons apart", "neurons_apart")
    return {"neurons": 20} if apart else {}


def sink_note(first_token: bool) -> str:
    return f"The first token, the attention sink, is {'counted' if first_token else 'left out'}."


def _prose(model: Model) -> str:
    """As many of the built-in paragraphs as make a text of moderate length."""
    first, *others = task_texts(model)
    for paragraph in others:
        longer = f"{first} {paragraph}"
        if len(model.vocabulary.encode(longer)) > min(model.context, _PROSE_TOKENS):
            break
        first = longer
    return first


def _typed_text(model: Model) -> str:
    """The study keeps it. The address also holds a short one, so that a link works anywhere."""

    def keep(text: str) -> None:
        short = text if len(text) <= _ADDRESS_LETTERS else None
        address.put_input("text_id", text.encode(errors="replace"), text=short, **_POSITIONS)

    text = address.get("text")
    with frame.section():
        if text is None and (kept := address.get_input("text_id")) is not None:
            text = kept.decode(errors="replace")
        elif text is None:
            text = task_texts(model)[0] if model.own_text else _EXAMPLE
    st.text_area("Your text", height=80, **address.show_value("own_text", text or "", keep))
    if text is not None and text.endswith(" "):
        st.warning(
            "The text ends in a space. Most words begin with their own, so the model now expects "
            "something that is not a word. Remove it to see the next word."
        )
    return jobs.halt() if text is None else text
