"""The Task page takes prompts as they are, and offers each remedy where the fault is shown."""

import shutil

import pytest

pytestmark = pytest.mark.browser


def rows(tab):
    """The prompts' table is a canvas, with its visible cells repeated for screen readers."""
    return tab.page.locator('.st-key-task_prompts [role="grid"]')


def test_rows_follow_a_template_as_it_is_typed(tab, model):
    from playwright.sync_api import expect

    assert "12 prompts" in tab.open("task", model=model, task="template").text()
    box = tab.page.get_by_label("Template 3")
    box.press_sequentially("So {ci")
    expect(tab.page.get_by_text("braces that are not a slot")).to_be_visible()
    box.press_sequentially("ty} lies in", delay=60)
    expect(rows(tab)).to_contain_text("So Paris lies in")
    expect(box).to_be_focused()
    assert "18 prompts" in tab.settle().reload().text()
    assert "So {city} lies in" in tab.page.get_by_label("Template 3").input_value()

    for name, words in {"city": "Bern Riga Oslo", "answer": "C L N"}.items():
        tab.page.locator(f".st-key-values_{name} textarea").press("Control+End")
        tab.page.keyboard.type("\n" + words.replace(" ", "\n"))  # with no pause after an Enter
    tab.page.keyboard.press("Control+Enter")
    assert "27 prompts" in tab.settle().text() and tab.errors() == []


def test_a_file_is_mended_step_by_step_and_the_next_starts_afresh(tab, model):
    tab.open("task", model=model, task="file")
    text = "Prompt;Expected;@who\nZoë is;here;Zoë\nAl is;;Al\nBo was;there;Bo\n"
    assert "under Encoding" in tab.upload("mine.csv", text.encode("cp1252")).errors()[0]
    assert "No answers were read" in tab.fill("Encoding", "cp1252").text()
    (error,) = tab.fill("Which column holds the answers?", "expected").errors()
    assert "1 of 3 rows cannot be used" in error and "--" not in error
    assert "Skipped 1 of 3 rows" in tab.press("Go on without them").text()
    assert "who [Z][o]" in tab.text()

    tab.upload("next.csv", "clean,answer\né (,b\n".encode())
    assert tab.errors() == [] and "é (" in rows(tab).text_content()


def test_typing_goes_on_after_the_run_that_loaded_the_model(tab, model, tmp_path):
    from playwright.sync_api import expect

    tab.open("task", model=model)  # so that the next model loads before any progress is drawn
    tab.open("task", model=shutil.copytree(model, tmp_path / "copy"), task="template")
    box = tab.page.get_by_label("Template 3")
    box.press_sequentially("So {city} is in")

    expect(rows(tab)).to_contain_text("So Paris is in")
    expect(box).to_be_focused()
