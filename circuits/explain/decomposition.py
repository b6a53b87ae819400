"""`decompose`: a head's attention scores as a sum over (query part, key part) pairs.

The method is that of Elhage et al. (2021), carried through norms, biases and rotary positions.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice
from circuits.core.parts import Node, parse_head
from circuits.core.progress import Progress, portion, report_progress, silent
from circuits.core.results import Chart, Result
from circuits.engine.attention import softmax, visible
from circuits.explain.spread import Pairs, Split, counted_cells, lifts, spreads
from circuits.explain.stream import part_index, split_scores
from circuits.explain.task_decomposition import TaskDecomposition, pool_lifts, strongest_parts
from circuits.explain.text import Text, TextLike, read_text_or_task
from circuits.models.loading import ModelLike, load
from circuits.models.memory import check_memory
from circuits.models.model import Model
from circuits.tasks.make_task import TaskLike

STATISTICS = ("std", "lift", "centred_std")
MAX_NUMBERS = 160_000_000  # parts × tokens × d_head
_BYTES_A_NUMBER, _BYTES_A_CELL = 40, 52  # at the peak: for each of those, and each (query, key)


@dataclass(frozen=True, repr=False)
class Decomposition(Result):
    """The term of parts `a` and `b` is `scale * q[a] @ k[b].T`. Soft caps apply after the sum."""

    model: str
    head: Node
    text: Text
    parts: tuple[str, ...]
    q: Split
    k: Split
    scale: float
    cap: float | None
    scores: Float[Tensor, "query key"]  # from the head's whole q and k, unmasked
    pattern: Float[Tensor, "query key"]
    visible: Bool[Tensor, "query key"]
    statistics: dict[str, Pairs]
    first_token: bool  # whether position 0 counts in the statistics and in each row's mean

    def __repr__(self) -> str:
        size = f"{len(self.parts)} parts on {len(self.text)} tokens"
        size += "" if self.first_token else ", the first left out"
        return f"<Decomposition of {self.head}: {size}, remainder {self.remainder:.1e}>"

    def total(self) -> Float[Tensor, "query key"]:
        """The sum of all terms."""
        return self.scale * self.q.sum(0) @ self.k.sum(0).T

    @property
    def remainder(self) -> float:
        """The most by which the terms miss a visible score, relative to the largest score."""
        missed, largest = (
            x[self.visible].abs().max() for x in (self.total() - self.scores, self.scores)
        )
        return float(missed / largest if largest else missed)

    def frame(self) -> pd.DataFrame:
        """Every pair's `std`, `lift` and `centred_std`, greatest lift first."""
        return self._by_pair(self.statistics).sort_values(
            "lift", ascending=False, kind="stable", ignore_index=True
        )

    def part_lifts(self) -> pd.DataFrame:
        """By part: the lift of all terms with it on the query side, and on the key side."""
        lift = self.statistics["lift"].numpy()
        columns = {"query_lift": lift.sum(1), "key_lift": lift.sum(0)}
        return pd.DataFrame(columns, pd.Index(self.parts, name="part"))

    def norms(self, side: str) -> pd.DataFrame:
        """Parts down, positions across: each part's norm in the `query` or the `key`."""
        check_choice("side", side, ("query", "key"))
        norms = (self.q if side == "query" else self.k).norm(dim=-1).numpy()
        return pd.DataFrame(norms, self.parts).rename_axis(index="part", columns="position")

    def pair(self, query_part: str, key_part: str, centred: bool = False) -> np.ndarray:
        """One term as a (query, key) map, NaN where masked. `centred` removes each row's mean."""
        q, k = self.q[part_index(self.parts, query_part)], self.k[part_index(self.parts, key_part)]
        term = (self.scale * q.double() @ k.double().T).masked_fill(~self.visible, torch.nan)
        if centred and not self.first_token:
            term[:, 0] = torch.nan
        return (term - term.nanmean(-1, keepdim=True) if centred else term).numpy()

    def cell(self, query: int, key: int) -> pd.DataFrame:
        """Why this token attends to that one: each pair's `score` there, and its `lead`.

        The lead is the score less the pair's mean over the keys that this query can see.
        """
        self.text.check_cell(query, key)
        if not self.visible[query, key]:
            raise InputError(
                f"Token {key} is outside the sliding window of token {query}, so {self.head} "
                "cannot attend to it. Choose a nearer key."
            )
        q, k = self.scale * self.q[:, query].double(), self.k[:, key].double()
        counted = self.visible[query].clone()
        counted[0] &= self.first_token or query == 0
        usual = self.k[:, counted].mean(1, dtype=torch.float64)
        table = self._by_pair({"score": q @ k.T, "lead": q @ (k - usual).T})
        return table.sort_values("lead", ascending=False, kind="stable", ignore_index=True)

    def matrix(self, statistic: str = "lift", top: int | None = None) -> pd.DataFrame:
        """Query parts down, key parts across; with `top`, each side's strongest parts only."""
        check_choice("statistic", statistic, STATISTICS)
        values = self.statistics[statistic].numpy()
        whole = pd.DataFrame(values, self.parts, self.parts)
        whole = whole.rename_axis(index="query_part", columns="key_part")
        return strongest_parts(whole, top)

    def chart(self, statistic: str = "lift", top: int | None = 30) -> Chart:
        from circuits.charts.heatmaps import matrix_heatmap

        title = statistic.replace("_", " ")
        return matrix_heatmap(self.matrix(statistic, top), title, signed=statistic == "lift")

    def _by_pair(self, columns: dict[str, Pairs]) -> pd.DataFrame:
        pairs = pd.MultiIndex.from_product([self.parts] * 2, names=["query_part", "key_part"])
        flat = {name: values.flatten().numpy() for name, values in columns.items()}
        return pd.DataFrame(flat, pairs).reset_index()


@verb
def decompose(
    model: ModelLike,
    head: str | Node,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    query: str | int | None = None,
    key: str | int | None = None,
    first_token: bool | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Decomposition | TaskDecomposition:
    """Splits a head's attention scores into one term for each (query part, key part) pair.

    On a text the terms are kept for every pair of tokens. On a task their lifts are averaged over
    the prompts, between two named positions.

    Args:
        model: A loaded model, or anything that `load` takes.
        head: Such as `L5H1`.
        text: A string, token ids to use exactly as given, or a `Task`. By default, random tokens
            given twice.
        task: In place of `text`: a task, or anything that `make_task` takes.
        query: The position that attends: a name, or a token's index. By default, all after the
            first. With `query` or `key`, a text counts as a task of one prompt.
        key: The position attended to. By default, wherever the head attends.
        first_token: False leaves position 0, the attention sink, out of each row's mean and out
            of the averages. By default it counts on a text, and is left out on a task.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    head = parse_head(head)
    model = load(model)
    head = model.arch.head(head)
    made = read_text_or_task(model, text, task, seed, bos, pooled=(query, key) != (None, None))
    if isinstance(made, Text):
        return _decompose_text(model, head, made, first_token in (None, True))
    _check_size(model, head, max(map(len, made.clean)))
    return pool_lifts(model, head, made, query, key, bool(first_token))


def _decompose_text(model: Model, head: Node, text: Text, first_token: bool) -> Decomposition:
    _check_size(model, head, len(text))
    attention, length = model.attention(head.layer), len(text)
    with portion(0, 0.6):
        split = split_scores(model.network, text.tensor(model.device), head)
    q, k, scores = split.q[:, 0], split.k[:, 0], split.scores[0]
    seen = visible(attention, length, q.device)
    counted = counted_cells(attention, length, first_token, q.device)
    report_progress("Measuring every pair of parts", 0.6)
    kept = slice(0 if first_token else 1, None)
    std, centred_std = (
        attention.scale * x for x in spreads(q[:, kept], k[:, kept], seen[kept, kept])
    )
    lift = lifts(attention, q[:, 1:], k, scores[1:], counted[1:])
    report_progress("Measuring every pair of parts", 1.0)
    return Decomposition(
        model=model.name,
        head=head,
        text=text,
        parts=split.parts,
        q=q.cpu(),
        k=k.cpu(),
        scale=attention.scale,
        cap=attention.cap,
        scores=scores.cpu(),
        pattern=softmax(attention, scores.clone(), seen).cpu(),
        visible=seen.cpu(),
        statistics={"std": std.cpu(), "lift": lift.cpu(), "centred_std": centred_std.cpu()},
        first_token=first_token,
    )


def _check_size(model: Model, head: Node, length: int) -> None:
    n_parts = 3 + head.layer * (model.arch.n_heads + 1)
    most = MAX_NUMBERS // (n_parts * model.arch.d_head)
    if length > most:
        raise InputError(
            f"{head} reads about {n_parts:,} parts, which can be kept for at most {most:,} "
            f"tokens, and the text has {length:,}. Shorten it."
        )
    needed = _BYTES_A_NUMBER * n_parts * model.arch.d_head * length + _BYTES_A_CELL * length**2
    what = f"Decomposing the scores of {head} on {length:,} tokens"
    check_memory(needed, model.device, what, "Use a shorter text.")
