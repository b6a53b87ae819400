"""One edge: its channels, its full circuit, and the paths and neurons between its heads."""

from functools import partial
from typing import Any

import streamlit as st

from circuits.charts.parts import ranked_bars
from circuits.charts.style import token_label
from circuits.core.parts import Edge
from circuits.dashboard import (
    address,
    display,
    experiments,
    explain_views,
    frame,
    jobs,
    pickers,
    task_choice,
    text_choice,
    weight_views,
)
from circuits.dashboard.models import model_key, require_model
from circuits.explain.channels import Channels, edge_channels
from circuits.explain.erasers import find_erasers
from circuits.models.model import Model

FAR_SIDE = {
    "Q": "the reader's query there seeks these key tokens",
    "K": "the reader attends there from these query tokens",
    "V": "the reader, attending there, promotes these next tokens",
}


def pick_options(model: Model, edge: Edge) -> dict[str, Any]:
    layer = edge.writer.layer if edge.kind == "V" else edge.reader.layer
    return weight_views.pick_weight_options(model, layer, scores=edge.kind != "V")


def show_channels(model: Model, edge: Edge) -> None:
    prompt = text_choice.Prompt({}, 0) if edge.between_heads else text_choice.use_task(model)
    options = pick_options(model, edge) if edge.between_heads else {"task": prompt.task}
    button = "Extend the embedding" if "extended" in options else None
    channels, code = explain_views.run(edge_channels, model, str(edge), button=button, **options)
    with st.container(horizontal=True):
        st.metric("Score", f"{channels.score:.4f}")
        hint = "The effective number of channels, (Σs²)² / Σs⁴."
        st.metric("Bandwidth", f"{channels.bandwidth:.1f} of {model.arch.d_head}", help=hint)
    coupling, shares = st.columns([3, 2])
    with coupling:
        st.caption("Which of the writer's directions meets which of the reader's, strongest first.")
        display.show_chart(
            channels.chart(128), "coupling", explain_views.long_form(channels.matrix())
        )
    with shares:
        st.caption("Each channel's share of the squared score.")
        bars = ranked_bars(channels.frame().set_index("channel")["share"], 16)
        display.show_chart(bars.properties(width=220), "channels", channels.frame())

    st.subheader("What the top channels say", anchor=False)
    acts = "attends to" if edge.between_heads else "is at"
    st.caption(f"Where the writer {acts} a token on the left, {FAR_SIDE[edge.kind]}.")
    table = channels.tokens()
    for column in ("responds_to", "promotes"):
        table[column] = ["  ".join(map(token_label, pieces)) for pieces in table[column]]
    display.show_table(table, "channel-tokens", channels.tokens)
    display.show_code(
        prompt.assign("channels", code), table="channels.tokens()", chart="channels.chart(128)"
    )


def show_channel_ablation(model: Model, edge: Edge) -> None:
    st.caption(
        "Ablates one channel alone. If it carries the edge, it matches the whole edge's row."
    )
    experiment = experiments.require_experiment()
    task = experiment.task
    task_choice.show_task(task, experiment.setup.source, experiment.ablation)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        last = min(model.arch.d_head, model.arch.d_model) - 1
        channel = address.choose_number(
            st.number_input, "Channel", "channel", 0, 0, last, width=140
        )
        options: dict[str, Any] = {"ablate": channel, "ablation": experiment.ablation}
    options |= weight_views.pick_weight_options(model, layer=0, scores=edge.kind != "V")
    result: Channels | None = jobs.compute(
        ("channel", model_key(model), edge, task.digest, repr(options)),
        lambda _: edge_channels(model, edge, task=task, **options),
        "Ablate the channel",
    )
    if result is not None:
        display.show_table(result.ablations, "channel-ablation")
        code = display.call("edge_channels", "model", repr(str(edge)), "task=task", **options)
        display.show_code(experiment.task_code(), table=f"{code}.ablations")


def show_full_circuit(model: Model, edge: Edge) -> None:
    st.caption(
        f"Both heads' weights, from token to token: where the writer attends to a row's token, "
        f"{FAR_SIDE[edge.kind]}, across. An induction head's K edge matches each token with itself."
    )
    weight_views.show_token_circuit(model, str(edge), **pick_options(model, edge))


def show_erasers(model: Model, edge: Edge) -> None:
    st.caption(
        "Neurons whose output weights oppose their input weights (a cosine near −1) write against "
        "what they read, so they can clear a message before it arrives."
    )
    erasers, code = explain_views.run_small(find_erasers, model)
    table, scopes = erasers.frame(), ["between the two heads", "in the whole model"]
    first = edge.writer.layer + model.arch.parallel  # a parallel MLP misses its own layer
    last, only = edge.reader.layer - 1, ""
    if address.choose(st.radio, "Neurons", "neurons", scopes, horizontal=True) == scopes[0]:
        if first > last:
            st.info(
                f"No MLP lies between {edge.writer} and {edge.reader}: this model runs each MLP "
                "beside its layer's heads, not after them. Look in the whole model instead."
            )
            return
        table, only = (
            table[table["layer"].between(first, last)],
            f".query('{first} <= layer <= {last}')",
        )
    display.show_table(table, "erasers")
    display.show_code(f"erasers = {code}", table=f"erasers.frame(){only}")


with frame.page(
    "edge",
    "This edge",
    "What does the writer say to the reader? Read the top channels' tokens, then ablate a channel "
    "to see whether it carries the edge.",
):
    model = require_model()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        edge = pickers.pick_edge(model)
        for role, head in (("writer", edge.writer), ("reader", edge.reader)):
            if head.is_head:
                st.button(f"Explain the {role}", on_click=pickers.open_head, args=(str(head),))
        st.button("Verify it", on_click=pickers.open_edge, args=(str(edge),))
    if not edge.between_heads:
        if edge.writer.is_mlp and edge.reader.is_head:
            show_channels(model, edge)
        else:
            st.info("Channels lead into a head, from a head or an MLP. Verify this edge instead.")
        jobs.halt()
    views = {
        "Channels": partial(show_channels, model, edge),
        "Ablate a channel": partial(show_channel_ablation, model, edge),
        "Full circuit": partial(show_full_circuit, model, edge),
        "Paths between them": partial(weight_views.show_paths, model, edge.reader, edge.writer),
        "Erasers": partial(show_erasers, model, edge),
    }
    explain_views.show_view("edge_view", views)
