"""`ablate_heads`: what ablating heads does to the loss on each token of a text."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Experiment
from circuits.core.devices import verb
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node, is_head
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart, Result
from circuits.core.verdicts import Ablation
from circuits.explain.head_sets import Heads, find_run, head_sets, set_name
from circuits.explain.losses import in_context_score, token_losses
from circuits.explain.task_damage import TaskDamage, pool_effects
from circuits.explain.text import Text, TextLike, read_text_or_task
from circuits.models.loading import ModelLike, load
from circuits.tasks.batching import Columns
from circuits.tasks.make_task import TaskLike, make_task

_CONTEXT_SHOWN = 8
_LEAST_HURT = 1e-5  # a smaller change in a loss is float32's rounding


@dataclass(frozen=True, repr=False)
class Damage(Result):
    """One run for each head, or a single run without a set of heads, named like `L5H1+L5H5`."""

    model: str
    text: Text
    ablation: Ablation
    runs: tuple[str, ...]
    clean: Float[Tensor, "pos-1"]  # the loss on each token after the first
    ablated: Float[Tensor, "run pos-1"]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        what = self.runs[0] if len(self.runs) == 1 else f"each of {len(self.runs)} heads or sets"
        return f"<Loss on {len(self.text)} tokens without {what} ({self.ablation})>"

    @property
    def loss(self) -> float:
        """Of the whole model, like `in_context`."""
        return float(self.clean.mean())

    @property
    def in_context(self) -> float:
        return float(in_context_score(self.clean))

    def frame(self) -> pd.DataFrame:
        """Each run's mean loss and in-context score. A change is ablated minus clean."""
        change = self.ablated - self.clean
        columns = {
            "loss": self.ablated.mean(-1),
            "loss_change": change.mean(-1),
            "in_context": in_context_score(self.ablated),
            "in_context_change": in_context_score(change),
        }
        return pd.DataFrame({"head": self.runs} | {k: v.numpy() for k, v in columns.items()})

    def by_token(self, head: Heads | None = None) -> pd.DataFrame:
        """The loss on each token, with the tokens before it. Name the head if there are several."""
        ablated, pieces = self.ablated[find_run(self.runs, head)], self.text.pieces
        positions = range(1, len(pieces))
        columns = {
            "position": positions,
            "context": ["".join(pieces[max(0, end - _CONTEXT_SHOWN) : end]) for end in positions],
            "token": pieces[1:],
            "loss_clean": self.clean.numpy(),
            "loss_ablated": ablated.numpy(),
            "loss_change": (ablated - self.clean).numpy(),
        }
        return pd.DataFrame(columns)

    def most_hurt(self, head: Heads | None = None, count: int = 10) -> pd.DataFrame:
        """At most `count` tokens, and only those whose loss rose."""
        check_count("count", count)
        table = self.by_token(head).nlargest(count, "loss_change")
        return table[table["loss_change"] > _LEAST_HURT].reset_index(drop=True)

    def chart(self, head: Heads | None = None) -> Chart:
        """One run's change painted on the text; or, if there are several, each head's change."""
        from circuits.charts.token_views import painted_text

        if head is None and len(self.runs) > 1:
            return self.head_chart()
        change = self.by_token(head).set_index("position")["loss_change"]
        return painted_text(change.reindex(range(len(self.text))), self.text.pieces, "loss change")

    def head_chart(self, column: str = "loss_change") -> Chart:
        from circuits.charts.heatmaps import head_heatmap
        from circuits.charts.parts import ranked_bars

        table = self.frame()
        if not table["head"].map(is_head).all():
            return ranked_bars(table.set_index("head")[column], 24)
        return head_heatmap(table, column)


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
) -> Damage | TaskDamage:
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
    sets, tokens = head_sets(model, heads), None
    made = read_text_or_task(model, text, task, seed, bos)
    if isinstance(made, Text):
        if position is not None:
            raise InputError("On a text, heads are ablated at every position. Give it as the task.")
        if text is not None and ablation == "resample":
            raise InputError(
                "A text has no corrupt pair to resample from. Use the ablation mean or zero."
            )
        tokens, made = made, made.as_task()
        if text is None:
            made = make_task(model, "induction", seed=seed, bos=bos, n_prompts=1)
    experiment = Experiment.of(model, made, ablation, reference, seed, bos or made.start_token)
    notes = experiment.warn_of_leak()
    if tokens is None:
        return pool_effects(experiment, sets, position, notes)
    losses = _losses(experiment, sets)
    runs = tuple(map(set_name, sets))
    return Damage(model.name, tokens, experiment.ablation, runs, losses[0], losses[1:], notes)


def _losses(experiment: Experiment, sets: list[list[Node]]) -> Float[Tensor, "1+run pos-1"]:
    """The clean run's come first. The experiment's task is the text alone."""
    model = experiment.model

    def work(run: BatchRun) -> Columns:
        def losses(final: Tensor) -> Tensor:
            return token_losses(model.network.unembedding, final.flatten(0, -3), run.batch.tokens)

        ablated = run.ablate_each([dict.fromkeys(each, run.where) for each in sets], losses)
        clean = losses(run.clean.resids[model.arch.n_layers])
        return {"losses": torch.cat([clean, ablated])[..., None]}

    return experiment.measure(work, set().union(*sets))["losses"][..., 0]
