"""What heads do to the model's predictions: directly, and when they are ablated."""

from functools import partial
from typing import Any

import streamlit as st

import circuits
from circuits.core.verdicts import ABLATIONS
from circuits.dashboard import address, display, explain_views, frame, pickers, text_choice
from circuits.dashboard.attribution_views import show_attribution
from circuits.dashboard.models import require_model
from circuits.dashboard.task_views import INTERVALS, pick_position, show_means
from circuits.dashboard.text import sentence
from circuits.models.model import Model


def ablate(model: Model, heads: list[str] | None) -> tuple[Any, str]:
    prompt = text_choice.pick_text(model, pooled=True)
    task = prompt.task
    paired = "text" not in prompt.options if task is None else task.corrupt is not None
    offered = [name for name in ABLATIONS if paired or name != "resample"]
    how = address.option("ablation", offered, offered[-1])
    about = " There is no corrupt pair to resample from." * (address.get("ablation", how) != how)
    if options := text_choice.reference_for(model, prompt, how):
        about += " The mean is over other prompts, since one over these would leak the answer."
    if task is not None:
        options["position"] = pick_position("Ablate at", "ablated_at", task, "every token", None)
    st.caption(f"Ablation: {how}.{about}")
    button, passes = (
        ("Ablate them", 4) if heads else ("Ablate each head", len(model.arch.heads) // 2)
    )
    result, code = prompt.run(
        circuits.ablate_heads, model, heads, button=button, passes=passes, ablation=how, **options
    )
    return result, prompt.assign("result", code)


def show_each(model: Model) -> None:
    result, code = ablate(model, None)
    table, on_task = result.frame(), not result.on_text
    if on_task:
        st.caption(f"Blue heads help: without them the metric falls. Click one. {INTERVALS}")
        charts, worst = {"effects": result.chart(), "heads": result.head_chart()}, table["head"][0]
    else:
        st.caption("Red heads help: without them the loss, or the in-context score, rises.")
        columns, worst = ("loss_change", "in_context_change"), table["head"][table["loss"].idxmax()]
        charts = {
            name: explain_views.half_width(result.head_chart(name), model) for name in columns
        }
    for cell, (name, chart) in zip(st.columns(2), charts.items(), strict=True):
        with cell:
            display.show_chart(chart, name, table, lambda head: address.put(ablated=head))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        head = address.choose(st.selectbox, "Without", "ablated", result.runs, worst, width=140)
        st.button("Explain this head", on_click=pickers.open_head, args=(head,))
    (show_prompts if on_task else show_tokens)(result, head)
    display.show_code(code, table="result.frame()", chart=f"result.chart({head!r})")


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
    on_task = not result.on_text
    (show_prompts if on_task else show_tokens)(result, result.runs[0])
    table = "result.by_prompt()" if on_task else "result.by_token()"
    display.show_code(code, "print(result.frame())", table=table, chart="result.chart()")


def show_lens(model: Model) -> None:
    prompt = text_choice.use_task(model)
    assert prompt.task is not None
    hint = "Such as L9H9, MLP10@END, L10N7 or resid9. resid or MLP alone means every layer's."
    with st.container(horizontal=True):
        bound = address.bind("lens", address.get("lens") or "resid")
        parts = st.text_input("Read", help=hint, width=360, **bound).replace(",", " ").split()
        labels = [None, *prompt.task.labels]
        look: dict[str, Any] = {"format_func": lambda name: name or "nothing", "width": 200}
        label = address.choose(st.selectbox, "Against the label", "lens_label", labels, **look)
    result, code = prompt.run(circuits.lens, model, parts, button="Read the prompts")
    st.caption(
        sentence(" ".join(["What each adds to the logits, over their mean.", *result.notes]))
    )
    display.show_chart(result.chart(label), "lens", result.summary())
    show_means(result.frame(), "prompts")
    lines = prompt.assign("result", code), "print(result.frame())"
    display.show_code(*lines, table="result.summary()", chart=f"result.chart({label!r})")


def show_prompts(result: Any, run: str) -> None:
    row = result.frame().set_index("head").loc[run]
    with st.container(horizontal=True):
        st.metric("The metric", f"{row['metric_clean']:.3f} → {row['metric_ablated']:.3f}")
        st.metric(f"Effect, over {row['n']:,.0f} prompts", f"{row['effect']:+.3f}")
        if row["n"] > 1:
            st.metric("Its 95% interval", f"{row['low']:+.3f} to {row['high']:+.3f}")
    table = result.by_prompt(run)
    display.show_chart(result.chart(run), "prompts", table)
    show_means(table, "prompts")


def show_tokens(result: Any, run: str) -> None:
    row = result.frame().set_index("head").loc[run]
    with st.container(horizontal=True):
        st.metric("Mean loss", f"{result.loss:.3f} → {row['loss']:.3f}")
        hint = "Late loss minus early loss: tokens 500 and 50, or the last and the first tenth."
        st.metric(
            "In-context score", f"{result.in_context:.3f} → {row['in_context']:.3f}", help=hint
        )
    change = result.by_token(run).set_index("position")["loss_change"]
    explain_views.show_painted(change, result.text.pieces, "loss change", "token-losses")
    st.subheader("The tokens hurt most", anchor=False)
    if (hurt := result.most_hurt(run)).empty:
        st.caption("No token was hurt.")
    show_means(hurt, "hurt", partial(result.by_token, run))


with frame.page(
    "output",
    "Effect on the output",
    "Which heads do the predictions depend on? See what each writes straight to the logits, then "
    "ablate heads to count what they do through later layers too.",
):
    model = require_model()
    views = {
        "Direct logit attribution": show_attribution,
        "Lens": show_lens,
        "Ablate each head": show_each,
        "Ablate a set of heads": show_set,
    }
    explain_views.show_view(
        "output_view", {name: partial(show, model) for name, show in views.items()}
    )
