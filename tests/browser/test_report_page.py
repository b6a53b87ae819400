"""Working in the figure, and losing nothing on the way."""

import json
import random
import re

import pytest

from circuits.reporting.sentences import number

pytestmark = pytest.mark.browser


def saved(tab):
    return json.loads(tab.download("Download its graph"))["graph"]


def check_screen(tab):
    """The figure has the downloaded file's numbers and boxes. Returns that file's record."""
    about = saved(tab)
    figure = tab.page.locator(".st-key-mechanism svg.marks")
    words = f"KL recovered {number(about['drawn']['kl_recovered'])}"
    assert tab.comes_true(lambda: words in figure.text_content()), figure.text_content()
    names = figure.locator("path[aria-label]").evaluate_all("all => all.map(x => x.ariaLabel)")
    assert {x for x in names if re.fullmatch(r"G\d+", x)} == {x["id"] for x in about["groups"]}
    return about


@pytest.mark.real
def test_a_box_of_distilgpt2s_report_is_tested_pinned_renamed_and_dropped(tab):
    choices = {"task": "ioi-abc", "prompts_ioi-abc": 8, "report_steps": 0, "boxes": 4}
    first = check_screen(tab.open("report", model="distilgpt2", **choices).press("Make the report"))
    box = first["groups"][-1]

    assert (
        number(box["removed"]["metric"]["mean"], signed=True)
        in tab.click_mark(box["id"]).inspector()
    )
    change = number(box["removed"]["metric_in_model"]["mean"], signed=True)
    assert f"a change of {change}" in tab.pick("Remove").inspector() and "now: " in tab.inspector()
    tab.press("Pin to the report").fill("Name", "<b>Mine</b>").reload()
    page = tab.download("Download the report").decode()
    assert "&lt;b&gt;Mine" in page and "Your claim" in page

    dropped = check_screen(tab.press("Edit").press("Drop the box"))
    assert len(dropped["groups"]) == len(first["groups"]) - 1 and dropped["own_claims"]
    assert check_screen(tab.press("Undo drop"))["drawn"] == first["drawn"]

    tab.follow("Ablate and steer")
    tab.page.get_by_role("textbox", name="Remove").fill("<b>Mine</b>")  # and no Enter
    assert f"With {box['members'][0]}@{box['at']}" in tab.press("Ablate").text()


def test_a_random_walk_over_two_tabs_loses_nothing_and_shows_what_it_saves(new_tab):
    draw, names = random.Random(0), {}
    tabs = [new_tab().open().press("See a finished example") for _ in range(2)]
    boxes = [group["id"] for group in check_screen(tabs[0])["groups"]]

    def rename(tab):
        names[box] = f"Box {len(names)}" if (box := draw.choice(boxes)) not in names else "Again"
        tab.click_mark(box).fill("Name", names[box])

    def change_mind(tab):
        tab.follow("Training").fill("Ablation", draw.choice(["zero", "mean"])).back().back()

    steps = [rename, rename, rename, change_mind, lambda tab: tab.reload()]
    for step in draw.sample(steps, len(steps)):
        step(tab := draw.choice(tabs))
        named = {group["id"]: group["name"] for group in check_screen(tab)["groups"]}
        assert names.items() <= named.items() and tab.errors() == []
