"""`precision="fast"`: close to float32, recorded, and never the cause of a verdict."""

import pytest
import torch

import circuits
from circuits.engine import products


@pytest.fixture(autouse=True)
def on_any_machine(monkeypatch):
    """These models are too narrow for bfloat16 products to be chosen otherwise."""
    monkeypatch.setattr(products, "_LEAST_FAST_WIDTH", 0)
    monkeypatch.setattr(products, "_multiplies_bfloat16", lambda device: True)


@pytest.fixture
def both(small):
    return small("llama"), circuits.load(small("llama"), precision="fast")


@pytest.mark.parametrize("measure", ["frobenius", "spectral"])
def test_fast_scores_are_close_recorded_and_cached_apart(both, measure):
    exact, fast = (circuits.score(model, measure) for model in both)

    assert 0 < (fast.values - exact.values).nan_to_num().abs().max() < 5e-3
    assert circuits.build_graph(fast).graph["precision"] == "fast"
    assert "precision" not in circuits.build_graph(exact).graph


def test_a_fast_sweep_gives_the_verdicts_of_float32_even_on_the_cut_off(both):
    exact = circuits.sweep(both[0], exact=5)
    cells = [tuple(cell) for cell in exact.output_change.isfinite().nonzero().tolist()]
    for cell in cells[::50]:
        cutoffs = circuits.Cutoffs(output_change=float(exact.output_change[cell]) * (1 - 1e-5))
        exact, fast = (circuits.sweep(model, exact=5, cutoffs=cutoffs) for model in both)

        torch.testing.assert_close(
            fast.output_change[cell], exact.output_change[cell], rtol=5e-6, atol=0
        )
        verdicts = [[each.verification(at)["verdict"] for at in cells] for each in (fast, exact)]
        assert verdicts[0] == verdicts[1]
    assert 0 < (fast.effect - exact.effect).nan_to_num().abs().max() < 2e-3
    assert fast.verification(cells[0])["precision"] == "fast"


@pytest.mark.parametrize("unit", ["edge", "node", "neuron"])
def test_a_fast_search_has_close_gradients_and_float32_figures(both, unit):
    task = circuits.make_task(both[0], n_prompts=4)
    size = {"edges" if unit == "edge" else "nodes": 10}
    options = {"unit": unit, "steps": 0, "baselines": False, "cache": False, **size}
    tables = []
    for model in both:
        found = circuits.discover(model, task, on_shortlist=tables.append, **options)
    exact, fast = (table["score"].abs().nlargest(10).to_numpy() for table in tables)

    assert 0 < abs(fast - exact).max() < 0.05 * exact.max()
    again = circuits.evaluate_circuit(both[0], found.graph, found.held_out)
    assert again.kl == pytest.approx(found.kl, rel=1e-4)


def test_ablations_are_run_in_float32_whatever_the_precision(both):
    exact, fast = (circuits.verify(model, "MLP0:L2H1:Q") for model in both)
    assert fast.effect == exact.effect


@pytest.mark.parametrize("fast", [False, True])
@torch.enable_grad()
def test_a_product_and_its_gradient_are_right_however_the_weight_is_stored(fast, monkeypatch):
    monkeypatch.setattr(products, "_CONVERTED", 2**12)
    monkeypatch.setattr(products, "_ONE_DNN_LEAST", 0)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, seed = (
        torch.randn(shape, generator=generator)
        for shape in [(3, 7, 64), (200, 64), 200, (3, 7, 200)]
    )
    for stored in (weight, weight.half(), weight.bfloat16(), weight.T.contiguous().T):
        found = products.linear(x.requires_grad_(), stored, bias, fast)
        expected = x.double() @ stored.double().T + bias
        pairs = [
            (found, expected),
            [torch.autograd.grad(y, x, seed.to(y))[0] for y in (found, expected)],
        ]
        for ours, theirs in pairs:
            assert (ours - theirs).norm() / theirs.norm() < (1e-2 if fast else 1e-6)
