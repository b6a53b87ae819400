"""The main job as a user does it: model, scores, graph, a click, a verdict, a download."""

import json
import re
from urllib.parse import parse_qs, urlparse

import pytest

import circuits
from circuits.dashboard.frame import PAGES
from tests.support.dashboard import ROOT, Tab, serve

pytestmark = pytest.mark.browser
EDGE = "L4H11:L5H1:K"


@pytest.fixture
def model(small_folder):
    return str(small_folder("llama"))


def choices(tab):
    return {name: values[0] for name, values in parse_qs(urlparse(tab.page.url).query).items()}


def saved_edges(tab):
    edges = json.loads(tab.download("Download JSON"))["edges"]
    return {f"{edge['source']}:{edge['target']}:{edge['key']}": edge for edge in edges}


def upload(tab, content):
    file = {"name": "graph.json", "mimeType": "application/json", "buffer": content}
    tab.page.locator('input[type="file"]').set_input_files(file)
    tab.page.wait_for_timeout(700)
    return tab.settle()


@pytest.mark.real
def test_from_gpt2_to_a_confirmed_edge_in_a_file(tab):
    tab.open().page.get_by_role("button", name="gpt2", exact=True).click()
    assert "12 layers of 12 heads" in tab.settle().text()
    assert "baseline, 0.0361" in tab.follow("See its scores").text()
    tab.follow("Draw the graph").click_mark(EDGE)
    tab.page.get_by_text("Confirmed.").wait_for()

    tab.settle().follow("Back to the graph")
    tab.page.reload()
    tab.mark(EDGE).wait_for(state="attached")
    tab.settle().fill("Select by", "Threshold").fill("Select by", "Standing out")

    (verification,) = saved_edges(tab)[EDGE]["verifications"]
    assert (verification["verdict"], verification["task"]) == ("confirmed", "induction")
    assert verification["effect"] == pytest.approx(-0.9, abs=0.1)
    assert choices(tab).items() >= {"model": "openai-community/gpt2", "edge": EDGE}.items()


def test_scores_open_from_layers_to_heads_to_an_edge(tab, model):
    tab.open("scores", model=model).click_mark("0:2")
    assert tab.download("Download CSV").count(b"\n") == 145
    tab.press("Save figure")
    assert tab.download("PDF").startswith(b"%PDF")
    tab.page.keyboard.press("Escape")

    tab.click_mark("L0H1:L2H3:V").page.get_by_text("for these prompts only").wait_for()
    tab.settle().press("Ablate each earlier head")
    assert "White is the score with nothing ablated" in tab.text()


def test_a_graph_is_focused_named_and_verified(tab, model, small):
    graph = circuits.build_graph(circuits.score(small("llama")), standout=6)
    head = next(iter(graph))
    tab.open("graph", model=model, edges=6).click_mark(head)
    assert f"What feeds {head}" in tab.text()
    tab.press("Show the whole graph").press("Names and notes").fill("Head or edge", head)
    tab.fill("Name", "![x](y) <b>mine</b>").page.keyboard.press("Escape")

    tab.press("Verify all drawn edges")

    saved = json.loads(tab.download("Download JSON"))
    assert {"id": head, "name": "![x](y) <b>mine</b>"}.items() <= saved["nodes"][0].items()
    assert len(saved["edges"]) >= 6
    assert all(edge["verifications"][-1]["exact"] for edge in saved["edges"])


def test_a_graph_of_effects_and_the_python_that_reproduces_it(tab, model, tmp_path, monkeypatch):
    tab.open("graph", model=model, source="effects", edges=30).press("Ablate every edge")
    saved = saved_edges(tab)
    tab.page.get_by_text("Reproduce in Python").click()
    monkeypatch.chdir(tmp_path)

    exec(tab.page.locator("pre code").last.text_content(), {})

    again = circuits.load_graph("graph.json")
    assert {":".join(key): again.edges[key]["effect"] for key in again.edges} == {
        name: edge["effect"] for name, edge in saved.items()
    }
    assert {edge["exact"] for edge in saved.values()} == {True, False}


def test_a_point_of_the_trust_scatter_opens_its_edge(tab, model):
    tab.open("trust", model=model).press("Ablate every edge and compare")
    assert "best tells those from the rest" in tab.text()
    tab.click_mark("L0H0:L1H0:V").page.get_by_text("for these prompts only").wait_for()
    assert re.fullmatch(r"L\dH\d:L\dH\d:[QKV]", choices(tab)["edge"])


def test_a_saved_graph_opens_without_its_model_and_a_bad_file_changes_nothing(tab, model):
    content = (ROOT / "tests/fixtures/graph-v1.json").read_bytes()
    upload(tab.open("graph"), content).mark(EDGE).wait_for(state="attached")

    assert "not valid JSON" in upload(tab, content[:-40]).errors()[0]
    assert "newer" in upload(tab, content.replace(b'"version": 1', b'"version": 2')).errors()[0]
    assert tab.download("Download JSON") == content
    assert (
        "other weights" in tab.open("graph", model=model, graph=choices(tab)["graph"]).errors()[0]
    )


def test_a_link_starts_no_download_and_a_mistake_is_a_message(tab, model):
    assert "not on this machine yet" in tab.open("scores", model="lab/absent").text()
    assert "no head L9H9" in tab.open("verify", model=model, edge="L0H0:L9H9:K").errors()[0]
    nonsense = {
        "measure": "x",
        "rule": "threshold",
        "threshold": "nan",
        "last": "-3",
        "focus": "![x](y)",
    }
    assert tab.open("graph", model=model, **nonsense).errors() == []


def test_four_tabs_get_the_numbers_of_one_though_one_leaves(browser, server, model, small):
    tabs = [
        Tab(browser, server).open("verify", model=model, edge=f"L1H{i}:L2H0:V") for i in range(4)
    ]
    for tab in tabs:
        tab.page.get_by_role("button", name="Verify", exact=True).click()
    tabs[0].follow("Scores").follow("Verify an edge")

    for i, tab in enumerate(tabs):
        tab.page.get_by_text(
            circuits.verify(small("llama"), f"L1H{i}:L2H0:V").reason[:38]
        ).wait_for()
        assert tab.settle().console == []
        tab.page.context.close()


def test_every_page_opens_by_link_on_a_fresh_server(browser, model, tmp_path):
    names = [name for section in PAGES.values() for name in section if name != "app.py"]
    assert sorted(names) == sorted(path.stem for path in (ROOT / "pages").glob("*.py"))
    with serve(tmp_path / "log") as url:
        tab = Tab(browser, url, theme="dark")
        for name in reversed(names):
            assert tab.open(name, model=model).errors() == []
            assert urlparse(tab.page.url).path == f"/{name}"
        assert tab.console == []
        tab.page.context.close()
    assert "Traceback" not in (tmp_path / "log").read_text()
