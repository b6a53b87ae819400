import json

import pytest

import circuits
from circuits.graph.build import new_graph
from circuits.graph.files import graph_bytes

pytestmark = pytest.mark.browser

SHARED, OURS = ("L0H0", "L1H1", "K"), ("L0H1", "L1H1", "Q")
THEIRS = {
    "cfg": {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False},
    "nodes": {},
    "edges": {
        "a0.h0->a1.h1<k>": {"score": 2.0, "in_graph": True},
        "a1.h1->logits": {"score": 1.0, "in_graph": True},
    },
}


def test_two_files_are_drawn_together_and_outlive_a_change_of_model(tab, small_folder):
    ours = new_graph({}, [(SHARED, {"score": 0.1}), (OURS, {"score": 0.2})])
    tab.open("compare")
    tab.upload("ours.json", graph_bytes(ours))
    tab.upload("theirs.json", json.dumps(THEIRS).encode(), 1)
    names = "L0H0:L1H1:K", "L0H1:L1H1:Q", "L1H1:logits:in"
    assert len({tab.mark(name).get_attribute("stroke") for name in names}) == 3
    assert "only in theirs.json" in tab.text()

    tab.upload("broken.json", b"{", 1)
    assert "not valid JSON" in tab.errors()[0]
    assert "In use: theirs.json" in tab.text()

    tab.follow("Model and study").fill("Any other hub name", str(small_folder("gpt2")))
    assert tab.follow("Compare").reload().download("Download CSV").decode().count("\n") == 4
    tab.page.get_by_role("button", name="Remove").last.click()
    assert "theirs.json" not in tab.settle().text() and "In use: ours.json" in tab.text()


def test_the_html_export_works_offline_and_keeps_text_as_text(tab, tmp_path):
    graph = new_graph({}, [(SHARED, {"score": 0.1})])
    graph.nodes["L0H0"]["note"] = note = "</script><b id=bold>x</b>"
    circuits.export_graph(graph, tmp_path / "graph.html")
    requests = []
    tab.page.on("request", lambda request: requests.append(request.url))

    tab.page.goto((tmp_path / "graph.html").as_uri())
    box = tab.mark("L0H0")
    box.hover(force=True)

    assert note in tab.page.locator("#vg-tooltip-element").inner_text()
    assert (tab.page.locator("#bold").count(), len(requests)) == (0, 1)
    before = box.bounding_box()
    tab.page.mouse.move(440, before["y"])
    tab.page.mouse.wheel(0, -200)
    assert tab.comes_true(lambda: box.bounding_box() != before)
