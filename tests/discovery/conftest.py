from dataclasses import replace

import pytest
import torch

from circuits.tasks.task import Task


@pytest.fixture(autouse=True)
def no_gradients():
    """The public verbs switch gradients off; these tests also call what lies beneath them."""
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def paired():
    """Of different lengths, past a sliding window, and first differing at different places."""
    return Task(
        "paired",
        clean=((1, 5, 9, 14, 3, 22, 7, 30, 11), (1, 8, 2, 17, 6), (4, 12, 19, 25, 33, 2, 8)),
        corrupt=((1, 5, 9, 20, 3, 21, 7, 30, 11), (1, 8, 2, 17, 9), (6, 12, 18, 25, 33, 2, 8)),
        answers=((3,), (10,), (21,)),
        wrong=((4,), (2,), (35,)),
        metric="logit-difference",
    )


@pytest.fixture(scope="session")
def unpaired(paired):
    return replace(paired, corrupt=None, answers=None, wrong=None, metric="next-token")
