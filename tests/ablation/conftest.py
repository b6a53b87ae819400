import pytest
import torch


@pytest.fixture(autouse=True)
def no_gradients():
    """For the oracles' sake."""
    with torch.no_grad():
        yield
