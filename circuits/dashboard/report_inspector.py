"""The panel beside a report's figure: a box, an arrow or a member, with its tests and edits."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address, frame, interventions, jobs, part_views
from circuits.dashboard.interventions import Scene
from circuits.dashboard.report_choice import require_scene
from circuits.dashboard.text import sentence
from circuits.graph.build import Record
from circuits.graph.figure import OUTPUT, Figure
from circuits.graph.outline import Outline, arrow_id
from circuits.reporting import sentences
from circuits.reporting.claims import Repeats, box_claims
from circuits.reporting.reports import Report
from circuits.reporting.rerunning import own_experiment
from circuits.reporting.sentences import estimate
from circuits.study import reports
from circuits.study.study import Study

_PENDING, _RUNNING = "_figure_edit", "_figure_job"
_ASKED = "_figure_edits"  # their count: a menu with a new key is a closed one


@dataclass(frozen=True)
class Workbench:
    """A stored report. Its methods that change it are for callbacks."""

    study: Study
    key: str
    report: Report

    @property
    def groups(self) -> dict[str, Record]:
        return {group["id"]: group for group in self.report.graph.graph["groups"]}

    @property
    def is_editable(self) -> bool:
        return "test_rows" in self.report.graph.graph

    def name(self, box: str) -> str:
        return self.groups[box]["name"] if box in self.groups else box

    def select(self, mark: str | None) -> None:
        address.put(report=self.key, group=mark, test=None, variable=None, steered=None)

    def change(self, what: str, make: Callable[[Report], Report]) -> None:
        frame.reporting(reports.change)(self.study, self.key, what, make)

    def edit(self, change: str, then: str | None) -> None:
        """`then` is the mark to show meanwhile."""
        self.rerun(change, lambda report: report.edit(change))
        self.select(then)

    def rerun(self, what: str, make: Callable[[Report], Report]) -> None:
        """The page starts it once the model is loaded, on a report that has its experiment."""
        st.session_state[_PENDING] = self.key, what, make
        st.session_state[_ASKED] = st.session_state.get(_ASKED, 0) + 1

    def pin(self, parts: list[str], text: str, python: str) -> None:
        removes = address.get("test") == "remove"
        command = Repeats(self.report.graph.graph).removal(parts)["command"] if removes else None
        if parts != [address.get("group")]:  # a box or an arrow may yet be edited
            text += (
                f" It then held {' '.join(parts) if len(parts) <= 30 else f'{len(parts)} parts'}."
            )
        claim = {"name": "Your claim", "text": text, "command": command, "python": python}
        self.change_claims("the pin", lambda own: [*(x for x in own if x != claim), claim])
        st.toast("Pinned under The evidence. The report's downloads hold it too.")

    def change_claims(self, what: str, change: Callable[[list[Record]], list[Record]]) -> None:
        def make(report: Report) -> Report:
            graph = deepcopy(report.graph)
            graph.graph["own_claims"] = change(graph.graph.get("own_claims", []))
            return Report(graph)

        self.change(what, make)


def show_inspector(bench: Workbench) -> None:
    mark, outline = address.get("group") or "", Outline.of(bench.report.graph, whole=True)
    arrows = {arrow_id(arrow): arrow for arrow in outline.arrows}
    homes = {part: box for box in bench.groups for part in bench.report.parts(box)}
    scene, known = None, mark in (*bench.groups, *arrows, *homes)
    with st.container(), frame.section():
        if st.session_state.get(_PENDING, [None])[0] == bench.key:
            _start_edit(bench, scene := require_scene(bench.key, bench.report))
        elif known and (address.get("test") or address.get("look")):
            scene = require_scene(bench.key, bench.report)
    _follow_edit()
    if not known:
        _show_account(bench)
    elif mark in bench.groups:
        _show_box(bench, bench.groups[mark], scene)
    elif mark in arrows:
        _show_arrow(bench, arrows[mark], scene)
    else:
        _show_member(bench, mark, bench.groups[homes[mark]], scene)


def _start_edit(bench: Workbench, scene: Scene) -> None:
    (_, what, make), model = st.session_state.pop(_PENDING), scene.experiment.model

    def run(_: jobs.Job) -> None:
        experiment = own_experiment(bench.report.graph, model, scene.experiment.task)
        reports.change(bench.study, bench.key, what, lambda x: make(Report(x.graph, experiment)))

    key = "edit", bench.study.id, bench.key, what
    st.session_state[_RUNNING] = jobs.start(key, f"Running the figure: {what}", run)


def _follow_edit() -> None:
    slot, job = st.empty(), st.session_state.get(_RUNNING)
    if job is None or jobs.follow(job, slot):
        return
    del st.session_state[_RUNNING]
    if job.error is None:
        st.rerun()  # the figure was drawn before it ended
    if isinstance(job.error, InputError):
        st.session_state["_mistake"] = str(job.error)
    elif job.error is not None and not job.stopped:
        raise job.error


def _show_account(bench: Workbench) -> None:
    st.caption("Click a box, an arrow or a member to see its evidence, test it or edit it.")
    for line in bench.report.account():
        st.text(line, width="stretch")

    def retitle(title: str) -> None:
        bench.change("the title", lambda report: report.rename(title=title))

    st.text_input("Title", **address.show_value(f"title_{bench.key}", bench.report.title, retitle))


def _show_heading(bench: Workbench, words: str, offer_edits: Callable[[], None]) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.markdown(f"**{sentence(words)}**")
        if bench.is_editable:
            with st.popover("Edit", key=f"edit_{words}_{st.session_state.get(_ASKED)}"):
                offer_edits()
        st.button("Close", on_click=bench.select, args=(None,), type="tertiary")


def _show_box(bench: Workbench, group: Record, scene: Scene | None) -> None:
    box, parts = group["id"], bench.report.parts(group["id"])

    def rename(field: str, text: str) -> None:
        given = text.strip() or group.get(f"measured_{field}", group[field])
        words: dict = {f"{field}s": {box: given}}
        bench.change(f"the {field} of {box}", lambda report: report.rename(**words))

    def named(field: str) -> dict:
        """The key names the box, so that text typed just before another click goes to its own."""
        bound = address.show_value(
            f"{field}_{bench.key}_{box}", group[field], partial(rename, field)
        )
        return bound | {
            "placeholder": "Enter gives the measured one",
            "label_visibility": "collapsed",
        }

    def offer_edits() -> None:
        _offer_boxes(
            bench, "Merge with", group, lambda other: bench.edit(f"merge {box} {other}", box)
        )
        if len(parts) > 1:
            moved = st.multiselect("Members to split off", group["members"], key=f"split_{parts}")
            split = f"split {box} {' '.join(moved)}"
            st.button("Split", disabled=not moved, on_click=bench.edit, args=(split, box))
        others = [other for other in (*bench.groups, OUTPUT) if other != box]
        joined = address.show_value("arrow_to", None, lambda to: bench.edit(f"add {box}:{to}", box))
        st.selectbox("Add an arrow to", others, format_func=partial(_label, bench), **joined)
        st.button("Drop the box", on_click=bench.edit, args=(f"drop {box}", None))

    _show_heading(bench, f"{box}, at {group['at']}", offer_edits)
    with st.container(gap="xsmall"):
        st.text_input("Name", **named("name"))
        st.text_area("Role", height="content", **named("role"))
    for claim in box_claims(bench.report.graph, group):
        st.text(claim["text"], width="stretch")
    _show_work(bench, scene, parts, f"{group['name']} ({box})", group)
    picked = address.show_value("member", None, lambda name: bench.select(f"{name}@{group['at']}"))
    st.pills("Members, the most important first", group["members"], **picked)


def _show_member(bench: Workbench, part: str, group: Record, scene: Scene | None) -> None:
    def offer_edits() -> None:
        _offer_boxes(
            bench, "Move to", group, lambda other: bench.edit(f"move {part} {other}", part)
        )
        if len(group["members"]) > 1:
            split = f"split {group['id']} {part}"
            st.button("Give it a box of its own", on_click=bench.edit, args=(split, part))
        st.button("Drop it", on_click=bench.edit, args=(f"drop {part}", group["id"]))

    name, data = part.partition("@")[0], bench.report.graph.nodes
    _show_heading(bench, f"{name}, at {group['at']}", offer_edits)
    _link(bench, "In", group["id"])
    for role in data.get(name, {}).get("roles", ()):
        if role["at"] == group["at"]:
            does, direct = (
                role["role"][:1].upper() + role["role"][1:],
                estimate(role["direct"], True),
            )
            st.text(f"{does}. Its direct effect is {direct}.", width="stretch")
    _show_removed(data.get(name, {}), f"{name} at any position")
    _show_work(bench, scene, [part], part, group)


def _show_arrow(bench: Workbench, arrow: Record, scene: Scene | None) -> None:
    name, about = arrow_id(arrow), bench.report.graph.graph

    def offer_edits() -> None:
        for kind in arrow["kinds"] if len(arrow["kinds"]) > 1 else ():
            label = f"Drop its {'MLP' if kind == 'in' else kind} input"
            st.button(label, on_click=bench.edit, args=(f"drop {name}:{kind}", name))
        st.button("Drop the arrow", on_click=bench.edit, args=(f"drop {name}", None))

    _show_heading(bench, f"{arrow['source']} → {arrow['target']}", offer_edits)
    with st.container(gap=None):
        _link(bench, "From", arrow["source"])
        _link(bench, "To", arrow["target"])
    inputs = ["the MLPs" if kind == "in" else kind for kind in arrow["kinds"]]
    st.caption(f"It enters {sentences.listed(inputs)}." * (arrow["target"] != OUTPUT))
    _show_removed(arrow, "it")
    if arrow.get("variables"):
        st.text(sentences.carried(arrow), width="stretch")
    if "arrows" not in about:
        return
    figure = Figure.of(about)
    (own,) = (x for x in figure.arrows if f"{x.source}:{x.target}" == name)
    parts = [str(part) for part in figure.under(own, bool(about.get("parallel_attn_mlp")))]
    subject = f"the arrow from {bench.name(own.source)} to {bench.name(own.target)}"
    _show_work(bench, scene, parts, subject, arrow)


def _show_work(
    bench: Workbench, scene: Scene | None, parts: list[str], subject: str, record: Record
) -> None:
    carries = record.get("carries", ())
    interventions.show_tests(scene, parts, subject, carries, partial(bench.pin, parts))
    leading = (record.get("neurons") or {}).get("leading", ())
    part_views.show_views(scene, parts, [neuron["name"] for neuron in leading])


def _show_removed(record: Record, subject: str) -> None:
    if removed := record.get("removed"):
        kl, metric = (estimate(removed[name], True) for name in ("kl_recovered", "metric"))
        change = f"the circuit's KL recovered changes by {kl} and its metric by {metric}"
        st.text(f"Without {subject}, {change}.", width="stretch")


def _label(bench: Workbench, box: str) -> str:
    return f"{box}: {bench.name(box)}" if box in bench.groups else box


def _link(bench: Workbench, word: str, box: str) -> None:
    label, known = f"{word} {sentence(_label(bench, box))}", box in bench.groups
    st.button(label, on_click=bench.select, args=(box,), type="tertiary", disabled=not known)


def _offer_boxes(
    bench: Workbench, label: str, group: Record, chosen: Callable[[str], None]
) -> None:
    """The others at its position."""
    if others := [
        x for x, own in bench.groups.items() if own is not group and own["at"] == group["at"]
    ]:
        bound = address.show_value("other_box", None, chosen)
        st.selectbox(label, others, format_func=partial(_label, bench), **bound)
