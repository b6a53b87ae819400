"""What ablating heads does to the loss on each token of a text."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.ablation.experiment import BatchRun, Columns, Experiment
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node, parse_head
from circuits.core.progress import Progress
from circuits.core.results import Chart, Result
from circuits.core.verdicts import Ablation
from circuits.explain.losses import in_context_score, token_losses
from circuits.explain.text import Text

_CONTEXT_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Damage(Result):
    """One run for each head, or a single run without a set of heads, named like `L5H1+L5H5`."""

    model: str
    text: Text
    ablation: Ablation
    runs: tuple[str, ...]
    clean: Float[Tensor, "pos-1"]  # the loss on each token after the first
    ablated: Float[Tensor, "run pos-1"]

    def __repr__(self) -> str:
        what = self.runs[0] if len(self.runs) == 1 else f"each of {len(self.runs)} heads"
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

    def by_token(self, head: str | Node | None = None) -> pd.DataFrame:
        """The loss on each token, with the tokens before it. Name the head if there are several."""
        ablated, pieces = self.ablated[self._run(head)], self.text.pieces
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

    def most_hurt(self, head: str | Node | None = None, count: int = 10) -> pd.DataFrame:
        check_count("count", count)
        return self.by_token(head).nlargest(count, "loss_change").reset_index(drop=True)

    def chart(self, head: str | Node | None = None) -> Chart:
        """One run's change painted on the text; or, if there are several, each head's change."""
        from circuits.charts.token_views import painted_text

        if head is None and len(self.runs) > 1:
            return self.head_chart()
        change = self.by_token(head).set_index("position")["loss_change"]
        return painted_text(change.reindex(range(len(self.text))), self.text.pieces, "loss change")

    def head_chart(self, column: str = "loss_change") -> Chart:
        from circuits.charts.heatmaps import head_heatmap
        from circuits.charts.parts import scale_for

        table = self.frame()
        return head_heatmap(table, column, scale_for(table[column].to_numpy()))

    def _run(self, head: str | Node | None) -> int:
        if head is None and len(self.runs) == 1:
            return 0
        name = head if head is None or head in self.runs else str(parse_head(head))
        if name not in self.runs:
            raise InputError(f"Name one of the heads that were ablated, such as {self.runs[-1]}.")
        return self.runs.index(name)


def measure_damage(
    experiment: Experiment, text: Text, heads: Sequence[Node] | None, progress: Progress
) -> Damage:
    """The experiment's task is the text alone. Without `heads`, each head is ablated in turn."""
    model = experiment.model
    groups = [[head] for head in model.arch.heads] if heads is None else [list(heads)]

    def work(run: BatchRun, share: Progress) -> Columns:
        def losses(final: Tensor) -> Tensor:
            return token_losses(model.network.unembedding, final.flatten(0, -3), run.batch.tokens)

        ablated = run.ablate_each(
            [dict.fromkeys(group, run.where) for group in groups], share, losses
        )
        clean = losses(run.clean.resids[model.arch.n_layers])
        return {"losses": torch.cat([clean, ablated])[..., None]}

    losses = experiment.measure(work, heads or model.arch.heads, progress)["losses"][..., 0]
    runs = tuple("+".join(map(str, group)) for group in groups)
    return Damage(model.name, text, experiment.ablation, runs, losses[0], losses[1:])
