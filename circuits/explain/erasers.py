"""Neurons that write against the direction they read, and so may clear it from the stream."""

from dataclasses import dataclass

import pandas as pd
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.progress import Progress, track
from circuits.core.results import Result
from circuits.engine.weights import MLP, widen
from circuits.models.model import Model


@dataclass(frozen=True, repr=False)
class Erasers(Result):
    model: str
    cosines: dict[int, Float[Tensor, "neuron"]]  # by layer

    def __repr__(self) -> str:
        return f"<Erasers in {self.model}: {sum(map(len, self.cosines.values())):,} neurons>"

    def frame(self) -> pd.DataFrame:
        """Every neuron, the most opposed first."""
        layers = {layer: pd.Series(values.numpy()) for layer, values in self.cosines.items()}
        table = pd.concat(layers, names=["layer", "neuron"]).rename("cosine").reset_index()
        return table.sort_values("cosine", kind="stable", ignore_index=True)


def neuron_cosines(mlp: MLP) -> Float[Tensor, "neuron"]:
    """Between each neuron's input and output weights, with norms folded in.

    In a gated MLP the input is the linear branch. The gate's cosine would say nothing: flipping
    the linear branch and the output together flips it, and leaves the neuron's function alone.
    """
    written = mlp.post_norm.amplify(mlp.hidden_norm.amplify(widen(mlp.down.weight)).T)
    return F.cosine_similarity(mlp.norm.fold(mlp.up.weight), mlp.norm.centre(written), dim=-1)


def measure_erasers(model: Model, progress: Progress) -> Erasers:
    mlps = {layer: block.mlp for layer, block in enumerate(model.network.blocks) if block.mlp}
    if not mlps:
        raise InputError(
            f"{model.name} has only attention layers, so it has no neurons to list. "
            "Use a model with MLPs, such as gpt2."
        )
    layers = track(mlps.items(), progress, "Comparing neurons' weights")
    return Erasers(model.name, {layer: neuron_cosines(mlp).cpu() for layer, mlp in layers})
