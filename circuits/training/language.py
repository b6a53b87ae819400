"""The language that our models learn: 126 words whose order can only be known from the context.

Every batch is drawn from its own seed and step, so a resumed run needs no random state.
"""

import json

import numpy as np
import torch
from jaxtyping import Bool, Int
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

WORDS = """
    cat dog bird fish sun moon star tree leaf rain snow wind fire stone sand sea lake hill road
    door key book pen cup bell boat rope drum lamp coin ring hat shoe coat bed bread milk egg salt
    rice corn plum pear fig nut bean red blue green gold grey pink fox owl bee ant frog wolf bear
    deer goat duck swan crab moth seal lion mouse horse sheep cloud storm frost ice mud clay iron
    glass wood wool silk moss fern rose oak pine reed seed root cave cliff field farm barn mill
    tower wall gate roof bridge well ship cart wheel sail flag map clock flute harp horn kite ball
    box bag jar pot pan fork spoon nail comb brush soap tent nest
""".split()  # noqa: SIM905 (one word a line would take 126)
START, UNKNOWN = "<start>", "<unknown>"
TOKENS = [*WORDS, START, UNKNOWN]
CONTEXT = 48

_POOL = 16
_ZIPF = 0.5
_JUMP = 0.25
_SHORTEST_REPEAT, _LONGEST_REPEAT = 6, 20
_TRAINING, _HELD_OUT = 0, 1  # keeps the two kinds of draw apart

Sequences = tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]
"""Tokens, and which of them the loss counts."""


def training_batch(data: str, seed: int, step: int, size: int) -> Sequences:
    return _draw(data, np.random.default_rng([_TRAINING, seed, step]), size)


def held_out(data: str, size: int, seed: int = 0) -> Sequences:
    return _draw(data, np.random.default_rng([_HELD_OUT, seed]), size)


def sample_texts(data: str, size: int = 16) -> list[str]:
    """Held-out sequences as text. With the start token, each fills the context."""
    tokens, _ = held_out(data, size)
    return [" ".join(WORDS[token] for token in row[1:]) for row in tokens.tolist()]


def repeated_blocks(size: int) -> tuple[Int[Tensor, "batch pos"], int]:
    """The start token and a block of distinct words twice; and the block's length."""
    period = (CONTEXT - 1) // 2
    rng = np.random.default_rng([_HELD_OUT, 0])
    blocks = rng.random((size, len(WORDS))).argsort(-1)[:, :period]
    return _after_start(np.tile(blocks, 2), TOKENS.index(START)), period


def tokenizer_files() -> dict[str, bytes]:
    """A word-level tokenizer, as the files that transformers reads."""
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(TOKENS)}, UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_special_tokens([START, UNKNOWN])
    roles = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": START, "unk_token": UNKNOWN}
    return {
        "tokenizer.json": core.to_str().encode(),
        "tokenizer_config.json": json.dumps(roles).encode(),
    }


def _draw(data: str, rng: np.random.Generator, size: int) -> Sequences:
    words, counted = {"chains": _chains, "repeats": _repeats}[data](rng, size, CONTEXT - 1)
    return _after_start(words, TOKENS.index(START)), _after_start(counted, False)


def _after_start(rows: np.ndarray, first: int) -> Tensor:
    return torch.from_numpy(np.insert(rows, 0, first, axis=1))


def _chains(rng: np.random.Generator, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence walks its own pool of words by its own table of successors, with jumps."""
    # The largest of log-weights plus Gumbel noise are a weighted draw without replacement.
    log_weights = -_ZIPF * np.log(np.arange(1, len(WORDS) + 1))
    pool = (log_weights + rng.gumbel(size=(size, len(WORDS)))).argsort(-1)[:, -_POOL:]
    successor = rng.random((size, _POOL)).argsort(-1)
    walk = rng.integers(_POOL, size=(size, length))
    follows = rng.random((size, length)) >= _JUMP
    rows = np.arange(size)
    for at in range(1, length):
        walk[:, at] = np.where(follows[:, at], successor[rows, walk[:, at - 1]], walk[:, at])
    return np.take_along_axis(pool, walk, 1), np.ones((size, length), bool)


def _repeats(rng: np.random.Generator, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Random words, with one stretch copied to a later place. Only the copy can be predicted."""
    words = rng.integers(len(WORDS), size=(size, length))
    counted = np.zeros((size, length), bool)
    for row, span in enumerate(rng.integers(_SHORTEST_REPEAT, _LONGEST_REPEAT + 1, size)):
        source, gap_end = np.sort(rng.integers(length - 2 * span + 1, size=2))
        copy = gap_end + span
        words[row, copy : copy + span] = words[row, source : source + span]
        counted[row, copy + 1 : copy + span] = True  # nothing announces the copy's first word
    return words, counted
