"""`lens`: what any head, MLP, neuron or point of the stream says about the output, by prompt.

A writer is read as its direct effect on each logit. A point of the stream is read as if the model
ended there, which is the logit lens (nostalgebraist 2020).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from circuits.core.devices import verb
from circuits.core.errors import InputError, check_count
from circuits.core.parts import LOGITS, Edge, Node, Part, PartLike
from circuits.core.progress import Progress, portion, silent
from circuits.core.results import Chart
from circuits.explain import pooling
from circuits.explain.neuron_card import NeuronCard, make_cards
from circuits.explain.pooling import TaskResult
from circuits.explain.unembedding import ANSWERS, Reading, own_words, possible_outputs
from circuits.models.loading import ModelLike, load
from circuits.models.model import Model
from circuits.tasks.make_task import TaskLike, make_task
from circuits.tasks.positions import END, find_position
from circuits.tasks.task import Task

_LISTED = 5  # tokens at each end, in a row of the table
_PANELS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Lens(TaskResult):
    """A logit is less the mean over the vocabulary, and rank 1 is the most raised token.

    The `words` are each prompt's own: its `answer`, its `wrong` one, its `donor`'s answer, and the
    first token at each named position, such as `@IO`. Of several answers, the logit is their mean
    and the rank their best. Both are NaN where a prompt lacks the word or the part's position.
    """

    parts: tuple[str, ...]
    words: tuple[str, ...]
    variable: str | None  # whose donors' answers are read
    logits: Float[Tensor, "part word prompt"]
    ranks: Float[Tensor, "part word prompt"]
    best: Int[Tensor, "part word prompt"]  # the word's token that has that rank
    end_ids: Int[Tensor, "part token prompt"]  # the most raised, and then the most lowered
    end_logits: Float[Tensor, "part token prompt"]
    outputs: tuple[int, ...]  # the tokens that begin any prompt's answers
    output_logits: Float[Tensor, "part output prompt"]
    cards: dict[str, NeuronCard]  # for each part that is a neuron
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        what = ", ".join(self.parts) if len(self.parts) < 4 else f"{len(self.parts)} parts"
        return f"<Lens on {what} in {self.model}, on {self.source}>"

    def frame(self) -> pd.DataFrame:
        """A row for each part and prompt: its labels, each answer's token, logit and rank, and the
        tokens that are raised and lowered most."""
        labels = {f"label:{name}": values for name, values in self.task.labels.items()}
        prompts = self._by_prompt().assign(**labels)
        tables = [self._of_part(index, prompts) for index in range(len(self.parts))]
        return pd.concat(tables, ignore_index=True)

    def summary(self) -> pd.DataFrame:
        """For each part and word: the mean `logit` with its interval, and the median `rank`."""
        table = pooling.means(self.logits, "logit", part=self.parts, word=self.words)
        return table.assign(rank=pd.DataFrame(self.ranks.flatten(0, 1).numpy()).median(axis=1))

    def tokens(self, part: str | None = None, row: int = 0) -> pd.DataFrame:
        """The ten tokens that a part raises most on one prompt, and the ten that it lowers most."""
        check_count("The prompt's row", row, 0, len(self.task) - 1)
        ids, logits = (x[self._index(part), :, row] for x in (self.end_ids, self.end_logits))
        table = {"id": ids.numpy(), "token": self.vocabulary.pieces(ids.tolist())}
        return pd.DataFrame(table | {"logit": logits.numpy()}).dropna().drop_duplicates("id")

    def by_label(self, label: str, part: str | None = None) -> pd.DataFrame:
        """A label's values down, and the task's possible answers across: their mean logits.

        Each row is less its own mean, since raising all answers alike chooses none of them.
        """
        name, groups = pooling.label_groups(self.task, label)
        if len(self.outputs) < 2:
            raise InputError(
                f"The task {self.task.name} has no answers to set against {name}. Give each prompt "
                "an answer, or look at the tokens raised, in the table."
            )
        logits = self.output_logits[self._index(part)]
        means = np.stack([logits[:, rows].nanmean(-1).numpy() for rows in groups.values()])
        pieces = pd.Index(self.vocabulary.pieces(list(self.outputs)), name="output")
        return pd.DataFrame(
            means - means.mean(1, keepdims=True), pd.Index(groups, name=name), pieces
        )

    def card(self, neuron: str | None = None) -> NeuronCard:
        """Of one of the parts. If there is one part, it need not be named."""
        if (name := self.parts[self._index(neuron)]) not in self.cards:
            raise InputError(f"{name} is not a neuron, so it has no card. Name one, as in L10N7.")
        return self.cards[name]

    def chart(self, label: str | None = None, part: str | None = None) -> Chart:
        """The answers' logits part by part, or one part's at each word. With a `label`: that label
        against the output, for one part or each of the first six."""
        from circuits.charts.heatmaps import label_heatmap
        from circuits.charts.intervals import mean_bars, mean_points

        parts = self.parts if part is None else [self.parts[self._index(part)]]
        if label is not None:
            matrices = {name: self.by_label(label, name) for name in parts[:_PANELS]}
            first = f"; the first {_PANELS} parts" * (len(parts) > _PANELS)
            return label_heatmap(matrices, f"Logits in {self.model}, on {self.source}{first}")
        table = self.summary().dropna(subset="logit")
        if len(parts) == 1:
            own = table[table["part"] == parts[0]]
            return mean_bars(own, "word", "logit", f"{parts[0]} in {self.model}, on {self.source}")
        answers = table[table["word"].isin(ANSWERS)]
        return mean_points(answers, "part", "logit", repr(self)[1:-1], series="word")

    def _shown(self) -> pd.DataFrame:
        return self.summary()

    def _of_part(self, index: int, prompts: pd.DataFrame) -> pd.DataFrame:
        table, pieces = prompts.copy(), self.vocabulary.pieces
        table.insert(0, "part", self.parts[index])
        for number, word in enumerate(self.words):
            if word in ANSWERS:
                table[f"{word}_token"] = pieces(self.best[index, number].tolist())
                table[f"{word}_logit"] = self.logits[index, number].numpy()
                table[f"{word}_rank"] = pd.array(self.ranks[index, number].numpy(), "Int64")
        ends = self.end_ids[index]
        table["raises"] = [*map(pieces, ends[:_LISTED].T.tolist())]
        table["lowers"] = [*map(pieces, ends.flip(0)[:_LISTED].T.tolist())]
        return table[~self.end_logits[index, 0].isnan().numpy()]

    def _index(self, part: str | None) -> int:
        """A part's position may be left out, if it was read at only one."""
        node, at = (None, None) if part is None else Part.parse(part)
        found = [
            index
            for index, own in enumerate(map(Part.parse, self.parts))
            if node in (None, own.what) and str(at or own.at).casefold() == str(own.at).casefold()
        ]
        if len(found) != 1:
            raise InputError(f"Name one of the parts that were read, such as {self.parts[-1]}.")
        return found[0]


@verb
def lens(
    model: ModelLike,
    parts: PartLike | Iterable[PartLike] = "resid",
    task: TaskLike = "induction",
    *,
    variable: str | None = None,
    seed: int = 0,
    bos: bool = True,
    progress: Progress = silent,
) -> Lens:
    """What heads, MLPs, neurons or points of the stream say about the output, prompt by prompt.

    Args:
        model: A loaded model, or anything that `load` takes.
        parts: Such as `L9H9`, `MLP10`, `L10N7`, `embed` or `resid9`, each at `END` or at
            `@POSITION`. `resid` and `MLP` alone stand for that of every layer.
        task: One prompt, a task, or anything else that `make_task` takes.
        variable: Whose donors' answers are read. By default, the task's first.
        seed: Which prompts a built-in task draws.
        bos: Whether prompts begin with the start token.
        progress: Called with a label and the share that is done.
    """
    model = load(model)
    made = make_task(model, task, seed=seed, bos=bos)
    chosen = _parts(model, made, parts)
    variable = next(iter(made.variable_names), None) if variable is None else variable
    variable = None if variable is None else made.find_variable(variable)
    with portion(0, 0.3):
        words, notes = own_words(model, made, variable)
    reading = Reading(model, chosen, words, possible_outputs(model, made))
    with portion(0.3, 0.9):
        found = reading.measure(made)
    with portion(0.9, 1):
        cards = make_cards(model, made, reading.neurons, found.pop("places"), found.pop("neurons"))
    names = tuple(map(str, chosen)), tuple(words), variable
    fields: dict[str, Any] = {"outputs": reading.outputs, "cards": cards, "notes": notes, **found}
    return Lens(*pooling.origin(model, made), *names, **fields)


def _parts(model: Model, task: Task, given: PartLike | Iterable[PartLike]) -> list[Part]:
    layers = range(model.arch.n_layers)
    every: dict[str, list[Any]] = {
        "resid": [*map(Node.resid, [*layers, len(layers)])],
        "mlp": [*map(Node.mlp, layers)],
    }
    several = isinstance(given, Iterable) and not isinstance(given, str | Node | Part | Edge)
    parts = []
    for name in given if several else [given]:
        what, marked, at = str(name).partition("@")
        nodes = every.get(what.strip().lower()) or [what]
        parts += [Part.parse(f"{node}{marked}{at}") for node in nodes]
    if not parts:
        raise InputError("No part was named. Name at least one, as in 'MLP10@END' or 'resid'.")
    for part in parts:
        if isinstance(part.what, Edge) or part.what == LOGITS:
            raise InputError(
                f"{part.what} has no output of its own to read. Name a head, an MLP, a neuron or "
                f"a point of the stream; resid{len(layers)} gives the model's own logits."
            )
        model.check_part(part.what)
    return list(dict.fromkeys(Part(what, find_position(task, at or END)) for what, at in parts))
