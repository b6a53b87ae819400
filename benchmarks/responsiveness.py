"""Start-up and redraw times: `python -m benchmarks.responsiveness [MODEL]`. Needs Chromium."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

import circuits
from benchmarks.measuring import seconds
from tests.support.dashboard import CHROMIUM_FLAGS, EDGE_NAMES, Tab, serve

_DRAWN = f"{EDGE_NAMES}.length"
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
_INSPECTOR = """document.querySelector('[class*="st-key-inspector"]').innerText"""
_STEP = 0.0001  # of the threshold's slider


def start_up() -> None:
    def timed(*arguments: str) -> float:
        def run() -> None:
            with tempfile.TemporaryDirectory() as empty:
                fresh = os.environ | {"CIRCUITS_CACHE": empty}
                subprocess.run(
                    [sys.executable, *arguments], env=fresh, check=True, capture_output=True
                )

        return seconds(run)

    imports, scores = timed("-c", "import torch, pandas"), timed("-m", "circuits", "scores", "gpt2")
    print(
        f"import torch, pandas: {imports:.2f} s; "
        f"circuits scores gpt2, uncached: {scores:.2f} s, {scores / imports:.2f} times that"
    )
    print(f"circuits --help: {timed('-m', 'circuits', '--help'):.2f} s")


def redraw(tab: Any) -> float:
    """From a key press on the slider until another number of edges has been painted."""
    times = []
    for key in ("ArrowRight", "ArrowLeft") * 5:
        tab.page.get_by_role("slider").focus()
        before, start = tab.page.evaluate(_DRAWN), time.perf_counter()
        tab.page.keyboard.press(key)
        tab.page.wait_for_function(f"![0, {before}].includes({_DRAWN})")
        tab.page.evaluate(_PAINTED)
        times.append(time.perf_counter() - start)
        tab.settle()
    return statistics.median(times)


def figure(tab: Any) -> None:
    """In the saved example: from a click until the inspector has the words that it asked for."""

    def until(words: str, act: Any) -> float:
        start = time.perf_counter()
        act()
        tab.page.wait_for_function(f"{_INSPECTOR}.includes({words!r})")
        return time.perf_counter() - start

    tab.open().press("See a finished example")
    about = tab.saved("Download its graph").graph
    boxes, clicks, tests = [group["id"] for group in about["groups"]][-6:], [], []
    for box in boxes:
        clicks.append(until(f"{box}, at", partial(tab.page.mouse.click, *tab.point_of(box))))
        remove = tab.settle().page.get_by_test_id("stButtonGroup").get_by_text("Remove")
        tests.append(until("a change of", remove.click))
        tab.settle()
    model = circuits.load("gpt2")
    task = circuits.make_task(model, about["task"], n_prompts=about["n_prompts"])
    task = task.take(about["test_rows"])
    one_pass = seconds(lambda: circuits.activations(model, task, [f"MLP{model.arch.n_layers - 1}"]))
    print(
        f"a box's evidence: {statistics.median(clicks):.2f} s; its removal, once the model is "
        f"loaded: {statistics.median(tests[1:]):.2f} s; a forward pass: {one_pass:.2f} s"
    )


def dashboard(model: str) -> None:
    excess = circuits.score(model).frame()["excess"].sort_values(ascending=False).to_numpy()
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder) / "log", cache=Path(folder) / "cache") as url,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        tab, start = Tab(browser, url), time.perf_counter()
        tab.page.goto(url)
        tab.page.get_by_role("button", name="toy").wait_for()
        print(f"first page of a fresh server: {time.perf_counter() - start:.2f} s")
        for count in (60, 2000, 4900):
            # One step up from this threshold drops at least the last of these edges.
            threshold = round(excess[count - 1] // _STEP * _STEP, 4)
            tab.open("graph", model=model, rule="threshold", threshold=threshold)
            if "Compute the scores" in tab.text():
                tab.press("Compute the scores")
            print(f"redraw of {len(tab.edges()):,} edges at a new threshold: {redraw(tab):.2f} s")
        figure(tab)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        start_up()
    dashboard(sys.argv[1] if len(sys.argv) > 1 else "gpt2")
