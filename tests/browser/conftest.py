import shutil

import pytest

from circuits.study import catalogue
from tests.support.dashboard import CHROMIUM_FLAGS, Tab, serve

# Without a GPU, a spinner keeps a core busy.
_NO_ANIMATION = """{
    const still = new CSSStyleSheet();
    still.replaceSync(`*, ::before, ::after {
        animation-duration: 0s !important; transition-duration: 0s !important
    }`);
    document.adoptedStyleSheets.push(still);
}"""


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # One profile on disk for all tabs, so that the page's scripts are compiled once.
        context = playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"), executable_path=path, args=CHROMIUM_FLAGS
        )
        context.add_init_script(_NO_ANIMATION)
        yield context
        context.close()


@pytest.fixture(scope="session")
def server(browser, private_cache, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(log) as url:
        yield url
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def new_tab(browser, server):
    """Opens tabs on one new study. Their consoles must stay free of errors."""
    study, tabs = catalogue.create("Test"), []
    study.remember({"ablation": "automatic"})  # any change puts it where the server finds it

    def new(**look):
        tabs.append(Tab(browser, server, study=study, **look))
        return tabs[-1]

    yield new
    for tab in tabs:
        tab.close()


@pytest.fixture
def tab(new_tab):
    return new_tab()


@pytest.fixture
def model(small_folder):
    return str(small_folder("llama"))
