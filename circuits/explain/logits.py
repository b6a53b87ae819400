"""`attribute_logits`: each part's direct share of the logit of the token that comes next."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.parts import is_head
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.engine.weights import soft_cap
from circuits.explain.stream import BIAS, add_part, in_order, split_stream
from circuits.explain.task_attribution import TaskAttribution, pool_shares
from circuits.explain.text import Text, TextLike, read_text_or_task
from circuits.explain.tokens import token_readers
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.make_task import TaskLike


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

    def chart(self, heads_only: bool = False) -> Chart:
        """The parts whose centred share, averaged over the tokens, is largest."""
        from circuits.charts.parts import ranked_bars

        means = self.matrix().mean(axis=1).rename("mean_share")
        return ranked_bars(means[means.index.map(is_head)] if heads_only else means, 16)


@verb
def attribute_logits(
    model: ModelLike,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    target: str | None = None,
    token: str | int | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Attribution | TaskAttribution:
    """Each part's direct share of a task's metric, of the next prediction, or of a text's tokens.

    On a text it splits the logit of each of the text's own tokens, as predicted from those before
    it. To explain what the model says next, give `target="prediction"`.

    Args:
        model: A loaded model, or anything that `load` takes.
        text: A string, token ids to use exactly as given, or a `Task`. By default, random tokens
            given twice.
        task: In place of `text`: a task, or anything that `make_task` takes.
        target: `metric`, or `prediction` for the logit of the model's top token after each prompt.
            On a task the default is the metric, unless it is one prompt with no answer or its
            metric is `kl`. With `target` or `token`, a text counts as a task of one prompt.
        token: A token's text or id. Its logit is explained in place of the top token's.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    made = read_text_or_task(model, text, task, seed, bos, pooled=(target, token) != (None, None))
    if isinstance(made, Text):
        return _attribute_text(model, made)
    return pool_shares(model, made, target, token)


def _attribute_text(model: Model, text: Text) -> Attribution:
    tokens, unembedding = text.tensor(model.device), model.network.unembedding
    norm = unembedding.norm
    weight, bias = token_readers(unembedding.linear, tokens[0, 1:], model.vocabulary.size)
    rows = norm.fold(weight)
    # The shares' room is taken first, or they would split the gaps that each layer leaves.
    most = 2 + model.arch.n_layers * (model.arch.n_heads + 2)
    room = iter(rows.new_empty(most, len(rows), 1, 2))

    def share(x: Float[Tensor, "1 pos d_model"]) -> Float[Tensor, "pos 2"]:
        return torch.bmm(x[0, :, None], rows.mT, out=next(room))[:, 0]

    read, resid = split_stream(model.network, tokens[:, :-1], None, share)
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
