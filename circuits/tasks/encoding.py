"""One row of a user's task as token ids for one model."""

from functools import lru_cache
from typing import NamedTuple

from circuits.core.errors import InputError, first_line
from circuits.models.model import Model
from circuits.models.vocabulary import Vocabulary
from circuits.tasks.rows import Prompt, Row
from circuits.tasks.spacing import OPEN_SPAN, SPACES, spaced
from circuits.tasks.task import Ids

_CONTEXT_CHARACTERS = 200
_CACHED = 65_536
_VISIBLE = {code: repr(chr(code))[1:-1] for code in range(32)} | {ord(" "): "·"}


class Encoded(NamedTuple):
    clean: Ids
    corrupt: Ids | None
    answer: Ids | None
    wrong: Ids | None


class Encoder:
    """Its errors are the end of a sentence that the caller starts with the row's place."""

    def __init__(self, model: Model, bos: bool, chat: bool, verbatim: bool) -> None:
        self.model, self.vocabulary = model, model.vocabulary
        self.bos, self.chat, self.verbatim = bos, chat, verbatim
        self._following = lru_cache(_CACHED)(self._follow)
        if chat and not getattr(self.vocabulary.tokenizer, "chat_template", None):
            raise InputError(
                f"{model.name} has no chat template. Turn the chat option off, or use an "
                "instruction-tuned model."
            )

    def encode(self, row: Row) -> Encoded:
        clean = self._prompt(row.clean)
        corrupt = None if row.corrupt is None else self._prompt(row.corrupt)
        ending, is_text = self._ending(row.clean), isinstance(row.clean, str)
        groups = [
            [self._answer(ending, answer, is_text) for answer in answers or ()]
            for answers in (row.answer, row.wrong)
        ]
        lead = _shared_lead(groups)
        clean, corrupt = clean + lead, corrupt and corrupt + lead
        self._check_lengths(clean, corrupt)
        answer, wrong = (tuple(dict.fromkeys(ids[-1] for ids in group)) for group in groups)
        if answer and set(answer) == set(wrong):
            raise InputError(
                f"{self.vocabulary.piece(answer[0])!r} is both a right and a wrong answer. "
                "Change one of them."
            )
        return Encoded(clean, corrupt, answer or None, wrong or None)

    def preamble(self) -> int:
        """How many tokens the chat template puts before the user's words."""
        one, other = self._prompt("a"), self._prompt("b")
        return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)

    def _prompt(self, prompt: Prompt) -> Ids:
        if isinstance(prompt, str):
            text = self._as_read(prompt)
            text = text if self.verbatim else text.rstrip(SPACES)
            return tuple(self.vocabulary.encode(text, self.bos))
        if self.chat:
            raise InputError("token ids cannot go in a chat template. Turn the chat option off.")
        return self._known(prompt)

    def _as_read(self, prompt: str) -> str:
        """The prompt's text as the model gets it, but for any trailing space."""
        if not self.chat:
            return prompt
        message = {"role": "user", "content": prompt if self.verbatim else prompt.rstrip(SPACES)}
        try:
            return self.vocabulary.tokenizer.apply_chat_template(
                [message], tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"the chat template fails ({first_line(error)}). Turn the chat option off."
            ) from error

    def _ending(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return self._as_read(prompt)[-_CONTEXT_CHARACTERS:]
        return self.vocabulary.decode(list(prompt[-_CONTEXT_CHARACTERS:]))

    def _answer(self, ending: str, answer: str | int, is_text: bool) -> Ids:
        """The answer's token, after the space token that some tokenizers put before it."""
        if isinstance(answer, int):
            return self._known((answer,))
        before = _last_words(ending.rstrip(SPACES) if is_text and not self.verbatim else ending)
        written = answer if self.verbatim else self._as_meant(ending, before, answer)
        ids = self._following(before, written)
        if len(ids) == 2 and self.vocabulary.piece(ids[0]) == " ":
            if is_text:
                return ids
            if not answer.startswith(" "):  # ids are used as given, so they cannot take a space
                return ids[1:]
        if len(ids) != 1:
            raise self._several_tokens(written, ids)
        return ids

    def _as_meant(self, ending: str, before: str, answer: str) -> str:
        opens_reply = self.chat and ending.endswith("\n")
        written = spaced(ending, answer.lstrip(SPACES) if opens_reply else answer)
        if before.endswith(" "):
            return written.lstrip(" ")
        # Spreadsheets and pandas turn the 07 that ends a year into 7.
        lost_zero = len(written) == 1 and written.isdigit() and OPEN_SPAN.search(ending)
        if lost_zero and len(self._following(before, f"0{written}")) == 1:
            return f"0{written}"
        return written

    def _follow(self, before: str, text: str) -> Ids:
        """The tokens of `text` when encoded with what precedes it.

        Where the two merge, as " 17" and "00" do into " 1700", it is encoded after a line break.
        """
        for lead in (before, ".\n", "."):
            head, whole = (self.vocabulary.encode(part, False) for part in (lead, lead + text))
            if whole[: len(head)] == head:
                return tuple(whole[len(head) :])
        return tuple(self.vocabulary.encode(text, False))

    def _known(self, ids: Ids) -> Ids:
        if unknown := [token for token in ids if not 0 <= token < self.vocabulary.size]:
            raise InputError(
                f"{self.model.name} has no token {unknown[0]}; its ids run from 0 to "
                f"{self.vocabulary.size - 1}. They may be another tokenizer's: give text instead."
            )
        return ids

    def _check_lengths(self, clean: Ids, corrupt: Ids | None) -> None:
        if len(clean) > self.model.context:
            raise InputError(
                f"the prompt is {len(clean):,} tokens long, and {self.model.name} takes at most "
                f"{self.model.context:,}. Shorten it."
            )
        if len(clean) < 2:
            raise InputError("the prompt has under two tokens: nothing to attend to. Lengthen it.")
        if corrupt is not None and len(corrupt) != len(clean):
            same = next(
                (i for i, (a, b) in enumerate(zip(clean, corrupt, strict=False)) if a != b), 0
            )
            start = max(0, same - 2)
            raise InputError(
                f"the clean prompt has {len(clean)} tokens and the corrupt one {len(corrupt)}: "
                f"{show(self.vocabulary, clean[start:], 8)} against "
                f"{show(self.vocabulary, corrupt[start:], 8)}. Reword one so that both have the "
                "same length in tokens."
            )

    def _several_tokens(self, text: str, ids: Ids) -> InputError:
        if not ids:
            return InputError(f"the answer {text!r} gives no token. Choose another.")
        return InputError(
            f"the answer {text[:60]!r} is {len(ids)} tokens, {show(self.vocabulary, ids, 8)}, and "
            "the metric reads one. Choose an answer of one token, give only its first, or move "
            "all but its last into the prompt."
        )


def show(vocabulary: Vocabulary, ids: Ids, most: int | None = None) -> str:
    """Tokens as text with their boundaries marked: `[The][·sky][·is]`."""
    pieces = vocabulary.pieces(list(ids[:most]))
    text = "".join(f"[{piece}]" for piece in pieces).translate(_VISIBLE)
    return text + ("…" if len(pieces) < len(ids) else "")


def _last_words(text: str) -> str:
    """Enough of a prompt's end to decide how the next word is encoded."""
    return " ".join(text.split(" ")[-2:])


def _shared_lead(groups: list[list[Ids]]) -> Ids:
    """The space token that goes at the end of the prompt, if every answer comes after one."""
    leads = {ids[:-1] for group in groups for ids in group}
    if len(leads) > 1:
        raise InputError(
            "some answers are one token and others are a space and then a token, so they cannot "
            "be compared at one position. Use answers of one sort, such as all words or all digits."
        )
    return leads.pop() if leads else ()
