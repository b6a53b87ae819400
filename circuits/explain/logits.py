"""Direct logit attribution: each part's share of the logit of the token that comes next."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.progress import Progress
from circuits.core.results import Chart, Result
from circuits.engine.weights import Linear, soft_cap, widen
from circuits.explain.stream import BIAS, add_part, in_order, split_stream
from circuits.explain.text import Text
from circuits.models.model import Model


@dataclass(frozen=True, repr=False)
class Attribution(Result):
    """Entry `i` of each tensor is about the token at position `i + 1`, predicted at position `i`.

    `centred` is each share less the part's mean share over the vocabulary, which cannot change a
    prediction. The shares add up to `logits`, which is before any final soft cap.
    """

    model: str
    text: Text
    parts: tuple[str, ...]
    shares: Float[Tensor, "part pos-1"]
    centred: Float[Tensor, "part pos-1"]
    logits: Float[Tensor, "pos-1"]
    cap: float | None

    def __repr__(self) -> str:
        size = f"{len(self.parts)} parts on {len(self.text)} tokens"
        return f"<Attribution in {self.model}: {size}, remainder {self.remainder:.1e}>"

    @property
    def remainder(self) -> float:
        """The most by which the shares miss a logit, relative to the largest logit."""
        missed, largest = (self.shares.sum(0) - self.logits).abs().max(), self.logits.abs().max()
        return float(missed / largest if largest else missed)

    def matrix(self, centred: bool = True) -> pd.DataFrame:
        """Parts down, and across the position of the token that is predicted."""
        values = (self.centred if centred else self.shares).numpy()
        table = pd.DataFrame(values, self.parts, range(1, len(self.text)))
        return table.rename_axis(index="part", columns="position")

    def frame(self) -> pd.DataFrame:
        """One row for each part and predicted token."""
        shares = {"logit": self.matrix(centred=False).stack(), "centred": self.matrix().stack()}
        table = pd.DataFrame(shares).reset_index()
        table.insert(2, "token", np.array(self.text.pieces, dtype=object)[table["position"]])
        return table

    def by_token(self) -> pd.DataFrame:
        """Each token's logit beside the sum of its shares, and beside any capped logit."""
        table = pd.DataFrame({"position": range(1, len(self.text)), "token": self.text.pieces[1:]})
        table = table.assign(logit=self.logits.numpy(), sum_of_parts=self.shares.sum(0).numpy())
        if self.cap is not None:
            table["capped_logit"] = soft_cap(self.logits, self.cap).numpy()
        return table.assign(top_part=self.matrix().idxmax().to_numpy())

    def chart(self) -> Chart:
        """The parts whose centred share, averaged over the tokens, is largest."""
        from circuits.charts.parts import ranked_bars

        return ranked_bars(self.matrix().mean(axis=1).rename("mean_share"), 16)


def attribute(model: Model, text: Text, progress: Progress) -> Attribution:
    tokens, unembedding = text.tensor(model.device), model.network.unembedding
    norm = unembedding.norm
    weight, bias = _readers(unembedding.linear, tokens[0, 1:], model.vocabulary.size)
    rows = norm.fold(weight)
    read, resid = split_stream(
        model.network, tokens[:, :-1], None, lambda x: (rows * x[:, None]).sum(-1), progress
    )
    scale = norm.scale(resid[0])
    parts = {name: part / scale for name, part in read.items()}
    if norm.bias is not None:
        add_part(parts, BIAS, weight @ norm.bias)
    if unembedding.linear.bias is not None:
        add_part(parts, BIAS, bias)
    names = in_order(parts)
    shares, centred = torch.stack([parts[name] for name in names]).cpu().unbind(-1)
    logits = (norm(resid[0]) * weight[:, 0]).sum(-1) + bias[:, 0]
    return Attribution(
        model.name, text, tuple(names), shares, centred, logits.cpu(), unembedding.cap
    )


def _readers(
    linear: Linear, targets: Tensor, n_tokens: int
) -> tuple[Float[Tensor, "pos 2 d_model"], Float[Tensor, "pos 2"]]:
    """Each target's row of the unembedding and its bias: as they are, and less the mean token's."""

    def both(table: Tensor) -> Tensor:
        own = widen(table[targets])
        return torch.stack([own, own - table[:n_tokens].mean(0, dtype=own.dtype)], 1)

    bias = linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
    return both(linear.weight), both(bias)
