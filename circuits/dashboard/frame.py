"""What surrounds every page: its title, the sidebar, and the display of a user's mistakes."""

from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from circuits.core.errors import InputError
from circuits.dashboard import address
from circuits.dashboard.text import sentence

PAGES = {
    "Find": {"app.py": "Model", "scores": "Scores", "graph": "Graph"},
    "Test": {"verify": "Verify an edge", "trust": "Trust in the scores"},
    "Explain": {
        "roles": "Head roles",
        "head": "This head",
        "edge": "This edge",
        "output": "Effect on the output",
    },
    "Your task": {"discover": "Discover a circuit", "patching": "Patching", "compare": "Compare"},
    "Training": {"train": "Train a toy", "timeline": "Timeline"},
}

_STYLE = """<style>
.stMainBlockContainer {padding: 2.5rem 2rem; max-width: 1500px}
.stVegaLiteChart {display: block; max-width: 100%; overflow-x: auto}
</style>"""


def script(name: str) -> str:
    return name if name.endswith(".py") else f"pages/{name}.py"


@contextmanager
def page(title: str, purpose: str) -> Iterator[None]:
    """The whole body of a page goes inside. `purpose` says what it answers and what to do next."""
    st.set_page_config(
        page_title=f"{title} · Head Circuits", layout="wide", initial_sidebar_state=240
    )
    st.html(_STYLE)
    address.read_address()
    if destination := st.session_state.pop("_go_to", None):
        st.switch_page(script(destination))
    _sidebar()
    st.title(title, anchor=False)
    st.markdown(purpose)
    with show_errors():
        yield


@contextmanager
def show_errors() -> Iterator[None]:
    """Ends a section at a user's mistake, and shows its message in place of a traceback."""
    try:
        yield
    except InputError as error:
        st.error(sentence(error))


def go_to(name: str) -> None:
    """From a callback: the next run opens this page."""
    st.session_state["_go_to"] = name


def link(name: str, label: str) -> None:
    st.page_link(script(name), label=label, icon=":material/arrow_forward:")


def show_device(description: str) -> None:
    st.session_state["_device_slot"].text(f"on {description}")


def _sidebar() -> None:
    with st.sidebar:
        with st.container(border=True, gap=None):
            st.text((address.get("model") or "No model yet").rstrip("/").rsplit("/", 1)[-1])
            st.session_state["_device_slot"] = st.empty()
            if edge := address.get("edge"):
                st.text(f"edge {edge}")
        for section, pages in PAGES.items():
            with st.container(gap=None):
                st.caption(section)
                for name, label in pages.items():
                    st.page_link(script(name), label=label)
