"""What the pages say and draw, run without a browser."""

import json

import pytest
from streamlit.dataframe_util import convert_arrow_bytes_to_pandas_df

import circuits
from circuits.graph import drawing
from circuits.graph.files import graph_bytes
from circuits.study import findings, graph_files
from tests.support.dashboard import Page

EDGE = "L0H1:L2H3:V"


@pytest.fixture
def model(small_folder):
    return small_folder("gpt2")


def network(page):
    """The drawing's title, edges and nodes, as they were sent to the browser."""
    chart = next(c.proto for c in page.app.get("vega_lite_chart") if '"boxes"' in c.proto.spec)
    tables = [convert_arrow_bytes_to_pandas_df(each.data.data) for each in chart.datasets]
    return json.loads(chart.spec)["title"], *(table.set_index("id") for table in tables)


def test_an_edge_verified_on_a_then_b_then_a_shows_a(model, small):
    page = Page("verify", model=model, edge=EDGE).press("Verify")
    page.set("task_in_sidebar", "text").press("Verify").set("task_in_sidebar", "induction")

    graph = Page("graph", model=model, study=page.study.id, pins=EDGE)

    effect = float(network(graph)[1]["effect"][EDGE])
    assert effect == pytest.approx(circuits.verify(small("gpt2"), EDGE).effect, rel=1e-3)


def test_a_verdict_at_a_position_is_never_shown_as_the_whole_edges(model, small):
    page = Page("verify", model=model, edge=f"{EDGE}@x1").press("Verify")
    assert "at X1" in page.said("success", "warning", "info")
    assert not page.set("choice_position", "every position").said("success", "warning", "info")

    choices = {"model": model, "study": page.study.id, "pins": EDGE, "weak": True}
    assert "verdict" not in str(network(Page("graph", **choices))[0]).lower()
    title, edges, _ = network(Page("graph", **choices, position="X1"))

    expected = circuits.verify(small("gpt2"), f"{EDGE}@X1").effect
    assert "at X1" in str(title)
    assert float(edges["effect"][EDGE]) == pytest.approx(expected, rel=1e-3)
    assert "no position" in Page("verify", **choices, position="IO").said("error")


def test_a_graph_of_effects_holds_none_from_another_task(model, small):
    page = Page("graph", model=model, task="text", edges=40).press("Verify 40")
    choices = {"source": "effects", "edges": 30, "weak": True, "missed": False}

    edges = network(Page("graph", model=model, study=page.study.id, **choices).press("Ablate"))[1]

    expected = circuits.build_graph(circuits.sweep(small("gpt2")), edges=30)
    sizes = {":".join(key): abs(x) for *key, x in expected.edges(keys=True, data="effect")}
    assert edges["strength"].to_dict() == pytest.approx(sizes, rel=1e-4)


def test_choosing_another_edge_ablates_that_edge_alone(model):
    page = Page("verify", model=model, edge=EDGE, scope="head").press("Verify")
    assert "of the whole writer" in page.said("success", "warning", "info")
    assert (
        page.set("choice_edge", page.app.selectbox("choice_edge").options[1])
        .app.selectbox("choice_scope")
        .value
        == "edge"
    )


def test_added_edges_obey_the_narrowing_and_the_cut_offs(model):
    page = Page("graph", model=model, edges=2, weak=True, min_effect=0, min_stderrs=0).press(
        "Verify 2"
    )
    title, edges, _ = network(page)
    assert len(edges) >= 20 and "Cut-offs" in str(title)

    narrowed = network(page.set("choice_first", 1))[1]
    assert len(narrowed) > 2 and not narrowed.index.str.startswith("L0").any()
    assert len(network(page.set("choice_min_effect", 100.0))[1]) == 2


def test_past_the_limit_a_page_keeps_what_is_pinned_and_says_what_it_left_out(
    model, small, monkeypatch
):
    monkeypatch.setattr(drawing, "MAX_DRAWN", 10)
    table = circuits.score(small("gpt2")).frame().query("excess >= 0").sort_values("excess")
    weakest = ":".join(table.iloc[0][["writer", "reader", "kind"]])

    title, edges, _ = network(
        Page("graph", model=model, rule="threshold", threshold=0, pins=weakest)
    )

    assert len(edges) == 10 and weakest in edges.index
    assert f"10 of {len(table)} edges are drawn" in title["subtitle"][0]


def test_an_opened_graph_is_verified_on_the_studys_task(model, small):
    page = Page("task")
    content = graph_bytes(circuits.build_graph(circuits.score(small("gpt2")), edges=5))
    choices = {"graph": graph_files.keep(page.study, "five.json", content), "weak": True}

    page = Page("graph", model=model, study=page.study.id, **choices).press("Verify 5 edges")

    assert len(edges := network(page)[1]) == 5 and "untested" not in set(edges["look"])


def test_trust_sends_the_graph_the_edges_that_it_counted(small_folder):
    choices = {"kinds": "K", "distance": 5, "first": 1, "threshold": 0.01}
    page = Page("trust", model=small_folder("llama"), **choices).press("Ablate every edge")
    counted = sum(
        int(metric.value.split()[-1]) for metric in page.app.metric if " of " in metric.value
    )

    assert f"{counted} edges are selected" in page.press("Draw the graph").said("caption")


def test_the_roles_page_labels_the_graph_with_its_own_seed(toy):
    page = Page("roles", model="toy", task_seed=3)
    labels = circuits.head_roles(toy, seed=3).labels()

    nodes = network(Page("graph", model="toy", study=page.study.id))[2]

    assert nodes["role"].to_dict() == {head: labels.get(head, "") for head in nodes.index}
    assert "induction" in set(nodes["role"])
    assert findings.read(page.study, toy.fingerprint).graph["roles"] == {"seed": 3}


def test_an_added_edge_moves_the_figures_or_says_what_it_needs_and_is_drawn(model):
    page = Page("discover", model=model, prompts_induction=4, search_steps=0, drawn=5)
    page.press("Find the circuit").set("choice_size", 10)
    offered = page.app.multiselect("choice_add").options
    outcomes = set()
    for name in [*offered[:4], offered[-1]]:
        page.set("choice_add", [name])
        moved, needs = float(page.app.metric[1].delta) != 0, "It needs a path" in page.said("info")
        assert (moved or needs) and name in network(page)[1].index
        assert network(page)[1]["strength"][name] > 0 or name == offered[-1]
        outcomes.add((moved, needs))
    assert (True, False) in outcomes

    everything = page.app.multiselect("choice_remove").options
    assert "Choose a larger size" in page.set("choice_add", []).set(
        "choice_remove", everything
    ).said("info")


def test_a_view_with_nothing_to_show_gives_the_reason(small_folder):
    model, edge = small_folder("gpt_neox"), "L0H1:L1H2:K"
    for view, reason in (("Erasers", "No MLP lies"), ("Paths between them", "No layer lies")):
        page = Page("edge", model=model, edge=edge, edge_view=view)
        assert reason in page.said("info") and page.said("error") == ""
    page = Page("patching", model=model, site="edge").press("Run the patches")
    assert len(page.app.get("vega_lite_chart")) == 1
    assert "changes nothing" in page.set("choice_traced", "embed:logits").press("Run").said("info")


def test_a_diverged_run_is_not_offered_again(tmp_path):
    choices = {
        "train_width": 8,
        "train_steps": 30,
        "train_learning_rate": 100,
        "train_init_scale": 100,
    }
    page = Page("train", train_folder=tmp_path, **choices).press("Train")
    assert "Lower the learning rate" in page.said("error") and page.buttons() == []


def test_a_link_starts_nothing_and_nonsense_in_it_is_harmless(model):
    assert "not on this machine yet" in Page("scores", model="lab/absent").said("info")
    assert Page("verify", model=model, edge=EDGE).buttons() == ["Verify"]
    assert "no head L9H9" in Page("verify", model=model, edge="L0H0:L9H9:K").said("error")
    nonsense = {"measure": "x", "rule": "threshold", "threshold": "nan", "last": "-3"}
    nonsense |= {"focus": "![x](y)", "pins": "L9H9 ::", "experiment": "0", "task": "?"}
    assert Page("graph", model=model, **nonsense).said("error") == ""
    page = Page("task", model=model, task="typed", task_typed="0" * 24)
    assert "not in this study" in page.said("error")
    assert page.set("task_typed", "new words").said("error") == ""
