"""What the pages say and draw, run without a browser."""

import json
from dataclasses import replace
from functools import partial

import networkx as nx
import pytest
from streamlit.dataframe_util import convert_arrow_bytes_to_pandas_df

import circuits
from circuits.graph import drawing
from circuits.graph.files import graph_bytes
from circuits.graph.verbs import graph_from_bytes
from circuits.study import contents, findings, graph_files, searches
from tests.support.dashboard import ROOT, Page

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


def test_an_edited_circuit_is_drawn_and_saved_with_its_own_figures_and_says_why_they_stay(
    model, small
):
    page = Page("discover", model=model, prompts_induction=4, search_steps=0)
    search = contents.listed(page.press("Find the circuit").study, "circuit")[-1].key
    found, task = searches.read(page.study, search), circuits.make_task(model, n_prompts=4)
    given = ["embed:L0H2:K", "embed:L0H2:V", "L0H2:logits:in"]  # not what near-ties would choose
    judge = partial(circuits.evaluate_circuit, model, task=task.take(found.judged_rows))
    graph = judge(given).graph
    graph.graph.update(size=3, task_digest=task.digest)
    searches.keep(page.study, search, replace(found, graphs={3: graph}, size=3), "", {})

    def check(edges, said=""):
        saved = json.loads(page.download("circuit.json"))
        assert {"{source}:{target}:{key}".format(**edge) for edge in saved["edges"]} == {*edges}
        assert set(network(page)[1].index) == {*edges}
        recovered = judge(edges).kl_recovered
        assert saved["graph"]["kl_recovered"] == pytest.approx(recovered, abs=1e-5)
        assert float(page.app.metric[1].value) == pytest.approx(recovered, abs=1e-3)
        assert saved["graph"]["task_digest"] == task.digest
        assert said in page.said("info") and bool(said) == bool(page.said("info"))

    for name, said in {
        "embed:L0H2:Q": "move no figure",
        "embed:L1H1:V": "It needs a path from L1H1",
        "L0H2:MLP2:in": "It needs a path from MLP2",
    }.items():
        page.run().set("choice_add", [name])
        check([*given, name], said)
    page.set("choice_add", []).set("choice_remove", [given[1]])
    check(given[::2])
    page.set("choice_add", ["embed:l0h2:v"])
    check(given)
    assert "Choose a larger size" in page.set("choice_remove", given).said("info")


def test_downloads_hold_what_is_on_screen_and_the_json_every_confirmed_edge(model):
    choices = {"model": model, "edges": 3, "min_effect": 0.002, "min_stderrs": 0}
    page = Page("graph", **choices, ablation="zero").press("Verify 3")
    zero = network(page)[1].query("verdict.str.startswith('confirmed')").index
    page.set("choice_ablation", "resample").press("Verify")
    title, drawn, _ = network(page)
    assert set(zero) - set(drawn.index)

    saved = graph_from_bytes("saved", data := page.download("graph.json"))
    assert {*zero, *drawn.index} <= {":".join(key) for key in saved.edges(keys=True)}
    marked = nx.parse_graphml(page.download("graph.graphml").decode(), force_multigraph=True)
    assert {":".join(key) for key in marked.edges(keys=True)} == set(drawn.index)
    assert "zero ablation" not in (html := page.download("graph.html").decode())
    assert title["subtitle"][0] in html

    opened = {"graph": graph_files.keep(page.study, "g.json", data), "study": page.study.id}
    alone = network(page := Page("graph", **opened))[1]["verdict"]
    assert network(page.press("Use its model"))[1]["verdict"].equals(alone)
    again = graph_from_bytes("again", page.download("graph.json"))
    records = [r for *_, rs in again.edges(data="verifications", default=()) for r in rs]
    assert {record["cutoffs"]["effect"] for record in records} == {0.002}


def test_an_edge_verified_in_fast_precision_is_shown_there_and_only_there(model):
    page = Page("verify", model=model, edge=EDGE, precision="fast").press("Verify")
    assert "fast precision" in page.said("success", "warning", "info")
    assert Page("verify", model=model, edge=EDGE, study=page.study.id).buttons() == ["Verify"]


def test_explaining_a_head_stays_on_the_task_and_a_texts_settings_leave_the_task_alone(model):
    old = {"text_source": "typed", "text": "an old text ", "head_view": "Norms"}
    page = Page("roles", model=model, **old).set("choice_text_bos", False)
    assert "bos" not in page.study.index["choices"] and "no start token" in page.said("caption")

    page.set("choice_roles_view", "Attention on the task").press("Explain this head")
    assert [box.value for box in page.app.main.radio[:2]] == ["Why it attends", "task"]

    page = Page("output", model=model, **old).set("typed_token", "~")
    assert "ends in a space" in page.said("warning") and "logit of ` ~ `" in page.said("caption")


def test_a_toys_timeline_opens_whatever_the_task():
    run = ROOT / "tests/fixtures/run-v1"
    page = Page("timeline", run=run, task="capitals").press("Build the timeline")
    assert page.said("error") == "" and "ablated on induction" in page.said("info")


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
