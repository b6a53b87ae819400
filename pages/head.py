"""One head: why it attends where it does, and what its weights do to tokens."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from circuits.core.parts import Node, parse_head
from circuits.dashboard import (
    address,
    display,
    explain_views,
    frame,
    pickers,
    score_views,
    task_views,
    weight_views,
)
from circuits.dashboard.models import require_model
from circuits.explain.token_circuits import weight_circuit
from circuits.models.model import Model


def show_ov(model: Model, head: Node) -> None:
    st.caption(
        "The OV circuit: which tokens the head raises and lowers when it attends to a token."
    )
    others = [str(other) for other in model.arch.heads if other != head]
    kept = [name for name in (address.get("summed") or "").split(",") if name in others]
    bound = address.bind("summed", kept, lambda names: ",".join(names) or None)
    added = st.multiselect("Sum it with these heads", others, width=420, **bound)
    heads = [head, *map(parse_head, added)]
    options = weight_views.pick_weight_options(model, min(heads).layer, scores=False)
    weight_views.show_token_circuit(model, [str(each) for each in heads], "OV", **options)


def show_qk(model: Model, head: Node) -> None:
    st.caption("The token QK circuit: which key token each query token seeks, context aside.")
    queries = {"embedding": "The token there", "unembedding": "The token being predicted there"}
    query = address.choose(
        st.radio, "Query", "query_side", list(queries), format_func=queries.get, horizontal=True
    )
    options = weight_views.pick_weight_options(model, head.layer, scores=True)
    options |= {} if query == "embedding" else {"query": query}
    weight_views.show_token_circuit(model, str(head), "QK", **options)


def show_positions(model: Model, head: Node) -> None:
    st.caption(
        "The positional QK circuit: where the head would attend if it saw only the position "
        "embedding. It is flat for a head that learns of positions through earlier layers."
    )
    circuit, code = explain_views.run(weight_circuit, model, str(head), "position")
    st.metric("Mean attention to the previous position", f"{circuit.previous_token:.3f}")
    names = [str(position) for position in range(len(circuit.pattern))]
    explain_views.show_token_map(circuit.pattern, names, "attention", "positions", signed=False)
    st.subheader("The position embedding's main components", anchor=False)
    st.caption("Principal components, each with its share of the variance.")
    display.show_chart(circuit.component_chart(), "components", circuit.component_frame())
    lines = f"circuit = {code}", "print(circuit.previous_token)"
    display.show_code(*lines, table="circuit.component_frame()", chart="circuit.component_chart()")


with frame.page(
    "head",
    "This head",
    "Why does this head attend where it does, and what does it pass on? Find the part that steers "
    "it, then verify that edge.",
):
    model = require_model()
    head = pickers.pick_head(model)
    views: dict[str, Callable[[Model, Node], None]] = {
        "Why it attends": score_views.show_pairs,
        "What it writes": task_views.show_writes,
        "One cell": score_views.show_cell,
        "Norms": score_views.show_norms,
        "OV circuit": show_ov,
        "Token QK": show_qk,
        "Positional QK": show_positions,
        "Paths into it": weight_views.show_paths,
    }
    explain_views.show_view(
        "head_view", {name: partial(show, model, head) for name, show in views.items()}
    )
