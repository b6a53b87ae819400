"""The Task page's widgets for the options of `make_task`."""

from typing import Any

import streamlit as st

from circuits.dashboard import address
from circuits.dashboard.task_choice import set_option
from circuits.models.model import Model
from circuits.study.task_source import MAX_SEED, TaskSource
from circuits.tasks.readers.records import MAX_ROWS
from circuits.tasks.registry import METRICS, TASKS
from circuits.tasks.task import Task

AUTOMATIC = "(automatic)"

_UNANSWERED = ("induction", "text", "typed")  # the kinds of task that never have answers
_ANSWERS = {"whole": "All of its tokens", "first": "Its first token"}
_HINTS = {
    "only_correct": "Right means that the answer beats the wrong one, or with no wrong one, that "
    "it is the model's own first choice at each of its tokens. Every prompt is run to find out.",
    "skip_bad_rows": "Every result records how many were skipped.",
    "chat": "Each prompt becomes a user's message, with thinking turned off. Prompts that are "
    "lists of messages are always put in the template.",
}


def bind_option(name: str, value: object, default: object) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and sets the option `name` of `make_task`."""
    return address.show_value(
        f"option_{name}", value, lambda new: set_option(name, None if new == default else new)
    )


def pick_donors(task: Task, source: TaskSource) -> None:
    """Once the task is made, since only then are its variables known."""
    if len(names := task.variable_names) > 1:
        hint = "Each prompt is paired with its donor for one of these, so that a search covers all."
        chosen = [name for name in source.options.get("donors", ()) if name in names]
        bound = bind_option("donors", chosen, [])
        label = "Take the corrupt prompts from these variables"
        st.multiselect(label, names, placeholder="The task's own", help=hint, width=420, **bound)


def pick_options(model: Model, source: TaskSource) -> None:
    """A widget shows where its option can apply, and wherever that is set, so it can be undone."""
    options, built_in = source.options, TASKS.get(source.kind)
    answered = source.kind not in _UNANSWERED

    def switch(label: str, name: str, default: bool = False) -> None:
        bound = bind_option(name, options.get(name, default), default)
        st.checkbox(label, help=_HINTS.get(name), **bound)

    with st.container(horizontal=True, vertical_alignment="bottom"):
        if built_in:
            bound = bind_option("n_prompts", options.get("n_prompts", built_in.n_prompts), 0)
            st.number_input("Prompts", 1, built_in.most, width=130, **bound)
        else:
            hint = "\n\n".join(f"**{name}**: {meaning}" for name, meaning in METRICS.items())
            bound = bind_option("metric", options.get("metric", AUTOMATIC), AUTOMATIC)
            st.selectbox("Metric", [AUTOMATIC, *METRICS], help=hint, width=210, **bound)
        if source.kind in ("file", "template"):
            bound = bind_option("n_prompts", options.get("n_prompts"), None)
            st.number_input("Sample of", 1, MAX_ROWS, None, placeholder="all", width=130, **bound)
        if source.draws:
            bound = bind_option("seed", options.get("seed", 0), 0)
            st.number_input("Seed", 0, MAX_SEED, width=130, **bound)
        if answered or "answer" in options:
            bound = bind_option("answer", "first" if "answer" in options else "whole", "whole")
            label = "Of an answer, score"
            st.selectbox(
                label, list(_ANSWERS), format_func=lambda n: _ANSWERS[n], width=180, **bound
            )
    chats = getattr(model.vocabulary.tokenizer, "chat_template", None)
    with st.container(horizontal=True):
        if answered or "only_correct" in options:
            switch("Only prompts that the model gets right", "only_correct")
        if not built_in:
            switch("Skip rows that cannot be used", "skip_bad_rows")
            switch("Keep spaces exactly as typed", "verbatim")
        switch("Add the start token", "bos", True)
        if not built_in and (chats or "chat" in options):
            switch("Wrap prompts in the chat template", "chat")
    if options.keys() & {"chat", "system", "reply", "date"}:
        with st.container(horizontal=True):
            for label, name in (("System prompt", "system"), ("The reply starts with", "reply")):
                bound = bind_option(name, str(options.get(name, "")), "")
                st.text_area(label, height=68, placeholder="Optional", **bound)
            if "strftime_now" in str(chats) or "date" in options:
                bound = bind_option("date", str(options.get("date", "")), "")
                st.text_input("The template's date", placeholder="2025-01-31", width=160, **bound)
