"""The `.pt` files of EAP-IG and MIB: the graph as (writer, reader) matrices, from `torch.save`."""

import io
import zipfile
from typing import Any

import torch
from torch import Tensor

from circuits.core.errors import InputError
from circuits.graph.build import Graph, Record
from circuits.graph.exchange import Spelling, from_eap, read_shape, unsound
from circuits.graph.files import MAX_BYTES

MAX_CELLS = 10_000_000  # Llama-3-8B's matrices have 3.3 million
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02"  # how torch's files begin, since and before version 1.6


def is_torch_file(data: bytes) -> bool:
    return data.startswith((_ZIP, _PICKLE))


def from_torch_file(name: str, data: bytes) -> Graph:
    saved = _load(name, data)
    try:
        content = _as_json(saved)
    except InputError as error:
        raise unsound(name, error) from None
    return from_eap(content, name)


def _load(name: str, data: bytes) -> Record:
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist() if data.startswith(_ZIP) else []
        fits = sum(member.file_size for member in members) <= MAX_BYTES
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if fits else {}
    except Exception:  # a damaged or refused pickle fails in many ways
        raise InputError(
            f"{name} is not a graph that can be read safely: it is damaged, or holds objects other "
            "than tensors, which are never unpickled. Save it again with EAP-IG's to_pt or to_json."
        ) from None
    if not fits:
        raise InputError(f"{name} unpacks to over {MAX_BYTES / 1e6:g} MB. Use a smaller file.")
    return saved if isinstance(saved, dict) else {}


def _as_json(saved: Record) -> Record:
    """Rows and columns count by their place, as in EAP-IG, whose order is our own."""
    spelling = Spelling(read_shape(saved.get("cfg")))
    full_graph = spelling.full_graph
    size = len(full_graph.writers), len(full_graph.readers)
    if size[0] * size[1] > MAX_CELLS:
        raise InputError(f"its matrices have over {MAX_CELLS:,} cells, which is the limit")
    scores, marks = (
        _numbers(saved, name, size).T[full_graph.edges]
        for name in ("edges_scores", "edges_in_graph")
    )
    names = (spelling.spell(edge.key) for edge in full_graph.edges_at(range(full_graph.n_edges)))
    edges = {
        name: {"score": score, "in_graph": mark}
        for name, score, mark in zip(names, scores.tolist(), marks.tolist(), strict=True)
    }
    columns = {"in_graph": _numbers(saved, "nodes_in_graph", size[:1]).tolist()}
    if "nodes_scores" in saved:
        columns["score"] = _numbers(saved, "nodes_scores", size[:1]).tolist()
    nodes = {
        spelling.names[str(writer)]: {field: column[index] for field, column in columns.items()}
        for index, writer in enumerate(full_graph.writers)
    }
    masks = {"neurons": True} if "neurons_in_graph" in saved else {}
    return {"cfg": saved["cfg"], "nodes": nodes, "edges": edges} | masks


def _numbers(saved: Record, name: str, size: tuple[int, ...]) -> Tensor:
    value: Any = saved.get(name)
    plain = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    if not plain or value.is_complex() or value.is_quantized or value.shape != size:
        raise InputError(f"its {name} is not a tensor of {' by '.join(map(str, size))} numbers")
    return value.detach().double()
