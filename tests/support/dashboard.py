"""A real dashboard server on loopback, and a Chromium tab that uses it as a person would."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlparse

from streamlit.components.v2 import manifest_scanner
from streamlit.testing.v1 import AppTest

from circuits.dashboard.frame import PLACES, script
from circuits.dashboard.job_queue import JOBS
from circuits.graph.verbs import graph_from_bytes
from circuits.study import catalogue

PAGES = {name: label for pages in PLACES.values() for name, label in pages.items()}
ROOT = Path(__file__).parents[2]
PATIENCE_MS = 60_000
CHROMIUM_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-quic"),
    "--disable-gpu",  # or else one is emulated, at several times the cost
]
DEEP_LINK_404S = ("_stcore/health", "_stcore/host-config")
# Or else each page that is run without a browser reads every installed package's metadata.
manifest_scanner.scan_component_manifests = lru_cache(manifest_scanner.scan_component_manifests)


@contextmanager
def serve(
    log, command=(sys.executable, "-m", "streamlit", "run", "app.py"), folder=ROOT, cache=None
):
    """Yields the server's address. What it prints goes to the file `log`."""
    settings = os.environ | ({} if cache is None else {"CIRCUITS_CACHE": str(cache)})
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--server.port", str(port), "--server.headless", "true"]
    with Path(log).open("w") as output:
        server = subprocess.Popen(
            [*command, *flags], cwd=folder, env=settings, stdout=output, stderr=output
        )
    try:
        for _ in range(600):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None, Path(log).read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


class Page:
    """A page run without a browser, in this process. It gets a new study unless given one."""

    def __init__(self, name, **choices):
        self.study = catalogue.find(choices.get("study")) or catalogue.create("test")
        self.choices = choices = choices | {"study": self.study.id}
        self.app = AppTest.from_file(ROOT / "app.py", default_timeout=120)
        self.app.switch_page(script(name)).query_params.update(
            {n: str(v) for n, v in choices.items()}
        )
        self.run()

    def run(self):
        """Until no job is left, as a browser's polling would."""
        for _ in range(20):
            awaited = JOBS.active()
            self.app.run()
            assert not self.app.exception, self.app.exception[0].stack_trace
            if not awaited and not JOBS.active() and not self.app.get("progress"):
                return self
            assert all(job.finished.wait(120) for job in JOBS.active())
        raise AssertionError("The page keeps starting jobs.")

    def press(self, label):
        """The button with this label, or else the first whose label starts with it."""
        found = [button for button in self.app.button if button.label.startswith(label)]
        assert found, self.buttons()
        min(found, key=lambda button: button.label != label).click()
        return self.run()

    def set(self, key, value):
        self.app.get_by_key(key).set_value(value)
        return self.run()

    def said(self, *kinds):
        """The text of these elements: `page.said("error", "info")`."""
        return " ".join(str(each.value) for kind in kinds for each in getattr(self.app, kind))

    def download(self, name):
        """The bytes of the file whose name ends so."""
        return self.app.session_state["_downloads"][name]()

    def buttons(self):
        return [button.label for button in self.app.main.button]


class Tab:
    spare = []  # the pages of closed tabs, whose processes have the scripts compiled

    def __init__(self, browser, url, height=1000, theme="light", width=1280, study=None):
        """Its links name `study`, so that tests on one server do not see each other's work."""
        self.url, self.console, self.study = url, [], study
        self.page = Tab.spare.pop() if Tab.spare else browser.new_page()
        self.page.set_viewport_size({"width": width, "height": height})
        self.page.emulate_media(color_scheme=theme)
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("console", self._heard)
        self.page.on("pageerror", self._failed)

    def _failed(self, error):
        self.console.append(str(error))

    def _heard(self, message):
        if message.type == "error" and not message.location.get("url", "").endswith(DEEP_LINK_404S):
            self.console.append(f"{message.text} {message.location.get('url')}")

    def open(self, name="", **choices):
        """`tab.open("verify", model=folder, edge="L0H0:L1H0:K")`"""
        choices = ({"study": self.study.id} if self.study else {}) | choices
        self.page.goto(f"{self.url}/{name}?{urlencode(choices)}")
        self.page.locator("h1").wait_for()
        return self.settle()

    def settle(self, jobs=True):
        """Waits until the script has finished and not started again, nor waits for any job."""
        self.page.evaluate(_SETTLED, [jobs, PATIENCE_MS])
        assert not self.page.locator('[data-testid="stException"]').all_inner_texts()
        return self

    def comes_true(self, condition, seconds=20):
        """Waits for what `settle` cannot see, such as a zoom or a file. Says whether it came."""
        end = time.monotonic() + seconds
        while not condition() and time.monotonic() < end:
            self.page.wait_for_timeout(50)
        return bool(condition())

    def press(self, label, jobs=True):
        self.page.get_by_role("button", name=label).first.click()
        return self.settle(jobs)

    def reload(self):
        self.page.reload()
        self.page.locator("h1").wait_for()
        return self.settle()

    def back(self):
        self.page.evaluate("history.back()")
        return self.settle()

    def upload(self, name, content, index=0):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        with self.page.expect_response(lambda response: "upload_file" in response.url):
            self.page.locator("input[type=file]").nth(index).set_input_files(file)
        return self.settle()

    def write(self, label, text):
        """Replaces the text of a text area."""
        box = self.page.get_by_label(label)
        box.fill(text)
        box.press("Control+Enter")
        return self.settle()

    def choices(self):
        return dict(parse_qsl(urlparse(self.page.url).query))

    def path(self):
        return urlparse(self.page.url).path

    def edges(self):
        """The names of those that are drawn."""
        self.page.locator(".stVegaLiteChart svg").first.wait_for()
        return set(self.page.evaluate(EDGE_NAMES))

    def saved(self, label="Download JSON"):
        """The downloaded graph."""
        return graph_from_bytes("download", self.download(label))

    def inspector(self):
        return self.page.locator('[class*="st-key-inspector"]').inner_text()

    def study_box(self):
        return self.page.locator(".st-key-study_box").inner_text()

    def sidebar(self):
        return self.page.get_by_test_id("stSidebar").inner_text()

    def follow(self, label):
        """A link on this page; or else a page of another place, by way of the sidebar."""
        link = self.page.get_by_role("link", name=re.compile(f"(^| ){label}$"))
        if not link.count():
            self.follow(next(place for place, pages in PLACES.items() if label in pages.values()))
        link.first.click()
        return self.settle()

    def fill(self, label, text):
        """Types into a text box, a number box or a select box, and presses Enter."""
        box = self.page.locator(f'input[aria-label*="{label}"]:visible').last
        box.click()
        box.fill(text)
        self.page.wait_for_timeout(200)
        box.press("Enter")
        return self.settle()

    def pick(self, label):
        """One of a row of pills."""
        self.page.get_by_test_id("stButtonGroup").get_by_text(label, exact=True).click()
        return self.settle()

    def mark(self, name):
        return self.page.locator(f':is(path, line)[aria-label="{name}"]').first

    def point_of(self, name):
        """A point of the chart, scrolled into view, where this mark is the topmost."""
        mark = self.mark(name)
        mark.wait_for(state="attached")
        mark.evaluate("mark => mark.scrollIntoView({block: 'center'})")
        return mark.evaluate(_CLICKABLE_POINT)

    def click_mark(self, name):
        self.page.mouse.click(*self.point_of(name))
        return self.settle()

    def tooltip(self, name):
        """What pointing at the mark itself shows."""
        self.page.mouse.move(*self.mark(name).evaluate(_CLICKABLE_POINT), steps=2)
        return self.page.locator("#vg-tooltip-element.visible").inner_text()

    def close(self):
        self.page.remove_listener("console", self._heard)
        self.page.remove_listener("pageerror", self._failed)
        self.page.goto(f"{self.url}/_stcore/health")  # ends its session
        Tab.spare.append(self.page)
        assert self.console == []

    def download(self, label):
        with self.page.expect_download() as started:
            self.page.get_by_role("button", name=label).first.click()
        return Path(started.value.path()).read_bytes()

    def text(self):
        return self.page.locator('[data-testid="stMain"]').inner_text()

    def errors(self):
        return self.page.locator('[data-testid="stAlertContentError"]').all_inner_texts()

    def screenshot(self, path):
        """Shows as much of the page as the tab is high."""
        self.page.screenshot(path=path)


EDGE_NAMES = """[...document.querySelectorAll(".stVegaLiteChart :is(path, line)[aria-label]")]
    .map(mark => mark.getAttribute("aria-label"))
    .filter(name => /^[\\w ]+:[\\w ]+:(Q|K|V|in)$/.test(name))"""

_SETTLED = """async ([jobs, patience]) => {
    const busy = () =>
        !document.querySelector('[data-test-script-state="notRunning"]')
        || document.querySelector('[data-testid="stSkeleton"]')
        || (jobs && document.querySelector('[class*="st-key-awaited_"]'));
    const start = performance.now();
    for (let quiet = 0; quiet < 12; quiet = busy() ? 0 : quiet + 1) {
        if (performance.now() - start > patience) throw Error("The page did not settle.");
        await new Promise(resolve => setTimeout(resolve, 25));
    }
}"""

_CLICKABLE_POINT = """mark => {
    const box = mark.getBoundingClientRect();
    const points = [[box.x + box.width / 2, box.y + box.height / 2]];
    for (let share = 0.5; share < 1.5; share += 0.02) {
        const along = mark.getPointAtLength(mark.getTotalLength() * (share % 1));
        const point = along.matrixTransform(mark.getScreenCTM());
        points.push([Math.round(point.x), Math.round(point.y)]);
    }
    const filled = (mark.getAttribute("fill") ?? "none") !== "none";
    if (filled) points.splice(1, 0, [box.x + 4, box.y + box.height / 2]);
    const id = element => element?.__data__?.datum?.id;
    const hits = point => id(document.elementFromPoint(...point)) === id(mark);
    return points.slice(filled ? 0 : 1).find(hits) || points[0];
}"""
