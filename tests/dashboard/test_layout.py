"""A page's parts keep their places from one run to the next.

The browser knows a container by its place. One that moves is built anew, so the box that is being
typed in loses the cursor, and an open menu closes.
"""

import shutil
from types import SimpleNamespace

import pytest
from streamlit import runtime
from streamlit.testing.v1.element_tree import Block

from circuits.dashboard import jobs, tabs
from tests.support.dashboard import PAGES, Page


def places(block, path=()):
    for index, child in block.children.items():
        if isinstance(child, Block):
            yield (*path, index), child.type
            yield from places(child, (*path, index))


@pytest.mark.parametrize("name", PAGES)
def test_no_container_moves_once_results_are_remembered(name, small_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(jobs._PATIENCE, False, 120)  # so the first run sees its jobs end
    model = shutil.copytree(small_folder("gpt2"), tmp_path / "never loaded")

    page = Page(name, model=model, edge="L0H1:L2H3:V", head="L1H0", prompts_induction=2)
    first = list(places(page.app.main))

    assert first and list(places(page.run().app.main)) == first


def test_streamlit_has_the_private_names_that_tabs_use_and_a_page_opens_without_them(monkeypatch):
    context = runtime.scriptrunner.ScriptRunContext
    assert {"is_history_navigation", "session_id"} <= {*dir(context), *context.__annotations__}
    assert runtime.Runtime.is_active_session and runtime.scriptrunner.get_script_run_ctx

    monkeypatch.setattr(tabs, "runtime", SimpleNamespace(scriptrunner=None, exists=lambda: False))
    assert Page("task").app.title[0].value == "Task" and not tabs.is_open("another")


def test_the_sidebars_choices_are_sent_only_when_the_browser_lacks_them(small_folder):
    """Sent again, they would undo a change that the user made while the page was running."""
    page = Page("task", model=small_folder("gpt2"), prompts_induction=2, ablation="zero")

    def sent():
        return [box.proto.set_value for box in page.app.sidebar.selectbox]

    page.run()
    assert sent() == [False, False]
    page.app.get_by_key("task_in_page").set_value("text").run()
    assert sent() == [True, False] and page.app.sidebar.selectbox[0].value == "text"
