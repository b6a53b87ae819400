"""Where in the prompt, and in which layers, a behaviour happens."""

from typing import Any

import streamlit as st

import circuits
from circuits.dashboard import address, display, experiments, frame, jobs, pickers, text_choice
from circuits.dashboard.models import model_key
from circuits.dashboard.task_choice import show_task, show_task_check
from circuits.dashboard.task_views import pick_position, show_means
from circuits.dashboard.text import sentence
from circuits.explain.sites import DIRECTIONS, HEAD_SITES, SITES

VIEWS = {
    "residual": "Residual stream",
    "attention": "Attention",
    "mlp": "MLPs",
    "head": "Heads",
    "Q": "Queries",
    "K": "Keys",
    "V": "Values",
    "pattern": "Patterns",
    "path": "Paths",
    "edge": "One edge",
}
SUBJECTS = SITES | {"path": "Each head's output, in these inputs alone", "edge": "The edge"}
SHARES = {
    "restore": "A share of 1 restores the clean metric, and 0 changes nothing.",
    "corrupt": "Below 0 the part helps there, and a share of −1 loses the whole behaviour.",
}


def pick_patches(experiment: experiments.Experiment, view: str) -> dict[str, Any]:
    """The options of `patch_activations` for this view."""
    model, task, options = experiment.model, experiment.task, dict[str, Any]()
    by_edges = view in ("edge", "path")
    if view == "edge":
        current = address.get("traced") or address.get("edge") or pickers.default_edges(model)[0]
        hint = "Any edge of the full graph: L4H11:L5H1:K, embed:MLP0 or L9H9:logits."
        bound = address.bind("traced", current)
        options["edge"] = st.text_input("Edge", help=hint, width=200, **bound)
    elif view == "path":
        hint = "Inputs of later nodes, with spaces between: L9H9:Q L9H6:Q, MLP10 or logits."
        bound = address.bind("into", address.get("into") or "logits")
        options["into"] = (
            st.text_input("Into", help=hint, width=260, **bound).replace(",", " ").split()
        )
    else:
        options["by"] = view
    by_head = view in (*HEAD_SITES, "path") and view != "pattern"
    if by_head and address.switch(st.toggle, "By position", "by_position"):
        options["positions"] = (
            pick_position("At", "patched_at", task, "each position", None) or True
        )
    directions = list(DIRECTIONS)[task.corrupt is None and by_edges :]
    name, usual = ("edge_direction", "corrupt") if by_edges else ("direction", "restore")
    options["direction"] = address.choose(
        st.selectbox, "Direction", name, directions, usual, format_func=DIRECTIONS.get, width=340
    )
    if by_edges and options["direction"] == "corrupt":
        options["ablation"] = experiment.ablation
        options |= text_choice.reference_for(
            model, text_choice.Prompt({}, 0, task=task), experiment.ablation
        )
    return options


def pick_prompts(count: int, view: str) -> dict[str, Any]:
    with st.expander("Which prompts"), st.container(horizontal=True):
        label = "Go token by token, lined up with this prompt (0: automatic)"
        first = address.choose_number(st.number_input, label, "row", 0, 0, count)
        label = "Most prompts (0: up to 32, or a few token by token)"
        most = address.choose_number(st.number_input, label, "patched", 0, 0, count)
        label = "Pool by named position, even if the prompts line up"
        named = view not in (*HEAD_SITES, "path") and address.switch(st.checkbox, label, "named")
    options = {"prompt": first - 1 if first else None, "max_prompts": most or None}
    return options | ({"positions": True} if named else {})


with frame.page(
    "patching",
    "Where it happens",
    "Which layers, heads and positions carry the behaviour? Move one activation at a time between "
    "the clean and the corrupt run. Then click a head to explain it.",
):
    experiment = experiments.require_experiment()
    model, task, source = experiment.model, experiment.task, experiment.setup.source
    show_task(task, source)
    show_task_check(model, task, whole=False)
    views = [view for view in VIEWS if view != "mlp" or model.network.blocks[0].mlp is not None]
    default = "edge" if task.corrupt is None else "residual"
    view = address.choose(
        st.radio, "Patch", "site", views, default, format_func=VIEWS.get, horizontal=True
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        options = pick_patches(experiment, view)
    options |= pick_prompts(len(task), view)

    result = jobs.compute(
        ("patching", model_key(model), task.name, task.digest, repr(options)),
        lambda _: circuits.patch_activations(model, task, **options),
        "Run the patches",
    )
    if result is None:
        jobs.halt()
    table, how = result.frame(), options.get("ablation", "resample")
    display.name_results(model.name, experiment.about(ablation=how))
    ablated = "corrupt" if how == "resample" else f"with every node under {how} ablation"
    ablated += ", with the mean taken over other prompts" * ("reference" in options)
    by_token = "position" in table and table["position"].dtype.kind == "i"
    tokens = f", which line up with prompt {result.rows[0] + 1}" * by_token
    st.caption(
        f"{sentence(SUBJECTS[view])}. {SHARES[result.direction]} The mean of {len(result.rows)} of "
        f"the {len(task):,} prompts{tokens}. Their metric is {result.metric_clean:.3f} clean and "
        f"{result.metric_ablated:.3f} {ablated}."
    )
    if view == "edge" and not table["effect"].abs().max() > 0:
        st.info(
            "Patching this edge changes nothing at any position: wherever its reader matters, its "
            "writer is the same in both runs. Try another edge."
        )
    else:
        on_pick = pickers.open_head_on_task if "head" in table else None
        display.show_chart(result.chart(), "patching", table, on_pick)
    with st.expander("The numbers, largest first"):
        show_means(table.sort_values("effect", key=abs, ascending=False), "patching", table)
    display.show_code(
        experiment.task_code(),
        "patched = " + display.call("patch_activations", "model", "task", **options),
        table="patched.frame()",
        shown="table.sort_values('effect', key=abs, ascending=False)",
        chart="circuits.chart(patched)",
    )
