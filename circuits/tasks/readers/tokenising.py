"""One row of a user's task as token ids for one model."""

from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from circuits.models.model import Model
from circuits.tasks.bad_rows import BadRow
from circuits.tasks.marks import Mark, covered, find_mention, numbered_token
from circuits.tasks.positions import shared_start
from circuits.tasks.readers.answers import (
    CACHED,
    AnswerEncoder,
    Offsets,
    distinct_answers,
    known,
    locate,
)
from circuits.tasks.readers.cells import BREAK, Messages, Prompt, TokenNumber
from circuits.tasks.readers.chat import Chat
from circuits.tasks.readers.rows import Place, Row
from circuits.tasks.readers.spacing import SPACES
from circuits.tasks.readers.variables import Donor, TokenisedDonors
from circuits.tasks.token_ids import Answers, Ids, Spans, tokens_of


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
        self.chat, self.verbatim, self.first = chat, verbatim, first
        self.bos = bos and chat is None  # a chat template writes its own, if the model takes one
        self._answers = AnswerEncoder(model, verbatim)
        self._locate = partial(locate, self.vocabulary)
        self._preamble = lru_cache(CACHED)(self._shared_opening)

    def tokenise(self, row: Row) -> Tokenised:
        text = self._as_read(row.clean)
        clean, offsets = self._located(text)
        corrupt = None if row.corrupt is None else self._ids(self._as_read(row.corrupt))
        positions = self._positions(row, text, clean, offsets)
        sides, gap = (row.answer or (), row.wrong or ()), self._gap(row.clean, text)
        groups = [self._answers.encode(text, answers, gap) for answers in sides]
        typed = all(isinstance(each, str) for each in (text, *sides[0], *sides[1]))
        if space := self._answers.shared_space(groups[0] + groups[1]) if typed else ():
            clean, corrupt = clean + space, corrupt and corrupt + space
            groups = [[ids[1:] for ids in group] for group in groups]
        if row.rival is not None:
            clean, groups = self._where_they_part(clean, row.rival)
            positions = tuple(
                (name, tuple(at for at in ids if at < len(clean))) for name, ids in positions
            )
        answer, wrong = distinct_answers(self.model, groups[0], groups[1], self.first)
        more = 0 if self.first else max((len(ids) - 1 for g in groups for ids in g), default=0)
        least = min(len(group[0]) - 1 for group in groups) if row.rival and not self.first else 0
        self._check_length("prompt", clean, more, least=2 - least)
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
        ids, answers = (
            self._ids(text),
            self._answers.encode(text, donor.answer or (), self._gap(donor.prompt, text)),
        )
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

    def _where_they_part(self, good: Ids, rival: Prompt) -> tuple[Ids, list[list[Ids]]]:
        """What two sentences share is the prompt, and the rest of each is an answer."""
        if self.chat is not None or isinstance(rival, Messages):
            message = "whole sentences cannot go in a chat template. Turn the chat options off."
            raise BadRow("whole sentences for a chat", message)
        bad = self._ids(rival)
        if good == bad:
            raise BadRow("the same sentence twice", "both sentences are the same. Change one.")
        shared = min(shared_start(good, bad), len(good) - 1, len(bad) - 1)
        if shared < 1:
            raise BadRow(
                "sentences that share no first token",
                "the sentences differ from their first token, and no start token comes before "
                "them to predict it from. Put the same word before both.",
            )
        return good[:shared], [[good[shared:]], [bad[shared:]]]

    def _gap(self, prompt: Prompt, text: str | Ids) -> str | None:
        """What goes before an answer that opens a reply, or a line of one."""
        if self.chat is None or not isinstance(text, str):
            return None
        if self.chat.opens_reply(_as_messages(prompt)) and self.chat.gap is not None:
            return self.chat.gap
        return "" if text.endswith("\n") else None

    def preamble(self, prompt: Prompt) -> int:
        """How many tokens the chat template and any system prompt put before the user's words."""
        if not isinstance(prompt, Messages) or prompt.roles[0] != "system":
            return self._preamble(("user",), "")
        return self._preamble(("system", "user"), prompt.text.split(BREAK)[0] + BREAK)

    def _shared_opening(self, roles: tuple[str, ...], before: str) -> int:
        one, other = (self._ids(self._as_read(Messages(roles, before + end))) for end in "ab")
        return shared_start(one, other) if one != other else 0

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
            return known(self.model, prompt), []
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

    def _check_length(
        self, what: str, ids: Ids, of_answer: int, kind: str = "prompt", least: int = 2
    ) -> None:
        if len(ids) + of_answer > self.model.context:
            answer = f", its answer adds {of_answer:,}" if of_answer else ""
            raise BadRow(
                f"too long a {kind}",
                f"the {what} is {len(ids):,} tokens long{answer}, and {self.model.name} takes at "
                f"most {self.model.context:,}{self.model.arch.context_reason}. Shorten it.",
            )
        if len(ids) < least:
            message = f"the {what} has under two tokens: nothing to attend to. Lengthen it."
            raise BadRow(f"too short a {kind}", message)


def _as_messages(prompt: Prompt) -> Messages:
    return prompt if isinstance(prompt, Messages) else Messages(("user",), str(prompt))
