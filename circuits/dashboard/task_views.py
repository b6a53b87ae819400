"""Views of heads over the study's task: where they attend and why, and what they write."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

import circuits
from circuits.charts.style import token_label
from circuits.core.parts import Node
from circuits.dashboard import address, display, explain_views, frame, pickers, text_choice
from circuits.dashboard.text import literal
from circuits.dashboard.text_choice import Prompt
from circuits.explain.pooling import FIRST_TOKEN
from circuits.models.model import Model
from circuits.tasks.batching import Batch
from circuits.tasks.positions import END, OTHER, position_names
from circuits.tasks.task import Task

INTERVALS = "Lines are 95% intervals over the prompts."
_OFFERED = 200  # prompts in a box


def pick_position(
    label: str, name: str, task: Task, anywhere: str | None = None, default: str | None = END
) -> str | None:
    """One of the task's named positions. `anywhere` words a further choice, which gives None."""
    names = position_names(task)
    options = names if anywhere is None else [anywhere, *names]
    chosen = address.choose(st.selectbox, label, name, options, default, width=190)
    return chosen if chosen in names else None


def show_means(table: pd.DataFrame, name: str, whole: display.Table | None = None) -> None:
    """Tokens are shown with their spaces, and numbers rounded. The download is exact."""

    def shown(cell: object) -> str:
        return "  ".join(map(token_label, cell if isinstance(cell, list) else [str(cell)]))

    tokens = {
        x: table[x].map(shown) for x in ("context", "token", "raises", "lowers") if x in table
    }
    rounded = {x: table[x].astype(float).round(4) for x in table.select_dtypes("floating")}
    display.show_table(table.assign(**tokens, **rounded), name, table if whole is None else whole)


def show_attention(model: Model) -> None:
    """Every head, then one head's means, then the prompts behind one of them."""
    prompt = text_choice.use_task(model)
    assert prompt.task is not None
    with st.container(horizontal=True, vertical_alignment="bottom"):
        query = pick_position("From the position", "from_position", prompt.task)
        runs = ["clean", "corrupt"][: 1 + (prompt.task.corrupt is not None)]
        corrupt = address.choose(st.radio, "Prompts", "pair", runs, horizontal=True) == "corrupt"
    result, code = prompt.run(circuits.attention, model, button="Read the prompts", query=query)
    means = result.matrix(corrupt)
    named = means.drop(columns=[FIRST_TOKEN, OTHER, query], errors="ignore")
    named = means if named.empty else named
    leader = named.max(axis=1).idxmax()
    st.caption(f"Click a cell or a bar for the prompts behind its mean. {INTERVALS}")
    every, one = st.columns([2, 3])
    with every:
        choose = _chooser(result.keys, lambda head: {"head": head, "node": None})
        display.show_chart(result.chart(corrupt=corrupt), "attention", result.frame, choose)
    with one:
        with st.container(horizontal=True, vertical_alignment="bottom"):
            head = address.choose(
                st.selectbox, "Head", "head", list(means.index), leader, width=140
            )
            explain = partial(pickers.open_head_on_task, head, lift_from=query)
            st.button("Explain this head", on_click=explain)
        choose = _chooser(result.keys, lambda run: {"pair": run})
        display.show_chart(result.chart(head), "head-attention", result.frame(head), choose)

    st.subheader("The prompts behind a mean", anchor=False)
    strongest = named.loc[head].fillna(0).idxmax()
    key = address.choose(
        st.selectbox, "To the position", "to_key", result.keys, strongest, width=190
    )
    table = result.by_prompt(head, key, corrupt)
    show_means(table, "prompts")
    if len(table):
        with frame.section():
            _paint_prompt(model, result, head, _pick_row(table), corrupt)
    display.show_code(
        prompt.assign("result", code),
        f"print(result.by_prompt({head!r}, {key!r}, corrupt={corrupt}))",
        table=f"result.frame({head!r})",
        chart=f"result.chart({head!r})",
    )


def _chooser(keys: Sequence[str], row: Callable[[str], dict[str, Any]]) -> display.OnPick:
    def choose(clicked: str) -> None:
        name, number = clicked.split(":")
        address.put(to_key=keys[int(number)], shown_prompt=None, **row(name))

    return choose


def _pick_row(table: pd.DataFrame) -> int:
    texts = table.set_index("row")["prompt"]
    rows = texts.index[:_OFFERED].tolist()
    if (chosen := address.number("shown_prompt", -1, -1, int(texts.index.max()))) in texts.index:
        rows = list(dict.fromkeys([*rows, chosen]))
    return address.choose(
        st.selectbox,
        "One prompt",
        "shown_prompt",
        rows,
        format_func=lambda r: f"{r}: {texts[r][:120]}",
    )


def _paint_prompt(model: Model, result: Any, head: str, row: int, corrupt: bool) -> None:
    """The head's attention from the result's query, over every token of one prompt."""
    batch = Batch(result.task.take([row]), [0], model.device, swapped=corrupt)
    ids = list((result.task.corrupt if corrupt else result.task.clean)[row])
    viewer, _ = explain_views.run(circuits.attention, model, ids)
    queries = batch.at(result.query)[0, : len(ids)].cpu().numpy()
    paid = pd.DataFrame(viewer.pattern(head)[queries]).fillna(0).mean()
    explain_views.show_painted(paid, viewer.text.pieces, "attention", "row", signed=False)


def show_lifts(model: Model, head: Node, prompt: Prompt) -> None:
    assert prompt.task is not None
    usual = None if prompt.task.answers is None else END
    with st.container(horizontal=True, vertical_alignment="bottom"):
        query = pick_position("From the position", "lift_from", prompt.task, "every token", usual)
        key = pick_position("To the position", "lift_to", prompt.task, "where it attends", None)
        first_token, apart = text_choice.pick_first_token(), text_choice.pick_neurons(model)
    options: dict[str, Any] = {"query": query, "key": key, "first_token": first_token, **apart}
    result, code = prompt.run(circuits.decompose, model, str(head), button="Decompose", **options)
    total = result.total().iloc[0]
    st.caption(
        f"Lift is how far a part raises the score there, over the row's mean. The parts add up to "
        f"{total['lift']:.2f}, over {total['n']:,} of {len(prompt.task):,} prompts. "
        f"{text_choice.sink_note(first_token)} {INTERVALS}"
    )
    for column, side, kind in zip(st.columns(2), ("query", "key"), "QK", strict=True):
        with column:
            table = result.side(side)
            display.show_chart(result.chart(side), f"{side}-lifts", table, _part_chooser(side))
            if head.layer > 0:
                edge = f"{result.side(side, heads_only=True)['part'][0]}:{head}:{kind}"
                st.button(f"Verify {literal(edge)}", on_click=pickers.open_edge, args=(edge,))
    st.subheader("Pair by pair", anchor=False)
    display.show_chart(result.chart(), "pairs", result.frame)
    st.subheader("The prompts behind a mean", anchor=False)
    with st.container(horizontal=True):
        side = address.choose(st.radio, "Side", "lift_side", ["query", "key"], horizontal=True)
        parts = list(result.side(side)["part"])
        part = address.choose(st.selectbox, "Part", "lift_part", parts, width=140)
    show_means(result.by_prompt(side, part), "prompts")
    lines = prompt.assign("result", code), "print(result.frame(top=20))"
    display.show_code(*lines, table="result.side('key')", chart="result.chart()")


def _part_chooser(side: str) -> display.OnPick:
    return lambda part: address.put(lift_side=side, lift_part=part)


def show_writes(model: Model, head: Node) -> None:
    prompt = text_choice.pick_text(model, pooled=True)
    position: str | int | None
    if prompt.task is None:
        position = explain_views.pick_token(
            "At the token", "query", prompt.pieces, prompt.length - 1
        )
    else:
        position = pick_position("At the position", "from_position", prompt.task)
    result, code = prompt.run(
        circuits.head_writes, model, str(head), button="Read its output", position=position
    )
    st.caption(
        "What the head adds straight to each token's logit, over the vocabulary's mean. On the "
        "right, a head that copies what it attends to rises, and one that suppresses it falls. "
        + INTERVALS
        * (len(result.task) > 1)
    )
    tokens, following = st.columns(2)
    with tokens:
        display.show_chart(result.token_chart(), "tokens", result.tokens(8))
    with following:
        display.show_chart(result.chart(), "following", result.by_token)
    if prompt.task is not None:
        st.subheader("By the position attended to", anchor=False)
        show_means(result.by_position(), "positions")
    st.subheader("The token attended to most", anchor=False)
    size = model.vocabulary.size
    st.caption(f"The first token aside. Rank 1 is the most raised, and {size:,} the most lowered.")
    show_means(result.frame().drop(columns="id"), "prompts", result.frame)
    lines = prompt.assign("result", code), "print(result.frame())"
    display.show_code(*lines, table="result.tokens(8)", chart="result.chart()")
