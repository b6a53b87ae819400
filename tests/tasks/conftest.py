from dataclasses import replace

import pytest
import transformers as tf

from circuits.models.vocabulary import Vocabulary
from circuits.tasks.positions import token_names


@pytest.fixture(scope="session")
def smol(small):
    """SmolLM2's tokenizer and chat template, which is all that tokenising looks at."""
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return replace(small("llama"), vocabulary=Vocabulary(tokenizer, len(tokenizer)))


@pytest.fixture(scope="session")
def named():
    """`named(task, row)`: the text of the tokens that bear each position's name."""

    def texts(task, row=0):
        found = {}
        for token, name in zip(task.clean[row], token_names(task, row), strict=True):
            found.setdefault(name, []).append(token)
        return {name: task.vocabulary.decode(ids) for name, ids in found.items() if name != "other"}

    return texts
