"""The views of what each part writes straight to the logits."""

from typing import Any

import streamlit as st

import circuits
from circuits.charts.heatmaps import matrix_heatmap
from circuits.charts.parts import ranked_bars
from circuits.charts.style import token_label
from circuits.core.parts import is_head
from circuits.dashboard import address, display, explain_views, frame, pickers, text_choice
from circuits.dashboard.score_views import largest_rows
from circuits.dashboard.task_views import INTERVALS, show_means
from circuits.dashboard.text import literal, sentence
from circuits.dashboard.text_choice import Prompt
from circuits.models.model import Model
from circuits.tasks.task import tokens_of

_TARGETS = {
    "metric": "The task's metric",
    "prediction": "The next prediction",
    "tokens": "Each token of the text",
}
_BUTTON = "Attribute the logits"


def show_attribution(model: Model) -> None:
    prompt = text_choice.pick_text(model, pooled=True)
    if prompt.task is None:  # random tokens hold their own answers
        offered = ["prediction", "tokens"]
        usual = "prediction" if "text" in prompt.options else "tokens"
    else:
        offered = ["metric", "prediction"][prompt.task.metric == "kl" :]
        usual = "prediction" if len(prompt.task) == 1 and not prompt.task.answers else offered[0]
    with st.container(horizontal=True, gap="large"):
        target = address.choose(
            st.radio,
            "Explain",
            "explained",
            offered,
            usual,
            format_func=_TARGETS.get,
            horizontal=True,
        )
        kinds = ["heads alone", "all"]
        heads_only = address.choose(st.radio, "Parts", "shares_of", kinds, horizontal=True) != "all"
    if target == "tokens":
        _show_by_token(model, prompt, heads_only)
    else:
        _show_shares(model, prompt, target, heads_only)


def _show_shares(model: Model, prompt: Prompt, target: str, heads_only: bool) -> None:
    apart = {} if heads_only else text_choice.pick_neurons(model)
    result, code = prompt.run(
        circuits.attribute_logits, model, button=_BUTTON, target=target, **apart
    )
    single = len(result.task) == 1
    if single and target == "prediction":
        top = result.predictions().set_index("id")
        labels = top["token"].map(token_label) + top["probability"].map("  {:.1%}".format)
        token = _pick_token(model, prompt, labels.to_dict())
        if token != top.index[0]:
            result, code = prompt.run(circuits.attribute_logits, model, token=token, **apart)
        st.markdown("It predicts " + ", ".join(map(literal, labels)) + ".")
    summary, what = result.summary(), sentence(result.quantity.replace("the", "The", 1))
    if target == "prediction" and len(ids := result.tokens.unique()) == 1:
        what = f"The logit of {literal(token_label(model.vocabulary.piece(int(ids))))}"
    whole, parts, heads = summary["mean"]
    over = ", over the vocabulary's mean," * (target == "prediction")
    spread = "" if single else " ({low:.3f} to {high:.3f}, {n:,} prompts)".format(**summary.iloc[0])
    st.caption(
        f"{what}{over} is {whole:.3f}{spread}. The "
        f"shares of all parts add up to {parts:.3f}, and those of the heads to {heads:.3f}. "
        + " ".join([*result.notes, INTERVALS * (not single)])
    )
    table = result.frame(heads_only)
    for column, name, chart in zip(
        st.columns(2),
        ("shares", "heads"),
        (result.chart(heads_only), result.head_chart()),
        strict=True,
    ):
        with column:
            display.show_chart(chart, name, table, lambda part: address.put(part=part))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        parts = list(result.frame()["part"])
        part = address.choose(st.selectbox, "Part", "part", parts, table["part"][0], width=140)
        if is_head(part):
            st.button("See what it writes", on_click=_open_writes, args=(part,))
    if not single:
        st.caption(f"The prompts behind the mean of {part}.")
        show_means(result.by_prompt(part), "prompts")
        with st.expander("What the model predicts after each prompt"):
            show_means(result.predictions(), "predictions")
    display.show_code(
        prompt.assign("result", code),
        "print(result.predictions())" if single else "print(result.summary())",
        table=f"result.frame(heads_only={heads_only})",
        chart=f"result.chart(heads_only={heads_only})",
    )


def _pick_token(model: Model, prompt: Prompt, likeliest: dict[int, str]) -> int:
    """One of the likeliest, the prompt's own answer, or the first token of any text."""
    task, words = prompt.task, model.vocabulary
    chosen = address.number("next_token", next(iter(likeliest)), 0, words.size - 1)
    answers = [tokens_of(each)[0] for each in task.answers[0]] if task and task.answers else []
    others = {token: token_label(words.piece(token)) for token in (*answers, chosen)}
    labels = likeliest | {token: text for token, text in others.items() if token not in likeliest}

    def typed(text: str) -> None:
        if text and words.tokenizer is not None:
            address.put(next_token=next(iter(words.encode(text, bos=False)), None))

    with st.container(horizontal=True):
        look: dict[str, Any] = {"format_func": labels.get, "width": 260}
        address.choose(st.selectbox, "The token to explain", "next_token", [*labels], **look)
        hint = "Its first token is taken. Most words begin with a space."
        bound = address.show_value("typed_token", "", frame.reporting(typed))
        st.text_input("Or type any other", help=hint, width=220, **bound)
    return chosen


def _open_writes(head: str) -> None:
    pickers.open_head(head, head_view="What it writes", query=None, from_position=None)


def _show_by_token(model: Model, prompt: Prompt, heads_only: bool) -> None:
    result, code = prompt.run(circuits.attribute_logits, model, button=_BUTTON)
    pieces, every = result.text.pieces, result.matrix()
    heads = every[every.index.map(is_head)]
    shares = heads if heads_only else every
    cap = "" if result.cap is None else f", before the soft cap of {result.cap:g}"
    st.caption(
        f"All parts add up to each token's logit{cap}, with a remainder of {result.remainder:.1e} "
        "of the largest. Charts show shares less their mean over the vocabulary."
    )
    overall, single = st.columns(2, vertical_alignment="bottom")
    with overall:
        display.show_chart(result.chart(heads_only), "mean-shares", result.frame())
    with single:
        position = explain_views.pick_token(
            "For one token", "predicted", pieces, len(pieces) - 1, 1
        )
        own = shares[position].rename("share")
        display.show_chart(ranked_bars(own), "token-shares", own.reset_index())

    st.subheader("By part and token", anchor=False)
    window = explain_views.pick_window("First token", "first_token", shares.shape[1], 52)
    chart = matrix_heatmap(largest_rows(shares).iloc[:, window], "share", pieces)
    display.show_chart(chart, "shares", result.frame(), _choose_share)
    top = heads.mean(axis=1).idxmax()
    part = address.choose(
        st.selectbox, "Paint one part's shares", "part", result.parts, top, width=200
    )
    explain_views.show_painted(every.loc[part], pieces, "share", "part-shares")
    show_means(result.by_token(), "logits")
    lines = prompt.assign("result", code), "print(result.by_token())"
    display.show_code(*lines, table="result.frame()", chart=f"result.chart({heads_only})")


def _choose_share(clicked: str) -> None:
    part, position = clicked.split(":")
    address.put(part=part, predicted=position)
