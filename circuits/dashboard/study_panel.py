"""The first page's list of studies: naming, downloading, opening and deleting one."""

import re

import streamlit as st

from circuits.dashboard import address, downloads, frame
from circuits.dashboard.text import literal
from circuits.dashboard.uploads import offer_upload
from circuits.study import catalogue
from circuits.study.study import Study

_PENDING = "_study_file"  # an opened file that waits for the user's answer


def show_studies() -> None:
    study, others = address.study(), catalogue.studies()
    st.caption(
        "The study holds your task, texts, verdicts, notes and circuits, on every model. It is "
        "saved as it changes."
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        named = address.show_value("study_name", study.name, lambda name: _rename(study, name))
        st.text_input("Its name", max_chars=80, width=240, **named)
        if len(others) > 1:
            _pick_study(study, others)
        stem = re.sub(r"[^\w-]+", "-", study.name).strip("-") or "study"
        downloads.offer(
            "Download the study", lambda: _study_bytes(study), f"{stem}.study", "application/zip"
        )
        st.button("New study", on_click=_start_new)
        with st.popover("Delete it", key=f"delete_{study.id}"):
            st.markdown(f"Delete {literal(study.name)}, with all its prompts, verdicts and notes?")
            st.button("Delete for good", on_click=frame.reporting(_delete), args=(study,))
    with st.expander("Open a study from a file"):
        offer_upload("A file from Download the study", "study", _open)
    if _PENDING in st.session_state:
        _ask_which()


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
