"""What heads do to the model's predictions: directly, and when they are ablated."""

from functools import partial

import streamlit as st

from circuits.charts.parts import matrix_heatmap, ranked_bars
from circuits.charts.style import token_label
from circuits.core.verdicts import ABLATIONS
from circuits.dashboard import address, display, explaining, frame, pickers
from circuits.dashboard.models import require_model
from circuits.dashboard.score_views import largest_rows
from circuits.explain.damage import Damage
from circuits.explain.verbs import ablate_heads, attribute_logits
from circuits.models.model import Model


def show_attribution(model: Model) -> None:
    prompt = explaining.pick_text(model)
    button = explaining.if_slow("Attribute the logits", model, prompt.length)
    result, code = explaining.run(attribute_logits, model, button=button, **prompt.options)
    pieces, shares = result.text.pieces, result.matrix()
    cap = "" if result.cap is None else f", before the soft cap of {result.cap:g}"
    st.caption(
        f"The parts add up to each token's logit{cap}, with a remainder of {result.remainder:.1e} "
        "of the largest. Charts show shares less their mean over the vocabulary."
    )
    overall, single = st.columns(2, vertical_alignment="bottom")
    with overall:
        display.show_chart(result.chart(), "mean-shares", result.frame())
    with single:
        position = explaining.pick_token("For one token", "predicted", pieces, len(pieces) - 1, 1)
        own = shares[position].rename("share")
        display.show_chart(ranked_bars(own), "token-shares", own.reset_index())

    st.subheader("By part and token", anchor=False)
    window = explaining.pick_window("First token", "first_token", shares.shape[1], 52)
    chart = matrix_heatmap(largest_rows(shares).iloc[:, window], "share", pieces)
    display.show_chart(chart, "shares", result.frame(), choose_share)
    top = shares.filter(regex=r"^L\d", axis=0).mean(axis=1).idxmax()  # of the heads
    part = address.choose(
        st.selectbox, "Paint one part's shares", "part", result.parts, top, width=200
    )
    explaining.show_painted(shares.loc[part], pieces, "share", "part-shares")
    table = result.by_token()
    display.show_table(
        table.assign(token=table["token"].map(token_label)), "logits", result.by_token
    )
    display.show_code(
        f"result = {code}",
        "print(result.by_token())",
        table="result.frame()",
        chart="result.chart()",
    )


def choose_share(clicked: str) -> None:
    part, position = clicked.split(":")
    address.put(part=part, predicted=position)


def ablate(model: Model, heads: list[str] | None) -> tuple[Damage, str]:
    prompt = explaining.pick_text(model)
    offered = [name for name in ABLATIONS if name != "resample" or "text" not in prompt.options]
    how = address.option("ablation", offered, offered[-1])
    unpaired = " A text has no corrupt pair to resample from." * (
        address.get("ablation", how) != how
    )
    st.caption(f"Ablation: {how}.{unpaired}")
    runs = len(model.arch.heads) if heads is None else 3
    button = explaining.if_slow(
        "Ablate them" if heads else "Ablate each head", model, runs * prompt.length
    )
    result, code = explaining.run_small(
        ablate_heads, model, heads, button=button, ablation=how, **prompt.options
    )
    return result, f"result = {code}"


def show_each(model: Model) -> None:
    result, code = ablate(model, None)
    table = result.frame()
    st.caption("Red heads help: without them the loss, or the in-context score, rises. Click one.")
    for cell, column in zip(st.columns(2), ("loss_change", "in_context_change"), strict=True):
        with cell:
            chart = explaining.half_width(result.head_chart(column), model)
            display.show_chart(chart, column, table, lambda name: address.put(ablated=name))
    worst = table["head"][table["loss_change"].idxmax()]
    head = address.choose(st.selectbox, "Without", "ablated", result.runs, worst, width=140)
    show_tokens(result, head)
    st.button("Explain this head", on_click=pickers.open_head, args=(head,))
    display.show_code(
        code,
        f"print(result.most_hurt({head!r}))",
        table="result.frame()",
        chart=f"result.chart({head!r})",
    )


def show_set(model: Model) -> None:
    names = [str(head) for head in model.arch.heads]
    kept = address.get("together", address.get("head")) or ""
    binding = address.bind(
        "together", [name for name in kept.split(",") if name in names], ",".join
    )
    heads = st.multiselect("Heads to ablate together", names, **binding)
    if not heads:
        st.info("Choose one or more heads. Those that cover for each other only matter together.")
        return
    result, code = ablate(model, heads)
    show_tokens(result, result.runs[0])
    lines = code, "print(result.frame())", "print(result.most_hurt())"
    display.show_code(*lines, table=f"result.by_token({result.runs[0]!r})", chart="result.chart()")


def show_tokens(result: Damage, run: str) -> None:
    row = result.frame().set_index("head").loc[run]
    with st.container(horizontal=True):
        st.metric("Mean loss", f"{result.loss:.3f} → {row['loss']:.3f}")
        hint = "Late loss minus early loss: tokens 500 and 50, or the last and the first tenth."
        st.metric(
            "In-context score", f"{result.in_context:.3f} → {row['in_context']:.3f}", help=hint
        )
    change = result.by_token(run).set_index("position")["loss_change"]
    explaining.show_painted(change, result.text.pieces, "loss change", "token-losses")
    st.subheader("The tokens hurt most", anchor=False)
    hurt = result.most_hurt(run)
    hurt[["context", "token"]] = hurt[["context", "token"]].map(token_label)
    display.show_table(hurt, "hurt", partial(result.by_token, run))


with frame.page(
    "output",
    "Effect on the output",
    "Which heads do the predictions depend on? See what each writes straight to the logits, then "
    "ablate heads to count what they do through later layers too.",
):
    model = require_model()
    views = {
        "Direct logit attribution": show_attribution,
        "Ablate each head": show_each,
        "Ablate a set of heads": show_set,
    }
    explaining.show_view(
        "output_view", {name: partial(show, model) for name, show in views.items()}
    )
