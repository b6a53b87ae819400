"""Views of weights that the pages for a head and for an edge both show."""

from typing import Any

import streamlit as st

from circuits.charts import style
from circuits.core.parts import Node
from circuits.dashboard import address, display, explain_views, frame
from circuits.dashboard.task_views import show_means
from circuits.explain.paths import rank_paths
from circuits.explain.token_circuits import TokenCircuit, weight_circuit
from circuits.models.model import Model

_QUICK_ENTRIES = 1e8  # of a vocabulary × vocabulary matrix


def pick_weight_options(model: Model, layer: int, scores: bool) -> dict[str, Any]:
    """The extended embedding as `layer` reads it, and the distance if `scores` depend on it."""
    options: dict[str, Any] = {}
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if layer > 0 and model.network.blocks[0].mlp is not None:
            hint = "The extended embedding adds the first MLP's output, as GPT-2's heads see it."
            kinds = ["plain", "extended"]
            if (
                address.choose(
                    st.radio, "Embedding", "embedding", kinds, horizontal=True, help=hint
                )
                != "plain"
            ):
                options["extended"] = True
        if scores and model.arch.positions == "rotary":
            label, most = "Query–key distance", model.arch.n_ctx - 1
            if distance := address.choose_number(
                st.number_input, label, "distance", 0, 0, most, width=150
            ):
                options["distance"] = distance
    return options


def show_token_circuit(model: Model, *arguments: Any, **options: Any) -> None:
    """Takes `weight_circuit`'s arguments."""
    button = "Rank every token" if model.vocabulary.size**2 > _QUICK_ENTRIES else None
    circuit, code = explain_views.run(weight_circuit, model, *arguments, button=button, **options)
    embedding = "extended" if "extended" in options else "plain"
    st.markdown(f"**It {circuit.reading}**, on the {embedding} embedding.")
    with st.container(horizontal=True):
        hint = "The share of the vocabulary whose own column is this high, or this low, in its row."
        st.metric("Own token is top 1", f"{circuit.top1:.1%}", help=hint)
        st.metric("In the top 5", f"{circuit.top5:.1%}", help=hint)
        st.metric("Own token is bottom 1", f"{circuit.bottom1:.1%}", help=hint)
        st.metric("In the bottom 10", f"{circuit.bottom10:.1%}", help=hint)
        if circuit.copying is not None:
            hint = "Σλ / Σ|λ| over the eigenvalues: 1 copies, −1 suppresses."
            st.metric("Copying score", f"{circuit.copying:.3f}", help=hint)
    st.caption(
        "A random sample of tokens. A red diagonal copies or matches; a blue one suppresses."
    )
    display.show_chart(circuit.chart(), "circuit", explain_views.long_form(circuit.sample()))
    st.subheader("One token's row", anchor=False)
    token = _pick_word(circuit)
    with frame.section():
        ends = {"highest": circuit.top_tokens(token), "lowest": circuit.bottom_tokens(token)}
        for column, (end, table) in zip(st.columns(2), ends.items(), strict=True):
            with column:
                st.caption(f"Its {end} entries")
                show_means(table, end)
    display.show_code(
        f"circuit = {code}",
        f"print(circuit, circuit.copying, circuit.bottom_tokens({token!r}))",
        table=f"circuit.top_tokens({token!r})",
        chart="circuits.chart(circuit)",
    )


def _pick_word(circuit: TokenCircuit) -> str | int:
    vocabulary, example = circuit.vocabulary, int(circuit.sample().index[5 % len(circuit.sample())])
    if vocabulary.tokenizer is None:
        return address.choose_number(
            st.number_input, "Token id", "token_id", example, 0, vocabulary.size - 1
        )
    hint = f"Empty means {style.token_label(vocabulary.piece(example))}"
    typed = st.text_input(
        "A token, with its leading space if it has one",
        placeholder=hint,
        width=320,
        **address.bind("token", address.get("token", "")),
    )
    return typed or example


def show_paths(model: Model, reader: Node, writer: Node | None = None) -> None:
    st.caption(
        "A writer can reach a reader through a head between them. `score` is the path's, from "
        f"weights alone (unrelated heads score about {1 / model.arch.d_model:.4f}); `direct` is "
        "that of the edge which skips the middle head. Verify a path's two edges next."
    )
    if reader.layer - (writer.layer if writer else 0) < 2:
        st.info(
            f"No layer lies between {writer or 'the first layer'} and {reader}, so no third head "
            "can join them. Choose a reader at least two layers after the writer."
        )
        return
    heads = [str(head) for head in (reader, writer) if head is not None]
    button = explain_views.if_slow("Rank the paths", model, 256)
    paths, code = explain_views.run(rank_paths, model, *heads, button=button)
    kind = address.choose(st.radio, "Into its", "path_kind", ["any input", *"QKV"], horizontal=True)
    table = paths.frame()
    display.show_table(table if kind == "any input" else table[table["kind"] == kind], "paths")
    only = "" if kind == "any input" else f".query(\"kind == '{kind}'\")"
    display.show_code(f"paths = {code}", table=f"paths.frame(){only}")
