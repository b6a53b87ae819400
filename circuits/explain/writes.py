"""`head_writes`: the tokens that a head's output raises and lowers, and what it attended to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import check_count
from circuits.core.parts import Node, parse_head
from circuits.core.progress import Progress, silent
from circuits.core.results import Chart
from circuits.engine.loop import LayerState, forward
from circuits.engine.plan import Plan
from circuits.explain import pooling
from circuits.explain.attention import attention_from
from circuits.explain.direct import centred_logit, direct_effect
from circuits.explain.pooling import Position, TaskResult
from circuits.explain.text import TextLike, read_text_or_task
from circuits.explain.tokens import Table, Tables
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.make_task import TaskLike
from circuits.tasks.positions import END

_LISTED = 5  # tokens at each end, for each prompt
_PROMPTS = 256  # unembedded at once


@dataclass(frozen=True, eq=False, repr=False)
class Writes(TaskResult):
    """A `logit` is what the head adds straight to a token's logit, less its mean over all tokens.

    The final norm's scale is held at its true value. A prompt that lacks the position is left out.
    """

    head: Node
    position: Position
    keys: tuple[str, ...]
    outputs: Float[Tensor, "d_head prompt"]  # over the final norm's scale
    unembedded: Table  # each token's logit is its row times an output
    seen: pd.DataFrame  # the table of `by_token`

    def __repr__(self) -> str:
        return f"<What {self._caption()}>"

    def frame(self) -> pd.DataFrame:
        """For each prompt: the token attended to most, the first aside, and what the head writes.

        `rank` is that token's place among all that the head raises: 1 is the most raised, and the
        size of the vocabulary the most lowered.
        """
        return self._attended.copy()

    def tokens(self, count: int = 10) -> pd.DataFrame:
        """The `count` tokens raised most on average over the prompts, then those lowered most."""
        check_count("count", count)
        order = (self.unembedded @ self.outputs.nanmean(-1)).argsort(descending=True)
        ids = torch.cat([order[:count], order[count:][-count:]])
        table = pooling.means(self.unembedded[ids] @ self.outputs, "logit", id=ids.tolist())
        table.insert(1, "token", self.vocabulary.pieces(ids.tolist()))
        return table

    def by_token(self) -> pd.DataFrame:
        """For each token of each prompt that the head can see: its attention, and its logit."""
        return self.seen.copy()

    def by_position(self) -> pd.DataFrame:
        """For each named position: the mean attention to it, and the mean logit of its token.

        Where a name has several tokens, the logit is that of the one attended to most.
        """
        groups = self.seen.groupby(["key", "row"])["attention"]
        logits = self.seen.loc[groups.idxmax()].set_index(["key", "row"])["logit"]
        keys = [key for key in self.keys if key in logits.index]
        attention, logit = (
            pooling.means(torch.tensor(column.unstack().loc[keys].to_numpy()), name, key=keys)
            for name, column in (("attention", groups.sum()), ("logit", logits))
        )
        ends = attention[["attention", "low", "high"]].add_prefix("attention_")
        return logit.join(ends.rename(columns={"attention_attention": "attention"}))

    def chart(self) -> Chart:
        """Each token's logit against the attention paid to it. Copying rises, suppression falls."""
        from circuits.charts.intervals import attention_and_logit

        return attention_and_logit(self.seen, self.keys, f"What {self._caption()}")

    def token_chart(self, count: int = 8) -> Chart:
        from circuits.charts.intervals import token_bars

        return token_bars(self.tokens(count), "logit", f"What {self._caption()}")

    @cached_property
    def _attended(self) -> pd.DataFrame:
        aside = self.seen["attention"].where(self.seen["position"] > 0, -1)
        table = self.seen.loc[aside.groupby(self.seen["row"]).idxmax()].reset_index(drop=True)
        ranks, raised, lowered = list[int](), list[list[str]](), list[list[str]]()
        for chunk in torch.tensor(table[["row", "id"]].to_numpy()).split(_PROMPTS):
            logits = self.outputs[:, chunk[:, 0]].T @ self.unembedded.T
            ranks += (1 + (logits > logits.gather(1, chunk[:, 1:])).sum(-1)).tolist()
            for listed, largest in ((raised, True), (lowered, False)):
                ids = logits.topk(min(_LISTED, logits.shape[1]), largest=largest).indices
                listed += map(self.vocabulary.pieces, ids.tolist())
        return self._by_prompt().merge(table).assign(rank=ranks, raises=raised, lowers=lowered)

    def _caption(self) -> str:
        return f"{self.head} writes at {pooling.describe(self.position)}, on {self.source}"


@verb
def head_writes(
    model: ModelLike,
    head: str | Node,
    text: TextLike = None,
    *,
    task: TaskLike = None,
    position: str | int = END,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Writes:
    """The tokens that a head's output at one position raises and lowers, straight at the logits.

    Args:
        model: A loaded model, or anything that `load` takes.
        head: Such as `L9H9`.
        text: A string, token ids to use exactly as given, or a `Task`. By default, random tokens
            given twice.
        task: In place of `text`: a task, or anything that `make_task` takes.
        position: A position's name, or a token's index. A name's tokens are averaged.
        seed: Which random tokens, or which prompts of a built-in task, are drawn.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    head = parse_head(head)
    model = load(model)
    head = model.arch.head(head)
    made, on_text = read_text_or_task(model, text, task, seed, bos)
    position, keys = pooling.check_position(made, position), pooling.key_names(made)
    outputs, tables = pooling.empty_values(made, model.arch.d_head), []
    rows, norm = (
        model.attention(head.layer).output_weights()[head.index],
        model.network.unembedding.norm,
    )

    def read(batch: Batch, _: Plan) -> tuple[Tensor, pd.DataFrame]:
        queries = batch.at(position)
        output, attention = _read_head(model, head, batch, queries)
        tokens = centred_logit(model, batch.tokens).direction(norm)
        columns = {
            "id": batch.tokens,
            "key": pooling.key_indices(batch, keys),
            "attention": attention,
            "logit": direct_effect(output[:, None, None], rows[None], tokens)[..., 0],
        }
        return output.T.cpu(), _token_table(batch, queries, columns)

    for batch, (output, table) in map_batches(
        model, pooling.without_answers(made), read, plain=True
    ):
        outputs[:, batch.rows] = output
        tables.append(table)
    seen = pd.concat(tables).sort_values(["row", "position"], ignore_index=True)
    seen.insert(3, "token", model.vocabulary.pieces(seen["id"].tolist()))
    seen["key"] = np.array(keys, dtype=object)[seen["key"]]
    named = *pooling.origin(model, made, on_text), head, position, tuple(keys)
    return Writes(*named, outputs, Tables(model).logits(rows).cpu(), seen)


def _read_head(
    model: Model, head: Node, batch: Batch, queries: Tensor
) -> tuple[Float[Tensor, "prompt d_head"], Float[Tensor, "prompt key"]]:
    """Its output over the final norm's scale, and its attention, both averaged over `queries`."""

    def capture(state: LayerState) -> tuple[Tensor, Tensor] | None:
        if state.layer != head.layer:
            return None
        return state.heads.written[:, head.index], attention_from(queries, state)[:, head.index]

    done = forward(model.network, batch.tokens, capture)
    written, attention = done.captured[head.layer]
    scaled = written / model.network.unembedding.norm.scale(done.resid)
    return (scaled * queries[..., None]).sum(1) / queries.sum(1, keepdim=True), attention


def _token_table(batch: Batch, queries: Tensor, columns: dict[str, Tensor]) -> pd.DataFrame:
    """A row for each token up to its prompt's last query."""
    prompts, positions = cells = torch.where(queries.flip(1).cumsum(1).flip(1) > 0)
    table = {
        "row": np.array(batch.rows)[prompts.cpu().numpy()],
        "position": positions.cpu().numpy(),
    }
    return pd.DataFrame(table | {name: x[cells].cpu().numpy() for name, x in columns.items()})
