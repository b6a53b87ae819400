"""The study holds together through changes of mind, reloads, Back, two tabs and a restart."""

import pytest

import circuits
from tests.support.dashboard import PAGES, ROOT, Tab, serve

pytestmark = pytest.mark.browser


def effects(tab):
    """Those in the tooltips of the edges drawn."""
    read = "mark => +mark.__data__.datum.effect"
    return {name: tab.mark(name).evaluate(read) for name in tab.edges()}


def test_experiments_a_then_b_then_a_each_show_their_own_verdicts(tab, model, small):
    graph, expected = circuits.build_graph(circuits.score(small("llama")), standout=8), {}
    for ablation in ("resample", "zero"):
        verified = circuits.verify_graph(small("llama"), graph, ablation=ablation, exact=0)
        records = verified.edges(keys=True, data="verifications")
        expected[ablation] = {":".join(key): found[-1]["effect"] for *key, found in records}

    def check(ablation):
        assert effects(tab) == pytest.approx(expected[ablation], rel=2e-3, abs=1e-5)
        title = " ".join(tab.page.locator(".role-title-text tspan").all_text_contents())
        whole = title or tab.page.locator(".role-title-text").text_content()  # it may be wrapped
        assert f"induction (8 prompts), {ablation} ablation" in whole

    tab.open("graph", model=model, edges=8, weak=True, missed=False).press("Verify 8 edges")
    check("resample")
    assert "untested" in tab.fill("Ablation", "zero").text()
    tab.press("Verify 8 edges")
    check("zero")
    tab.page.get_by_test_id("stButtonGroup").get_by_text("resample ablation").click()
    tab.settle()
    check("resample")
    assert tab.choices()["ablation"] == "resample"
    tab.back()
    check("zero")


def test_a_long_text_outlives_a_reload_and_then_a_move(tab, small_folder):
    text = "A long text. " * 45
    tab.open("head", model=small_folder("gpt2"), text_source="typed").write("Your text", text)

    tab.reload().follow("Effect on the output")

    assert tab.page.get_by_label("Your text").input_value() == text


def test_back_undoes_one_choice_or_one_move_at_a_time(tab, model):
    tab.open("scores", model=model)
    steps = [
        lambda: tab.fill("Measure", "tight"),
        lambda: tab.follow("Verify an edge"),
        lambda: tab.fill("Edge (writer", "L0H1:L2H3:V"),
        lambda: tab.fill("Ablation", "zero"),
        lambda: tab.follow("Explain"),
        lambda: tab.follow("This edge"),
        lambda: tab.press("Explain the writer"),
    ]
    places = []
    for step in steps:
        places.append((tab.page.url, tab.page.locator("h1").inner_text(), tab.study_box()))
        step()
    last = tab.page.url

    for place in reversed(places):
        assert (tab.back().page.url, tab.page.locator("h1").inner_text(), tab.study_box()) == place
    tab.page.evaluate(f"history.go({len(steps)})")
    assert tab.settle().page.url == last and "head L0H1" in tab.sidebar()


def test_a_head_that_the_model_lacks_has_a_way_on_and_does_not_follow(tab, model):
    assert "no head L11H3" in tab.open("head", model=model, head="L11H3").errors()[0]
    assert tab.page.get_by_label("Head", exact=True).is_visible()
    assert tab.follow("Graph").errors() == [] and "head" not in tab.choices()


def test_two_tabs_keep_their_own_choices_and_share_their_findings(new_tab, model, small):
    edge = "L0H1:L2H3:V"
    tabs = {
        how: new_tab().open("verify", model=model, edge=edge, ablation=how)
        for how in ("zero", "mean")
    }
    for tab in tabs.values():
        tab.page.get_by_role("button", name="Verify", exact=True).click()

    for how, tab in tabs.items():
        assert (
            circuits.verify(small("llama"), edge, ablation=how).reason[:38] in tab.settle().text()
        )
    one = tabs["zero"].follow("Back to the graph")
    assert one.choices()["ablation"] == "zero"
    assert "on induction (8 prompts), mean ablation" in one.inspector()


def test_a_study_outlives_a_restart_and_comes_back_from_its_file(browser, tab, model, tmp_path):
    tab.open("task", model=model, task="typed", search_steps=0, edge="L0H1:L2H3:V")
    tab.write("Prompts, one a line", "first prompt\nsecond prompt\nthird one\nfourth one")
    tab.follow("Verify an edge").press("Verify")
    verdict = tab.page.get_by_text("for these prompts only").inner_text()
    tab.follow("Discover a circuit").press("Find the circuit").fill("Remove edges", "embed:MLP0:in")
    tab.page.keyboard.press("Escape")
    circuit = tab.download("Download JSON")

    with serve(tmp_path / "log") as url:  # a new process, which has only the disk to go on
        restarted = Tab(browser, url)
        assert verdict in restarted.open("verify").text()
        assert restarted.follow("Discover a circuit").download("Download JSON") == circuit
        restarted.close()
    assert "Traceback" not in (tmp_path / "log").read_text()

    file = tab.follow("Model and study").download("Download the study")
    tab.press("Delete it").press("Delete for good")
    assert not tab.study.folder.path.exists() and "first prompt" not in tab.study_box()
    tab.page.get_by_text("Open a study from a file").click()
    assert verdict in tab.upload("mine.study", file).follow("Verify an edge").text()


def test_every_page_opens_from_the_sidebar_in_a_narrow_dark_window(new_tab, model):
    pages = {name: label for name, label in PAGES.items() if name != "app.py"}
    assert sorted(pages) == sorted(path.stem for path in (ROOT / "pages").glob("*.py"))
    tab = new_tab(theme="dark", width=1024).open(model=model)
    for name, label in pages.items():
        assert (tab.follow(label).errors(), tab.path()) == ([], f"/{name}")
