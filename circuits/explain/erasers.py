"""Neurons that write against the direction they read, and so may clear it from the stream."""

from dataclasses import dataclass, replace

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError
from circuits.core.progress import Progress, silent, track
from circuits.core.results import Chart, Result
from circuits.engine.weights import MLP, Mixture, widen
from circuits.models.loading import ModelLike, load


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

    def chart(self) -> Chart:
        """The most opposed neurons."""
        from circuits.charts.parts import ranked_bars

        table = self.frame().head(20)
        names = "MLP" + table["layer"].astype(str) + " neuron " + table["neuron"].astype(str)
        return ranked_bars(table["cosine"].set_axis(names.rename("neuron")), len(table))


def neuron_cosines(mlp: MLP) -> Float[Tensor, "neuron"]:
    """Between each neuron's input and output weights, with norms folded in.

    In a gated MLP the input is the linear branch. The gate's cosine would say nothing: flipping
    the linear branch and the output together flips it, and leaves the neuron's function alone.
    """
    written = mlp.post_norm.amplify(mlp.hidden_norm.amplify(widen(mlp.down.weight)).T)
    return F.cosine_similarity(mlp.norm.fold(mlp.up.weight), mlp.norm.centre(written), dim=-1)


@verb
def find_erasers(model: ModelLike, *, progress: Progress = silent) -> Erasers:
    """Every neuron's cosine between its input and output weights, the most opposed first.

    Args:
        model: A loaded model, or anything that `load` takes.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    cosines = {}
    for layer in track(range(model.arch.n_layers), "Comparing neurons' weights"):
        mlp = model.network.block(layer).mlp
        if isinstance(mlp, Mixture):  # its neurons are numbered through all its experts, in turn
            experts = (replace(expert, norm=mlp.norm) for expert in mlp.experts)
            cosines[layer] = torch.cat([neuron_cosines(expert).cpu() for expert in experts])
        elif mlp is not None:
            cosines[layer] = neuron_cosines(mlp).cpu()
    if not cosines:
        raise InputError(
            f"{model.name} has only attention layers, so it has no neurons to list. "
            "Use a model with MLPs, such as gpt2."
        )
    return Erasers(model.name, cosines)
