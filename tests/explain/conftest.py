from functools import cache

import pytest
import torch

from tests.support.small_models import small_model


@pytest.fixture(scope="session")
def twin():
    """`twin("llama")`: Hugging Face's own copy of `small("llama")`, in float64."""
    return cache(lambda family: small_model(family).double().requires_grad_(False))


@pytest.fixture(scope="session")
def gpt2_twin():
    from transformers import AutoModelForCausalLM

    options = {"attn_implementation": "eager", "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained("gpt2", **options).requires_grad_(False)
