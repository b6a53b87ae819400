"""A verdict with its reason, and the verify page's figures, patterns and controls."""

import pandas as pd
import streamlit as st

from circuits.ablation.verification import Verification
from circuits.charts import style
from circuits.charts.ablation import controls_chart
from circuits.charts.heatmaps import MAX_TOKENS_DRAWN, head_heatmap
from circuits.core.parts import Edge
from circuits.core.verdicts import Cutoffs
from circuits.dashboard import display, pickers
from circuits.dashboard.text import sentence
from circuits.engine.patterns import BEHAVIOURS
from circuits.explain.edge_share import Share
from circuits.graph.build import Record
from circuits.graph.experiments import describe_experiment
from circuits.study import findings


def show_verdict(record: Record, cutoffs: Cutoffs | None) -> None:
    """The verdict, its reason and its experiment. Without `cutoffs`, the record's own are used."""
    judged, reason = findings.judge(record, cutoffs or findings.cutoffs_of(record))
    if cutoffs is None and judged["verdict"] != record["verdict"]:
        judged, reason = record, "So its file says, though its figures do not bear that out."
    if record.get("scope") == "head":
        reason = reason.replace("this edge", "this head")
    box = {"confirmed": st.success, "local": st.warning, "weak": st.info}[judged["verdict"]]
    box(
        f"**{judged['verdict'].title()}.** {sentence(reason)} This holds for these prompts only: "
        f"{sentence(describe_experiment(record))}."
    )


def show_figures(result: Verification, edge: Edge, share: Share | None) -> None:
    """Those that this kind of reader has."""
    table = result.frame().set_index("quantity")

    def show(
        column: st.delta_generator.DeltaGenerator, label: str, name: str, was: str = ""
    ) -> None:
        column.metric(label, f"{table['mean'][name]:.3f}")
        errors = table["stderr"].map(lambda error: "" if pd.isna(error) else f"± {error:.3f}")
        before = f"; was {table['mean'][was]:.3f} {errors[was]}" if was else ""
        column.caption((errors[name] + before).removeprefix("; "))

    figures = [("Task metric", "metric_ablated", "metric_clean")]
    if name := _main_behaviour(result):
        label = f"{name.replace('_', '-').capitalize()} score"
        figures.append((label, f"{name}_ablated", f"{name}_clean"))
        figures.append(("Pattern change", "pattern_change", ""))
    figures.append(("Output change", "output_change", ""))
    columns = st.columns(5)
    for column, figure in zip(columns, figures, strict=False):
        show(column, *figure)
    if share is not None:
        columns[4].metric(
            f"Share of the {'output' if edge.kind == 'V' else 'scores'}", f"{share.value:.0%}"
        )
        spread = f"{share.low:.0%} to {share.high:.0%} over {share.n:,} prompts, " * (share.n > 1)
        columns[4].caption(f"{spread}without the first token")


def show_patterns(result: Verification) -> None:
    length, start = len(result.tokens), 0
    if length > MAX_TOKENS_DRAWN:
        last = length - MAX_TOKENS_DRAWN
        query, key = st.columns(2)
        start = query.slider("First query shown", 0, last, last)
        first_key = key.slider("First key shown", 0, last, 0)
    cells = result.pattern_cells(start, first_key if length > MAX_TOKENS_DRAWN else 0)
    display.show_chart(result.chart(cells), "patterns", cells)


def show_controls(table: pd.DataFrame, edge: Edge) -> None:
    def open_writer(writer: str) -> None:
        pickers.open_edge(f"{writer}:{edge.reader}:{edge.kind}")

    views = {
        "output_change": "Change in the reader's output",
        "effect_estimate": "Estimated task effect",
    }
    for column, (value, title) in zip(st.columns(2), views.items(), strict=True):
        with column:
            chart = controls_chart(table, str(edge.writer), value, title)
            display.show_chart(chart, f"controls-{value}", table, open_writer)


def show_each_head(table: pd.DataFrame, result: Verification, edge: Edge) -> None:
    names = [name for name in BEHAVIOURS if name in table]
    name = st.selectbox(
        "The reader's score", names, len(names) - 1 if "induction" in names else 0, width=220
    )
    clean = float(result.per_prompt[f"{name}_clean"].mean())
    scale = style.diverging((table[name] - clean).abs().max(), clean)
    chart = head_heatmap(table.rename(columns={"writer": "head"}), name, scale)
    display.show_chart(
        chart, "each-head", table, lambda w: pickers.open_edge(f"{w}:{edge.reader}:{edge.kind}")
    )
    st.caption(f"White is the score with nothing ablated, {clean:.3f}.")


def _main_behaviour(result: Verification) -> str | None:
    """The reader's strongest. Attending to the first token is most heads' rest, so it is last."""
    scores = {
        name: float(result.per_prompt[f"{name}_clean"].mean())
        for name in BEHAVIOURS
        if f"{name}_clean" in result.per_prompt and name != "first_token"
    }
    return max(scores, key=scores.__getitem__, default=None)
