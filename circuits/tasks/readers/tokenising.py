"""One row of a user's task as token ids for one model."""

from functools import cached_property, lru_cache
from typing import NamedTuple

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.bad_rows import BadRow
from circuits.tasks.marks import Mark, covered, find_mention, numbered_token
from circuits.tasks.readers.cells import BREAK, Messages, Prompt, TokenNumber
from circuits.tasks.readers.chat import Chat
from circuits.tasks.readers.rows import Place, Row
from circuits.tasks.readers.spacing import OPEN_SPAN, SPACES, spaced
from circuits.tasks.readers.variables import Donor, TokenisedDonors
from circuits.tasks.token_ids import Answers, Ids, Spans, as_answer, opens_with_space, tokens_of
from circuits.tasks.token_views import show

Offsets = list[tuple[int, int]]

_CONTEXT_CHARACTERS = 200
_CACHED = 65_536


class Tokenised(NamedTuple):
    clean: Ids
    corrupt: Ids | None
    answer: Answers | None
    wrong: Answers | None
    positions: Spans
    donors: TokenisedDonors


class _Opening(NamedTuple):
    text: str
    ids: Ids
    offsets: Offsets


class Tokeniser:
    """With `first`, an answer is its first token alone. A row that fails raises `BadRow`."""

    def __init__(
        self, model: Model, bos: bool, chat: Chat | None, verbatim: bool, first: bool
    ) -> None:
        self.model, self.vocabulary = model, model.vocabulary
        self.bos, self.chat, self.verbatim, self.first = bos, chat, verbatim, first
        self._following = lru_cache(_CACHED)(self._follow)
        self._leading = lru_cache(_CACHED)(self._locate)
        self._is_space = lru_cache(_CACHED)(lambda token: self.vocabulary.piece(token) == " ")
        self._preamble = lru_cache(_CACHED)(self._shared_opening)

    def tokenise(self, row: Row) -> Tokenised:
        text = self._as_read(row.clean)
        clean, offsets = self._located(text)
        corrupt = None if row.corrupt is None else self._ids(self._as_read(row.corrupt))
        positions = self._positions(row, text, clean, offsets)
        groups = [self._answers(text, answers or ()) for answers in (row.answer, row.wrong)]
        if space := self._shared_space(groups, row) if isinstance(text, str) else ():
            clean, corrupt = clean + space, corrupt and corrupt + space
            groups = [[ids[1:] for ids in group] for group in groups]
        answer, wrong = distinct_answers(self.model, groups[0], groups[1], self.first)
        more = 0 if self.first else max((len(ids) - 1 for g in groups for ids in g), default=0)
        self._check_length("prompt", clean, more)
        if corrupt is not None:
            self._check_length("corrupt prompt", corrupt, more)
        donors: dict[str, tuple[Ids, Answers | None] | BadRow] = {}
        for name, donor in row.donors.items():
            try:
                donors[name] = (
                    donor
                    if isinstance(donor, BadRow)
                    else self._donor(name, donor, clean, space, more)
                )
            except BadRow as error:
                donors[name] = error.with_traceback(None)
        return Tokenised(clean, corrupt, answer, wrong, positions, donors)

    def _donor(
        self, name: str, donor: Donor, clean: Ids, space: Ids, more: int
    ) -> tuple[Ids, Answers | None]:
        """It ends in the same `space` as its prompt, unless its own answers do without one."""
        if isinstance(donor.prompt, Messages) and self.chat is None:
            message = f"the donor for {name} is messages, and its prompt is not. Write both alike."
            raise BadRow("a cell that cannot be read", message)
        text = self._as_read(donor.prompt)
        ids, answers = self._ids(text), self._answers(text, donor.answer or ())
        if space and all(len(each) > 1 and each[:1] == space for each in answers):
            ids, answers = ids + space, [each[1:] for each in answers]
        if ids == clean:
            raise BadRow(
                "a donor that equals its prompt",
                f"the donor for {name} has the same tokens as its prompt. Change {name} in it.",
            )
        answer = distinct_answers(self.model, answers, [], self.first)[0]
        more = max([more, *(len(tokens_of(each)) - 1 for each in answer or ())])
        self._check_length(f"donor for {name}", ids, more, "donor")
        return ids, answer

    def preamble(self, prompt: Prompt) -> int:
        """How many tokens the chat template and any system prompt put before the user's words."""
        if not isinstance(prompt, Messages) or prompt.roles[0] != "system":
            return self._preamble(("user",), "")
        return self._preamble(("system", "user"), prompt.text.split(BREAK)[0] + BREAK)

    def _shared_opening(self, roles: tuple[str, ...], before: str) -> int:
        one, other = (self._ids(self._as_read(Messages(roles, before + end))) for end in "ab")
        return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)

    def _as_read(self, prompt: Prompt) -> str | Ids:
        """The prompt as the model gets it, but for any trailing space."""
        if self.chat is None:
            assert not isinstance(prompt, Messages)
            return prompt
        if isinstance(prompt, tuple):
            message = "token ids cannot go in a chat template. Turn the chat options off."
            raise BadRow("token ids for a chat", message)
        return self.chat.render(_as_messages(prompt))

    def _ids(self, prompt: str | Ids) -> Ids:
        return self._located(prompt)[0]

    def _located(self, prompt: str | Ids) -> tuple[Ids, Offsets]:
        if isinstance(prompt, tuple):
            return self._known(prompt), []
        text = self._trimmed(prompt)
        if (opening := self._opening) is not None and text.startswith(opening.text):
            shift = opening.offsets[-1][0]
            ids, offsets = self._locate(text[shift:])
            if ids[0] == opening.ids[-1]:
                later = [(start + shift, stop + shift) for start, stop in offsets[1:]]
                return opening.ids + ids[1:], opening.offsets + later
        return self._locate(text, self.bos)

    @cached_property
    def _opening(self) -> _Opening | None:
        """What a chat template puts before every prompt, as far as its last special token.

        A tokenizer never merges across such a token, so this text is encoded only once.
        """
        if self.chat is None:
            return None
        try:
            text = self.chat.render(Messages(("user",), "\ue000"))
            ids, offsets = self._locate(text.partition("\ue000")[0], self.bos)
        except BadRow:
            return None
        added = self.vocabulary.tokenizer.added_tokens_decoder
        for back in range(1, min(len(ids), len(offsets)) - 1):
            token, (start, stop) = added.get(ids[-back]), offsets[-back]
            loose = token is None or token.normalized or token.single_word
            if not (loose or token.lstrip or token.rstrip) and text[start:stop] == token.content:
                kept = slice(1 - back or None)
                return _Opening(text[:stop], ids[kept], offsets[kept])
        return None

    def _trimmed(self, text: str) -> str:
        return text if self.verbatim else text.rstrip(SPACES)

    def _locate(self, text: str, bos: bool = False) -> tuple[Ids, Offsets]:
        try:
            ids, offsets = self.vocabulary.locate(text, bos)
        except InputError as error:
            raise BadRow("text that the model cannot read", str(error)) from None
        return tuple(ids), offsets

    def _positions(self, row: Row, text: str | Ids, ids: Ids, offsets: Offsets) -> Spans:
        spans: dict[str, Ids] = {}
        marks = []
        for name, place in row.positions:
            if isinstance(place, TokenNumber) and self.chat is None:
                first = int(ids[:1] == (self.vocabulary.bos,))
                spans[name] = (numbered_token(name, int(place), len(ids), first),)
            else:
                marks.append(self._mark(name, place, _as_messages(row.clean).text))
        if marks and isinstance(text, str):
            marks = self.chat.moved(_as_messages(row.clean), marks, text) if self.chat else marks
            spans |= dict(covered(offsets, len(ids), marks))
        return tuple((name, spans[name]) for name, _ in row.positions)

    def _mark(self, name: str, place: Place, text: str) -> Mark:
        if isinstance(place, str):
            return find_mention(name, place, text)
        if isinstance(place, range):
            return Mark(name, place.start, place.stop)
        offsets = self._locate(text)[1]  # a number counts the prompt's own tokens
        start, stop = offsets[numbered_token(name, int(place), len(offsets), 0)]
        return Mark(name, stop - len(text[start:stop].lstrip()), stop)

    def _answers(self, prompt: str | Ids, answers: tuple[str | Ids, ...]) -> list[Ids]:
        return [
            self._known(answer) if isinstance(answer, tuple) else self._answer(prompt, answer)
            for answer in answers
        ]

    def _answer(self, prompt: str | Ids, answer: str) -> Ids:
        """The tokens that follow the prompt when both are encoded together."""
        ending = prompt[-_CONTEXT_CHARACTERS:]
        if isinstance(ending, str):
            before = _last_words(self._trimmed(ending))
        else:
            before = _last_words(ending := self.vocabulary.decode(list(ending)))
        written = answer if self.verbatim else self._as_meant(ending, before, answer)
        ids = self._following(before, written)
        if not ids:
            message = f"the answer {written!r} gives no token. Choose another."
            raise BadRow("an answer of no tokens", message)
        # Ids are used as given, so they cannot take the space that was put before the answer.
        added = isinstance(prompt, tuple) and not answer.startswith(" ")
        return ids[1:] if added and opens_with_space(self.vocabulary, ids) else ids

    def _as_meant(self, ending: str, before: str, answer: str) -> str:
        if answer.startswith(self._markers):
            return answer.rstrip(SPACES)
        opens_reply = self.chat is not None and ending.endswith("\n")
        written = spaced(ending, answer.lstrip(SPACES) if opens_reply else answer)
        if before.endswith(" "):
            return written.lstrip(" ")
        # Spreadsheets and pandas turn the 07 that ends a year into 7.
        lost_zero = len(written) == 1 and written.isdigit() and OPEN_SPAN.search(ending)
        if lost_zero and len(self._following(before, f"0{written}")) == 1:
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
            head, whole = self._leading(lead)[0], self._locate(lead + text)[0]
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self._locate(text)[0]

    def _shared_space(self, groups: list[list[Ids]], row: Row) -> Ids:
        """The space token that goes at the end of the prompt, if every answer comes after one."""
        answers = [ids for group in groups for ids in group]
        typed = all(isinstance(each, str) for each in (*(row.answer or ()), *(row.wrong or ())))
        shared = typed and all(len(ids) > 1 and self._is_space(ids[0]) for ids in answers)
        return answers[0][:1] if answers and shared else ()

    def _known(self, ids: Ids) -> Ids:
        if unknown := [token for token in ids if not 0 <= token < self.vocabulary.size]:
            raise BadRow(
                "an unknown token id",
                f"{self.model.name} has no token {unknown[0]}; its ids run from 0 to "
                f"{self.vocabulary.size - 1}. They may be another tokenizer's: give text instead.",
            )
        return ids

    def _check_length(self, what: str, ids: Ids, of_answer: int, kind: str = "prompt") -> None:
        if len(ids) + of_answer > self.model.context:
            answer = f", its answer adds {of_answer:,}" if of_answer else ""
            raise BadRow(
                f"too long a {kind}",
                f"the {what} is {len(ids):,} tokens long{answer}, and {self.model.name} takes at "
                f"most {self.model.context:,}{self.model.arch.context_reason}. Shorten it.",
            )
        if len(ids) < 2:
            message = f"the {what} has under two tokens: nothing to attend to. Lengthen it."
            raise BadRow(f"too short a {kind}", message)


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


def _as_messages(prompt: Prompt) -> Messages:
    return prompt if isinstance(prompt, Messages) else Messages(("user",), str(prompt))


def _last_words(text: str) -> str:
    """Enough of a prompt's end to decide how the next word is encoded."""
    return " ".join(text.split(" ")[-2:])
