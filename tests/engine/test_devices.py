"""Every kernel keeps to its input's device. These need only torch, so they run on a bare GPU."""

import pytest
import torch

from circuits.core.devices import analysis_mode, shrinking
from circuits.core.errors import InputError
from circuits.core.parts import Part
from circuits.engine import pairs, products, sweep
from circuits.engine.composition import Rule, compose, z_scores
from circuits.engine.edits import EditedPass, PlacedEdit
from circuits.engine.folding import fold
from circuits.engine.layouts import Whole
from circuits.engine.loop import Network, backward, forward, run
from circuits.engine.outputs import Outputs
from circuits.engine.responses import Changes
from circuits.engine.weights import (
    MLP,
    Attention,
    Block,
    Embedding,
    Linear,
    Norm,
    Rotary,
    Unembedding,
    map_tensors,
)

RULES = [
    Rule(pairs.frobenius),
    Rule(pairs.tight),
    Rule(pairs.spectral),
    Rule(pairs.overlap, pairs.flatten_spectrum),
]


def network(device):
    """Grouped queries, rotary positions, a window, a soft cap and every kind of norm."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    def linear(rows, columns):
        return Linear(draw(rows, columns) / columns**0.5, draw(rows))

    def block():
        norm, rms = Norm("layer", draw(64), draw(64)), Norm("rms", draw(16))
        matrices = linear(96, 64), linear(48, 64), linear(48, 64), linear(64, 96)
        extras = {
            "rotary": Rotary(draw(4)),
            "cap": 5.0,
            "window": 6,
            "post_norm": Norm("rms", draw(64)),
        }
        attention = Attention(norm, *matrices, 6, 0.25, rms, rms, **extras)
        return Block(attention, MLP(norm, linear(32, 64), linear(64, 32), "gelu"))

    parts = (
        Embedding(draw(50, 64)),
        Unembedding(Norm(), linear(50, 64)),
        *(block() for _ in range(5)),
    )
    embedding, unembedding, *blocks = (map_tensors(part, lambda t: t.to(device)) for part in parts)
    return Network(embedding, tuple(blocks), unembedding)


@analysis_mode()
def scores(device, rule):
    blocks = network(device).blocks
    composition = compose(lambda i: fold(blocks[i].attention, 3), len(blocks), rule, 10**9)
    return torch.stack([composition.scores, z_scores(composition, 64) / 1000])


@analysis_mode()
def effects(device):
    model, tokens = network(device), torch.arange(24, device=device).view(2, 12)
    done = forward(model, tokens, lambda state: state)
    resids = {state.layer: state.resid for state in done.captured}
    clean = Outputs(resids, heads={state.layer: state.heads.written for state in done.captured})
    changes = Changes.of(model, clean, clean.map(torch.zeros_like, torch.zeros_like), tokens >= 0)
    found = [
        sweep.layer_effects(each, changes[: 6 * each.state.layer], tokens % 12 > 0, 10**8)
        for each in backward(model, resids, done.resid / 1000, stop=1)
    ]
    return torch.cat(found, 2)


@pytest.mark.parametrize("rule", RULES)
def test_scores_make_no_tensor_on_another_device(rule):
    assert scores("meta", rule).is_meta


def test_edits_make_no_tensor_on_another_device():
    model, tokens = network("meta"), torch.zeros(2, 12, dtype=torch.long, device="meta")
    embed, weight, rows = model.embedding(tokens), tokens.float(), torch.eye(64, device="meta")[:2]
    sites = ["L0H1", "L1N2", "resid2", "L0N1:L2H3:K", "L1H0:L3N5", "MLP0:logits"]
    edits = [
        PlacedEdit(Part.parse(x).what, weight, along=each) for x in sites for each in (None, rows)
    ]
    done = EditedPass(model, Whole.of(embed), Outputs({0: embed}), edits)
    run(model, [done])
    assert done.final().is_meta


def test_off_the_cpu_a_large_matrix_is_widened_a_piece_at_a_time(monkeypatch):
    widened, product = [], products._product
    monkeypatch.setattr(
        products, "_product", lambda *x: widened.append(x[1].numel()) or product(*x)
    )
    weight = torch.empty(256_000, 4096, dtype=torch.bfloat16, device="meta")
    assert products.linear(torch.empty(3, 4096, device="meta"), weight).shape == (3, 256_000)
    assert sum(widened) == weight.numel() and max(widened) <= weight.numel() / 10


def test_torch_still_has_the_product_that_avx_512_processors_use(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    faster = products.one_dnn_linear.__wrapped__()
    assert (faster is not None) == torch.backends.mkldnn.is_available()
    monkeypatch.setattr(products, "_ONE_DNN_LEAST", 0)
    x, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    for found in (faster, None):
        monkeypatch.setattr(products, "one_dnn_linear", lambda found=found: found)
        torch.testing.assert_close(products.linear(x, weight, bias), x @ weight.T + bias)


def test_the_sweep_makes_no_tensor_on_another_device():
    assert effects("meta").is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_cuda_gives_the_cpus_scores(rule):
    torch.testing.assert_close(
        scores("cuda", rule).cpu(), scores("cpu", rule), atol=1e-5, rtol=0, equal_nan=True
    )


@pytest.mark.gpu
def test_cuda_gives_the_cpus_effects_even_if_the_caller_allows_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        found = effects("cuda").cpu()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, effects("cpu"), atol=2e-5, rtol=0)


@pytest.mark.gpu
def test_chunks_shrink_when_the_gpu_really_runs_out():
    total = torch.cuda.mem_get_info()[1]
    found = shrinking(
        lambda budget: len(torch.empty(budget, dtype=torch.uint8, device="cuda")), 4 * total
    )
    assert found <= total // 2


def test_the_budget_halves_until_the_work_fits_and_then_gives_up():
    def work(budget):
        if budget > 300:
            raise torch.OutOfMemoryError
        return budget

    assert shrinking(work, 1000) == 250
    with pytest.raises(InputError, match="ran out of memory"):
        shrinking(work, 10**9)
