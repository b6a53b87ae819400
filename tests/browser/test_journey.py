"""The main job as a user does it: model, graph, the sweep, a click, a verdict, a download."""

import itertools
import re

import pytest

import circuits
from circuits.graph.build import new_graph
from circuits.graph.files import graph_bytes
from tests.support.dashboard import ROOT

pytestmark = pytest.mark.browser
EDGE = "L4H11:L5H1:K"


@pytest.mark.real
def test_three_clicks_lead_to_gpt2s_verified_and_labelled_graph(tab):
    tab.open(prompts_induction=2).page.get_by_role("button", name="gpt2", exact=True).click()
    tab.settle().follow("Draw the graph")
    tab.page.get_by_role("button", name=re.compile(r"Verify 60 edges.*\(about \d")).click()
    tab.page.get_by_text("The largest confirmed effects").wait_for(timeout=300_000)

    drawn, graph = tab.settle().edges(), tab.saved()
    widths = {name: float(tab.mark(name).get_attribute("stroke-width")) for name in drawn}
    verdicts = {
        ":".join(key): d["verifications"][-1] for *key, d in graph.edges(keys=True, data=True)
    }
    assert max(widths, key=widths.get) == EDGE
    assert verdicts[EDGE]["effect"] == pytest.approx(-1.09, abs=0.05)
    assert drawn == {name for name, record in verdicts.items() if record["verdict"] != "weak"}
    assert f"Show {len(verdicts) - len(drawn)} weak edges" in tab.text()
    assert [graph.nodes[head]["label"] for head in ("L4H11", "L5H1")] == [
        "previous-token",
        "induction",
    ]
    assert "gpt2: induction (2 prompts), resample ablation" in tab.text()

    assert "Confirmed." in tab.click_mark(EDGE).inspector()
    lowered = tab.open("graph", model="gpt2", rule="threshold", threshold=0.066, ablation="zero")
    assert EDGE in lowered.edges() and len(lowered.edges()) > 240


def test_scores_open_from_layers_to_heads_to_an_edge_and_back_returns(tab, model):
    tab.open("scores", model=model).click_mark("0:2")
    assert tab.download("Download CSV").count(b"\n") == 145
    tab.press("Save figure")
    assert tab.download("PDF").startswith(b"%PDF")
    tab.page.keyboard.press("Escape")

    tab.click_mark("L0H1:L2H3:V").page.get_by_text("for these prompts only").wait_for()
    tab.settle().press("Save figure")
    assert "induction (8 prompts), resample ablation" in tab.download("SVG").decode()
    assert tab.download("CSV").endswith(f"{model},induction,resample\n".encode())
    tab.page.keyboard.press("Escape")
    tab.press("Ablate each earlier head")
    assert "White is the score with nothing ablated" in tab.text()
    assert (tab.back().path(), tab.choices().get("pair")) == ("/scores", "0:2")
    assert "edge" not in tab.choices()


def test_an_edge_is_pointed_at_verified_and_noted_without_leaving_the_graph(tab, model, small):
    edges = sorted(tab.open("graph", model=model, edges=6).edges())
    assert [edge in tab.tooltip(edge) for edge in edges] == [True] * 6
    expected = circuits.verify(small("llama"), edges[0])

    assert "Untested" in tab.click_mark(edges[0]).inspector()
    tab.page.get_by_role("button", name="Verify", exact=True).click()
    assert expected.reason[:38] in tab.settle().inspector() and tab.path() == "/graph"
    tab.mark("Before").wait_for(state="attached")

    tab.page.get_by_label("Note", exact=True).fill("typed, and no Enter")
    assert tab.saved().edges[edges[0].split(":")]["note"] == "typed, and no Enter"
    tab.press("Save figure")
    figure = tab.download("SVG").decode()
    assert "induction (8 prompts), resample ablation" in figure and 'opacity="0.55"' not in figure
    assert tab.page.locator('.stVegaLiteChart path[opacity="0.55"]').count() == 1


def test_a_head_shows_its_attention_takes_a_name_and_narrows_the_graph(tab, model):
    head = min(tab.open("graph", model=model, edges=20).edges()).split(":")[0]
    assert "Its attention on the first prompt" in tab.click_mark(head).inspector()

    tab.fill("Name", "![x](y) <b>mine</b>").press("Show only its edges")

    assert all(head in edge.split(":") for edge in tab.edges())
    graph = tab.saved()
    assert (len(graph.edges), graph.nodes[head]["name"]) == (20, "![x](y) <b>mine</b>")


def test_a_large_graph_is_drawn_whole_zoomed_and_searched(tab):
    heads = [(layer, head) for layer in range(8) for head in range(5)]
    pairs = (pair for pair in itertools.combinations(heads, 2) if pair[0][0] < pair[1][0])
    keys = [("L{}H{}".format(*w), "L{}H{}".format(*r), kind) for w, r in pairs for kind in "QK"]
    graph = new_graph({}, [(key, {"score": 1 / (1 + n)}) for n, key in enumerate(keys)])
    tab.open("graph").upload("large.json", graph_bytes(graph))
    assert len(tab.edges()) == 1400
    tab.press("Save figure")
    assert tab.download("CSV").count(b"\n") == 1401
    tab.page.keyboard.press("Escape")

    def spacing():
        return tab.mark("L4H2").bounding_box()["x"] - tab.mark("L3H2").bounding_box()["x"]

    tab.mark("L3H2").hover(force=True)
    before = spacing()
    tab.page.mouse.wheel(0, -600)
    assert tab.comes_true(lambda: spacing() > 1.4 * before)
    assert "L3H2" in tab.click_mark("L3H2").inspector() and spacing() > 1.4 * before

    assert "L6H4 → L7H4, K" in tab.fill("Find and pin", "6.4:7.4:k").inspector()
    assert tab.choices()["pins"] == "L6H4:L7H4:K"
    assert "has no L9H9" in tab.fill("Find and pin", "L9H9").errors()[0]


def test_a_point_of_the_trust_scatter_opens_its_edge(tab, model):
    tab.open("trust", model=model).press("Ablate every edge and compare")
    assert "best tells those from the rest" in tab.text()
    tab.click_mark("L0H0:L1H0:V").page.get_by_text("for these prompts only").wait_for()
    assert re.fullmatch(r"L\dH\d:L\dH\d:[QKV]", tab.choices()["edge"])


def test_a_saved_graph_opens_without_its_model_and_a_corrected_one_asks(tab, model):
    content = (ROOT / "tests/fixtures/graph-v1.json").read_bytes()
    assert EDGE in tab.open("graph").upload("v1.json", content).edges()

    assert "not valid JSON" in tab.upload("cut.json", content[:-40]).errors()[0]
    assert "In use: v1.json" in tab.text() and tab.download("Download JSON") == content

    tab.upload("v2.json", content.replace(b"copier", b"induction head"))
    assert "disagrees" in tab.text()
    assert tab.press("Take the file's").saved().nodes["L5H1"]["name"] == "induction head"

    tab.follow("Model and study").fill("Any other hub name", model).follow("Draw the graph")
    assert "v2.json" not in tab.text() and tab.errors() == [] and len(tab.edges()) > 2
