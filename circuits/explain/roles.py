"""`head_roles`: what each head does on random tokens given twice, after Olsson et al. (2022)."""

import random
from collections import defaultdict
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import check_choice
from circuits.core.parts import Node
from circuits.core.progress import Progress, portion, silent
from circuits.core.results import Chart, Result
from circuits.engine.patterns import watch_heads
from circuits.explain.losses import token_losses
from circuits.models.loading import ModelLike, load
from circuits.models.vocabulary import Vocabulary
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
    period = task.period or 0
    model.certify_length(task.longest)
    tokens = torch.tensor(task.clean, device=model.device)
    with portion(0, 0.5):
        found, resid = watch_heads(model.network, tokens, _MEASURED, period)
    scores = dict(zip(_MEASURED, found.flatten(1), strict=True))
    loss = token_losses(model.network.unembedding, resid, tokens).mean(0).cpu()
    scores[RESPELLED] = torch.full_like(scores["induction"], torch.nan)
    if prompts := respelled_prompts(model.vocabulary, task):
        tokens = torch.tensor(prompts, device=model.device)
        with portion(0.5, 1):
            scores[RESPELLED] = watch_heads(model.network, tokens, ["induction"], period)[
                0
            ].flatten()
    return Roles(model.name, tuple(model.arch.heads), scores, loss, period, task.start_token, seed)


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
