"""The parts of the discovery page: the search, the edits to its circuit, and the drawing."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import networkx as nx
import pandas as pd
import streamlit as st

import circuits
from circuits.core.parts import Edge, parse_parts
from circuits.dashboard import address, display, frame, graph_view, jobs, tabs
from circuits.dashboard.evidence import offer_verification, pick_evidence
from circuits.dashboard.experiments import Experiment
from circuits.dashboard.task_choice import text_options
from circuits.dashboard.text import sentence
from circuits.discovery.metrics import figure_table
from circuits.discovery.records import node_table
from circuits.graph import queries
from circuits.graph.build import Graph, Key, add_edges, unit_of
from circuits.graph.circuit_graphs import circuit_parts, parse_edges
from circuits.graph.drawing import MAX_DRAWN
from circuits.models.presets import short_name
from circuits.study import findings, searches
from circuits.study.searches import Edits, Search

DRAWN = 40
_OFFERED, _ROUNDING = 300, 1e-5
_FIGURES = {
    "kl_recovered": "KL recovered",
    "faithfulness": "Faithfulness",
    "kl": "KL, in nats",
    "agreement": "Agreement",
    "accuracy": "Accuracy",
}
_OF_THE_SEARCH = (  # an edited circuit is judged on the same part of the same task
    *("task", "task_digest", "task_seed", "seed", "n_prompts", "n_search", "n_held_out"),
    *("reference", "reference_digest"),
)
_FOLDINGS = {"none": "Each head", "role": "Heads by role", "layer": "Heads by layer"}


def require_search(experiment: Experiment, options: dict[str, Any]) -> tuple[str, Search]:
    """The study's search with these settings, and its id. Halts the page until there is one."""
    model, task, study = experiment.model, experiment.task, experiment.setup.study
    search = searches.search_id(model.fingerprint, task, options)
    if found := searches.read(study, search):
        return search, found
    choices = experiment.setup.source.or_example(model).choices
    settings = {
        name.replace("steps", "search_steps"): str(value) for name, value in options.items()
    }
    settings["model"] = experiment.setup.request.name

    def run(job: jobs.Job) -> None:
        show = partial(setattr, job, "preview")
        result = circuits.discover(model, task, on_shortlist=show, **options)
        about = (
            short_name(model.name),
            experiment.task_name(),
            experiment.ablation,
            f"{options['steps']} steps",
        )
        about += ("by position",) * options.get("positions", False)
        about += (f"of {options['unit']}s",) if "unit" in options else ()
        found = Search.of(result, task, job.preview)
        searches.keep(study, search, found, ", ".join(about), choices(study) | settings)

    title = f"Finding the circuit for {experiment.setup.source.describe()}"
    jobs.action(("discover", study.id, search), run, "Find the circuit", title, _show_quick_answer)
    st.caption("On GPT-2 and two cores: a quick answer in half a minute, the rest in a few.")
    return jobs.halt()


def _show_quick_answer(shortlist: pd.DataFrame) -> None:
    st.subheader("Quick answer", anchor=False)
    st.caption("The shortlist, ranked by attribution. These are estimates: no circuit has run.")
    display.show_table(shortlist, "shortlist")


def _is_addressed(search: str) -> bool:
    """Whether the size and edits in the address are for this search, and not for another."""
    named = address.get("search")
    return named == search or named not in address.study().index["circuits"]


def pick_size(search: str, found: Search) -> int:
    sizes = list(found.graphs)
    size = address.option("size", sizes, found.size)
    size = size if _is_addressed(search) else found.size

    def chosen(new: int) -> None:
        address.put(search=search, size=new, edited=None, add=None, remove=None)

    unit = _counted(found.graphs[size])
    bound = address.show_value("choice_size", size, chosen)
    st.selectbox("Size", sizes, format_func=f"{{:,}} {unit}".format, width=150, **bound)
    return size


def _counted(graph: Graph) -> str:
    by_position = "pairs" if "positions" in graph.graph else "edges"
    return by_position if unit_of(graph) == "edge" else "nodes"


def parts_table(graph: Graph) -> pd.DataFrame:
    """Its edges or its nodes, the strongest first."""
    if unit_of(graph) != "edge":
        return node_table(graph)
    return queries.edge_table(graph).drop(columns="strength")


def pick_edits(search: str, found: Search, size: int) -> Edits:
    """The study holds each size's edits. The address holds them too, so that Back undoes one."""
    study, graph = address.study(), found.graphs[size]
    unit = "edge" if unit_of(graph) == "edge" else "node"
    shown, here = st.session_state.setdefault("_edits", {}), str(sorted(address.choices().items()))
    if tabs.came_back() and here in shown:
        searches.change_edits(study, search, size, lambda _: shown[here])
    present, stored = _names(parts_table(graph)), searches.edits(study, search, size)
    added, removed = stored.get("add", []), [n for n in stored.get("remove", []) if n in present]
    edits = shown[here] = {"remove": _less(removed, added), "add": added}

    def bound(name: str) -> dict[str, Any]:
        def changed(typed: list[str]) -> None:
            names = [str(part) for part in (parse_edges if unit == "edge" else parse_parts)(typed)]
            new, gone = [n for n in names if n not in edits[name]], set(edits[name]) - set(names)

            def change(now: Edits) -> Edits:
                """Adding an edge undoes its removal, and removing one undoes its addition."""
                other = "add" if name == "remove" else "remove"
                own = [n for n in now.get(name, []) if n not in gone and n not in new]
                own += [n for n in new if name == "remove" or n not in present]
                return {name: own, other: _less(now.get(other, []), new)}

            searches.change_edits(study, search, size, change)
            lists = searches.edits(study, search, size)
            written = {which: " ".join(lists.get(which, [])) or None for which in edits}
            address.put(search=search, size=size, edited=size, **written)

        return address.show_value(f"choice_{name}", edits[name], frame.reporting(changed))

    st.multiselect(f"Remove {unit}s", present, placeholder="Strongest first", **bound("remove"))
    kept = {*present, *edits["add"]} - set(edits["remove"])
    absent = [name for name in _names(found.shortlist) if name not in kept and name not in present]
    fed, heard = _connected(tuple(name.split(":")) for name in kept if name.count(":") == 2)
    ends = {name: name.split(":") for name in absent if ":" in name}
    joining = [name for name in ends if ends[name][0] in fed and ends[name][1] in heard]
    st.multiselect(
        f"Add {unit}s",
        list(dict.fromkeys([*edits["add"], *joining[:_OFFERED], *absent[:_OFFERED]])),
        accept_new_options=True,
        placeholder=f"Choose, or type any {unit}",
        help="Edges that join on to the circuit at both ends come first." if ends else None,
        **bound("add"),
    )
    return {name: edges for name, edges in edits.items() if edges}


def _less(names: list[str], others: list[str]) -> list[str]:
    """An edge with no position stands for all of its positions."""
    covered = {name.lower() for name in others}
    return [name for name in names if not covered & {name.lower(), name.lower().partition("@")[0]}]


def _connected(keys: Iterable[tuple[str, ...]]) -> tuple[set[str], set[str]]:
    """The nodes that the embedding reaches along these edges, and those that reach the logits."""
    flow = nx.DiGraph([key[:2] for key in keys])
    flow.add_nodes_from(["embed", "logits"])
    return nx.descendants(flow, "embed") | {"embed"}, nx.ancestors(flow, "logits") | {"logits"}


def edited(experiment: Experiment, search: str, found: Search, size: int, edits: Edits) -> Graph:
    """The circuit with the edits made. Its edges and its figures come from one run."""
    study, graph = experiment.setup.study, found.graphs[size]

    def run(_: jobs.Job) -> Graph:
        task = experiment.task.take(found.judged_rows)
        options: dict[str, Any] = {"ablation": experiment.ablation, **edits}
        options |= {"reference": experiment.task} if experiment.ablation == "mean" else {}
        new = circuits.evaluate_circuit(experiment.model, graph, task, **options).graph
        ends = [name for name in ("writer", "reader", "kind", "node") if name in found.shortlist]
        ranked = found.shortlist.groupby(ends).sum(numeric_only=True).to_dict("index")
        unscored = (key for key in _added(edits) if new.has_edge(*key) and key in ranked)
        add_edges(new, [(key, ranked[key]) for key in unscored if not graph.has_edge(*key)])
        for name in _OF_THE_SEARCH:
            new.graph.pop(name, None)
        new.graph |= {name: graph.graph[name] for name in _OF_THE_SEARCH if name in graph.graph}
        return new

    key = "edited", study.id, search, size, repr(edits)
    shown = jobs.compute(key, run, title="Running the edited circuit") if edits else graph
    searches.keep_shown(study, search, shown)
    return shown


def _added(edits: Edits) -> list[Key]:
    return [Edge.parse(name.partition("@")[0]).key for name in edits.get("add", []) if ":" in name]


def show_figures(now: Graph, before: Graph, edits: Edits, prompts: list[str]) -> None:
    """The circuit's size and figures, and how far the edits have moved them.

    `prompts` are those that it was judged on.
    """

    def figures(graph: Graph) -> list[float]:
        measured = (graph.graph.get(name) for name in _FIGURES)
        return [len(circuit_parts(graph)), *(float("nan") if x is None else x for x in measured)]

    labels = {_counted(now).title(): ",d"}
    labels |= dict.fromkeys(_FIGURES.values(), ".3f")
    with st.container(horizontal=True):
        for label, new, old in zip(labels, figures(now), figures(before), strict=True):
            form = labels[label] if abs(new - old) >= 5e-4 or new == old else ".1e"
            moved = f"{new - old:+{form}}" if edits else None
            st.metric(label, f"{new:{labels[label]}}", moved, delta_color="off", width=140)
    count = len(now.graph.get("failing", ()))
    with st.expander(f"Intervals, and where it fails: on {count} of {len(prompts)}"):
        display.show_table(figure_table(now.graph), "figures")
        failing = [prompts[row] for row in now.graph.get("failing", ())]
        display.show_table(
            pd.DataFrame({"its top token is not the model's on": failing}), "failing"
        )
    for note in now.graph.get("notes", ()):
        st.warning(sentence(note))
    fed, heard, explained = *_connected(now.edges(keys=True)), False
    for writer, reader, kind in filter(lambda key: now.has_edge(*key), _added(edits)):
        needs = [f"a path into {writer} from embed"] * (writer not in fed)
        needs += [f"a path from {reader} to logits"] * (reader not in heard)
        if needs:
            name = sentence(f"{writer}:{reader}:{kind}")
            st.info(f"{name} carries nothing of the prompt yet. It needs {' and '.join(needs)}.")
            explained = True
    change = abs(now.graph["kl_recovered"] - before.graph["kl_recovered"])
    if edits and not explained and change < _ROUNDING:
        st.info(
            "These edits move no figure beyond rounding. A part counts only where the ablation "
            "changes what it carries, and where the circuit passes that on to a scored token. A "
            "query for a token that both prompts share, for one, is the same with it and without."
        )


def show_circuit(experiment: Experiment, graph: Graph, edits: Edits) -> None:
    subject = f"{len(circuit_parts(graph))} {_counted(graph)}" + " edited" * bool(edits)
    if unit_of(graph) != "edge":
        graph_view.show_nodes(graph, "circuit", subject)
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        folding = address.choose(
            st.radio, "Draw", "fold", list(_FOLDINGS), format_func=_FOLDINGS.get, horizontal=True
        )
        most = max(6, min(len(graph.edges), MAX_DRAWN))
        count = address.choose_number(
            st.slider, "Strongest edges drawn", "drawn", DRAWN, 5, most, width=260
        )
        if folding == "role":
            _label_heads(experiment)
    evidence, actions = pick_evidence(experiment.model, graph)
    check = graph_view.in_graph(graph)
    whole, node = evidence.annotate(graph), graph_view.focus(check)
    pinned = [part.key for part in graph_view.pins(check) if isinstance(part, Edge)]
    always = [key for key in (*_added(edits), *pinned) if graph.has_edge(*key)]
    if node is not None:
        drawn = whole = queries.around(whole, str(node))
    elif folding != "none":
        drawn = queries.strongest(whole := queries.folded(whole, folding), count)  # type: ignore[arg-type]
    else:
        confirmed = [key for key in evidence.confirmed() if graph.has_edge(*key)]
        strongest = queries.strongest(whole, count).edges(keys=True)
        drawn = queries.subgraph(whole, dict.fromkeys([*strongest, *always, *confirmed]))
    with actions:
        if folding == "none":
            offer_verification(drawn, evidence)
        graph_view.offer_search(graph, check, list(graph))
    view = graph_view.GraphView(
        "circuit",
        drawn,
        len(whole.edges),
        lambda: graph,
        lambda edge: graph.get_edge_data(*edge.key, default={}),
        "This circuit has no edges. Choose a larger size, or add edges, above.",
        always=[queries.edge_name(key) for key in always],
        subject=subject,
    )
    graph_view.show_graph(view, evidence)


def _label_heads(experiment: Experiment) -> None:
    model, study, options = experiment.model, experiment.setup.study, text_options()
    if "roles" not in findings.read(study, model.fingerprint).graph:
        labels = jobs.compute(
            ("labels", experiment.setup.request, repr(options)),
            lambda _: circuits.head_roles(model, **options).labels(),
            title="Finding the heads' roles",
        )
        findings.record_roles(study, model.fingerprint, labels, options)


def _names(table: pd.DataFrame) -> list[str]:
    """By position, a name for each of an edge's positions."""
    if "node" in table:
        return list(table["node"] + "@" + table["at"])
    keys = table[["writer", "reader", "kind"]].to_numpy()
    if "at" not in table:
        return [queries.edge_name(key) for key in keys]
    pairs = zip(keys, table["at"], strict=True)
    return [f"{queries.edge_name(key)}@{at}" for key, names in pairs for at in names.split(", ")]
