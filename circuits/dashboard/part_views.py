"""An inspector's closer looks at some parts. Each runs the model on the prompts at hand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

import circuits
from circuits.charts.heatmaps import matrix_heatmap
from circuits.charts.style import token_label
from circuits.core.parts import Edge, Node, Part
from circuits.dashboard import address, display, frame, jobs, pickers
from circuits.dashboard.interventions import Scene, open_ablate
from circuits.dashboard.models import model_key
from circuits.dashboard.text import sentence
from circuits.scores.table import cell_of
from circuits.tasks.positions import END

_LEADING = 100
_WIDTH = 190  # of a plot, beside its labels


def show_views(scene: Scene | None, names: Sequence[str], leading: Sequence[str] = ()) -> None:
    """Offers those that these parts have. `scene` is None until one has been asked for.

    `leading` are a box's neurons, as its report ranks them.
    """
    parts = [Part.parse(name) for name in names]
    nodes = [part for part in parts if isinstance(part.what, Node)]
    heads = [part for part in nodes if part.writer.is_head]
    edges = [part for part in parts if isinstance(part.what, Edge) and part.what.between_heads]
    views: dict[str, tuple[Callable[[Scene, list[Part]], None], list[Part]]] = {
        "Attention": (_show_attention, heads),
        "Why there": (_show_lifts, heads),
        "Carries": (_show_carried, parts),
        "Writes": (_show_writes, nodes),
        "Neurons": (
            partial(_show_neurons, leading),
            [part for part in nodes if part.writer.is_mlp] or heads,
        ),
        "Composition": (_show_composition, edges * (len(parts) > 1 or bool(parts[0].at))),
    }
    offered = [name for name, (_, own) in views.items() if own]
    view = address.option("look", [None, *offered])
    st.pills("Look closer", offered, **address.bind("look", view))
    with st.container(key="closer_look"), frame.section():
        if view is not None and scene is not None:
            about = scene.experiment.about(ablation=None, n_prompts=len(scene.task))
            with display.results_of(scene.experiment.model.name, about | {"subject": names[0]}):
                views[view][0](scene, views[view][1])


def _run(scene: Scene, verb: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    model, key = scene.experiment.model, scene.key(verb.__name__, repr((arguments, options)))

    def work(_: jobs.Job) -> Any:
        return verb(model, *arguments, task=scene.task, **options)

    found = jobs.compute(key, work, scene.button("Read the prompts"), size="large result")
    return jobs.halt() if found is None else found


def _pick_one(heads: list[Part]) -> Part:
    look: dict[str, Any] = {"format_func": lambda part: str(part.what), "width": 140}
    return (
        heads[0]
        if len(heads) == 1
        else address.choose(st.selectbox, "Member", "member", heads, **look)
    )


def _show_attention(scene: Scene, heads: list[Part]) -> None:
    at, names = heads[0].at or END, [str(part.what) for part in heads]
    found = _run(scene, circuits.attention, query=at)
    st.caption(f"The mean from {sentence(at)}, over {len(scene.task):,} prompts.")
    if len(names) == 1:
        chart = found.chart(names[0]).properties(width=_WIDTH, title="")
    else:
        chart = matrix_heatmap(found.matrix().loc[names], "attention", signed=False)
    display.show_chart(chart, "attention", found.frame().query("head in @names"))


def _show_lifts(scene: Scene, heads: list[Part]) -> None:
    head, at = _pick_one(heads)
    found = _run(scene, circuits.decompose, str(head), query=at)
    st.caption("How far each earlier part raises its score where it attends, over the row's mean.")
    for side in ("query", "key"):
        _show_small(found.chart(side), f"{side}-lifts", found.side(side), f"Through its {side}")
    explain = lambda: pickers.open_head_on_task(str(head), lift_from=at)  # noqa: E731
    st.button(f"Explain {head} in full", on_click=explain)


def _show_carried(scene: Scene, parts: list[Part]) -> None:
    found = _run(scene, circuits.interchange, [str(part) for part in parts])
    carried = sentence(", ".join(found.carries)) or "none of the task's variables"
    st.markdown(f"It carries {carried}.")
    st.caption("How far the output moves when it comes from a prompt with only that thing changed.")
    _show_small(found.chart(), "carries", found.frame())


def _show_writes(scene: Scene, nodes: list[Part]) -> None:
    found, name = _run(scene, circuits.lens, [str(part) for part in nodes]), str(_pick_one(nodes))
    st.caption("What it adds straight to the logits of each prompt's own words, over the mean.")
    _show_small(found.chart(part=name), "writes", found.summary())
    tokens = found.tokens(name)["token"].map(token_label)
    st.text(f"On the first prompt it raises {' '.join(tokens[:5])}", width="stretch")


def _show_neurons(leading: Sequence[str], scene: Scene, nodes: list[Part]) -> None:
    """An MLP's that matter most, or those that a head composes with most; and one's card."""
    layers, at = {part.writer.layer for part in nodes}, nodes[0].at
    names = [name for name in leading if Node.parse(name).layer in layers]
    if nodes[0].writer.is_head:
        head, model = str(_pick_one(nodes).what), scene.experiment.model
        key = "neuron scores", model_key(model), head
        table = jobs.compute(key, lambda _: circuits.score(model, part=head).frame(top=5))
        ends = table.sort_values("excess", ascending=False)[["writer", "reader"]].to_numpy()
        names = [name for name in dict.fromkeys(ends.flat) if name != head]
        st.caption("The neurons that its weights compose with most. These are untested.")
    elif not names:
        shares = _run(scene, circuits.attribute_logits, neurons=_LEADING).frame()
        ranked = shares.sort_values("share", key=abs, ascending=False)["part"]
        names = list(ranked[ranked.str.startswith(tuple(f"L{layer}N" for layer in layers))])
        st.caption(f"Its neurons among the model's {_LEADING} that write most to the metric.")
    if not names:
        st.info("It has none: it acts through later layers.")
        return
    name = address.choose(st.selectbox, "Neuron", "neuron", names, width=140)
    part = str(Part.parse(name)._replace(at=at))
    card = _run(scene, circuits.lens, [part]).card()
    look: dict[str, Any] = {"format_func": lambda name: name or "position", "width": 140}
    label = address.choose(st.selectbox, "By", "neuron_label", [None, *scene.task.labels], **look)
    _show_small(card.chart(label), "neuron", card.by_label(label) if label else card.frame())
    raised = " ".join(card.writes["token"].map(token_label)[:5])
    st.text(f"It raises {raised}, and is most active at:", width="stretch")
    st.dataframe(card.top_texts(4)[["token", "activation", "context"]].round(2), hide_index=True)
    st.button(f"Test {name}", on_click=open_ablate, args=([part],))


def _show_small(chart: Any, name: str, table: pd.DataFrame, title: str = "") -> None:
    display.show_chart(chart.properties(width=_WIDTH, title=title), name, table)


def _show_composition(scene: Scene, edges: list[Part]) -> None:
    scores = pickers.cached_scores(scene.experiment.model)
    whole = [part.what for part in edges if isinstance(part.what, Edge)]
    records = scores.edge_records([cell_of(edge, scores.n_heads) for edge in whole])
    table = pd.DataFrame(records)[["score", "excess"]].set_axis([*map(str, whole)])
    table = table.sort_values("excess", ascending=False).reset_index(names="edge")
    st.caption(f"Its edges' {scores.measure} scores. Unrelated heads score {scores.baseline:.3f}.")
    display.show_table(table.round(4), "composition", table)

    def open_graph(edge: str) -> None:
        address.put(graph=None, pins=edge, focus=None, look=None)
        pickers.select(edge)
        frame.go_to("graph")

    bound = address.show_value("edge_in_graph", None, open_graph)
    st.selectbox("Open one in the head graph", table["edge"], **bound)
