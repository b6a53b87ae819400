"""A row's answers as the tokens that follow its prompt."""

from functools import cached_property, lru_cache

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.bad_rows import BadRow
from circuits.tasks.readers.cells import Alternatives
from circuits.tasks.readers.spacing import OPEN_SPAN, SPACES, spaced
from circuits.tasks.token_ids import Answers, Ids, as_answer, opens_with_space
from circuits.tasks.token_views import show

Offsets = list[tuple[int, int]]

CACHED = 65_536
_CONTEXT_CHARACTERS = 1000  # of a prompt's end, by which the space before its answer is judged


class AnswerEncoder:
    """An answer that fails raises `BadRow`."""

    def __init__(self, model: Model, verbatim: bool) -> None:
        self.model, self.vocabulary, self.verbatim = model, model.vocabulary, verbatim
        self.following = lru_cache(CACHED)(self._follow)
        self._leading = lru_cache(CACHED)(lambda text: locate(self.vocabulary, text)[0])
        self._is_space = lru_cache(CACHED)(lambda token: self.vocabulary.piece(token) == " ")

    def encode(self, prompt: str | Ids, answers: Alternatives, gap: str | None = None) -> list[Ids]:
        """`gap` is what goes before each answer, where a chat template has settled that."""
        return [
            known(self.model, each) if isinstance(each, tuple) else self._answer(prompt, each, gap)
            for each in answers
        ]

    def shared_space(self, answers: list[Ids]) -> Ids:
        """The space token that goes at the end of the prompt, if every answer comes after one."""
        shared = all(len(ids) > 1 and self._is_space(ids[0]) for ids in answers)
        return answers[0][:1] if answers and shared else ()

    def joined_otherwise(self, prompt: Ids, answer: Ids) -> tuple[Ids, Ids]:
        """The same two, with a space between them if there was none, and without if there was."""
        if self._is_space(prompt[-1]):
            return prompt[:-1], answer
        before = self.vocabulary.decode(list(prompt[-20:]))
        text = self.vocabulary.decode([*prompt[-20:], *answer]).removeprefix(before)
        return prompt, self.following(
            _last_words(before), text[1:] if text[:1] == " " else f" {text}"
        )

    def _answer(self, prompt: str | Ids, answer: str, gap: str | None) -> Ids:
        """The tokens that follow the prompt when both are encoded together."""
        ending = prompt[-_CONTEXT_CHARACTERS:]
        if isinstance(ending, str):
            before = _last_words(ending if self.verbatim else ending.rstrip(SPACES))
        else:
            before = _last_words(ending := self.vocabulary.decode(list(ending)))
        written = answer if self.verbatim else self._as_meant(ending, before, answer, gap)
        ids = self.following(before, written)
        if not ids:
            message = f"the answer {written!r} gives no token. Choose another."
            raise BadRow("an answer of no tokens", message)
        # Ids are used as given, so they cannot take the space that was put before the answer.
        added = isinstance(prompt, tuple) and not answer.startswith(" ")
        return ids[1:] if added and opens_with_space(self.vocabulary, ids) else ids

    def _as_meant(self, ending: str, before: str, answer: str, gap: str | None) -> str:
        if answer.startswith(self._markers):
            return answer.rstrip(SPACES)
        if gap is not None:
            return gap + answer.strip(SPACES)
        written = spaced(ending, answer)
        if before.endswith(" "):
            return written.lstrip(" ")
        # Spreadsheets and pandas turn the 07 that ends a year into 7.
        lost_zero = len(written) == 1 and written.isdigit() and OPEN_SPAN.search(ending[-200:])
        if lost_zero and len(self.following(before, f"0{written}")) == 1:
            return f"0{written}"
        return written

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        """Special and added tokens that are not words, such as `<|endoftext|>`: no space before."""
        added = getattr(self.vocabulary.tokenizer, "added_tokens_decoder", {}).values()
        return tuple(
            t.content for t in added if t.content[:1].strip() and not t.content[0].isalnum()
        )

    def _follow(self, before: str, text: str) -> Ids:
        """The tokens of `text` when encoded with what precedes it.

        Where the two merge, as " 17" and "00" do into " 1700", it is encoded after a line break.
        """
        for lead in (before, ".\n", "."):
            head, whole = self._leading(lead), locate(self.vocabulary, lead + text)[0]
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return locate(self.vocabulary, text)[0]


def locate(vocabulary: Vocabulary, text: str, bos: bool = False) -> tuple[Ids, Offsets]:
    try:
        ids, offsets = vocabulary.locate(text, bos)
    except InputError as error:
        raise BadRow("text that the model cannot read", str(error)) from None
    return tuple(ids), offsets


def known(model: Model, ids: Ids) -> Ids:
    size = model.vocabulary.size
    if unknown := [token for token in ids if not 0 <= token < size]:
        raise BadRow(
            "an unknown token id",
            f"{model.name} has no token {unknown[0]}; its ids run from 0 to {size - 1}. They may "
            "be another tokenizer's: give text instead.",
        )
    return ids


def distinct_answers(
    model: Model, right: list[Ids], wrong: list[Ids], first: bool
) -> tuple[Answers | None, Answers | None]:
    """Each list as a task holds it, without an answer that an earlier or shorter one includes."""
    given = right, wrong
    if first:
        right, wrong = ([ids[:1] for ids in group] for group in given)
    right, wrong = _without_repeats(right), _without_repeats(wrong)
    if right and set(right) == set(wrong) and set(given[0]) == set(given[1]):
        raise BadRow(
            "the same answer as right and wrong",
            f"{model.vocabulary.decode(list(given[0][0]))[:60]!r} is both a right and a wrong "
            "answer. Change one of them.",
        )
    merged = set(right) & set(wrong) - (set(given[0]) & set(given[1])) if first else set()
    if merged or (right and set(right) == set(wrong)):
        raise BadRow(
            "answers that begin alike",
            f"a right and a wrong answer both begin with "
            f"{show(model.vocabulary, min(merged or right))}. Use whole answers, or change one.",
        )
    answer, other = (tuple(map(as_answer, group)) for group in (right, wrong))
    return answer or None, other or None


def _without_repeats(answers: list[Ids]) -> list[Ids]:
    """`New` includes `New Delhi`, whose probability would otherwise be counted twice."""
    distinct = dict.fromkeys(answers)
    return [ids for ids in distinct if not any(ids[:n] in distinct for n in range(1, len(ids)))]


def _last_words(text: str) -> str:
    """Enough of a prompt's end to decide how the next word is encoded."""
    return " ".join(text.split(" ")[-2:])
