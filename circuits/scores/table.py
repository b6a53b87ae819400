"""Between tensors indexed by (writer, reader, kind) and tables with a row for each edge."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from circuits.core.parts import KINDS, Edge, Node, all_heads

if TYPE_CHECKING:
    import pandas as pd

PerEdge = Shaped[Tensor, "writer reader kind"]
Cell = tuple[int, int, int]


def edge_mask(n_layers: int, n_heads: int) -> Bool[Tensor, "writer reader kind"]:
    layers = torch.arange(n_layers).repeat_interleave(n_heads)
    return (layers[:, None] < layers)[..., None].repeat(1, 1, len(KINDS))


def cell_of(edge: Edge, n_heads: int) -> Cell:
    writer, reader = (head.layer * n_heads + head.index for head in edge[:2])
    return writer, reader, KINDS.index(edge.kind)


def edge_at(cell: Cell | list[int], n_heads: int) -> Edge:
    writer, reader, kind = cell
    return Edge(
        Node.head(*divmod(writer, n_heads)), Node.head(*divmod(reader, n_heads)), KINDS[kind]
    )


def edge_frame(n_layers: int, n_heads: int, **columns: PerEdge | float) -> "pd.DataFrame":
    """Every edge, in order of writer, reader and kind."""
    import pandas as pd  # which would add half to the time of a first `score`

    mask = edge_mask(n_layers, n_heads).numpy()
    writer, reader, kind = np.nonzero(mask)
    names = pd.array([str(head) for head in all_heads(n_layers, n_heads)], dtype="str")
    table = {"writer": names.take(writer), "reader": names.take(reader)}
    table["kind"] = pd.array(KINDS, dtype="str").take(kind)
    for name, values in columns.items():
        if isinstance(values, Tensor):
            table[name] = (values.double() if values.is_floating_point() else values).numpy()[mask]
        else:
            table[name] = np.full(len(kind), values)
    return pd.DataFrame(table)
