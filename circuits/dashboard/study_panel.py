"""The first page's list of studies: naming, downloading, opening and deleting one."""

from functools import partial
from typing import Any

import streamlit as st

from circuits.dashboard import address, frame, transfers
from circuits.dashboard.text import literal, sentence
from circuits.dashboard.transfers import offer_upload
from circuits.study import catalogue, contents, task_source
from circuits.study.study import Study

EXAMPLE = "Saved example: GPT-2 on IOI"
_PAGES = {
    "task": "task",
    "report": "report",
    "circuit": "discover",
    "graph": "graph",
    "vector": "ablate",
}
_PENDING = "_study_file"  # an opened file that waits for the user's answer


def show_studies() -> None:
    study, others = address.study(), catalogue.studies()
    st.caption(
        "The study holds your tasks, reports, circuits, vectors, verdicts and notes, on every "
        "model. It is saved as it changes."
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        named = address.show_value("study_name", study.name, lambda name: _rename(study, name))
        st.text_input("Its name", max_chars=80, width=240, **named)
        if len(others) > 1:
            _pick_study(study, others)
        name = f"{transfers.slug(study.name) or 'study'}.study"
        transfers.offer_download(
            "Download the study",
            lambda: _study_bytes(study),
            "study",
            "application/zip",
            file_name=name,
        )
        st.button("New study", on_click=_start_new)
        with st.popover("Delete it", key=f"delete_{study.id}"):
            st.markdown(f"Delete {literal(study.name)}, with all its prompts, verdicts and notes?")
            st.button("Delete for good", on_click=frame.reporting(_delete), args=(study,))
    for refusal in catalogue.refusals():
        st.warning(f"A study is left as it is, and not listed. {sentence(refusal)}")
    _show_contents(study)
    with st.expander("Open a study from a file"):
        offer_upload("A file from Download the study", "study", _open)
    if _PENDING in st.session_state:
        _ask_which()


def _show_contents(study: Study) -> None:
    for item in contents.listed(study):
        key = f"{item.kind}_{item.key}"
        with st.container(horizontal=True, vertical_alignment="center", key=f"item_{key}"):
            st.markdown(item.kind.title(), width=60)
            rename = frame.reporting(partial(contents.rename, study, item))
            named = address.show_value(f"name_{key}", item.name, rename)
            st.text_input(f"Name of the {item.kind}", label_visibility="collapsed", **named)
            st.button("Open", f"open_{key}", on_click=open_item, args=(item,))
            if item.kind not in ("task", "vector"):
                st.button("Compare", f"compare_{key}", on_click=_compare, args=(item,))


def pick_item(label: str, kind: str, current: str | None = None, **look: Any) -> None:
    """A box that opens one of the study's things of this kind, if it has any."""
    items = {item.key: item for item in contents.listed(address.study(), kind)}
    names = contents.labels(list(items.values()))
    if items:
        shown = current if current in items else None
        bound = address.show_value(f"earlier_{kind}", shown, lambda key: open_item(items[key]))
        st.selectbox(label, items, format_func=names.__getitem__, **look, **bound)


def open_item(item: contents.Item) -> None:
    """From a callback: goes to its page, with the model, task and settings that it came from."""
    if item.kind == "task":
        task_source.put_aside(address.study(), address.choices())
        address.put_task(item.choices)
    elif item.kind == "circuit":
        address.reopen(item.choices, search=item.key)
    elif item.kind == "report":
        from circuits.study import reports  # it imports torch

        origin = reports.origin(address.study(), item.key)
        address.reopen(origin or {}, report=item.key, test=None, look=None)
    elif item.kind == "graph":
        address.put(graph=item.key, focus=None, pins=None, experiment=None, node=None)
    else:
        address.put(change="add", vector=item.key)
    frame.go_to(_PAGES[item.kind])


def _compare(item: contents.Item) -> None:
    address.put(first_from=f"{item.kind}:{item.key}")
    frame.go_to("compare")


def _pick_study(study: Study, studies: list[Study]) -> None:
    names = [each.name for each in studies]
    labels = {
        each.id: each.name if names.count(each.name) == 1 else f"{each.name} ({each.id})"
        for each in studies
    }
    bound = address.show_value(
        "study_list", study.id, lambda new: address.open_study(catalogue.find(new) or study)
    )
    order = sorted(labels, key=labels.__getitem__)
    st.selectbox("Switch to another", order, format_func=labels.__getitem__, width=240, **bound)


def _rename(study: Study, name: str) -> None:
    with study.editing() as index:
        index["name"] = name.encode(errors="replace").decode().strip() or index["name"]


def _start_new() -> None:
    """The model stays chosen, since a new study most often asks a new question of it."""
    model = {name: address.get(name) for name in ("model", *address.PLACEMENT)}
    address.open_study(catalogue.create(f"Study {len(catalogue.studies()) + 1}"))
    address.put(**model)


def _delete(study: Study) -> None:
    catalogue.delete(study)
    address.open_study(catalogue.latest())


def _study_bytes(study: Study) -> bytes:
    from circuits.study import archive  # it imports torch

    return archive.study_bytes(study)


def _open(name: str, data: bytes) -> None:
    from circuits.study import archive

    opened = archive.read_study(name, data)
    st.session_state[_PENDING] = opened
    if not archive.disagreements(opened):
        _install(True, False)


def _install(take_theirs: bool, as_copy: bool) -> None:
    from circuits.study import archive

    if opened := st.session_state.pop(_PENDING, None):
        address.open_study(archive.install(opened, take_theirs, as_copy))
        st.toast(f"Opened {literal(opened.name)}.")


def _ask_which() -> None:
    from circuits.study import archive

    opened = st.session_state[_PENDING]
    st.warning(
        f"{literal(opened.name)} disagrees with the copy of that study on this machine. Nothing "
        "has changed yet. Whatever only one of them holds is kept either way."
    )
    st.dataframe([row._asdict() for row in archive.disagreements(opened)], hide_index=True)
    with st.container(horizontal=True):
        st.button("Take the file's", on_click=_install, args=(True, False), type="primary")
        st.button("Keep what is here", on_click=_install, args=(False, False))
        st.button("Keep both, as two studies", on_click=_install, args=(True, True))
        st.button("Cancel", on_click=lambda: st.session_state.pop(_PENDING, None))
