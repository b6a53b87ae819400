"""The study's vectors: choosing one, uploading one, and keeping those that a page has made."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import safetensors.torch
import streamlit as st
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity

from circuits.ablation.edits import read_vectors
from circuits.dashboard import address, display, jobs, transfers
from circuits.study import contents

_WHOLE = "all"


def file_of(vectors: Float[Tensor, "... d_model"]) -> bytes:
    return safetensors.torch.save({"vectors": vectors.contiguous()})


def keep(vectors: Float[Tensor, "... d_model"], what: str, parts: Sequence[str]) -> str:
    """Under a name that says where they were found. Returns their key."""
    name = f"{what} at {' '.join(parts[:2])}{' …' * (len(parts) > 2)}"
    file = f"{transfers.slug(name)}.safetensors"
    return contents.keep_vector(address.study(), file, file_of(vectors), name)


def pick_directions() -> tuple[contents.Item, str, Tensor] | None:
    """Any of the study's vectors, or sets of them, if it has some."""
    study = address.study()
    if not (items := {item.key: item for item in contents.listed(study, "vector")}):
        return None
    names = {_WHOLE: "Every direction"} | {key: item.name for key, item in items.items()}
    key = address.choose(st.selectbox, "Along", "along", [*names], format_func=names.get, width=400)
    if key == _WHOLE:
        return None
    file, data = contents.vector_file(study, key)
    return items[key], file, read_vectors(file, data)


def pick_vector() -> tuple[contents.Item, str, Tensor]:
    study = address.study()

    def take(name: str, data: bytes) -> None:
        read_vectors(name, data)
        address.put(vector=contents.keep_vector(study, name, data))

    items = {item.key: item for item in reversed(contents.listed(study, "vector"))}
    with st.expander("Upload a vector", expanded=not items):
        transfers.offer_upload("A .safetensors or .npy file of one", "vector", take)
    if not items:
        jobs.halt()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        look: dict[str, Any] = {"format_func": lambda key: items[key].name, "width": 240}
        key = address.choose(st.selectbox, "Vector", "vector", [*items], **look)
        file, data = contents.vector_file(study, key)
        mime = "application/octet-stream"
        transfers.offer_download("Download it", lambda: data, "vector", mime, file_name=file)
    vector = read_vectors(file, data)
    if len(items) > 1 and st.toggle("Compare it with the study's other vectors"):
        others = {x.name: read_vectors(*contents.vector_file(study, x.key)) for x in items.values()}
        rows = [
            (name, float(x.norm()), float(cosine_similarity(x.flatten(), vector.flatten(), 0)))
            for name, x in others.items()
            if x.shape == vector.shape
        ]
        display.show_table(pd.DataFrame(rows, columns=["vector", "norm", "cosine"]), "vectors")
    return items[key], file, vector
