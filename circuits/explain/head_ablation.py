"""`ablate_heads`: what ablating heads does to a task's metric, or to a text's losses."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_count
from circuits.core.parts import is_head
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart
from circuits.core.verdicts import Ablation
from circuits.explain import pooling
from circuits.explain.patched_runs import patch_sites
from circuits.explain.pooling import Position, TaskResult
from circuits.explain.roles import in_context_score, token_losses
from circuits.explain.text import Heads, TextLike, head_sets, read_text_or_task, set_name
from circuits.models.loading import ModelLike, load
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.readout import Final, Readout

_CONTEXT_SHOWN = 8
_LEAST_HURT = 1e-5  # a smaller change in a loss is float32's rounding


@dataclass(frozen=True, eq=False, repr=False)
class HeadAblation(TaskResult):
    """One run for each head or set of heads, named like `L5H1+L5H5`.

    A column holds a prompt's metric, or on a text, the loss on a token after the first. An effect
    is ablated minus clean, and NaN for a prompt that lacks the position.
    """

    ablation: Ablation
    reference: str | None  # the name of the prompts that gave the mean, if not the task's own
    position: Position | None
    runs: tuple[str, ...]
    clean: Float[Tensor, "column"]
    effects: Float[Tensor, "run column"]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        what = self.runs[0] if len(self.runs) == 1 else f"each of {len(self.runs)} heads or sets"
        if self.on_text:
            return f"<Loss on {len(self.text)} tokens without {what} ({self.ablation})>"
        return f"<{self.model} without {what}: {self._caption()}>"

    @property
    def ablated(self) -> Float[Tensor, "run column"]:
        return self.clean + self.effects

    @property
    def loss(self) -> float:
        """On a text: the whole model's, like `in_context`."""
        return float(self._clean_losses().mean())

    @property
    def in_context(self) -> float:
        return float(in_context_score(self._clean_losses()))

    def frame(self) -> pd.DataFrame:
        """Each run's mean `effect` over `n` prompts with its interval, the most harmful first.

        On a text: each run's mean loss and in-context score, and the changes in them.
        """
        if self.on_text:
            columns = {
                "loss": self.ablated.mean(-1),
                "loss_change": self.effects.mean(-1),
                "in_context": in_context_score(self.ablated),
                "in_context_change": in_context_score(self.effects),
            }
            return pd.DataFrame({"head": self.runs} | {k: v.numpy() for k, v in columns.items()})
        table = pooling.means(self.effects, "effect", head=self.runs)
        clean = self.clean.where(~self.effects.isnan(), torch.nan).double().nanmean(-1).numpy()
        table = table.assign(metric_clean=clean, metric_ablated=clean + table["effect"])
        return pooling.ranked(table, "effect", ascending=True)

    def by_prompt(self, head: Heads | None = None) -> pd.DataFrame:
        """The prompts behind one run's mean, the most hurt first. Name it if there are several."""
        both, sign = torch.stack([self.clean, self._effects(head)]), -1 if self.on_text else 1
        clean, effects = (
            sign * self._each_prompt(both)
        ).numpy()  # a text's metric is minus its loss
        table = self._by_prompt(metric_clean=clean, metric_ablated=clean + effects, effect=effects)
        return pooling.ranked(table.dropna(), "effect", ascending=True)

    def by_token(self, head: Heads | None = None) -> pd.DataFrame:
        """On a text: the loss on each token in one run, with the tokens before it."""
        pieces, change = self.text.pieces, self._effects(head)
        positions = range(1, len(pieces))
        columns = {
            "position": positions,
            "context": ["".join(pieces[max(0, end - _CONTEXT_SHOWN) : end]) for end in positions],
            "token": pieces[1:],
            "loss_clean": self.clean.numpy(),
            "loss_ablated": (self.clean + change).numpy(),
            "loss_change": change.numpy(),
        }
        return pd.DataFrame(columns)

    def most_hurt(self, head: Heads | None = None, count: int = 10) -> pd.DataFrame:
        """On a text: at most `count` tokens, and only those whose loss rose."""
        check_count("count", count)
        table = self.by_token(head).nlargest(count, "loss_change")
        return table[table["loss_change"] > _LEAST_HURT].reset_index(drop=True)

    def chart(self, head: Heads | None = None) -> Chart:
        """One run, prompt by prompt or painted on the text; or, of several, each one's."""
        from circuits.charts.ablation import before_and_after
        from circuits.charts.intervals import mean_bars
        from circuits.charts.token_views import painted_text

        if head is None and len(self.runs) > 1:
            if self.on_text:
                return self.head_chart()
            return mean_bars(self.frame(), "head", "effect", f"Change in {self._caption()}")
        if not self.on_text:
            return before_and_after(self.by_prompt(head), self.task.metric)
        change = self.by_token(head).set_index("position")["loss_change"]
        return painted_text(change.reindex(range(len(self.text))), self.text.pieces, "loss change")

    def head_chart(self, column: str | None = None) -> Chart:
        """A column of `frame()`, by layer and head. A text's sets of heads are drawn as bars."""
        from circuits.charts.heatmaps import head_heatmap
        from circuits.charts.parts import ranked_bars

        table, column = self.frame(), column or ("loss_change" if self.on_text else "effect")
        alone = table["head"].map(is_head)
        if self.on_text and not alone.all():
            return ranked_bars(table.set_index("head")[column], 24)
        caption = None if self.on_text else f"Change in {self._caption()}"
        return head_heatmap(table[alone], column, caption=caption)

    def _clean_losses(self) -> Float[Tensor, "pos-1"]:
        return self.clean[: len(self.text) - 1]

    def _effects(self, heads: Heads | None) -> Float[Tensor, "column"]:
        """Of the run that ablated these heads. If there is one run, they need not be named."""
        if heads is None and len(self.runs) == 1:
            return self.effects[0]
        if heads is None or (name := set_name(heads)) not in self.runs:
            raise InputError(f"Name one of the heads that were ablated, such as {self.runs[-1]}.")
        return self.effects[self.runs.index(name)]

    def _caption(self) -> str:
        how = f"{self.ablation} ablation" + (f" from {self.reference}" if self.reference else "")
        how += "" if self.position is None else f" at {pooling.describe(self.position)}"
        return f"{self.task.metric} under {how}, on {self.source}"


Damage = TaskDamage = HeadAblation


@verb
def ablate_heads(
    model: ModelLike,
    heads: Heads | Iterable[Heads] | None = None,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    position: str | int | None = None,
    ablation: str | None = None,
    reference: TaskLike = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> HeadAblation:
    """Ablates heads for everything downstream, and reads a task's metric or each token's loss.

    It warns where the mean that replaces a head comes from a text alone, or from only a few
    prompts: such a mean holds what the head wrote at the answer, and so hides the head's effect.

    Args:
        model: A loaded model, or anything that `load` takes.
        heads: A head, or a list of heads to ablate together, or a list of such lists for one run
            each. By default, each head in turn.
        text: A string, token ids to use exactly as given, or a `Task`. By default, random tokens
            given twice.
        task: In place of `text`: a task, or anything that `make_task` takes.
        position: On a task: the name or index of the one position at which heads are ablated.
        ablation: `resample` (the default where there are pairs, as for the random tokens), `mean`
            (the default otherwise) or `zero`.
        reference: The prompts whose mean replaces a head, such as `"text"` for built-in prose.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    sets, (made, on_text) = head_sets(model, heads), read_text_or_task(model, text, task, seed, bos)
    if on_text and position is not None:
        raise InputError("On a text, heads are ablated at every position. Give it as the task.")
    if on_text and text is None:  # the random tokens have a pair
        made = replace(
            make_task(model, "induction", seed=seed, bos=bos, n_prompts=1), first_scored=0
        )
    elif on_text and ablation == "resample":
        raise InputError(
            "A text has no corrupt pair to resample from. Use the ablation mean or zero."
        )
    experiment = Experiment.of(model, made, ablation, reference, seed, bos or made.start_token)
    notes, at = experiment.warn_of_leak(), position
    at = None if at is None else pooling.check_position(made, at)
    measure = _token_losses if on_text else Readout.metric
    found = patch_sites(experiment, range(len(made)), sets, [at], "corrupt", measure=measure)
    return HeadAblation(
        *pooling.origin(model, made, on_text),
        ablation=experiment.ablation,
        reference=None if experiment.reference is None else experiment.reference.name,
        position=at,
        runs=tuple(map(set_name, sets)),
        clean=found["start"].flatten(),
        effects=found["effects"].flatten(1),
        notes=notes,
    )


def _token_losses(readout: Readout, final: Final) -> Float[Tensor, "... pos-1 1"]:
    losses = token_losses(
        readout.unembedding, final.view(-1, *final.shape[-2:]), readout.batch.tokens
    )
    return losses.view(*final.shape[:-1], 1)
