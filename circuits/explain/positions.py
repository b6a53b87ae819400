"""Where a head would attend from positions alone, and the shape of the position embedding."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import Node
from circuits.core.results import Chart, Result
from circuits.engine.attention import raw_scores, softmax, visible
from circuits.engine.folding import fold
from circuits.engine.weights import Norm, widen
from circuits.models.model import Model

COMPONENTS = 5


@dataclass(frozen=True, repr=False)
class PositionCircuit(Result):
    """`pattern` is `W_pos QK W_posᵀ` scaled, masked (NaN) and softmaxed."""

    head: Node
    pattern: np.ndarray
    components: Float[Tensor, "pos component"]  # the position embedding's principal components
    variance: Float[Tensor, "component"]  # each one's share

    def __repr__(self) -> str:
        return f"<Positional QK circuit of {self.head}: previous token {self.previous_token:.3f}>"

    @property
    def previous_token(self) -> float:
        return float(np.nan_to_num(self.pattern.diagonal(-1)).mean())

    def frame(self) -> pd.DataFrame:
        """The mean attention paid at each distance back."""
        distances = range(len(self.pattern))
        paid = [np.nan_to_num(self.pattern.diagonal(-distance)).mean() for distance in distances]
        return pd.DataFrame({"distance": distances, "attention": paid})

    def component_frame(self) -> pd.DataFrame:
        names = [f"{index} ({share:.0%})" for index, share in enumerate(self.variance.tolist(), 1)]
        table = pd.DataFrame(self.components.numpy(), columns=names).rename_axis("position")
        return table.reset_index().melt("position", var_name="component")

    def chart(self) -> Chart:
        """The first 64 positions."""
        from circuits.charts.token_views import token_map

        names = [str(position) for position in range(len(self.pattern))]
        return token_map(self.pattern, names, "attention", signed=False)

    def component_chart(self) -> Chart:
        from circuits.charts.parts import position_lines

        return position_lines(self.component_frame(), "value", "component")


def position_circuit(model: Model, head: Node) -> PositionCircuit:
    attention, table = model.attention(head.layer), model.embedding().positions
    if attention.positions is not None:  # these are added after the norm, so it is not folded
        attention, table = replace(attention, norm=Norm()), attention.positions
    if table is None:
        raise InputError(
            f"{model.name} has no position embedding: it turns q and k by their positions "
            "(rotary), so it has no positional QK circuit. Look at the token QK circuit at "
            "different distances instead."
        )
    positions, folded = widen(table[: model.context]), fold(attention)
    q, k = (positions @ rows[head.index].T for rows in (folded.q, folded.k))
    seen = visible(attention, len(positions), positions.device)
    pattern = softmax(attention, raw_scores(attention, q, k), seen).masked_fill_(~seen, torch.nan)
    return PositionCircuit(head, pattern.cpu().numpy(), *_principal_components(positions.cpu()))


def _principal_components(
    positions: Float[Tensor, "pos d_model"],
) -> tuple[Float[Tensor, "pos component"], Float[Tensor, "component"]]:
    u, s, _ = torch.linalg.svd(positions - positions.mean(0), full_matrices=False)
    components = (u * s)[:, :COMPONENTS]
    signs = components.gather(0, components.abs().argmax(0, keepdim=True)).sign()
    return components * signs, (s.square() / s.square().sum()).nan_to_num()[:COMPONENTS]
