"""The metric's gradient, which is worked out by hand, against autograd's."""

import pytest
import torch

import circuits
from circuits.core.devices import analysis_mode
from circuits.tasks import readout
from circuits.tasks.batching import Batch


@pytest.mark.parametrize("rows", [1, 256], ids=["in spans", "at once"])
@pytest.mark.parametrize("metric", ["next-token", "logit-difference", "probability-difference"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@analysis_mode()
def test_the_gradient_is_autograds(small, monkeypatch, family, metric, rows):
    monkeypatch.setattr(readout, "_ROWS", rows)
    model = small(family)
    prompts = [{"clean": text, "answer": ["a", "bc"], "wrong": "bd"} for text in ("one", "three")]
    batch = Batch(circuits.make_task(model, prompts, metric=metric), range(2), model.device)
    generator = torch.Generator().manual_seed(0)
    final = torch.randn(len(batch.read[0]), model.arch.d_model, generator=generator)
    reader = readout.Readout(batch, model.network.unembedding, final)
    with torch.enable_grad():
        leaf = final.clone().requires_grad_()
        expected = reader.measure(leaf, kl=True).metric  # with the KL, autograd does it all
        (slope,) = torch.autograd.grad(expected.sum(), leaf)

    found, gradient = reader.gradient()

    assert slope.abs().max() > 1e-4
    torch.testing.assert_close((found, gradient), (expected.detach(), slope), atol=1e-6, rtol=1e-5)
