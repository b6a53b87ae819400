"""Composition scores as heatmaps that are white at the baseline, and beside their null."""

import altair as alt
import numpy as np
import pandas as pd

from circuits.charts import style
from circuits.charts.heatmaps import Side, heatmap, side_by_side
from circuits.charts.parts import ranked_bars
from circuits.core.parts import KINDS, Edge, Node
from circuits.scores.neurons import NeuronScores
from circuits.scores.result import Scores
from circuits.scores.table import PerEdge

PANEL = 240


def layer_table(per_edge: PerEdge, n_heads: int, summary: str = "max") -> pd.DataFrame:
    """For each pair of layers and kind, the `max` or the `mean` score of its heads."""
    shape = (len(per_edge) // n_heads, n_heads) * 2
    blocks = per_edge.view(*shape, 3)
    values = (blocks.amax((1, 3)) if summary == "max" else blocks.mean((1, 3))).double().numpy()
    writer, reader, kind = np.nonzero(~np.isnan(values))
    return pd.DataFrame(
        {
            "id": [f"{w}:{r}" for w, r in zip(writer, reader, strict=True)],
            "writer": writer,
            "reader": reader,
            "kind": np.array(KINDS)[kind],
            "score": values[writer, reader, kind],
        }
    )


def head_table(scores: Scores, writer_layer: int, reader_layer: int) -> pd.DataFrame:
    n = scores.n_heads
    block = scores.values.view(scores.n_layers, n, scores.n_layers, n, 3)
    rows = [
        (
            str(Edge(Node.head(writer_layer, w), Node.head(reader_layer, r), KINDS[k])),
            w,
            r,
            KINDS[k],
            score,
        )
        for (w, r, k), score in np.ndenumerate(
            block[writer_layer, :, reader_layer].double().numpy()
        )
    ]
    return pd.DataFrame(rows, columns=["id", "writer", "reader", "kind", "score"])


def overview_chart(scores: Scores) -> style.Chart:
    """A click picks a pair of layers, as `4:5`."""
    return heatmaps(layer_table(scores.values, scores.n_heads), scores.baseline, "layer")


def neuron_chart(scores: NeuronScores) -> style.Chart:
    """A part's leading edges of each kind."""
    excess = scores.frame(5).set_index("edge")["excess"]
    return ranked_bars(excess, len(excess)).properties(title=f"Edges of {scores.part}")


def heatmaps(table: pd.DataFrame, baseline: float, unit: str, title: str = "Score") -> style.Chart:
    """One panel for each kind, on one colour scale.

    The scale leaves out the most extreme hundredth, which would wash out the rest, so the legend
    names any extreme that lies beyond it.
    """
    reach = (table["score"] - baseline).abs().quantile(0.99)
    scale = style.diverging(reach, baseline, floor=0.0) if baseline else style.sequential(reach)
    extremes = {"highest": table["score"].max(), "lowest": table["score"].min()}
    beyond = [f"({name}: {x:.3g})" for name, x in extremes.items() if abs(x - baseline) > reach]
    down, across = (
        Side(end, f"{end.title()} {unit}", PANEL, PANEL) for end in ("writer", "reader")
    )
    panel = heatmap(table, down, across, "score", scale, [title, *beyond], tooltip=["id:N"])
    return side_by_side(panel, "kind", KINDS)


def histogram_table(scores: Scores, bins: int = 120) -> pd.DataFrame:
    """Each series' share in each bin. The last bin takes the highest thousandth too."""
    real = scores.values.numpy()
    series: dict[str, np.ndarray] = {
        kind: real[..., i][~np.isnan(real[..., i])] for i, kind in enumerate(KINDS)
    }
    top = max(float(np.quantile(values, 0.999)) for values in series.values())
    if len(scores.null):
        series["random heads"] = scores.null.numpy()
        top = max(top, float(scores.null.max()))
    edges = np.linspace(0, top or 1.0, bins + 1)
    tables = [
        pd.DataFrame(
            {"series": name, "score": (edges[1:] + edges[:-1]) / 2, "share": counts / len(v)}
        )
        for name, v in series.items()
        for counts in [np.histogram(v.astype(float).clip(max=top), edges)[0]]
    ]
    return pd.concat(tables, ignore_index=True)


def histogram(table: pd.DataFrame, baseline: float) -> style.Chart:
    names = list(table["series"].unique())
    colours = [style.KIND_COLOURS.get(name, style.GREY) for name in names]
    share = alt.Y("share:Q", title="Share of pairs", scale=alt.Scale(type="sqrt"), stack=None)
    areas = (
        alt.Chart(table)
        .mark_area(interpolate="step", fillOpacity=0.25, line=True)
        .encode(
            x=alt.X("score:Q", title="Score (the last bin also holds all that are higher)"),
            y=share.axis(format="%", tickCount=5),
            color=alt.Color("series:N", scale=alt.Scale(domain=names, range=colours), title=None),
        )
    )
    rule = alt.Chart(pd.DataFrame({"score": [baseline]})).mark_rule(
        strokeDash=[4, 3], color=style.GREY
    )
    return (areas + rule.encode(x="score:Q")).properties(width=720, height=280)
