"""`attribute_logits`: each part's direct share of a metric, a prediction, or a text's own tokens.

A part writes to the logits, and its share of a metric is that, weighted by the metric's gradient.
A logit difference is linear in the logits, so there this is direct logit attribution, and exact.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice
from circuits.core.parts import is_head
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart
from circuits.engine.weights import soft_cap
from circuits.explain import pooling
from circuits.explain.leading_neurons import Neurons, choose_neurons
from circuits.explain.pooling import TaskResult
from circuits.explain.shares import METRIC, PREDICTION, TOKENS, Target, split_target
from circuits.explain.stream import part_index
from circuits.explain.text import TextLike, read_text_or_task
from circuits.explain.tokens import find_token
from circuits.models.loading import ModelLike, load
from circuits.tasks.make_task import TaskLike
from circuits.tasks.task import Task

_NEGLIGIBLE = 1e-3  # of the metric's size


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(TaskResult):
    """A column is a task's prompt. On a text, column `i` is the token at position `i + 1`.

    `explained` is a prompt's metric, the logit of its token less the vocabulary's mean, or a text's
    logit before any final soft cap. `centred` leaves out what a part adds to all tokens alike,
    which cannot change a prediction.
    """

    target: str
    parts: tuple[str, ...]
    shares: Float[Tensor, "part column"]
    centred: Float[Tensor, "part column"]
    explained: Float[Tensor, "column"]
    tokens: Int[Tensor, "prompt"] | None  # whose logits are explained, for a prediction
    top_ids: Int[Tensor, "prompt top"]  # predicted after each prompt's last token
    top_probabilities: Float[Tensor, "prompt top"]
    cap: float | None

    def __repr__(self) -> str:
        if not self.on_text:
            return f"<Attribution in {self.model} to {self._caption()}>"
        size = f"{len(self.parts)} parts on {len(self.text)} tokens"
        return f"<Attribution in {self.model}: {size}, remainder {self.remainder:.1e}>"

    @property
    def logits(self) -> Float[Tensor, "column"]:
        return self.explained

    @property
    def quantity(self) -> str:
        """What the shares are of, in words."""
        if self.tokens is None:
            return "each token's logit" if self.on_text else f"the metric {self.task.metric}"
        if len(ids := self.tokens.unique()) > 1:
            return "the logit of each prompt's top token"
        return f"the logit of {self.vocabulary.piece(int(ids))!r}"

    @property
    def remainder(self) -> float:
        """The most by which the shares miss what is explained, relative to its largest value."""
        largest = self.explained.abs().max()
        return float(self._missed() / largest if largest else self._missed())

    @property
    def notes(self) -> tuple[str, ...]:
        if self._missed() <= _NEGLIGIBLE * self.explained.abs().max().clamp(min=1):
            return ()
        return (
            "This metric is not linear in the logits, so the shares are to first order: each says "
            "how fast the metric falls as that part's direct output is scaled down. They do not "
            "add up to the metric.",
        )

    def frame(self, heads_only: bool = False) -> pd.DataFrame:
        """Each part's mean `share` over `n` prompts with its interval, greatest first.

        On a text: a row for each part and predicted token.
        """
        if self.on_text:
            shares = {"logit": self.matrix(centred=False).stack(), "centred": self.matrix().stack()}
            table = pd.DataFrame(shares).reset_index()
            table.insert(2, "token", np.array(self.text.pieces, dtype=object)[table["position"]])
        else:
            table = pooling.ranked(self._means(), "share")
        return pooling.only_heads(table, heads_only)

    def summary(self) -> pd.DataFrame:
        """What is explained, beside the sum of the shares: of all parts, and of the heads."""
        heads = self.shares[[is_head(part) for part in self.parts]]
        values = self._each_prompt(torch.stack([self.explained, self.shares.sum(0), heads.sum(0)]))
        return pooling.means(values, "mean", quantity=[self.quantity, "all parts", "all heads"])

    def by_prompt(self, part: str) -> pd.DataFrame:
        """The prompts behind one part's mean, greatest share first."""
        columns = self.shares[part_index(self.parts, part)], self.explained
        share, explained = (self._each_prompt(column).numpy() for column in columns)
        return pooling.ranked(self._by_prompt(share=share, explained=explained), "share")

    def predictions(self) -> pd.DataFrame:
        """The model's ten top tokens after each prompt."""
        count = self.top_ids.shape[1]
        table = self._by_prompt().loc[lambda t: t.index.repeat(count)].reset_index(drop=True)
        ids = self.top_ids.flatten().tolist()
        columns = {"rank": table.index % count + 1, "id": ids, "token": self.vocabulary.pieces(ids)}
        return table.assign(**columns, probability=self.top_probabilities.flatten().numpy())

    def matrix(self, centred: bool = True) -> pd.DataFrame:
        """On a text: parts down, and across the position of the token that is predicted."""
        positions, values = range(1, len(self.text)), self.centred if centred else self.shares
        table = pd.DataFrame(values.numpy(), self.parts, positions)
        return table.rename_axis(index="part", columns="position")

    def by_token(self) -> pd.DataFrame:
        """On a text: each token's logit beside the sum of its shares, and any capped logit."""
        table = pd.DataFrame({"position": range(1, len(self.text)), "token": self.text.pieces[1:]})
        table = table.assign(logit=self.logits.numpy(), sum_of_parts=self.shares.sum(0).numpy())
        if self.cap is not None:
            table["capped_logit"] = soft_cap(self.logits, self.cap).numpy()
        return table.assign(top_part=self.matrix().idxmax().to_numpy())

    def chart(self, heads_only: bool = False) -> Chart:
        """The parts whose mean shares are largest in size. A text's are centred."""
        from circuits.charts.intervals import mean_bars

        table = pooling.only_heads(self._means(), heads_only)
        return mean_bars(table, "part", "share", f"Shares of {self._caption()}")

    def head_chart(self) -> Chart:
        """Every head, by layer."""
        from circuits.charts.heatmaps import head_heatmap

        table = pooling.only_heads(self._means()).rename(columns={"part": "head"})
        return head_heatmap(table, "share", caption=f"Heads' shares of {self._caption()}")

    def _means(self) -> pd.DataFrame:
        return pooling.means(self._each_prompt(self.centred), "share", part=self.parts)

    def _missed(self) -> Tensor:
        return (self.explained - self.shares.sum(0)).abs().max()

    def _caption(self) -> str:
        return f"{self.quantity}, on {self.source}"


TaskAttribution = Attribution


@verb
def attribute_logits(
    model: ModelLike,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    target: str | None = None,
    token: str | int | None = None,
    neurons: Neurons = 0,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Attribution:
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
        neurons: So many neurons, those with the largest mean shares, become parts of their own;
            or the named ones. What is left of their MLP is then the part `MLP10 (rest)`.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    made, on_text = read_text_or_task(model, text, task, seed, bos, (target, token) != (None, None))
    name = TOKENS if on_text else _choose_target(made, target, token)
    chosen = Target(model, name, None if token is None else find_token(model.vocabulary, token))
    apart = choose_neurons(
        model, chosen.prompts(made), neurons, model.arch.n_layers, chosen.directions
    )
    parts, found = split_target(replace(chosen, neurons=apart), made)
    centred, common = found["centred"], found.get("common", 0)
    shares, explained = centred + common, found["explained"]
    if on_text:  # its one prompt's tokens are the columns
        shares, centred, explained = shares[..., 0], centred[..., 0], explained[..., 0]
    return Attribution(
        *pooling.origin(model, made, on_text),
        target=name,
        parts=parts,
        shares=shares,
        centred=centred,
        explained=explained,
        tokens=found["tokens"] if name == PREDICTION else None,
        top_ids=found["top_ids"].T,
        top_probabilities=found["top_probabilities"].T,
        cap=model.network.unembedding.cap,
    )


def _choose_target(task: Task, target: str | None, token: str | int | None) -> str:
    if target is None:
        bare = len(task) == 1 and task.metric == "next-token" and task.period is None
        return PREDICTION if token is not None or bare or task.metric == "kl" else METRIC
    check_choice("target", target, (METRIC, PREDICTION))
    if target == METRIC and token is not None:
        raise InputError("A token's logit is explained in place of the metric. Give one of them.")
    if target == METRIC and task.metric == "kl":
        raise InputError(
            "The metric kl is 0 on the model's own run, so no part has a share of it. Use the "
            "target prediction, or another metric."
        )
    return target
