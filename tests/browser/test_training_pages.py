import pytest

from circuits.training.recipe import Recipe

pytestmark = pytest.mark.browser


def train_until(tab, button, checkpoint):
    """The run is far too long to end by itself."""
    main = tab.page.get_by_test_id("stMain")
    main.get_by_role("button", name=button).click()
    main.get_by_text("on a batch").first.wait_for()  # the live chart's legend
    tab.comes_true(checkpoint.exists, seconds=60)
    main.get_by_role("button", name="Stop").click()
    return int(tab.settle().text().split("Resume from step ")[1].split()[0].replace(",", ""))


def test_a_run_is_watched_stopped_resumed_and_opened(tab, tmp_path):
    tab.open("train", train_width=16, train_steps=9000, train_folder=tmp_path)
    stopped = train_until(tab, "Train", tmp_path / "step-40")
    later = min(step for step in Recipe(steps=9000).checkpoint_steps if step > stopped)
    assert train_until(tab, "Resume", tmp_path / f"step-{later}") >= later > stopped > 0

    tab.press("Use as the current model")
    assert "Resume from step" in tab.text() and "model=" in tab.page.url
    tab.fill("Seed", "1").press("Train")
    assert "holds another run" in tab.errors()[0]


def test_the_toys_timeline_is_stepped_through_and_a_checkpoint_opened(tab, toy_cache):
    tab.open("timeline", timeline_most=6).press("Build the timeline")
    assert "Induction forms between" in tab.text()
    edge = tab.text().split("induction edge is ")[1].split(".")[0]
    reader = edge.split(":")[1]
    place = tab.mark(reader).get_attribute("d")

    tab.click_mark(edge)
    assert "timeline_edge=L0" in tab.page.url and "Induction forms between" in tab.text()
    tab.page.get_by_role("slider").first.press("ArrowLeft")
    tab.settle().press("Use as the current model")

    assert tab.mark(reader).get_attribute("d") == place
    assert "toy@768 is the current model" in " ".join(tab.text().split())
    assert "baseline" in tab.follow("See its scores").text()
