"""Jobs are seen from every page, stop when told, and stay stopped."""

import shutil

import pytest

pytestmark = pytest.mark.browser


def stop(tab, where):
    tab.page.get_by_test_id(where).get_by_role("button", name="Stop").first.click()


def test_a_stopped_verification_stays_stopped(tab, model):
    tab.open("graph", model=model, prompts_induction=3000, edges=20).press("Verify 20", jobs=False)
    assert "Verifying the graph" in tab.follow("Scores").sidebar()

    stop(tab, "stSidebar")
    tab.page.locator(".st-key-job_list").wait_for(state="detached")
    tab.follow("Graph").page.get_by_role("slider").press("ArrowRight")

    assert "Stopped." in tab.settle().text() and "Verify 21 edges" in tab.text()
    assert "Running" not in tab.reload().sidebar() and "untested" in tab.text()


def test_a_run_stays_in_view_when_its_settings_change(tab, tmp_path):
    tab.open("train", train_width=16, train_steps=9000).press("Train", jobs=False)
    assert "Training a toy for 9,000 steps" in tab.fill("Seed", "1").sidebar()

    tab.press("Show", jobs=False).page.get_by_text("of 9,000").wait_for()
    stop(tab, "stMain")

    assert "Resume from step" in tab.settle().text()


def test_stop_leaves_a_job_to_another_tab_that_waits_for_it(new_tab, small_folder):
    choices = {"model": small_folder("gpt2"), "prompts_induction": 2, "search_steps": 5000}
    one, other = (new_tab().open("discover", **choices) for _ in range(2))
    for tab in (one, other):
        tab.press("Find the circuit", jobs=False)
    other.page.get_by_role("heading", name="Quick answer").wait_for()

    stop(one, "stMain")
    assert "It goes on for another tab" in one.settle().text()
    assert "Learning gates" in other.text()

    stop(other, "stMain")
    assert "Stopped." in other.settle().text() and "Quick answer" in other.text()
    assert "Running" not in one.reload().sidebar()


def test_a_half_typed_note_outlasts_the_job_that_loads_the_model(tab, model, tmp_path):
    from playwright.sync_api import expect

    fresh = shutil.copytree(model, tmp_path / "copy")
    tab.open("graph", model=fresh, prompts_induction=2, edges=20, edge="L0H1:L2H3:V")
    note = tab.page.get_by_label("Note", exact=True)
    note.press_sequentially("Half a")

    tab.page.get_by_role("button", name="Verify 20").dispatch_event("click")  # the cursor stays
    tab.page.get_by_text("Size of effect").wait_for()

    tab.settle()
    expect(note).to_have_value("Half a")
    expect(note).to_be_focused()


def test_a_menu_that_is_opened_after_several_runs_has_its_choices(tab, model):
    tab.open("verify", model=model, edge="L0H1:L2H3:V", min_effect=0.5, ablation="zero")
    tab.fill("Ablation", "mean").fill("Ablation", "zero").press("Cut-offs")

    assert tab.page.get_by_label("least size of the effect").input_value() == "0.5"
    assert tab.press("Cut-offs").press("Verify").choices()["min_effect"] == "0.5"
