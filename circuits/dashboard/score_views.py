"""The views of one head's decomposed attention scores."""

import pandas as pd
import streamlit as st

from circuits.charts.heatmaps import matrix_heatmap
from circuits.charts.parts import ranked_bars
from circuits.charts.style import token_label
from circuits.core.parts import Node
from circuits.dashboard import address, display, explain_views, pickers, task_views, text_choice
from circuits.dashboard.text import literal
from circuits.explain.decomposition import Decomposition, decompose
from circuits.models.model import Model

_STATISTICS = {"lift": "Lift", "std": "Spread", "centred_std": "Row-centred spread"}
_STRONGEST, _MOST_PARTS, _POSITIONS, _GRID = 24, 150, 52, 6


def show_pairs(model: Model, head: Node) -> None:
    prompt = text_choice.pick_text(model, pooled=True)
    if prompt.task is not None:
        task_views.show_lifts(model, head, prompt)
        return
    result, code = _decomposed(model, head, prompt)
    st.subheader("Which parts steer it", anchor=False)
    st.caption(
        "Lift is how far a part raises the scores where the head looks, over the row's mean."
    )
    lifts = result.part_lifts()
    for column, side, kind in zip(st.columns(2), ("query_lift", "key_lift"), "QK", strict=True):
        with column:
            display.show_chart(ranked_bars(lifts[side], 8), side, lifts.reset_index())
            if head.layer > 0:
                writer = lifts[side].filter(regex=r"^L\d").idxmax()
                edge = f"{writer}:{head}:{kind}"
                st.button(f"Verify {literal(edge)}", on_click=pickers.open_edge, args=(edge,))

    st.subheader("Pair by pair", anchor=False)
    with st.container(horizontal=True):
        statistic = address.choose(
            st.radio,
            "Show",
            "statistic",
            list(_STATISTICS),
            format_func=_STATISTICS.get,
            horizontal=True,
        )
        every = _pick_every_part()
    matrix = result.matrix(statistic, None if every else _STRONGEST)
    rows, columns = (
        explain_views.pick_window(
            f"First {side} part", f"first_{side}_part", len(matrix), _MOST_PARTS
        )
        for side in ("query", "key")
    )
    st.caption("Click a pair to open its own map below.")
    title, table = _STATISTICS[statistic].lower(), result.frame()
    chart = matrix_heatmap(matrix.iloc[rows, columns], title, signed=statistic == "lift")
    display.show_chart(chart, "pairs", table, _choose_pair)

    strongest = table.nlargest(_GRID, statistic)[["query_part", "key_part"]].to_numpy().tolist()
    pair = _show_pair(result, *strongest[0])
    st.subheader("The strongest pairs", anchor=False)
    maps = {f"{query} × {key}": result.pair(query, key, centred=True) for query, key in strongest}
    explain_views.show_map_grid(
        maps, result.text.pieces, "row-centred", "strongest", True, _choose_pair
    )
    lines = code, "print(result.part_lifts())", f"pair = {pair}"
    display.show_code(*lines, table="result.frame()", chart=f"result.chart({statistic!r})")


def show_cell(model: Model, head: Node) -> None:
    result, code = _decomposed(model, head, text_choice.pick_text(model))
    pieces, pattern = result.text.pieces, result.pattern.numpy().copy()
    pattern[~result.visible.numpy()] = float("nan")
    query, key = explain_views.pick_cell(pieces, pattern)
    cell = result.cell(query, key)
    st.markdown(
        f"{literal(token_label(pieces[query]))} pays {pattern[query, key]:.0%} of its attention to "
        f"{literal(token_label(pieces[key]))}. That score is {cell['score'].sum():.2f}, which "
        f"leads its row's mean by {cell['lead'].sum():.2f}. The lead comes from:"
    )
    cell["pair"] = cell["query_part"] + " × " + cell["key_part"]
    for column, by in zip(st.columns(3), ("query_part", "key_part", "pair"), strict=True):
        with column:
            bars = ranked_bars(cell.groupby(by)["lead"].sum(), 8).properties(width=130)
            display.show_chart(bars, f"lead-by-{by}", cell.drop(columns="pair"))
    st.caption("The head's attention. Click a cell to explain it.")
    explain_views.show_token_map(
        pattern, pieces, "attention", "pattern", False, explain_views.choose_cell
    )
    display.show_code(code, table=f"result.cell({query}, {key})")


def show_norms(model: Model, head: Node) -> None:
    result, code = _decomposed(model, head, text_choice.pick_text(model))
    every = _pick_every_part()
    positions = explain_views.pick_window(
        "First token", "first_token", len(result.text), _POSITIONS
    )
    rows = explain_views.pick_window(
        "First part", "first_part", len(result.parts) * every, _MOST_PARTS
    )
    for side in ("query", "key"):
        st.subheader(f"Each part's norm in the {side}", anchor=False)
        norms = result.norms(side)
        shown = norms.iloc[rows] if every else largest_rows(norms)
        chart = matrix_heatmap(shown.iloc[:, positions], "norm", result.text.pieces, signed=False)
        display.show_chart(chart, f"{side}-norms", explain_views.long_form(norms))
    display.show_code(
        code,
        "print(result.norms('query'))",
        table=explain_views.long_form_code("result.norms('key')"),
    )


def largest_rows(matrix: pd.DataFrame) -> pd.DataFrame:
    """The parts that are largest on average, in the model's order."""
    return matrix[matrix.index.isin(matrix.abs().mean(axis=1).nlargest(_STRONGEST).index)]


def _decomposed(model: Model, head: Node, prompt: text_choice.Prompt) -> tuple[Decomposition, str]:
    first_token = text_choice.pick_first_token()
    result, code = prompt.run(
        decompose, model, str(head), button="Decompose", passes=3, first_token=first_token
    )
    cap = "" if result.cap is None else f" The soft cap of {result.cap:g} applies after the sum."
    st.caption(
        f"{len(result.parts)} parts on {len(result.text)} tokens. Their pairs add up to {head}'s "
        f"own scores with a remainder of {result.remainder:.1e} of the largest score.{cap} "
        + text_choice.sink_note(first_token)
    )
    return result, f"result = {code}"


def _pick_every_part() -> bool:
    return (
        address.choose(st.radio, "Parts", "parts", ["strongest", "all"], horizontal=True) == "all"
    )


def _choose_pair(clicked: str) -> None:
    query, key = clicked.replace(" × ", ":").split(":")
    address.put(query_part=query, key_part=key)


def _show_pair(result: Decomposition, query: str, key: str) -> str:
    """Draws the chosen pair, or else this one, and returns the line that gives its map."""
    with st.container(horizontal=True, vertical_alignment="bottom"):
        query = address.choose(
            st.selectbox, "Query part", "query_part", result.parts, query, width=140
        )
        key = address.choose(st.selectbox, "Key part", "key_part", result.parts, key, width=140)
        title = address.choose(
            st.radio, "Its term", "term", ["row-centred", "raw"], horizontal=True
        )
    values = result.pair(query, key, centred=title != "raw")
    explain_views.show_token_map(values, result.text.pieces, title, "pair")
    return f"result.pair({query!r}, {key!r}, centred={title != 'raw'})"
