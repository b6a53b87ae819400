"""Start-up and redraw times: `python -m benchmarks.responsiveness [MODEL]`. Needs Chromium."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

import circuits
from benchmarks.measuring import seconds
from tests.support.dashboard import CHROMIUM_FLAGS, EDGE_NAMES, Tab, serve

_DRAWN = f"{EDGE_NAMES}.length"
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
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


if __name__ == "__main__":
    if len(sys.argv) == 1:
        start_up()
    dashboard(sys.argv[1] if len(sys.argv) > 1 else "gpt2")
