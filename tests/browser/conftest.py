import shutil

import pytest

from tests.support.dashboard import CHROMIUM_FLAGS, Tab, serve


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="session")
def server(browser, private_cache, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(log) as url:
        yield url
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def tab(browser, server):
    """A fresh tab, whose console must stay free of errors."""
    tab = Tab(browser, server)
    yield tab
    tab.page.context.close()
    assert tab.console == []
