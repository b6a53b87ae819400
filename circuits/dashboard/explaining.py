"""What the pages that explain share: the text, its tokens, and maps over them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import altair as alt
import numpy as np
import pandas as pd
import streamlit as st

from circuits.charts import heatmaps, style, token_views
from circuits.dashboard import address, display, frame, jobs
from circuits.dashboard.models import model_key
from circuits.dashboard.study.task_source import MAX_SEED, kind_of
from circuits.dashboard.task_choice import require_task, show_task, task_source, text_options
from circuits.explain.text import read_text
from circuits.models.model import Model, Weights
from circuits.tasks.prose import calibration_texts, task_texts
from circuits.tasks.registry import DEFAULT_TASK
from circuits.tasks.task import Task

_QUICK_OPERATIONS = 4e11  # a few seconds on a laptop
_GRID_CELLS = 16_000
_PAINTED_TOKENS = 512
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
        """As `run`. It asks with `button` only if so many forward passes take a while."""
        button = button and if_slow(button, model, passes * self.length)
        size = "large result" if passes <= 3 else "result"  # ablations are slow, and small
        options |= self.options | {"task": self.task, "button": button, "size": size}
        return run(verb, model, *arguments, **options)

    def assign(self, name: str, call: str) -> str:
        """The code that gives a call's result this name, after any that makes the task."""
        return f"{self.task_code}\n{name} = {call}".lstrip()


def show_view(name: str, views: Mapping[str, Callable[[], None]]) -> None:
    """Offers a page's views, and runs only the chosen one."""
    look: dict[str, Any] = {"horizontal": True, "label_visibility": "collapsed"}
    views[address.choose(st.radio, "View", name, list(views), **look)]()


def run(
    verb: Callable[..., Any],
    model: Weights,
    *arguments: Any,
    button: str | None = None,
    size: str = "large result",
    task: Task | None = None,
    **options: Any,
) -> tuple[Any, str]:
    """A verb's result and the call that gives it. Halts the page until any button is pressed."""
    code = display.call(
        verb.__name__, "model", *map(repr, arguments), *["task=task"] * bool(task), **options
    )
    options |= {"task": task} if task else {}
    result = jobs.compute(
        (model_key(model), code, task and (task.name, task.digest)),
        lambda progress: verb(model, *arguments, progress=progress, **options),
        button,
        size=size,
    )
    if result is None:
        jobs.halt()
    return result, code


def run_small(
    verb: Callable[..., Any], model: Weights, *args: Any, **options: Any
) -> tuple[Any, str]:
    """The same for a result that is small, and so kept for longer."""
    return run(verb, model, *args, size="result", **options)


def if_slow(button: str, model: Weights, tokens: int) -> str | None:
    """The button to ask with, if running the model on this many tokens takes a while."""
    operations = 24 * model.arch.n_layers * model.arch.d_model**2 * tokens
    return button if operations > _QUICK_OPERATIONS else None


def pick_settings() -> dict[str, Any]:
    """The seed and the start token, as options, where they are not the defaults."""
    with st.popover("Settings"):
        address.choose_number(st.number_input, "Seed", "task_seed", 0, 0, MAX_SEED)
        address.switch(st.checkbox, "Add the start token", "bos", True)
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


def reference_for(model: Model, prompt: Prompt) -> str | list[str]:
    """Prompts to take a mean over, other than those that are explained."""
    if model.vocabulary.tokenizer is None or not (prompt.task or "text" in prompt.options):
        return "induction"
    prose = task_texts(model)[0]
    own = prompt.task.name == "text" if prompt.task else prose in prompt.options["text"]
    return list(calibration_texts(model)[:4]) if own else "text"


def pick_first_token() -> bool:
    hint = (
        "Heads rest their attention on position 0, and the parts that mark it can swamp the rest."
    )
    return address.switch(st.checkbox, "Count the first token", "sink", help=hint)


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
    return jobs.halt() if text is None else text


def pick_token(label: str, name: str, pieces: Sequence[str], default: int, first: int = 0) -> int:
    """A position, offered with its token."""

    def describe(position: int) -> str:
        return f"{position}: {style.token_label(pieces[position])}"

    positions = list(range(first, len(pieces)))
    return address.choose(
        st.selectbox, label, name, positions, default, format_func=describe, width=220
    )


def pick_cell(pieces: Sequence[str], pattern: np.ndarray) -> tuple[int, int]:
    """(query, key). By default, where the pattern is highest away from the first token."""
    later = np.nan_to_num(pattern[1:, 1:])
    with st.container(horizontal=True):
        query = pick_token("From the token", "query", pieces, int(later.max(-1).argmax()) + 1)
        best = int(later[query - 1].argmax()) + 1 if query else 0
        return query, pick_token("To the token", "key", pieces[: query + 1], best)


def choose_cell(clicked: str) -> None:
    query, key = clicked.split(":")
    address.put(query=query, key=key)


def show_token_map(
    values: np.ndarray,
    pieces: Sequence[str],
    title: str,
    name: str,
    signed: bool = True,
    on_pick: Callable[[str], None] | None = None,
) -> tuple[int, int]:
    """A (query, key) map. A long one gets an overview, and a window whose corner is returned."""
    corner, spare = (0, 0), len(pieces) - heatmaps.MAX_TOKENS_DRAWN
    if spare > 0:
        overview, controls = st.columns(2)
        with overview:
            show_map_grid({"All tokens": values}, pieces, title, f"{name}-overview", signed)
        with controls:
            st.caption(f"The map below shows {heatmaps.MAX_TOKENS_DRAWN} tokens a side.")
            first = address.choose_number(st.slider, "First query", "first_query", 0, 0, spare)
            back = address.choose_number(st.slider, "Keys start this far back", "back", 0, 0, spare)
        corner = first, max(0, first - back)
    chart = token_views.token_map(values, pieces, title, signed, corner)
    display.show_chart(chart, name, chart.data.drop(columns="id"), on_pick)
    return corner


def show_map_grid(
    maps: Mapping[str, np.ndarray],
    pieces: Sequence[str],
    title: str,
    name: str,
    signed: bool = True,
    on_pick: Callable[[str], None] | None = None,
) -> None:
    columns = 3 if len(maps) <= 9 else 4
    show_grid(
        token_views.map_grid(maps, pieces, title, signed, columns, _GRID_CELLS), name, on_pick
    )


def show_grid(chart: style.Chart, name: str, on_pick: Callable[[str], None] | None = None) -> None:
    """A chart from `token_views.map_grid`, with its cells as the download."""
    cells = chart.layer[0].data.drop(columns=["x", "y", "side"])
    display.show_chart(chart, name, cells.rename(columns={"id": "map"}), on_pick)


def show_painted(
    values: pd.Series,
    pieces: Sequence[str],
    title: str,
    name: str,
    signed: bool = True,
    on_pick: Callable[[str], None] | None = None,
) -> None:
    """`values` is indexed by position. Tokens without one are left white."""
    every = values.reindex(range(len(pieces)))
    table = pd.DataFrame({"position": every.index, "token": pieces, "value": every.to_numpy()})
    shown = every.iloc[
        pick_window("First token shown", "first_painted", len(every), _PAINTED_TOKENS)
    ]
    display.show_chart(token_views.painted_text(shown, pieces, title, signed), name, table, on_pick)


def pick_window(label: str, name: str, length: int, size: int) -> slice:
    """At most `size` of `length` things. There is a slider only if they do not all fit."""
    spare = length - size
    first = address.choose_number(st.slider, label, name, 0, 0, spare) if spare > 0 else 0
    return slice(first, first + size)


def half_width(head_heatmap: style.Chart, model: Weights) -> style.Chart:
    """Shrinks a heatmap of heads so that two fit side by side."""
    step = alt.Step(min(24, 260 // model.arch.n_heads, 420 // model.arch.n_layers))
    return head_heatmap.properties(width=step, height=step)


def long_form(matrix: pd.DataFrame) -> pd.DataFrame:
    """A matrix as the rows of a chart's download."""
    return matrix.stack().rename("value").reset_index()


def long_form_code(matrix: str) -> str:
    return f"{matrix}.stack().rename('value').reset_index()"
