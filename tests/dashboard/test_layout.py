"""A page's parts keep their places from one run to the next.

The browser knows a container by its place. One that moves is built anew, so the box that is being
typed in loses the cursor, and an open menu closes.
"""

import shutil
import threading

import pytest
from streamlit.testing.v1.element_tree import Block

from circuits.dashboard import frame, jobs, task_editor
from circuits.dashboard.study import catalogue
from circuits.dashboard.study.task_source import TaskSource
from tests.support.dashboard import Page

NAMES = [name for pages in frame.PAGES.values() for name in pages]


def places(block, path=()):
    for index, child in block.children.items():
        if isinstance(child, Block):
            yield (*path, index), child.type
            yield from places(child, (*path, index))


@pytest.mark.parametrize("name", NAMES)
def test_no_container_moves_once_results_are_remembered(name, small_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(jobs._PATIENCE, False, 120)  # so the first run sees its jobs end
    model = shutil.copytree(small_folder("gpt2"), tmp_path / "never loaded")

    page = Page(name, model=model, edge="L0H1:L2H3:V", head="L1H0", prompts_induction=2)
    first = list(places(page.app.main))

    assert first and list(places(page.run().app.main)) == first


def test_a_template_stays_in_view_while_its_file_is_read_again(small_folder, monkeypatch):
    study, read = catalogue.create("test"), threading.Event()
    study.remember({"ablation": "automatic"})
    source = TaskSource("file", b"slow.csv\0city,answer\nRome,I\nOslo,N\n")
    page = Page("task", model=small_folder("gpt2"), study=study.id, **source.choices(study))
    page.set("template_file_0", "{city} is in").set("template_file_0", "")
    (expander,) = (each for each in page.app.expander if "templates" in each.label)
    assert expander.proto.expanded

    monkeypatch.setitem(jobs._PATIENCE, False, 0)
    monkeypatch.setattr(task_editor, "_columns", lambda _: read.wait(60) and ())
    page.app.get_by_key("template_file_0").set_value("So {city}").run()
    waiting, typed = page.app.main.get("progress"), [box.value for box in page.app.text_input]
    read.set()

    assert waiting and "So {city}" in typed
    assert "2 prompts" in page.run().said("caption")
