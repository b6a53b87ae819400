"""A task: prompts as token ids, their corrupt pairs, and a metric on which higher is better."""

import hashlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import xxhash

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.token_ids import Answers, Ids, Label, Spans, Variable, tokens_of
from circuits.tasks.token_views import task_frame, task_html

if TYPE_CHECKING:
    import pandas as pd

UNNAMED = "unnamed function"
CORRUPT = "corrupt"  # the corrupt prompts' name as a variable
_BY_PROMPT = ("clean", "corrupt", "answers", "wrong", "positions", "origins", "named_from")


@dataclass(frozen=True, repr=False)
class Task:
    """Prompts tokenised for one tokenizer. Make one with `circuits.make_task`."""

    name: str
    clean: tuple[Ids, ...]
    corrupt: tuple[Ids, ...] | None = None  # each prompt's pair, which may differ in length
    answers: tuple[Answers, ...] | None = None
    wrong: tuple[Answers, ...] | None = None
    metric: str = "next-token"  # one of ours, or the name of `function`
    first_scored: int = 0  # without answers, the predictions from this position on are scored
    period: int | None = None  # the length of the repeated block, if prompts are such a block twice
    start_token: bool = False  # whether one was added
    seed: int | None = None
    positions: tuple[Spans, ...] | None = None  # None where the user named none
    function: Callable[..., Any] | None = None  # the user's own metric
    notes: tuple[str, ...] = ()  # how the user's table was read
    spellings: Mapping[int, str] | None = field(default=None, compare=False)
    """What each of its token ids means to the tokenizer that it was made with."""
    vocabulary: Vocabulary | None = field(default=None, compare=False)  # to show its prompts
    origins: tuple[str, ...] | None = field(default=None, compare=False)  # such as "line 7"
    skipped_rows: int = 0  # of the user's, which could not be used
    incorrect_rows: int = 0  # left out because the model got them wrong
    unread: tuple[str, ...] = ()  # filled columns that may hold the answers, where none were found
    variables: Mapping[str, Variable] = field(default_factory=dict, hash=False)
    labels: Mapping[str, tuple[Label, ...]] = field(default_factory=dict, hash=False)
    """By name, a value for each prompt to group and plot by: all text, or all numbers."""
    named_from: tuple[Ids, ...] | None = None
    """The pairs whose differences name the positions, once donors have taken their place."""
    chat: bool = False  # whether the prompts are in the model's chat template
    date: str | None = None  # what that template was told, if it asks for today's
    guessed_spaces: bool = False  # whether we chose to put a space before an answer, or not to

    def __post_init__(self) -> None:
        if not self.clean:
            raise InputError(f"The task {self.name} has no prompts. Add at least one.")
        for row, prompt in enumerate(self.clean):
            # Whole sentences that differ in their first word share only the start token.
            if len(prompt) < 2 and not (prompt and all(self.continuations(row))):
                raise InputError(
                    f"Prompt {row + 1} has fewer than two tokens, so there is nothing to attend "
                    "to. Make it longer."
                )
        columns = [(name, each.donors) for name, each in self.variables.items()]
        for name, column in [*columns, *self.labels.items()]:
            if len(column) != len(self):
                raise InputError(
                    f"The task {self.name} has {len(self):,} prompts, and {name} has "
                    f"{len(column):,} values. Give it one for each prompt."
                )

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        return f"<Task {self.name}: {len(self)} prompts, {self.metric}>"

    def _repr_html_(self) -> str:
        return task_html(self)

    def frame(self) -> "pd.DataFrame":
        """A row a prompt: its text, answers, named tokens, line-up, donors and labels."""
        return task_frame(self)

    @property
    def cacheable(self) -> bool:
        """Nothing identifies an unnamed function, so results that depend on one are not stored."""
        return self.metric != UNNAMED

    @cached_property
    def digest(self) -> str:
        """Identifies the prompts and the metric, whatever the task is called."""
        metric = self.metric if self.cacheable else uuid.uuid4().hex
        content: list[object] = [self.clean, self.corrupt, self.answers, self.wrong]
        content += [metric, self.first_scored]
        content += [] if self.positions is None else [self.positions]
        content += [] if self.named_from is None else [self.named_from]
        return _hashed(tuple(content))

    @cached_property
    def variables_digest(self) -> str:
        """Identifies the variables and labels, which `digest` leaves out."""
        return _hashed((list(self.variables.items()), list(self.labels.items())))

    @property
    def variable_names(self) -> tuple[str, ...]:
        """A task that has only corrupt prompts has the one variable `corrupt`."""
        return tuple(self.variables) or (CORRUPT,) * (self.corrupt is not None)

    def find_variable(self, name: str) -> str:
        """The task's own spelling of a variable's name. Any corrupt prompts answer to `corrupt`."""
        names = [*self.variables, *[CORRUPT] * (self.corrupt is not None)]
        alike = [known for known in names if known.casefold() == str(name).strip().casefold()]
        if alike:
            return name if name in alike else alike[0]
        advice = (
            f"Its variables are: {', '.join(self.variable_names)}."
            if names
            else "It has none. Give each prompt a donor in a column variable:NAME, or a corrupt "
            "pair, or make the prompts from a template."
        )
        raise InputError(f"The task {self.name} has no variable {name!r}. {advice}")

    def with_donor(self, name: str) -> "Task":
        """The same prompts, answers and positions, paired with that variable's donors."""
        variable = self.variables.get(self.find_variable(name))
        if variable is None or variable.donors == self.corrupt:
            return self
        pairs = self.named_from or self.corrupt or self.clean
        return replace(self, corrupt=variable.donors, named_from=None if self.positions else pairs)

    def with_donors(self, names: Sequence[str], seed: int = 0) -> "Task":
        """Each prompt is paired with the donor of one of these variables, dealt at random."""
        names = list(dict.fromkeys(map(self.find_variable, names)))
        columns, turns = [self.with_donor(name).corrupt or () for name in names], {}
        for turn, row in enumerate(self.shuffled_rows(seed)):
            turns[row] = columns[turn % len(columns)][row]
        pairs = None if self.positions else self.named_from or self.corrupt or self.clean
        name = f"{self.name} with donors of {', '.join(names)}"
        corrupt = tuple(turns[row] for row in range(len(self)))
        return replace(self, name=name, corrupt=corrupt, named_from=pairs)

    def donor_answers(self, name: str) -> tuple[Answers, ...] | None:
        """The right answers to that variable's donors, or None if they are not known."""
        variable = self.variables.get(self.find_variable(name))
        return None if variable is None or self.answers is None else variable.answers

    @property
    def longest(self) -> int:
        """The most tokens that are run at once: a prompt or its pair, and most of an answer."""
        return max(
            max(len(self.clean[row]), len(self.corrupt[row]) if self.corrupt else 0)
            + max(map(len, self.continuations(row)))
            for row in range(len(self))
        )

    def continuations(self, row: int) -> list[Ids]:
        """The tokens to run after a prompt so that each of its answers can be read from one run.

        That is each answer less its last token. The first is that of the first right answer.
        """
        groups = [column[row] for column in (self.answers, self.wrong) if column is not None]
        starts = dict.fromkeys(tokens_of(answer)[:-1] for group in groups for answer in group)
        first, *others = starts or [()]
        return [first] + [
            start
            for start in others
            if not any(other != start and other[: len(start)] == start for other in starts)
        ]

    def origin(self, row: int) -> str:
        """Where a prompt came from, for a message."""
        return self.origins[row] if self.origins else f"prompt {row + 1}"

    def token_ids(self) -> set[int]:
        return set(self._tokens())

    def _tokens(self) -> Iterator[int]:
        variables = self.variables.values()
        for prompt in chain(self.clean, self.corrupt or (), *(each.donors for each in variables)):
            yield from prompt
        columns = self.answers, self.wrong, *(each.answers for each in variables)
        for group in chain.from_iterable(filter(None, columns)):
            for answer in group:
                yield from tokens_of(answer)

    def record(self) -> dict[str, Any]:
        """What a result stores, to say which task it came from."""
        return (
            {
                "task": self.name,
                "task_digest": self.digest,
                "metric": self.metric,
                "n_prompts": len(self),
                "start_token": self.start_token,
                "seed": self.seed,
            }
            | ({"date": self.date} if self.date else {})
            | self.left_out()
        )

    def left_out(self) -> dict[str, int]:
        """The counts of the user's rows that are not among the prompts, where there are any."""
        counts = {"skipped_rows": self.skipped_rows, "incorrect_rows": self.incorrect_rows}
        return {name: count for name, count in counts.items() if count}

    def take(self, rows: Sequence[int]) -> "Task":
        """The same task on some of its prompts."""
        columns: dict[str, Any] = {
            name: tuple(column[row] for row in rows)
            for name in _BY_PROMPT
            if (column := getattr(self, name)) is not None
        }
        variables = {name: variable.take(rows) for name, variable in self.variables.items()}
        labels = {name: tuple(values[row] for row in rows) for name, values in self.labels.items()}
        return replace(self, **columns, variables=variables, labels=labels)

    def shuffled_rows(self, seed: int = 0) -> list[int]:
        """Every row, in a random order that depends on what the rows hold, not on their order."""
        return sorted(range(len(self)), key=self.row_seeds(seed).__getitem__)

    def row_seeds(self, seed: int = 0) -> list[int]:
        """A random number for each row, from what it holds. Copies of a row get different ones."""
        columns = self.clean, self.corrupt, self.answers, self.wrong, self.positions
        copies: Counter[str] = Counter()
        draws = []
        for row in zip(*filter(None, columns), strict=True):
            copies[text := repr(row)] += 1
            draws.append(xxhash.xxh3_64_intdigest(f"{int(seed)} {copies[text]} {text}".encode()))
        return draws

    @cached_property
    def own_seeds(self) -> list[int]:
        return self.row_seeds()

    def sample_rows(self, most: int | None, seed: int = 0) -> list[int]:
        """The rows that a job on at most this many prompts uses, in rising order."""
        if most is None or most >= len(self):
            return list(range(len(self)))
        return sorted(self.shuffled_rows(seed)[:most])

    def sample(self, most: int | None, seed: int = 0) -> "Task":
        return (
            self if most is None or most >= len(self) else self.take(self.sample_rows(most, seed))
        )

    def made_for(self, model: Model) -> "Task":
        """The same task, knowing the model's tokenizer as its own."""
        spellings = model.vocabulary.spellings(self.token_ids())
        return replace(self, spellings=spellings, vocabulary=model.vocabulary)

    def check_fits(self, model: Model) -> None:
        """Refuses a model to which the task's token ids mean something else, or are too many."""
        ids = self.token_ids()
        ours = {token: name for token, name in (self.spellings or {}).items() if token in ids}
        if model.vocabulary.spellings(ours) not in (None, ours) or max(ids) >= model.arch.d_vocab:
            raise InputError(
                f"The task {self.name} was made for another model, whose tokenizer is not that of "
                f"{model.name}. Make it again, with make_task, for this model."
            )
        model.certify_length(self.longest)


def _hashed(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
