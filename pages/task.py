"""The study's task: its prompts and options, and whether the model can do it."""

import streamlit as st

from circuits.dashboard import address, display, frame, task_choice, task_editor, task_options
from circuits.dashboard.models import require_model
from circuits.dashboard.text import sentence
from circuits.study.task_source import TaskSource, kind_of

with frame.page(
    "task",
    "Task",
    "Which behaviour do you want to explain? Choose a built-in task or give your own prompts. "
    "Every page then uses them.",
):
    model, source = require_model(), None
    row = st.container(horizontal=True, vertical_alignment="bottom")
    with row:
        frame.pick_task_kind("page")
        task_editor.pick_earlier_task()
    with frame.section():  # a link's prompts may be missing, and the editor is the way on
        source = task_choice.task_source()
    shown = source or TaskSource(kind_of(address.choices()))
    task_options.pick_options(model, shown)
    task_editor.edit_prompts(model, shown)
    if source is not None:
        task = task_choice.require_task(model)
        st.caption(sentence(task_choice.describe_task(task, source)))
        task_options.pick_donors(task, source)
        task_choice.show_prompts(task)
        task_choice.show_task_check(model, task)
        with st.container(horizontal=True):
            frame.link("report", "Make its report")
            frame.link("discover", "Find its circuit")
            frame.link("graph", "Test the graph on it")
        lines = source.code(model), "check = circuits.check_task(model, task)", "print(check)"
        display.show_code(*lines, table="check.frame()")
