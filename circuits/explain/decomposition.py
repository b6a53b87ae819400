"""A head's attention scores as a sum of terms, one for each (query part, key part) pair.

The method is that of Elhage et al. (2021), carried through norms, biases and rotary positions.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Node
from circuits.core.progress import Progress, portion
from circuits.core.results import Chart, Result
from circuits.engine.attention import pattern as pattern_of
from circuits.engine.attention import project_all, raw_scores, visible
from circuits.explain.spread import Pairs, Split, lifts, spreads
from circuits.explain.stream import in_order, part_index, split_inputs
from circuits.explain.text import Text
from circuits.models.model import Model

STATISTICS = ("std", "lift", "centred_std")
MAX_NUMBERS = 160_000_000  # parts × tokens × d_head; the reduction then takes about 6 GB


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

    def __repr__(self) -> str:
        size = f"{len(self.parts)} parts on {len(self.text)} tokens"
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
        usual = self.k[:, self.visible[query]].mean(1, dtype=torch.float64)
        table = self._by_pair({"score": q @ k.T, "lead": q @ (k - usual).T})
        return table.sort_values("lead", ascending=False, kind="stable", ignore_index=True)

    def matrix(self, statistic: str = "lift", top: int | None = None) -> pd.DataFrame:
        """Query parts down, key parts across; with `top`, each side's strongest parts only."""
        check_choice("statistic", statistic, STATISTICS)
        values = self.statistics[statistic].numpy()
        whole = pd.DataFrame(values, self.parts, self.parts)
        whole = whole.rename_axis(index="query_part", columns="key_part")
        if top is None:
            return whole
        check_count("top", top)
        rows, columns = (np.sort(np.argsort(-np.abs(values).max(axis))[:top]) for axis in (1, 0))
        return whole.iloc[rows, columns]

    def chart(self, statistic: str = "lift", top: int | None = 30) -> Chart:
        from circuits.charts.parts import matrix_heatmap

        title = statistic.replace("_", " ")
        return matrix_heatmap(self.matrix(statistic, top), title, signed=statistic == "lift")

    def _by_pair(self, columns: dict[str, Pairs]) -> pd.DataFrame:
        pairs = pd.MultiIndex.from_product([self.parts] * 2, names=["query_part", "key_part"])
        flat = {name: values.flatten().numpy() for name, values in columns.items()}
        return pd.DataFrame(flat, pairs).reset_index()


def decompose_head(model: Model, head: Node, text: Text, progress: Progress) -> Decomposition:
    _check_size(model, head, text)
    attention, tokens = model.attention(head.layer), text.tensor(model.device)
    sides, resid = split_inputs(model.network, tokens, head, "QK", portion(progress, 0, 0.6))
    names = in_order(sides[0] | sides[1])
    nothing = resid.new_zeros(len(text), attention.d_head)  # a bias may be on one side only
    q, k = (torch.stack([side.pop(name, nothing) for name in names]) for side in sides)
    whole = project_all(attention, resid, torch.arange(len(text), device=resid.device))
    own = whole.q[0, head.head], whole.k[0, head.head]
    scores = raw_scores(attention, *own)
    pattern, seen = pattern_of(attention, *own), visible(attention, len(text), q.device)
    progress("Measuring every pair of parts", 0.6)
    std, centred_std = spreads(q, k, seen)
    statistics = {"std": std, "lift": lifts(q, k, pattern, seen), "centred_std": centred_std}
    progress("Measuring every pair of parts", 1.0)
    return Decomposition(
        model=model.name,
        head=head,
        text=text,
        parts=tuple(names),
        q=q.cpu(),
        k=k.cpu(),
        scale=attention.scale,
        cap=attention.cap,
        scores=scores.cpu(),
        pattern=pattern.cpu(),
        visible=seen.cpu(),
        statistics={name: attention.scale * value.cpu() for name, value in statistics.items()},
    )


def _check_size(model: Model, head: Node, text: Text) -> None:
    n_parts = 3 + head.layer * (model.arch.n_heads + 1)
    most = MAX_NUMBERS // (n_parts * model.arch.d_head)
    if len(text) > most:
        raise InputError(
            f"{head} reads about {n_parts:,} parts, which can be kept for at most {most:,} "
            f"tokens, and the text has {len(text):,}. Shorten it."
        )
