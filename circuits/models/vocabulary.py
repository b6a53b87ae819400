"""Text to token ids and back, under the product's rule for the start token."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from circuits.core.errors import InputError, first_line
from circuits.models.folders import read_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_FILE = "generation_config.json"
MAX_CHARACTERS = 2_000_000


class Vocabulary:
    """Wraps a Hugging Face tokenizer. Without one, a model still runs on token ids."""

    def __init__(
        self, tokenizer: Any, n_rows: int, has_start: bool = True, ends: Any = None
    ) -> None:
        """`ends` is the `eos_token_id` of the model's settings for generation: one id or a list."""
        self.tokenizer = tokenizer
        self.size: int = n_rows if tokenizer is None else min(len(tokenizer), n_rows)
        """Real tokens are `range(size)`; embedding rows past that are spare."""
        start = tokenizer.bos_token_id if tokenizer is not None and has_start else None
        self.bos: int | None = start if start is not None and start < self.size else None
        listed = [*ends] if isinstance(ends, list | tuple) else [ends]
        listed.append(getattr(tokenizer, "eos_token_id", None))
        self.end_tokens = frozenset(token for token in listed if isinstance(token, int))
        """Generation stops at any of these."""

    @classmethod
    def from_folder(cls, folder: Path, n_rows: int) -> "Vocabulary":
        # Asked of a folder without these files, transformers makes up a tokenizer.
        if not any((folder / name).is_file() for name in TOKENIZER_FILES):
            return cls(None, n_rows, ends=_ends_in(folder))
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise InputError(
                f"The tokenizer in {folder} cannot be read: {first_line(error)}. "
                "Save or download it again."
            ) from error
        return cls(tokenizer, n_rows, ends=_ends_in(folder))

    @cached_property
    def ordinary(self) -> list[int]:
        """The ids that random prompts draw from: no special, added or spare ones."""
        reserved = set()
        if self.tokenizer is not None:
            reserved = {*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder}
        return [token for token in range(self.size) if token not in reserved]

    def spellings(self, ids: Iterable[int]) -> dict[int, str] | None:
        """The tokenizer's own name for each token. None without a tokenizer."""
        if self.tokenizer is None:
            return None
        ids = list(ids)
        return dict(zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True))

    def start(self, bos: bool = True) -> list[int]:
        return [self.bos] if bos and self.bos is not None else []

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """Ids that begin with the start token exactly once, even if the text has it too.

        With `bos=False` none is added, and the text is encoded as it stands.
        """
        return self.locate(text, bos)[0]

    def locate(self, text: str, bos: bool = True) -> tuple[list[int], list[tuple[int, int]]]:
        """As `encode`, and where in the text each token lies, if the tokenizer says."""
        if self.tokenizer is None:
            raise InputError(
                "This model has no tokenizer, so it cannot read text. Save one in its folder, "
                "or use the induction task or a JSON Lines file of token ids."
            )
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"The text is over {MAX_CHARACTERS:,} characters. Use less of it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The text holds a broken character. Type or save it again.") from None
        ids, offsets = self._split(text)
        unknown = self._unknown
        suspect = unknown in ids or max(ids, default=0) >= self.size
        for token, (begin, end) in zip(ids, offsets, strict=False) if suspect else ():
            word = text[begin:end]
            if token >= self.size or (
                token == unknown and word.strip() != self.tokenizer.unk_token
            ):
                examples = " ".join(self.piece(known).strip() for known in self.ordinary[:8])
                raise InputError(
                    f"{word!r} is not in this model's vocabulary. Use its words, like: {examples}."
                )
        start = self.start(bos)
        typed = next((i for i, token in enumerate(ids) if [token] != start), len(ids))
        return start + ids[typed:], offsets

    def _split(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The wrapper costs more than a short text does. It is needed to turn truncation off."""
        inner = getattr(self.tokenizer, "backend_tokenizer", None)
        if inner is not None and inner.truncation is None and inner.padding is None:
            found = inner.encode(text, add_special_tokens=False)
            return found.ids, found.offsets
        wanted = {"return_offsets_mapping": True, "return_attention_mask": False}
        encoding = self.tokenizer(text, add_special_tokens=False, verbose=False, **wanted)
        return encoding["input_ids"], encoding.get("offset_mapping", [])

    @cached_property
    def _unknown(self) -> int | None:
        return self.tokenizer.unk_token_id

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        r"""One token as text. Part of a character shows as its bytes, such as `\xf0\x9f`."""
        text = self.decode([token])
        if self.tokenizer is None:
            return text
        spelling = self.tokenizer.convert_ids_to_tokens(token) or f"[{token}]"
        if "\ufffd" in text:
            if all(letter in _BYTES for letter in spelling) and not spelling.startswith("<0x"):
                return bytes(map(_BYTES.__getitem__, spelling)).decode(errors="backslashreplace")
            return spelling
        # SentencePiece drops the leading space of a token that is decoded alone.
        return spelling.replace("▁", " ") if spelling.startswith("▁") else text or spelling

    def pieces(self, ids: list[int]) -> list[str]:
        return [self.piece(token) for token in ids]


def _ends_in(folder: Path) -> Any:
    """As in transformers, the config stands in where the settings for generation cannot be read."""
    for name in (GENERATION_FILE, "config.json"):
        with suppress(InputError):
            return read_json(folder / name).get("eos_token_id")
    return None


def _byte_letters() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves and the rest, in order, from U+0100."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = [ord(letter) for letter in letters if ord(letter) < 256]
    return dict(zip(letters, plain + sorted(set(range(256)) - set(plain)), strict=True))


_BYTES = _byte_letters()
