"""`head_roles`, and the other measures of Olsson et al. (2022): token losses, in-context score."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import check_choice
from circuits.core.parts import Node
from circuits.core.progress import Progress, portion, silent
from circuits.core.results import Chart, Result
from circuits.engine.patterns import watch_heads
from circuits.engine.plan import Plan
from circuits.engine.weights import Unembedding
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.builtin.induction import induction
from circuits.tasks.task import Task

RESPELLED = "respelled_induction"
_ROLES = ("previous_token", "duplicate_token", "induction", "current_token")
_MEASURED = (*_ROLES, "first_token")
SCORES = (*_MEASURED, RESPELLED)

ROLE_CUTOFF = 0.4
# Most heads rest on the first token when they have nothing to do, so that label asks for more.
FIRST_TOKEN_CUTOFF = 0.9
RULE = (
    "A head is labelled by the highest of its previous-token, duplicate-token, induction and "
    f"current-token scores, if that is at least {ROLE_CUTOFF}. Failing that it is first-token, "
    f"if that score is at least {FIRST_TOKEN_CUTOFF}."
)
_LOGIT_ROWS = 128  # positions unembedded at once
_EARLY, _LATE = 50, 500


@dataclass(frozen=True, repr=False)
class Roles(Result):
    """`respelled_induction` is NaN where the vocabulary has too few words spelt in two ways."""

    model: str
    heads: tuple[Node, ...]
    scores: dict[str, Float[Tensor, "head"]]
    loss: Float[Tensor, "pos-1"]  # on each token after the first, averaged over prompts
    period: int
    start_token: bool
    seed: int
    rule: str = RULE

    def __repr__(self) -> str:
        return f"<Roles of {self.model}: {len(self.labels())} of {len(self.heads)} heads labelled>"

    def frame(self) -> pd.DataFrame:
        """One row a head: its scores, and its label or an empty string."""
        table = pd.DataFrame({name: values.numpy() for name, values in self.scores.items()})
        table.insert(0, "head", [str(head) for head in self.heads])
        roles = table[list(_ROLES)]
        resting = table["first_token"].ge(FIRST_TOKEN_CUTOFF).map({True: "first_token", False: ""})
        label = roles.idxmax(axis=1).where(roles.max(axis=1) >= ROLE_CUTOFF, resting)
        return table.assign(label=label.str.replace("_", "-"))

    def labels(self) -> dict[str, str]:
        """Each labelled head's label, by the head's name."""
        table = self.frame().query("label != ''")
        return dict(zip(table["head"], table["label"], strict=True))

    def loss_frame(self) -> pd.DataFrame:
        """The loss on the token at each position, and which copy of the block that is in."""
        length = len(self.loss) + 1
        table = pd.DataFrame({"position": range(1, length), "loss": self.loss.numpy()})
        repeated = table["position"] >= length - self.period
        return table.assign(block=repeated.map({False: "first", True: "repeat"}))

    def chart(self, score: str = "induction") -> Chart:
        from circuits.charts import heatmaps, style

        check_choice("score", score, SCORES)
        return heatmaps.head_heatmap(self.frame(), score, style.sequential(), "attention")


@verb
def head_roles(
    model: ModelLike, *, seed: int = 0, bos: bool = True, progress: Progress = silent
) -> Roles:
    """Every head's behaviour scores and label, and the loss by position, on repeated tokens.

    Args:
        model: A loaded model, or anything that `load` takes.
        seed: Which random tokens are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    task = induction(model, seed, bos)
    with portion(0, 0.5):
        found, losses = measure_behaviour(model, task, _MEASURED, losses=True)
    scores = dict(zip(_MEASURED, found.flatten(1), strict=True))
    scores[RESPELLED] = torch.full_like(scores["induction"], torch.nan)
    if prompts := respelled_prompts(model.vocabulary, task):
        respelled = Task("respelled", tuple(map(tuple, prompts)), period=task.period)
        with portion(0.5, 1):
            scores[RESPELLED] = measure_behaviour(model, respelled, ["induction"])[0].flatten()
    loss, period = losses.mean(-1), task.period or 0
    return Roles(model.name, tuple(model.arch.heads), scores, loss, period, task.start_token, seed)


def measure_behaviour(
    model: Model, task: Task, names: Sequence[str], losses: bool = False
) -> tuple[Float[Tensor, "name layer head"], Float[Tensor, "pos-1 prompt"]]:
    """Every head's mean scores on prompts of one length, and if asked for, each token's loss."""

    def watch(batch: Batch, _: Plan) -> Columns:
        scores, resid = watch_heads(model.network, batch.tokens, names, task.period or 0)
        tokens = batch.tokens if losses else batch.tokens[:, :1]
        return {
            "scores": scores[..., None].expand(*scores.shape, len(batch)),
            "losses": token_losses(model.network.unembedding, resid, tokens).T,
        }

    found = by_prompt(map_batches(model, task, watch))
    return found["scores"].mean(-1), found["losses"]


def respelled_prompts(vocabulary: Vocabulary, like: Task) -> list[list[int]]:
    """Prompts shaped like an induction task's, whose second block spells each word another way."""
    words, period = _spellings(vocabulary), like.period or 0
    if len(words) < period:
        return []
    rng = random.Random(like.seed)
    prompts = []
    for _ in range(len(like)):
        pairs = [rng.sample(word, 2) for word in rng.sample(words, period)]
        first, second = zip(*pairs, strict=True)
        prompts.append([*vocabulary.start(like.start_token), *first, *second])
    return prompts


def _spellings(vocabulary: Vocabulary) -> list[list[int]]:
    """Groups of tokens that differ only in case or in a leading space."""
    if vocabulary.tokenizer is None:
        return []
    groups = defaultdict(list)
    spellings = vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.ordinary)
    for token, spelling in zip(vocabulary.ordinary, spellings, strict=True):
        word = (spelling or "").lstrip("Ġ▁ ")  # byte-level BPE's and SentencePiece's spaces
        if word.isascii() and word.isalpha():
            groups[word.lower()].append(token)
    return [group for group in groups.values() if len(group) > 1]


def token_losses(
    unembedding: Unembedding,
    resid: Float[Tensor, "batch _pos d_model"],
    tokens: Int[Tensor, "#batch pos"],
) -> Float[Tensor, "batch pos-1"]:
    """The loss on each token after the first, from the last layer's output before it."""
    targets = tokens[:, 1:].expand(len(resid), -1)
    losses = resid.new_empty(targets.numel())  # first, or chunks would pin their logits' gaps
    columns = resid[:, : targets.shape[1]].flatten(0, 1), targets.flatten(), losses
    for rows, ids, out in zip(*(x.split(_LOGIT_ROWS) for x in columns), strict=True):
        out.copy_(F.cross_entropy(unembedding(rows), ids, reduction="none"))
    return losses.view(targets.shape)


def in_context_score(losses: Float[Tensor, "*run pos-1"]) -> Float[Tensor, "*run"]:
    """The loss at token 500 minus that at token 50; in a shorter text, the last tenth's minus
    the first's. It is negative when context helps."""
    if losses.shape[-1] >= _LATE:
        return losses[..., _LATE - 1] - losses[..., _EARLY - 1]
    tenth = max(1, losses.shape[-1] // 10)
    return losses[..., -tenth:].mean(-1) - losses[..., :tenth].mean(-1)
