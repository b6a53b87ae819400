"""Directions in the residual stream, read as a number for each real token of the vocabulary."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.errors import InputError, check_count
from circuits.core.progress import track
from circuits.engine.products import linear
from circuits.engine.weights import widen
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary

Table = Float[Tensor, "vocab rank"]
Directions = Float[Tensor, "rank d_model"]

_CHUNK = 2048  # tokens widened, or run through the first MLP, at once
_ROWS, _COLUMNS = 2048, 1024  # of a vocabulary × vocabulary matrix, at once
_extended: "WeakKeyDictionary[Model, Tensor]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Tables:
    """With `extended`, layers after the first see each embedding plus MLP0's output on it."""

    model: Model
    extended: bool = False

    def read(self, layer: int, directions: Directions) -> Table:
        """Each token's embedding along directions that this layer reads."""
        if self.extended and layer > 0:
            return self._extended_embedding() @ directions.T
        embedding = self.model.embedding()
        return self._along(embedding.tokens, directions) * embedding.scale

    def logits(self, directions: Directions) -> Table:
        """What each direction adds to each token's logit, less the mean over tokens."""
        unembedding = self.model.network.unembedding
        normed = unembedding.norm.amplify(unembedding.norm.centre(directions))
        logits = self._along(unembedding.linear.weight, normed)
        return logits - logits.mean(0)

    def far_side(self, layer: int, kind: str, directions: Directions) -> Table:
        """Where an edge ends: in the logits for V, else at the token on the score's other side."""
        return self.logits(directions) if kind == "V" else self.read(layer, directions)

    def check_extends(self, layer: int) -> None:
        """Refuses to extend the embedding where that would do nothing for this layer's heads."""
        if self.extended and self.model.network.blocks[0].mlp is None:
            reason = f"{self.model.name} has no MLPs"
        elif self.extended and layer == 0:
            reason = "heads in layer 0 come before it"
        else:
            return
        raise InputError(
            f"The extended embedding adds the first MLP, and {reason}. Use the plain embedding."
        )

    def _along(self, weight: Float[Tensor, "row d_model"], directions: Directions) -> Table:
        real = weight[: self.model.vocabulary.size]
        return torch.cat([widen(rows) @ directions.T for rows in real.split(_CHUNK)])

    def _extended_embedding(self) -> Float[Tensor, "vocab d_model"]:
        model, mlp = self.model, self.model.network.blocks[0].mlp
        if model not in _extended and mlp is not None:
            ids = torch.arange(model.vocabulary.size, device=model.device)
            table = model.embedding().of_tokens(ids)
            for rows in track(table.split(_CHUNK), "Extending the embedding"):
                rows += mlp(rows)
            _extended[model] = table
        return _extended[model]


def find_token(vocabulary: Vocabulary, token: str | int) -> int:
    """The id of one token, given as its id or as its text."""
    if not isinstance(token, str):
        check_count("A token id", token, 0, vocabulary.size - 1)
        return int(token)
    ids = vocabulary.encode(token, bos=False)
    # Some tokenizers put a lone space piece before text that is encoded alone.
    exact = [each for each in ids if vocabulary.piece(each) == token]
    if len(exact) == 1 or len(ids) == 1:
        return (exact or ids)[0]
    pieces = ", ".join(repr(piece) for piece in vocabulary.pieces(ids[:8]))
    raise InputError(
        f"{token[:60]!r} is {len(ids)} tokens{f' ({pieces})' if ids else ''}. Give exactly one; "
        "most words are one token when they begin with a space."
    )


def copying_score(left: Table, right: Table) -> float:
    """`Σλ / Σ|λ|`. The product has the non-zero eigenvalues of the small `right.T @ left`."""
    eigenvalues = torch.linalg.eigvals((right.T @ left).cpu().double())
    size = eigenvalues.abs().sum()
    return float(eigenvalues.real.sum() / size) if size else 0.0


def own_ranks(left: Table, right: Table, most: int) -> Int[Tensor, "vocab"]:
    """How many other entries of each row equal or beat its diagonal one, counted up to `most`.

    The matrix is `left @ right.T`, and is never formed. It may have more columns than rows.
    """
    own = (left * right[: len(left)]).sum(-1)
    rivals = torch.zeros_like(own, dtype=torch.int64)
    ids = torch.arange(len(own), device=own.device)
    for first in track(range(0, len(right), _COLUMNS), "Ranking every token"):
        tile = right[first : first + _COLUMNS]
        # In most heads nearly every row is beaten often enough in the first tile, and drops out.
        for rows in ids[rivals < most].split(_ROWS):
            values = linear(left[rows], tile)
            inside = (rows >= first) & (rows < first + len(tile))
            values[inside, rows[inside] - first] = -torch.inf
            rivals[rows] += values.ge_(own[rows, None]).sum(-1).long()
    return rivals.clamp(max=most)
