"""What ablating heads does to the loss on each token of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.charts import style
from circuits.charts.heatmaps import head_heatmap
from circuits.charts.parts import scale_for
from circuits.charts.token_views import painted_text
from circuits.core.errors import InputError, check_count
from circuits.core.parts import Node, parse_head
from circuits.core.progress import Progress, track
from circuits.core.verdicts import Ablation
from circuits.engine.replay import PerHead, run_layer
from circuits.explain.losses import in_context_score, token_losses
from circuits.explain.text import Text
from circuits.models.model import Model
from circuits.tasks.replacement import StandIns, stand_ins
from circuits.tasks.task import Task

_TOKENS_AT_ONCE = 768  # over the runs that share a batch
_CONTEXT_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Damage:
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

    def chart(self, head: str | Node | None = None) -> style.Chart:
        """One run's change painted on the text; or, if there are several, each head's change."""
        if head is None and len(self.runs) > 1:
            return self.head_chart()
        change = self.by_token(head).set_index("position")["loss_change"]
        return painted_text(change.reindex(range(len(self.text))), self.text.pieces, "loss change")

    def head_chart(self, column: str = "loss_change") -> style.Chart:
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
    model: Model,
    text: Text,
    task: Task,
    heads: Sequence[Node] | None,
    ablation: Ablation,
    progress: Progress,
) -> Damage:
    """`task` is the text as a single prompt. Without `heads`, each head is ablated in turn."""
    (batch,), network = task.batches(model), model.network
    progress("Ablating heads", 0.0)
    trace, replacements = model.trace(batch.tokens), stand_ins(model, [batch], ablation)(batch)
    losses = partial(token_losses, network.unembedding, tokens=batch.tokens)
    if heads is None:
        runs, ablated = tuple(map(str, model.arch.heads)), []
        masks = torch.eye(model.arch.n_heads, dtype=torch.bool, device=model.device)
        groups = masks.split(max(1, _TOKENS_AT_ONCE // len(text)))
        jobs = [(layer, group) for layer in range(model.arch.n_layers) for group in groups]
        for layer, group in track(jobs, progress, "Ablating heads"):
            rewrite = partial(_one_head_a_run, replacements, layer, group)
            resid, _ = run_layer(network.blocks[layer], trace.resid[layer], rewrite)
            ablated.append(losses(network.resume(resid, layer + 1)))
    else:
        runs, first = ("+".join(map(str, heads)),), min(heads).layer
        rewrites = replacements.rewrites(heads)
        ablated = [losses(network.resume(trace.resid[first], first, rewrites=rewrites))]
    clean = losses(trace.resid[-1])[0]
    return Damage(model.name, text, ablation, runs, clean.cpu(), torch.cat(ablated).cpu())


def _one_head_a_run(
    replacements: StandIns, layer: int, chosen: Bool[Tensor, "run head"], written: PerHead
) -> PerHead:
    """Turns a batch of one prompt into a batch of runs, which share all that came before."""
    return written + replacements.change(layer, written) * chosen[..., None, None]
