import json

import pytest

pytestmark = pytest.mark.browser


def figures(tab):
    tab.page.locator('[data-testid="stMetricValue"]').first.wait_for()
    values = tab.page.locator('[data-testid="stMetricValue"]').all_inner_texts()
    return [float(value) for value in values[:3]]


def test_a_circuit_is_found_edited_folded_and_downloaded(tab, small_folder):
    choices = {"prompts_induction": 4, "search_steps": 4}
    tab.open("discover", model=small_folder("llama"), **choices).press("Find the circuit")
    edges, recovered, faithfulness = figures(tab)
    found = json.loads(tab.download("Download JSON"))
    assert len(found["edges"]) == edges and recovered >= 0.8
    assert found["graph"]["faithfulness"] == pytest.approx(faithfulness, abs=1e-3)

    tab.fill("Remove edges", "embed:MLP0:in")
    edited = figures(tab)
    assert edited[0] == edges - 1 and edited[1] < recovered and edited[2] != faithfulness
    size = tab.choices()["size"]
    assert figures(tab.back()) == [edges, recovered, faithfulness]
    tab.page.go_forward()
    assert figures(tab.settle().reload()) == edited
    assert figures(tab.fill("Size", "3 edges"))[0] <= 3
    assert figures(tab.fill("Size", f"{size} edges")) == edited

    tab.page.get_by_text("Heads by layer").click()
    tab.settle().mark("Layer 1").wait_for(state="attached")
    assert len(json.loads(tab.download("Download JSON"))["edges"]) == edges - 1
    tab.fill("Add edges", "MLP2:L0H0:K")
    assert "cannot read" in tab.errors()[0]


def test_patching_by_head_and_by_an_edges_positions(tab, small_folder):
    tab.open("patching", model=small_folder("llama"), site="head").press("Run the patches")
    tab.mark("L2H3").wait_for(state="attached")
    assert "Each head's output" in tab.text()
    tab.page.get_by_text("One edge", exact=True).click()
    tab.settle().fill("Edge", "L0H1:L1H2:K").press("Run the patches")
    assert "Below 0 the part helps there" in tab.text()
    tab.fill("Edge", "L0H1:L9H2:K").press("Run the patches")
    assert "has no head L9H2" in tab.errors()[0]
