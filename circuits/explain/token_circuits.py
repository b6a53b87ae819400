"""`weight_circuit`: maps from tokens to tokens that heads' weights define (Elhage et al. 2021).

Each is a vocabulary × vocabulary matrix, 10 GB for GPT-2, so it is kept as two thin factors. Norms'
gains are folded in; their per-token scales and all biases are left out.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_choice, check_count
from circuits.core.parts import Edge, Node
from circuits.core.progress import Progress, silent, track
from circuits.core.results import Chart, Result
from circuits.engine.folding import fold
from circuits.explain.mlp_writer import open_edge, read_mlp
from circuits.explain.positions import PositionCircuit, position_circuit
from circuits.explain.text import Heads, head_set
from circuits.explain.tokens import Table, Tables, copying_score, find_token, own_ranks
from circuits.models.loading import ModelLike, load
from circuits.models.vocabulary import Vocabulary
from circuits.scores.scoring import check_distance
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.task import Task

CIRCUITS = ("OV", "QK", "position")
QUERIES = ("embedding", "unembedding")
_PLACES = (1, 5, 10)
_CLEAR = 0.25  # of the vocabulary: enough to say what a circuit does to a token itself
_ONE_SIDED = 0.8  # a copying score beyond this has nearly all of its eigenvalues on one side


@dataclass(frozen=True, repr=False)
class TokenCircuit(Result):
    """The matrix `left @ right.T`. `axes` says what a row's token and a column's token are.

    `top1`, `top5` and `top10` are the shares of the vocabulary whose own column is that high in
    its row, and `bottom1`, `bottom5` and `bottom10` that low. `copying` is `Σλ / Σ|λ|`, for
    circuits that end in the logits. From an MLP, only a task's tokens have a row: the others' are
    NaN, and the shares are of the rest.
    """

    name: str
    axes: tuple[str, str]
    left: Table
    right: Table
    vocabulary: Vocabulary
    top1: float
    top5: float
    top10: float
    bottom1: float
    bottom5: float
    bottom10: float
    copying: float | None

    def __repr__(self) -> str:
        top = f"top 1 {self.top1:.1%}, top 5 {self.top5:.1%}"
        bottom = f"bottom 1 {self.bottom1:.1%}, bottom 10 {self.bottom10:.1%}"
        return f"<{self.name}: {self.reading}; {top}, {bottom}>"

    @property
    def reading(self) -> str:
        """What it does to a token itself, in words.

        It takes a quarter of the vocabulary in the top five or in the bottom five. Failing that, a
        copying score beyond ±0.8 shows a tendency.
        """
        verbs = ("matches", "avoids") if self.copying is None else ("copies", "suppresses")
        whom = "the same token" if self.copying is None else "the token attended to"
        whom = "the writer's token" if self.axes[0] == "read_by_writer" else whom
        if max(self.top5, self.bottom5) >= _CLEAR and self.top5 != self.bottom5:
            return f"{verbs[self.bottom5 > self.top5]} {whom}"
        if self.copying is not None and abs(self.copying) >= _ONE_SIDED:
            return f"{verbs[self.copying < 0]} {whom} weakly, by its eigenvalues alone"
        return f"neither {verbs[0]} nor {verbs[1]} {whom}"

    def frame(self) -> pd.DataFrame:
        names = "top1", "top5", "copying", "top10", "bottom1", "bottom5", "bottom10", "reading"
        return pd.DataFrame([{"circuit": self.name} | {x: getattr(self, x) for x in names}])

    def top_tokens(self, token: str | int, count: int = 10) -> pd.DataFrame:
        """The highest entries in one token's row: what it promotes, or what it matches."""
        return self._row_end(token, count, largest=True)

    def bottom_tokens(self, token: str | int, count: int = 10) -> pd.DataFrame:
        """The lowest entries in one token's row: what it suppresses, or what it avoids."""
        return self._row_end(token, count, largest=False)

    def _row_end(self, token: str | int, count: int, largest: bool) -> pd.DataFrame:
        check_count("count", count)
        row = self.right @ self.left[find_token(self.vocabulary, token)]
        if row.isnan().all():
            raise InputError(
                f"The MLP was not run on {token!r}, which is in none of the task's prompts. "
                "Choose a token that is, or another task."
            )
        values, ids = row.topk(min(count, len(row)), largest=largest)
        pieces = self.vocabulary.pieces(ids.tolist())
        return pd.DataFrame({"id": ids.numpy(), "token": pieces, "value": values.numpy()})

    def sample(self, size: int = 32, seed: int = 0) -> pd.DataFrame:
        """The entries among some random ordinary tokens, by id."""
        check_count("size", size, most=256)
        known = self.left[:, 0].isfinite().tolist()
        ordinary = [token for token in self.vocabulary.ordinary if known[token]]
        ids = sorted(random.Random(seed).sample(ordinary, min(size, len(ordinary))))
        table = pd.DataFrame((self.left[ids] @ self.right[ids].T).numpy(), ids, ids)
        return table.rename_axis(index=self.axes[0], columns=self.axes[1])

    def chart(self, size: int = 32, seed: int = 0) -> Chart:
        """A sample, less each row's mean. A diagonal shows tokens matching themselves."""
        from circuits.charts.heatmaps import matrix_heatmap

        sample = self.sample(size, seed)
        centred = sample.sub(sample.mean(axis=1), axis=0).reset_index(drop=True)
        centred = centred.set_axis(centred.index, axis=1)
        centred = centred.rename_axis(index=self.axes[0], columns=self.axes[1])
        return matrix_heatmap(centred, "less row mean", self.vocabulary.pieces(list(sample.index)))


@verb
def weight_circuit(
    model: ModelLike,
    of: Heads | Edge,
    circuit: str | None = None,
    *,
    query: str = "embedding",
    extended: bool = False,
    distance: int = 0,
    task: TaskLike = "induction",
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> TokenCircuit | PositionCircuit:
    """What weights alone do to tokens or positions.

    Args:
        model: A loaded model, or anything that `load` takes.
        of: A head; a list of heads, whose OV circuits are summed; or an edge, for its full circuit.
        circuit: For a head: `OV` (the default), `QK` or `position`.
        query: For `QK`: `embedding`, the token at the query, or `unembedding`, the token that is
            being predicted there.
        extended: Counts the first MLP as part of the embedding.
        distance: From key to query, for rotary models.
        task: For an edge from an MLP: the prompts whose tokens it is run on.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    check_choice("query", query, QUERIES)
    if query != "embedding" and circuit != "QK":
        raise InputError("Only a head's QK circuit has a query. Ask for QK, or leave query out.")
    tables = Tables(load(model), extended)
    model = tables.model
    check_distance(model, distance)
    if isinstance(of, Edge) or (isinstance(of, str) and ":" in of):
        if circuit is not None:
            raise InputError(f"The edge {of} has one full circuit. Leave {circuit!r} out.")
        edge = open_edge(tables, of)
        made = make_task(model, task, seed=seed, bos=bos) if edge.writer.is_mlp else None
        return _full_circuit(tables, edge, distance, made)
    heads = head_set(model, of)
    check_choice("circuit", circuit or "OV", CIRCUITS)
    if circuit not in (None, "OV") and len(heads) > 1:
        raise InputError(
            "Heads' scores do not add up, so only OV circuits are summed. Give one head."
        )
    if circuit == "position":
        return position_circuit(model, heads[0])
    tables.check_extends(heads[0].layer)
    if circuit == "QK":
        return _qk_circuit(tables, heads[0], query, distance)
    return _ov_circuit(tables, heads)


def _ov_circuit(tables: Tables, heads: Sequence[Node]) -> TokenCircuit:
    """`W_E OV W_U`, with `OV` summed over the heads."""
    folded = {
        layer: fold(tables.model.attention(layer)) for layer in {head.layer for head in heads}
    }
    v = torch.cat([folded[layer].v[index] for layer, _, index in heads])
    o = torch.cat([folded[layer].o[index] for layer, _, index in heads])
    if len(v) > v.shape[1]:  # many heads together are still of rank d_model at most
        v, o = torch.eye(v.shape[1], device=v.device), v.T @ o
    left, right = tables.read(min(heads).layer, v), tables.logits(o)
    name = f"OV circuit of {' + '.join(map(str, heads))}"
    return _measured(name, ("attended", "promoted"), left, right, tables)


def _qk_circuit(tables: Tables, head: Node, query: str, distance: int) -> TokenCircuit:
    """`W_E QK W_Eᵀ` or `W_Uᵀ QK W_Eᵀ`, scaled as the head scales its scores."""
    attention = tables.model.attention(head.layer)
    folded = fold(attention, distance)
    q, right = attention.scale * folded.q[head.index], tables.read(head.layer, folded.k[head.index])
    if query == "unembedding":
        name = f"QK circuit of {head}, from the unembedding"
        return _measured(name, ("predicted", "key"), tables.logits(q), right, tables)
    left = tables.read(head.layer, q)
    return _measured(f"QK circuit of {head}", ("query", "key"), left, right, tables)


def _full_circuit(tables: Tables, edge: Edge, distance: int, task: Task | None) -> TokenCircuit:
    """`W_E OV_writer B`, then `W_Eᵀ` or `W_U`. A row is the token that the writer attended to.

    For K that is `W_E QK OVᵀ W_Eᵀ` transposed, so matches are counted over queries for each key.
    An MLP's mean output at each of the `task`'s tokens takes the place of `W_E OV_writer`.
    """
    (writer, reader, kind), model, name = edge, tables.model, f"Full circuit of {edge}"
    attention = model.attention(reader.layer)
    near, far = (rows[reader.index] for rows in fold(attention, distance).reading(kind))
    right = tables.far_side(reader.layer, kind, far if kind == "V" else attention.scale * far)
    if task is None:
        heads, row = fold(model.attention(writer.layer)), "attended_by_writer"
        left = tables.read(writer.layer, near @ heads.o[writer.index].T @ heads.v[writer.index])
    else:
        written, row = read_mlp(tables, edge, task), "read_by_writer"
        left = torch.full_like(right, torch.nan)
        left[written.tokens] = written.means @ near.T
        name += f", on the {len(written.tokens):,} tokens of {task.name}"
    axes = row, {"Q": "key", "K": "query", "V": "promoted"}[kind]
    return _measured(name, axes, left, right, tables)


def _measured(
    name: str, axes: tuple[str, str], left: Table, right: Table, tables: Tables
) -> TokenCircuit:
    figures: dict[str, float] = {}
    rows, columns = left, right
    if not (known := left[:, 0].isfinite()).all():  # those tokens' own columns go first
        rows, columns = left[known], torch.cat([right[known], right[~known]])
    for end, signed in track({"top": rows, "bottom": -rows}.items()):
        ranks = own_ranks(signed, columns, max(_PLACES))
        figures |= {f"{end}{n}": int((ranks < n).sum()) / len(ranks) for n in _PLACES}
    copying = copying_score(rows, columns[: len(rows)]) if axes[1] == "promoted" else None
    vocabulary = tables.model.vocabulary
    return TokenCircuit(name, axes, left.cpu(), right.cpu(), vocabulary, copying=copying, **figures)
