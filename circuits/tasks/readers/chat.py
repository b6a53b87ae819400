"""A prompt as the text that a chat model reads, up to where it answers."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from circuits.core.errors import InputError, first_line
from circuits.models.model import Model
from circuits.tasks.bad_rows import BadRow
from circuits.tasks.marks import Mark
from circuits.tasks.readers.cells import BREAK, Messages, as_text
from circuits.tasks.readers.spacing import SPACES

DEFAULT_DATE = date(2024, 7, 26)  # which Llama's templates use where they have no clock

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")  # how a template asks the date
_CUT = "\ufdd1"  # another noncharacter
_REFUSED = "messages that the chat template refuses"


class Chat:
    """The model's own template, with thinking turned off where the template has that switch.

    `system` goes before every prompt, and `reply` starts every reply. A template that asks for
    today's date is told `day`.
    """

    def __init__(
        self, model: Model, system: str | None, reply: str | None, verbatim: bool, day: date | None
    ) -> None:
        self.tokenizer, self.verbatim = model.vocabulary.tokenizer, verbatim
        self.system, self.reply = (text and as_text(text, verbatim) for text in (system, reply))
        if not getattr(self.tokenizer, "chat_template", None):
            raise InputError(
                f"{model.name} has no chat template. Use an instruction-tuned model, or plain "
                "prompts with the chat options off."
            )
        day = day or DEFAULT_DATE
        template = self.tokenizer.get_chat_template()
        self._template, asks = _CLOCK.subn(lambda call: repr(day.strftime(call[2])), template)
        self.date = day.isoformat() if asks else None
        self.thinks = False  # whether any prompt has ended inside the model's thoughts

    def notes(self) -> Iterator[str]:
        if self.date:
            yield f"The chat template was told that the date is {self.date}."
        if self.thinks:
            yield (
                "The chat template opens <think>, so the answer is scored inside the model's "
                "thoughts. To score it after them, start the reply with </think> and a blank line."
            )

    def opens_reply(self, prompt: Messages) -> bool:
        """Whether an answer to this prompt is the first word of the reply."""
        last = self._messages(prompt)[-1]
        return last["role"] != "assistant" or not last["content"]

    @cached_property
    def gap(self) -> str | None:
        """The space, or none, that the template puts before a reply. None if it puts more."""
        asked = [{"role": "user", "content": "Why?"}]
        with suppress(BadRow):
            opened = self._apply(asked, add_generation_prompt=True).rstrip(SPACES)
            whole = self._apply([*asked, {"role": "assistant", "content": _CUT}])
            return next((gap for gap in ("", " ") if whole.startswith(opened + gap + _CUT)), None)
        return None

    def render(self, prompt: Messages) -> str:
        """A last message from the assistant is a reply that it has started, and goes on with."""
        messages = self._messages(prompt)
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        opened, words = self._apply(messages, add_generation_prompt=True), reply.rstrip()
        self.thinks |= opened.rstrip().endswith("<think>") and "</think>" not in reply
        if not words:
            return opened + reply
        # Only the template knows what goes between its opening and the reply's first word. But
        # some write their empty thoughts, or the system prompt, in the opening alone.
        with suppress(BadRow):
            started = [*messages, {"role": "assistant", "content": words}]
            whole = self._apply(started, continue_final_message=True)
            if whole.startswith(opened) and whole.endswith(words.lstrip()):
                return whole + reply[len(words) :]
        if self.gap is None or self.verbatim:
            return opened + reply
        return opened.rstrip(SPACES) + self.gap + reply.lstrip(SPACES)

    def moved(self, prompt: Messages, marks: Sequence[Mark], rendered: str) -> list[Mark]:
        """The marks on the prompt's own text, at their places in `rendered`."""
        if rendered.count(prompt.text) == 1 and prompt.text == prompt.text.strip():
            shift = rendered.index(prompt.text)
            return [Mark(name, start + shift, stop + shift) for name, start, stop in marks]
        cuts = sorted({cut for mark in marks for cut in (mark.start, mark.stop)})
        pieces = [prompt.text[a:b] for a, b in pairwise([0, *cuts, len(prompt.text)])]
        found = self.render(Messages(prompt.roles, _CUT.join(pieces))).split(_CUT)
        if len(found) != len(pieces) or "".join(found) != rendered:
            raise BadRow(
                _REFUSED, "the chat template rewrites the text of a position. Name other text."
            )
        places = dict(zip(cuts, accumulate(map(len, found)), strict=False))
        return [Mark(name, places[start], places[stop]) for name, start, stop in marks]

    def _messages(self, prompt: Messages) -> list[dict[str, str]]:
        turns = list(zip(prompt.roles, prompt.text.split(BREAK), strict=False))
        if len(turns) != prompt.text.count(BREAK) + 1:
            raise BadRow(_REFUSED, "the text holds a broken character. Type it again.")
        for role, given, turn in (("system", self.system, 0), ("assistant", self.reply, -1)):
            if given and turns[turn][0] == role:
                raise BadRow(
                    "a message that an option also gives",
                    f"it has its own {role} message, and an option gives another. Keep one.",
                )
        turns = [("system", self.system), *turns] if self.system else turns
        turns += [("assistant", self.reply)] if self.reply else []
        # The spaces after a started reply are kept, to say whether one goes before the answer.
        kept = len(turns) - 1 if turns[-1][0] == "assistant" else None
        return [
            {"role": role, "content": text if self.verbatim or at == kept else text.rstrip(SPACES)}
            for at, (role, text) in enumerate(turns)
        ]

    def _apply(self, messages: list[dict[str, str]], **ending: Any) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                enable_thinking=False,
                chat_template=self._template,
                **ending,
            )
        except Exception as error:  # a template can raise anything
            fault = f"the chat template fails ({first_line(error)}). Change the messages."
            raise BadRow(_REFUSED, fault) from error
        for message in messages:
            role, words = message["role"], message["content"].split()
            # Its longest word is looked for, since a template may cut switches out of the rest.
            longest = max(words, key=lambda word: (word.isalpha(), len(word)), default="")
            if role not in ("user", "assistant") and longest not in text:
                raise BadRow(
                    _REFUSED,
                    f"the chat template leaves out the message from {role[:40]!r}. Put its text "
                    "in a message from the user.",
                )
        return text
