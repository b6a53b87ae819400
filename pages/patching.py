"""Where in the prompt, and in which layers, a behaviour happens."""

import streamlit as st

from circuits.dashboard import address, display, experiments, frame, jobs, pickers
from circuits.dashboard.models import model_key
from circuits.dashboard.task_choice import show_task, show_task_check
from circuits.explain.patching import patch_activations
from circuits.explain.sites import SITES

VIEWS = {
    "residual": "Residual stream",
    "attention": "Attention",
    "mlp": "MLPs",
    "head": "Heads",
    "edge": "One edge",
}

with frame.page(
    "patching",
    "Where it happens",
    "Which layers, heads and positions carry the behaviour? Restore one clean activation at a time "
    "in the corrupt run, or ablate one edge a position at a time. Then click a head to explain it.",
):
    experiment = experiments.require_experiment()
    model, task, source = experiment.model, experiment.task, experiment.setup.source
    show_task(task, source)
    show_task_check(model, task, whole=False)
    has_mlps = model.network.blocks[0].mlp is not None
    views = [view for view in VIEWS if view != "mlp" or has_mlps]
    default = "edge" if task.corrupt is None else "residual"
    options: dict = {}
    with st.container(horizontal=True, vertical_alignment="bottom"):
        view = address.choose(
            st.radio, "Patch", "site", views, default, format_func=VIEWS.get, horizontal=True
        )
        if view == "edge":
            current = (
                address.get("traced") or address.get("edge") or pickers.default_edges(model)[0]
            )
            hint = "Any edge of the full graph: L4H11:L5H1:K, embed:MLP0 or L9H9:logits."
            bound = address.bind("traced", current)
            options["edge"] = st.text_input("Edge", help=hint, width=200, **bound)
            options["ablation"] = experiment.ablation
        else:
            options["by"] = view
    with st.expander("Which prompts"), st.container(horizontal=True):
        first = address.choose_number(
            st.number_input, "Line up with prompt (0: the commonest shape)", "row", 0, 0, len(task)
        )
        most = address.choose_number(
            st.number_input, "Most prompts (0: as many as are quick)", "patched", 0, 0, len(task)
        )
        options |= {"prompt": first - 1 if first else None, "max_prompts": most or None}

    result = jobs.compute(
        ("patching", model_key(model), task.digest, repr(options)),
        lambda progress: patch_activations(model, task, progress=progress, **options),
        "Run the patches",
    )
    if result is None:
        jobs.halt()
    what = (
        "The metric's change when the edge is ablated at one position: below 0, it helps there."
        if view == "edge"
        else f"{SITES[view]}. A share of 1 restores the clean metric, and 0 changes nothing."
    )
    how = options.get("ablation", "resample")
    ablated = "corrupt" if how == "resample" else f"with every node under {how} ablation"
    tokens = "" if view == "head" else f", which line up with prompt {result.rows[0] + 1}"
    st.caption(
        f"{what} The mean of {len(result.rows)} of the {len(task):,} prompts{tokens}. Their metric "
        f"is {result.metric_clean:.3f} clean and {result.metric_ablated:.3f} {ablated}."
    )
    table = result.frame()
    if view == "edge" and not table["effect"].abs().max() > 0:
        st.info(
            "Ablating this edge changes nothing at any position: wherever its reader matters, its "
            "writer is the same in the clean and the ablated run. Try another edge."
        )
    else:
        on_pick = pickers.open_head if view == "head" else None
        display.show_chart(result.chart(), "patching", table, on_pick)
    with st.expander("The numbers, largest first"):
        display.show_table(table.sort_values("effect", key=abs, ascending=False), "patching", table)
    display.show_code(
        experiment.task_code(),
        "patched = " + display.call("patch_activations", "model", "task", **options),
        table="patched.frame()",
        chart="circuits.chart(patched)",
    )
