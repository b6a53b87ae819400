"""All heads: their roles, and their attention on a text."""

from functools import partial

import pandas as pd
import streamlit as st

from circuits.charts import heatmaps, style
from circuits.charts.parts import position_lines
from circuits.core.parts import parse_head
from circuits.dashboard import (
    address,
    display,
    explain_views,
    frame,
    pickers,
    task_views,
    text_choice,
)
from circuits.dashboard.models import require_model
from circuits.explain.attention import Patterns, attention
from circuits.explain.roles import RESPELLED, head_roles
from circuits.models.model import Model
from circuits.study import findings

MEANINGS = {
    "previous_token": "**Previous token.** Attention to the token just before.",
    "induction": "**Induction.** To the token after this one's earlier copy.",
    "duplicate_token": "**Duplicate token.** To this token's earlier copy.",
    RESPELLED: "**Respelled induction.** With case or leading space changed.",
    "current_token": "**Current token.** To the token itself.",
    "first_token": "**First token.** To position 0.",
}


def show_roles(model: Model) -> None:
    options = text_choice.pick_settings()
    button = explain_views.if_slow("Find the roles", model, 816)
    roles, code = explain_views.run_small(head_roles, model, button=button, **options)
    findings.record_roles(address.study(), model.fingerprint, roles.labels(), options)
    table = roles.frame()
    start = "after a start token" if roles.start_token else "with no start token"
    st.caption(f"Mean attention on {roles.period} random tokens given twice, {start}.")
    cells = [cell for _ in range(len(MEANINGS) // 2) for cell in st.columns(2)]
    for cell, (score, meaning) in zip(cells, MEANINGS.items(), strict=True):
        with cell:
            st.markdown(meaning)
            if table[score].isna().all():
                st.info("This model has too few words that are spelt in two ways to measure it.")
            else:
                chart = explain_views.half_width(roles.chart(score), model)
                explain = partial(pickers.open_head, text_source="random")
                display.show_chart(chart, score, table[["head", score]], explain)

    st.subheader("Labels", anchor=False)
    st.caption(f"{roles.rule} The graph carries the same labels.")
    labelled = (
        table[table["label"] != ""]
        .set_index(["head", "label"])
        .astype(float)
        .round(3)
        .reset_index()
    )
    display.show_table(labelled, "roles", roles.frame)

    st.subheader("Loss by position", anchor=False)
    st.caption(
        "Nothing predicts the first block. If the loss falls on its repeat, the model looks back."
    )
    losses = roles.loss_frame()
    display.show_chart(position_lines(losses, "loss", "block"), "loss", losses)
    display.show_code(
        f"roles = {code}",
        "print(roles.loss_frame())",
        table="roles.frame()",
        chart="roles.chart('induction')",
    )


def read(model: Model) -> tuple[Patterns, str]:
    viewer, code = text_choice.pick_text(model).run(attention, model, button="Read the text")
    return viewer, f"viewer = {code}"


def show_head(model: Model) -> None:
    viewer, code = read(model)
    pieces = viewer.text.pieces
    with st.container(horizontal=True, vertical_alignment="bottom"):
        head = pickers.pick_head(model)
        query = explain_views.pick_token("From the token", "query", pieces, len(pieces) - 1)
        st.button("Explain this head", on_click=pickers.open_head, args=(str(head),))
    pattern = viewer.pattern(head)
    st.caption("Where that token looks. Click another token to look from there.")
    row = pd.Series(pattern[query])
    explain_views.show_painted(
        row, pieces, "attention", "row", False, lambda at: address.put(query=at)
    )
    corner = explain_views.show_token_map(
        pattern, pieces, "attention", "pattern", False, explain_views.choose_cell
    )
    drawn = f"viewer.chart('{head}', {corner})"
    lines = code, f"pattern = viewer.pattern('{head}')"
    display.show_code(*lines, table=f"{drawn}.data.drop(columns='id')", chart=drawn)


def show_layer(model: Model) -> None:
    viewer, code = read(model)
    layers, current = range(model.arch.n_layers), address.get("head") or ""
    default = next((head.layer for head in model.arch.heads if str(head) == current), 0)
    layer = address.choose(st.selectbox, "Layer", "viewed_layer", layers, default, width=140)
    st.caption("Queries run down and keys across. Click a head to enlarge it.")
    explain_views.show_grid(viewer.layer_chart(layer), "layer", enlarge)
    maps = f"maps = viewer.layer({layer})"
    cells = f"viewer.layer_chart({layer}).layer[0].data.drop(columns=['x', 'y', 'side'])"
    table = f"{cells}.rename(columns={{'id': 'map'}})"
    display.show_code(code, maps, table=table, chart=f"viewer.layer_chart({layer})")


def enlarge(head: str) -> None:
    address.put(node=None, head=parse_head(head), roles_view="One head's attention")


def show_search(model: Model) -> None:
    viewer, code = read(model)
    pieces = viewer.text.pieces
    with st.container(horizontal=True):
        query = explain_views.pick_token("From the token", "query", pieces, len(pieces) - 1)
        key = explain_views.pick_token(
            "To the token", "key", pieces[: query + 1], max(0, query - 1)
        )
    found = viewer.search(query, key)
    heatmap, ranking = st.columns([3, 2])
    with heatmap:
        chart = heatmaps.head_heatmap(found, "attention", style.sequential())
        display.show_chart(chart, "search", found, enlarge)
    with ranking:
        display.show_table(found.round(4), "search", lambda: found)
    display.show_code(code, table=f"viewer.search({query}, {key})")


with frame.page(
    "roles",
    "Head roles",
    "What does each head look at? Find the previous-token and induction heads here, then click one "
    "to see why it looks there.",
):
    model = require_model()
    views = {
        "Roles": show_roles,
        "Attention on the task": task_views.show_attention,
        "One head's attention": show_head,
        "A layer's attention": show_layer,
        "Search from token to token": show_search,
    }
    explain_views.show_view(
        "roles_view", {name: partial(show, model) for name, show in views.items()}
    )
