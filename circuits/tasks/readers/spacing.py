"""Whether a space belongs between a prompt and its answer, when the user typed them apart.

Most tokenizers make the space part of the next word, so `Paris` and ` Paris` are different tokens
and only one of them can follow "The capital of France is".
"""

import re
import unicodedata

SPACES = " \t"
OPEN_SPAN = re.compile(r"(?<!\d)(\d\d)(\d\d)\D+\1 *\Z")
"""A prompt such as "from 1732 to 17", which stops halfway through a second year."""

_CLINGS = tuple(".,;:!?)]}%'’”…\n")  # an answer that starts so follows its word directly
# Each closing mark that could also open, with the mark that it closes.
_PAIRS = {mark: mark for mark in ('"', "`", "**", "*", "_")} | {"»": "«", "«": "»", "“": "„"}
_OPENS = re.compile(r"""([\n(\[{“‘_$#@\\]|(^|[\s(\[=])["'`]|\S[-=+*/<])\Z""")
_COUNTS = re.compile(r"\d[,;]? +\d+\Z")
_IN_NUMBER = re.compile(r"\d[.:]?\Z|\d,\d+,\Z")


def spaced(prompt: str, answer: str) -> str:
    """The answer as it would be written straight after `prompt.rstrip(SPACES)`."""
    word, ending = answer.strip(SPACES), prompt.rstrip(SPACES)[-200:]
    if not word:
        return answer
    if answer[0] != " " and _closes(prompt.rstrip(SPACES), word):
        return word
    return f" {word}" if _needs_space(ending, word, answer[0] == " ", prompt[-1:] == " ") else word


def _closes(prompt: str, word: str) -> bool:
    """Whether the answer starts with a mark that ends a quotation, or the like, in the prompt."""
    mark = next((each for each in _PAIRS if word.startswith(each)), None)
    if mark is None or word[len(mark) :][:1].isalnum():
        return False
    before, found, after = prompt.rpartition(_PAIRS[mark])
    opens = not before or before[-1].isspace() or before[-1] in "([{=:>"
    return bool(found and opens and after[:1].strip())


def _needs_space(ending: str, word: str, on_answer: bool, on_prompt: bool) -> bool:
    """`on_answer` and `on_prompt` say where the user typed a space."""
    if word[0].isdigit() and OPEN_SPAN.search(ending):
        return False
    if on_answer:
        return True
    if word[0].isdigit() and ending[-1:].isdigit():
        return bool(_COUNTS.search(ending))  # "1 2 3" goes on with " 4", and "in 19" with "45"
    if word.startswith(_CLINGS):
        return False
    if on_prompt:
        return True
    if word[0].isdigit() and _IN_NUMBER.search(ending):
        return False
    opens = _OPENS.search(ending, max(0, len(ending) - 2))
    return not (opens or is_unspaced_script(ending[-1:] or " "))


def is_unspaced_script(character: str) -> bool:
    """Chinese, Japanese and Thai put no space between words. Korean does."""
    name = unicodedata.name(character, "")
    return name.startswith(("CJK", "HIRAGANA", "KATAKANA", "THAI", "IDEOGRAPHIC", "FULLWIDTH"))
