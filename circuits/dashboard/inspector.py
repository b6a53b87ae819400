"""The panel beside a drawing: the selected edge's evidence, or the selected head's role."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import streamlit as st

import circuits
from circuits.charts import style, token_views
from circuits.core.parts import LOGITS, Edge, Node, Part
from circuits.dashboard import (
    address,
    display,
    experiments,
    frame,
    interventions,
    jobs,
    part_views,
    pickers,
    study_panel,
    verdict_view,
)
from circuits.dashboard.evidence import Evidence, show_experiment
from circuits.dashboard.explain_views import show_grid
from circuits.dashboard.interventions import Scene
from circuits.dashboard.models import require_model
from circuits.dashboard.text import literal, sentence
from circuits.graph import queries
from circuits.graph.build import Graph, Key, Record, new_graph
from circuits.graph.experiments import ExperimentKey, describe_experiment, verification_in
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, arrow_id
from circuits.study import contents, findings, reports

_LISTED = 8
_SCORES = {"score": "Score", "excess": "Excess", "z": "z", "kl_share": "Share of the KL"}


def show_inspector(graph: Graph, attributes: Callable[[Edge], Record], evidence: Evidence) -> None:
    name = pickers.selected()
    if name is None:
        _show_summary(graph, evidence)
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"**{sentence(name.replace(':', ' → ', 1).replace(':', ', '))}**")
        st.button("Close", on_click=pickers.select, args=(None,), type="tertiary")
    if name in graph and "merged" in graph.nodes[name]:
        st.text(", ".join(queries.members(name, graph.nodes[name])))
        return
    if ":" in name and any("merged" in graph.nodes.get(end, {}) for end in name.split(":")):
        st.caption("This line sums several edges. Draw each head to test them one by one.")
        return
    part = Part.parse(name).what
    if evidence.weights is not None:
        pickers.check_part(evidence.weights.arch, part)
    if isinstance(part, Edge):
        _show_edge(part, attributes(part), evidence)
    else:
        _show_node(part, graph, evidence)
    _link_to_reports(part, evidence)
    if evidence.setup is not None and part != LOGITS:
        scene, names = None, [str(Part(part, evidence.setup.position))]
        if evidence.experiment is not None:
            scene = Scene(evidence.experiment, evidence.experiment.task)
        elif (address.get("test") or address.get("look")) and not evidence.setup.request.is_loaded:
            require_model()
            st.rerun()  # the page above has yet to learn of the model
        interventions.show_tests(scene, names, names[0])
        part_views.show_views(scene, names)


def _link_to_reports(part: Node | Edge, evidence: Evidence) -> None:
    """The boxes and arrows that hold it, in this model's newest report that has any."""

    def show(key: str, mark: str) -> None:
        if item := contents.find(evidence.study, "report", key):
            study_panel.open_item(item)
            address.put(group=mark)

    for key, report in reports.of_model(evidence.study, evidence.owner).items():
        outline = Outline.of(report.graph, whole=True)
        names = {box: group["name"] for box, group in outline.by_id.items()} | {OUTPUT: OUTPUT}
        ends = [
            [
                box
                for box in names
                if str(node) in outline.by_id.get(box, {"members": [box]})["members"]
            ]
            for node in (part[:2] if isinstance(part, Edge) else [part])
        ]
        marks = {
            box: f"In the box {names[box]}" for box in ends[0] if box in ends[-1] and box != OUTPUT
        }
        for arrow in outline.arrows if isinstance(part, Edge) else ():
            source, target, kind = arrow["source"], arrow["target"], part.kind
            if source in ends[0] and target in ends[1] and kind in arrow["kinds"]:
                marks[arrow_id(arrow)] = f"Under the arrow {names[source]} → {names[target]}"
        for mark, words in marks.items():
            st.button(
                sentence(words), f"to_{mark}", on_click=show, args=(key, mark), type="tertiary"
            )
        if marks:
            return


def _show_summary(graph: Graph, evidence: Evidence) -> None:
    st.caption("Click an edge for its evidence, or a head for its role and attention.")
    if any("merged" in data for _, data in graph.nodes(data=True)):
        return
    table = queries.edge_table(graph, evidence.shown)
    confirmed = table[table["verdict"] == "confirmed"] if "verdict" in table else table[:0]
    if "effect" in confirmed and len(confirmed := confirmed.dropna(subset="effect")):
        st.markdown("**The largest confirmed effects**")
        st.caption("The metric's change without the edge: below 0, the edge helps.")
        rows, figure = confirmed.sort_values("effect", key=abs, ascending=False), "effect"
    else:
        st.markdown("**The strongest edges**" if len(table) else "")
        rows, figure = table, "strength"
    with st.container(gap=None):
        for row in rows.head(_LISTED).to_dict("records"):
            key = row["writer"], row["reader"], row["kind"]
            label = f"{key[0]} → {key[1]}, {key[2]}: {row[figure]:{'+' * (figure == 'effect')}.3g}"
            st.button(label, on_click=pickers.select, args=(":".join(key),), type="tertiary")


def _show_edge(edge: Edge, attributes: Record, evidence: Evidence) -> None:
    data = evidence.annotate(new_graph({}, [(edge.key, attributes)])).edges[edge.key]
    figures = [f"{label} {data[n]:.4g}" for n, label in _SCORES.items() if data.get(n) is not None]
    if figures:
        st.caption(" · ".join(figures))
    record = verification_in(data, evidence.shown)
    if record is not None:
        verdict_view.show_verdict(record, evidence.cutoffs)
    else:
        at = evidence.shown and evidence.shown.position
        st.markdown(f"Untested {f'at {sentence(at)} ' if at else ''}in this experiment.")
    if evidence.setup is not None and evidence.is_current:
        with frame.section():
            result = experiments.verify(evidence.setup, edge, "edge", record, evidence.one_pass)
            if result is not None and result.pattern_clean is not None:
                st.caption(f"Where {edge.reader} attends on the first prompt")
                patterns = {"Before": result.pattern_clean, "After": result.pattern_ablated}
                with display.results_of(result.model, record or result.settings):
                    _show_patterns({n: np.asarray(p) for n, p in patterns.items()}, result.tokens)
    _show_other_experiments(data, evidence)
    _edit_text("Note", edge.key, "note", data, evidence)
    if evidence.weights is not None:
        with st.container(gap=None):
            frame.link("verify", "Its controls and every figure")
            if edge.between_heads:
                frame.link("edge", "What it carries")


def _show_other_experiments(data: Record, evidence: Evidence) -> None:
    others = [r for r in data.get("verifications", []) if ExperimentKey.of(r) != evidence.shown]
    if others:
        st.caption("In other experiments")
    with st.container(gap=None):
        for number, record in enumerate(others):
            judged = findings.judge(record, evidence.cutoffs)[0] if evidence.cutoffs else record
            words = f"{judged['verdict'].title()} on {sentence(describe_experiment(record))}"
            if record.get("scope", "edge") == "edge":
                switch = partial(
                    show_experiment, evidence.study, record, evidence.setup is not None
                )
                st.button(words, f"other_experiment_{number}", on_click=switch, type="tertiary")
            else:
                st.markdown(words)


def _show_node(node: Node, graph: Graph, evidence: Evidence) -> None:
    name, alone = str(node), new_graph({})
    alone.add_nodes_from([(name, graph.nodes.get(name, {}))])
    data = evidence.annotate(alone).nodes[name]
    if node.is_head:
        measured = "roles" in evidence.found[0].graph
        unknown = "None of the known roles." if measured else "Its role has not been measured."
        st.markdown(f"Role: **{sentence(data['label'])}**" if data.get("label") else unknown)
    if node.is_head and evidence.setup is not None:
        with frame.section():
            _show_attention(node, evidence)
    _edit_text("Name", name, "name", data, evidence)
    _edit_text("Note", name, "note", data, evidence)
    if name in graph and address.get("focus") != name:
        st.button("Show only its edges", on_click=partial(address.put, focus=name))
    if node.is_head and evidence.weights is not None:
        st.button(f"Why {name} attends there", on_click=pickers.open_head_on_task, args=(name,))


def _show_attention(head: Node, evidence: Evidence) -> None:
    setup = evidence.setup
    assert setup is not None

    def read(_: jobs.Job) -> Any:
        experiment = setup.load()
        return circuits.attention(experiment.model, list(experiment.task.clean[0]))

    button = None if evidence.one_pass < experiments.QUICK_SECONDS else "Show its attention"
    key = "first prompt", setup.request, setup.source.key
    viewer = jobs.compute(key, read, button, title="Reading attention", size="large result")
    if viewer is not None:
        st.caption(f"Its attention on the first prompt of {literal(setup.source.describe())}")
        with display.results_of(viewer.model, {"task": setup.source.describe()}):
            _show_patterns({str(head): viewer.pattern(head)}, viewer.text.pieces)


def _show_patterns(patterns: dict[str, np.ndarray], pieces: list[str]) -> None:
    """Queries run down and keys across."""
    seen = {name: np.where(np.tri(len(p), dtype=bool), p, np.nan) for name, p in patterns.items()}
    chart: style.Chart = token_views.map_grid(seen, pieces, "attention", signed=False)
    chart = chart.properties(width=280, height=150 if len(seen) > 1 else 300).configure_legend(
        orient="bottom", direction="horizontal", titleOrient="left", gradientThickness=8
    )
    show_grid(chart, "patterns")


def _edit_text(
    label: str, subject: str | Key, field: str, data: Record, evidence: Evidence
) -> None:
    """The key names the subject, so that text typed just before another click goes to its own."""
    keep = partial(findings.record_text, evidence.study, evidence.owner, subject, field)
    key = f"{field}_{evidence.study.id}_{evidence.owner}_{subject}"
    st.text_input(label, **address.show_value(key, data.get(field) or "", frame.reporting(keep)))
